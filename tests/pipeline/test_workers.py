"""A loader's threads live as long as it does, and its batches never show them."""

import copy
import gc
import itertools
import threading
import time

import pytest
import torch

import featstore as fs
from tests.pipeline import world


@pytest.fixture
def new_threads():
    """Lists the threads that have been started during the test, with the collector off."""
    before = set(threading.enumerate())
    gc.disable()
    yield lambda: {t for t in set(threading.enumerate()) - before if "kernel" not in t.name}
    gc.enable()


def test_epochs_reuse_the_threads_of_the_first(store, new_threads):
    loader = fs.DataLoader(world.fetched(store, world.OUTSIDERS[:4000], 100))
    world.check(loader)
    first = new_threads()
    for taken in (40, 3, 40):
        assert world.check(itertools.islice(loader, taken)) == taken
        world.assert_at_rest(store)
    assert new_threads() == first
    assert {thread.name for thread in first} >= {"featstore-worker", "featstore-prefetcher"}


@pytest.mark.parametrize("taken", [3, 40, 41])
def test_the_threads_end_with_their_loader(store, new_threads, taken):
    loader = fs.DataLoader(world.fetched(store))
    world.check(itertools.islice(loader, taken))
    threads = new_threads()
    del loader
    for thread in threads:
        thread.join(10)
    assert threads
    assert not any(thread.is_alive() for thread in threads)


def test_a_loader_that_has_run_can_be_copied(store):
    loader = fs.DataLoader(world.fetched(store))
    world.check(loader)
    twin = copy.deepcopy(loader)
    assert [*map(world.contents, twin)] == [*map(world.contents, loader)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_batches_do_not_show_the_loops_grad_mode(store, mode):
    items = fs.ItemSet((torch.arange(8), torch.ones(8, requires_grad=True)))
    with mode():
        for batch in fs.DataLoader(fs.ItemSampler(items, 1).fetch_feature(store, ["feat"])):
            assert batch.labels.requires_grad
            assert not batch.node_features["feat"].is_inference()
            assert not torch.is_grad_enabled()


@pytest.mark.parametrize("place", ["seeds", "sample", "feature"])
def test_a_users_code_before_the_features_never_runs_on_the_loops_thread(store, place):
    threads = set()

    def watch(given):
        threads.add(threading.current_thread())
        return given

    class Own:
        read = staticmethod(watch)

    pipe = world.sampler().transform(watch) if place == "seeds" else world.sampler()
    pipe = pipe.sample_neighbor(world.graph(), world.FANOUTS)
    pipe = pipe.transform(watch) if place == "sample" else pipe
    store = fs.FeatureStore({"feat": Own()}) if place == "feature" else store
    list(fs.DataLoader(pipe.fetch_feature(store, ["feat"])))
    assert threads
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("case", "works_ahead"),
    [("plain", False), ("idle core", True), ("num_workers", True), ("disk", True), ("code", True)],
)
def test_workers_rest_only_beside_training_that_fills_the_cpu(
    store, monkeypatch, case, works_ahead
):
    cores = torch.get_num_threads() + (case == "idle core")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(cores))
    monkeypatch.setattr("featstore.pipeline.loader.within_cpu_quota", lambda threads: threads)
    if case != "disk":
        store = fs.FeatureStore({"feat": world.rows(range(world.NODES))})
    start = world.sampler().transform(lambda batch: batch) if case == "code" else world.sampler()
    pipe = start.fetch_feature(store, ["feat"])
    loader = fs.DataLoader(pipe, 2 if case == "num_workers" else 0, lookahead=0)
    batches = iter(loader)
    for taken in range(1, 9):
        next(batches)
        under_way = (taken + loader.num_workers + 1) * 10
        deadline = time.monotonic() + (10 if works_ahead else 0.02)
        while store.stats().rows_requested < under_way and time.monotonic() < deadline:
            time.sleep(0.002)
        assert (store.stats().rows_requested == under_way) == works_ahead
