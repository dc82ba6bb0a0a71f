from dataclasses import asdict

import pytest

from featstore.monitor import MemoryMonitor
from featstore.monitor.dashboard.history import MOST_POINTS
from featstore.monitor.dashboard.job import JobState


class Job:
    def __init__(self):
        self.now = 0.0
        self.state = JobState(stall_seconds=10, clock=lambda: self.now)
        self.record = asdict(MemoryMonitor().workers()[0])

    def post(self, rank, **fields):
        self.state.post(self.record | {"rank": rank, **fields}, connection=rank)

    def statuses(self):
        return [worker["status"] for worker in self.state.view()["workers"]]


@pytest.fixture
def job():
    return Job()


@pytest.mark.parametrize(
    ("idle", "collectives", "expected"),
    [
        ([9, 9], [5, 4], ["running", "running"]),
        ([11, 11, 11], [5, 4, 5], ["waiting", "stalled", "waiting"]),
        ([11, 11], [5, 5], ["stalled", "stalled"]),
        ([11, 11], [None, None], ["stalled", "stalled"]),
        ([0, 11], [4, 5], ["running", "waiting"]),  # Rank 0 evaluates while rank 1 is at a barrier.
    ],
)
def test_only_the_rank_that_missed_the_collective_is_blamed(job, idle, collectives, expected):
    for rank, (seconds, count) in enumerate(zip(idle, collectives, strict=True)):
        job.post(rank, idle_seconds=seconds, collectives=count)
    assert job.statuses() == expected


def test_a_silent_rank_is_marked_until_it_is_back(job):
    job.post(1)
    job.now = 12
    job.post(0, idle_seconds=12)
    assert job.statuses() == ["waiting", "unresponsive"]
    job.post(0)
    job.post(1)
    assert job.statuses() == ["running", "running"]


def test_a_compiling_rank_is_not_stalled(job):
    job.post(0, idle_seconds=30, collectives=5)
    job.post(1, idle_seconds=30, collectives=4, compiling="Triton")
    assert job.statuses() == ["waiting", "compiling"]


@pytest.mark.parametrize(
    ("first", "seconds_later", "expected"),
    [
        ("finished", 1, ["lost", "finished"]),
        ("running", 1, ["terminated", "lost"]),
        ("failed", 1, ["terminated", "failed"]),
        ("running", 0, ["lost", "lost"]),
        ("running", 3600, ["lost", "lost"]),
    ],
)
def test_a_rank_that_hangs_up_is_lost_unless_a_crash_came_just_before(
    job, first, seconds_later, expected
):
    job.post(0)
    job.post(1, status=first)
    job.state.mark_disconnected(1)
    job.now += seconds_later
    job.state.mark_disconnected(0)
    job.now += 100
    assert job.statuses() == expected


def test_the_end_of_a_connection_that_was_replaced_ends_no_rank(job):
    job.post(0)
    job.state.post(job.record, connection="second")
    job.state.mark_disconnected(0)
    assert job.statuses() == ["running"]


def test_history_covers_the_whole_run_in_bounded_space_and_keeps_peaks(job):
    seconds, spike = 10 * MOST_POINTS, 77
    for job.now in range(1, seconds + 1):
        size = 900 if job.now == spike else 100
        memory = {"host": {"current_bytes": size, "peak_bytes": size}}
        rates = job.record["recent_rates"] | {"disk_bytes_per_second": job.now}
        job.post(0, steps=job.now, memory=memory, recent_rates=rates)
    points = job.state.view(history_since=0)["history"][0]
    assert len(points) <= MOST_POINTS
    assert [p["first_step"] - 1 for p in points] == [0, *(p["steps"] for p in points[:-1])]
    [high] = [p for p in points if p["memory"]["host"]["current_bytes"] == 900]
    assert high["first_step"] <= spike <= high["steps"] < high["first_step"] + seconds / 100
    for point in points:
        mean = (point["first_step"] + point["steps"]) / 2
        assert point["rates"]["disk_bytes_per_second"] == pytest.approx(mean)
    news = job.state.view(history_since=seconds - 100)["history"][0]
    assert [point["time_seconds"] for point in news] == list(range(seconds - 99, seconds + 1))
