from dataclasses import asdict, replace

import pytest

from featstore.monitor import MemoryMonitor, Traffic, WorkerStats
from featstore.monitor.dashboard.server import HISTORY_POINTS, JobState
from featstore.monitor.report import format_report


class Job:
    def __init__(self):
        self.now = 0.0
        self.state = JobState(stall_seconds=10, clock=lambda: self.now)
        self.record = asdict(MemoryMonitor().workers()[0])

    def post(self, rank, **fields):
        self.state.post(self.record | {"rank": rank, **fields})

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


def test_a_rank_that_hangs_up_without_a_goodbye_is_lost(job):
    job.post(0, status="exited")
    job.post(1)
    job.state.mark_disconnected(0)
    job.state.mark_disconnected(1)
    job.now = 100
    assert job.statuses() == ["exited", "lost"]


def test_history_is_bounded_and_can_be_fetched_in_parts(job):
    for job.now in range(1, 3 * HISTORY_POINTS + 1):
        job.post(0)
    assert len(job.state.view(history_since=0)["history"][0]) == HISTORY_POINTS
    news = job.state.view(history_since=job.now - 2)["history"][0]
    assert [point["time_seconds"] for point in news] == [job.now - 1, job.now]


def test_the_table_shows_rates_and_the_stuck_rank_and_no_control_characters(job):
    recent = Traffic(2.0, 5, {"cpu": 3, "disk": 1}, 8 * 10**8, {"sample": 0.2, "fetch": 0.6}, 2)
    worker = replace(WorkerStats.from_json(job.record), recent=recent, host="a\x1b[2J\nb")
    stuck = replace(worker, rank=1, status="stalled", idle_seconds=12, location="train.py:7 in f")
    lines = format_report([worker, stuck], recent=True).splitlines()
    assert lines[1].split()[-8:-5] == ["0/75/25", "50", "400"]
    assert lines[1].endswith("40% (sample 10%, fetch 30%)")
    assert lines[-1] == "rank 1 is stalled: no progress for 12 s, at train.py:7 in f"
    assert all(line.isprintable() for line in lines)
