"""A loader uses its threads only where they speed the loop up, and its batches never show it."""

import itertools
import threading

import pytest

import featstore as fs
from featstore.pipeline import pace
from tests.pipeline import world

QUICK, SLOW = 50e-6, 5e-3


def share_on_threads(chooser, without, with_threads, batches=3000):
    """Each way is a wait and a time to train."""
    used = 0
    for _ in range(batches):
        used += (is_on := chooser.on_threads)
        chooser.note(*(with_threads if is_on else without))
    return used / batches


@pytest.fixture(autouse=True)
def chooser(monkeypatch):
    monkeypatch.setattr(pace.Pace, "on_threads", False)  # Other tests keep to threads.
    monkeypatch.setattr(pace.Pace, "left", 1)
    return pace.Pace()


@pytest.mark.parametrize(
    ("without", "with_threads", "least", "most"),
    [
        ((QUICK, 0), (2 * QUICK, 0), 0, 0.01),
        ((SLOW, 0), (SLOW / 2, 0), 0.99, 1),
        ((SLOW, SLOW), (0, SLOW), 0.99, 1),
        ((SLOW, 10 * SLOW), (0, 10 * SLOW), 0.96, 1),
        ((SLOW, 0), (2 * SLOW, 0), 0.01, 0.04),
        ((SLOW, 10 * SLOW), (0, 12 * SLOW), 0.01, 0.04),
    ],
)
def test_threads_get_the_loops_that_they_speed_up(chooser, without, with_threads, least, most):
    assert least <= share_on_threads(chooser, without, with_threads) <= most


def test_a_slow_start_and_a_pause_do_not_count_against_threads(chooser):
    for step in [(10.0, SLOW), (10.0, SLOW), (0, 10.0)]:
        chooser.note(*step)
    assert share_on_threads(chooser, (SLOW, SLOW), (0, SLOW), batches=70) > 0.95


def test_the_choice_follows_a_loop_that_changes(chooser):
    assert share_on_threads(chooser, (SLOW, 0), (10 * SLOW, 0)) < 0.04
    assert share_on_threads(chooser, (SLOW, 0), (0, 0), batches=5000) > 0.75


@pytest.mark.parametrize("stretches", [[0], [1, 0], [3, 0, 0, 7], [100]])
def test_any_change_of_threads_keeps_the_batches_and_their_transforms(monkeypatch, stretches):
    counts, seen = itertools.cycle(stretches), ([], [])

    def choose(self):
        count = next(counts)
        self.on_threads, self.left = bool(count), count or 1

    def pipe(early, late):
        start = world.sampler().transform(early).sample_neighbor(world.graph(), world.FANOUTS)
        return start.transform(late).fetch_feature(store, ["feat"])

    def watch(log):
        return lambda batch: log.append((batch.seeds.tolist(), threading.get_ident())) or batch

    monkeypatch.setattr(pace.Pace, "_choose", choose)
    store = fs.FeatureStore({"feat": world.rows(range(world.NODES))})
    plain, loader = pipe(*[lambda batch: batch] * 2), fs.DataLoader(pipe(*map(watch, seen)))
    expected, batches = [*plain, *plain], [*loader, *loader]
    assert list(map(world.contents, batches)) == list(map(world.contents, expected))
    for log in seen:
        assert [seeds for seeds, _ in log] == [batch.seeds.tolist() for batch in expected]
        assert (len({thread for _, thread in log}) > 1) == any(stretches)
    next(itertools.islice(loader, 5, None))
    assert not world.background_threads()
