"""Readers, writers and loaders on one store, all at once."""

import gc
import itertools
import queue
import sys
import threading
import time

import numpy as np
import pytest
import torch

import featstore as fs
from tests.pipeline import world
from tests.support.tables import random_ids
from tests.support.threads import together

VERSION = 2**21
"""Each update adds this to its rows. The table's own values are all smaller."""


@pytest.fixture
def _hasty_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


class Crowd:
    """Actions for `together`, which hold every row that they see to what was written."""

    def __init__(self, folder, cpu_cache):
        table = self.original = world.rows(range(world.NODES)).int()
        np.save(folder / "first.npy", table[:15_000])
        shards = [folder / "first.npy", table[15_000:].clone()]
        self.store = fs.FeatureStore({"feat": shards}, cpu_cache, writable=True)
        self.changing = torch.zeros(world.NODES, dtype=torch.bool)
        self.changing[world.COMMUNITY[::2]] = self.changing[world.OUTSIDERS[:300]] = True
        self.written = 0
        self.loader = self._loader(0)

    def write(self, step):
        ids, version = self.changing.nonzero()[:, 0], self.written + 1
        self.store["feat"].update(self.original[ids] + version * VERSION, ids)
        self.written = version

    def read(self, step):
        ids, oldest = random_ids(world.NODES, 1 + step % 7 * 300, step), self.written
        self._check(ids, self.store["feat"].read(ids), oldest)

    def train(self, step):
        """One loader through all its epochs, of which some are broken off."""
        self._take(iter(self.loader), step * 13 % 50)

    def evaluate(self, step):
        self._take(iter(self._loader(step)), step % 9)

    def forget(self, step):
        """Leaves a running loader in a cycle, for the collector to find on any thread."""
        cycle = [iter(self._loader(step))]
        self._take(cycle[0], 2)
        cycle.append(cycle)

    def _loader(self, step):
        pipe = world.fetched(self.store, seed=step, shuffle=step % 3 < 2)
        return fs.DataLoader(pipe, 1 + step % 3, ["auto", 0, 1, 7][step % 4])

    def _take(self, batches, count):
        oldest = self.written
        for batch in itertools.islice(batches, count):
            self._check(batch.input_nodes, batch.node_features["feat"], oldest)
            oldest = self.written

    def _check(self, ids, rows, oldest):
        changing, added = self.changing[ids], rows - self.original[ids]
        version = int(added.max()) // VERSION
        assert torch.equal(added, (changing * version * VERSION)[:, None].expand_as(added).int())
        assert version >= oldest or not changing.any()


def wait_for_background_threads():
    """A loader's threads go idle and do not end, so they cannot be joined."""
    deadline = time.monotonic() + 60
    gc.collect()
    while world.background_threads() and time.monotonic() < deadline:
        time.sleep(0.05)
        gc.collect()  # The last call did nothing if another thread was collecting.


@pytest.mark.slow
@pytest.mark.usefixtures("_hasty_threads")
@pytest.mark.parametrize("resizes", [False, True])
@pytest.mark.parametrize("cpu_cache", [20_000, world.TENTH])
def test_rows_are_right_while_loaders_start_stop_and_are_dropped(tmp_path, cpu_cache, resizes):
    crowd = Crowd(tmp_path, cpu_cache)

    def main():
        for step in range(12):
            crowd.write(step)
            crowd.evaluate(step)
            crowd.write(step)
            crowd.forget(step)
            if resizes:
                crowd.store.resize([cpu_cache, 0, 3 * cpu_cache, "auto"][step % 4])

    together(main, crowd.read, crowd.read, crowd.train, crowd.evaluate)
    wait_for_background_threads()
    world.assert_at_rest(crowd.store)


@pytest.mark.usefixtures("_hasty_threads")
@pytest.mark.parametrize(
    "after", [1, *(pytest.param(count, marks=pytest.mark.slow) for count in (0, 3, 5, 8))]
)
def test_closing_a_store_in_use_tells_everyone_why(tmp_path, after):
    crowd = Crowd(tmp_path, world.TENTH)
    actions, told = [crowd.read, crowd.train, crowd.evaluate], []

    def until_closed(action):
        def act(step):
            if action not in told:
                try:
                    for later in itertools.count(step):
                        action(later)
                except ValueError as error:
                    if str(error) != "the feature is closed":
                        raise
                    told.append(action)

        return act

    def main():
        with crowd.store:
            for step in range(after):
                crowd.write(step)
                crowd.evaluate(step)

    together(main, *map(until_closed, actions))
    assert len(told) == len(actions)
    assert not world.background_threads()


def test_the_collector_does_not_wait_long_for_threads_that_wait_for_it(monkeypatch):
    drawn, stuck, timeouts = itertools.count(), threading.Event(), []

    def take_the_lock(batch):
        if next(drawn) == 1:
            stuck.set()
            with held:
                pass
        return batch

    class WatchedQueue(queue.SimpleQueue):
        def get(self, timeout=None):
            timeouts.extend([] if timeout is None else [timeout])
            return super().get(timeout=timeout)

    with (held := threading.Lock()), monkeypatch.context() as patch:
        patch.setattr("featstore.runtime.threads.SimpleQueue", WatchedQueue)
        cycle = [iter(fs.DataLoader(world.sampled().transform(take_the_lock), 2))]
        cycle.append(cycle)
        next(cycle[0])
        assert stuck.wait(60)
        del cycle
        gc.collect()
    assert 0 < max(timeouts) < 1
    wait_for_background_threads()
