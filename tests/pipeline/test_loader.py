"""Errors, every way to leave a loader, its memory and its statistics."""

import contextlib
import gc
import itertools
import os
import signal
import subprocess
import sys
import textwrap
import threading
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import featstore as fs
from tests.pipeline import world
from tests.pipeline.world import COMMUNITY, FANOUTS, NODES, check, fetched


@pytest.fixture(autouse=True)
def no_collector():
    """Threads, leases and memory must go with the last reference, not when the collector runs."""
    gc.disable()
    yield
    gc.enable()


def assert_fails_in_turn(batches, good, error, message):
    iterator = iter(batches)
    assert check(itertools.islice(iterator, good)) == good
    with pytest.raises(error, match=message):
        next(iterator)
    assert not world.background_threads()
    assert next(iterator, None) is None


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("error", [ZeroDivisionError, IndexError, StopIteration])
def test_a_transforms_error_is_raised_in_its_turn(store, run, place, error):
    calls = itertools.count()

    def fail_once(batch):
        if next(calls) == 13:
            raise error
        return batch

    def step(pipe, here):
        return pipe.transform(fail_once) if here == place else pipe

    pipe = step(world.sampler(), 0).sample_neighbor(world.graph(), FANOUTS)
    batches = run(step(step(pipe, 1).fetch_feature(store, ["feat"]), 2))
    assert_fails_in_turn(batches, 13, RuntimeError if error is StopIteration else error, None)
    assert check(batches) == 40


@pytest.mark.parametrize("bad_batch", [0, 25])
@pytest.mark.parametrize("node", [-1, NODES])
@pytest.mark.parametrize("stage", ["the graph", "feat"])
def test_a_bad_id_is_named_in_its_turn(store, run, stage, node, bad_batch):
    seeds = COMMUNITY.copy()
    seeds[10 * bad_batch + 3] = node

    def as_input(batch):
        batch.input_nodes = batch.seeds
        return batch

    start = world.sampler(seeds, shuffle=False)
    pipe = start.sample_neighbor(world.graph(), FANOUTS) if stage == "the graph" else start
    pipe = pipe.fetch_feature(store, ["feat"])
    batches = run(pipe.transform(as_input) if stage == "feat" else pipe)
    assert_fails_in_turn(batches, bad_batch, IndexError, f"id {node} at position 3 .* {stage} has")


@pytest.mark.parametrize("held", [False, True])
def test_a_worker_that_fails_does_not_strand_those_that_wait_for_the_disk(store, held):
    def spoil(batch):
        if COMMUNITY[50] in batch.seeds:
            batch.input_nodes = batch.input_nodes + NODES
        return batch

    start = world.sampler(shuffle=False)
    start = start.transform(lambda batch: batch) if held else start
    pipe = start.sample_neighbor(world.graph(), FANOUTS).transform(spoil)
    loader = fs.DataLoader(pipe.fetch_feature(store, ["feat"]), num_workers=2, lookahead=1)
    assert_fails_in_turn(loader, 5, IndexError, "feat has")


def test_running_out_of_gpu_memory_says_what_to_lower(store, cuda, monkeypatch):
    def allocate(size, device):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    batches = iter(fs.DataLoader(fetched(store).copy_to("cuda"), num_workers=2, lookahead=0))
    next(batches)
    monkeypatch.setattr(cuda, "allocate", allocate)
    advice = r"CUDA out of memory.\nfeatstore's GPU tier holds \d.*3 batches.*Lower gpu_cache"
    with pytest.raises(torch.cuda.OutOfMemoryError, match=advice):
        list(batches)


@pytest.mark.parametrize("taken", [0, 1, 17, 40])
@pytest.mark.parametrize("held", [False, True])
def test_a_dropped_iterator_leaves_nothing_and_the_loader_goes_on(store, taken, held):
    start = world.sampler().transform(lambda batch: batch) if held else world.sampler()
    pipe = start.sample_neighbor(world.graph(), FANOUTS).transform(lambda batch: batch)
    loader = fs.DataLoader(pipe.fetch_feature(store, ["feat"]))
    for _ in range(2):
        assert check(itertools.islice(loader, taken)) == taken
        world.assert_at_rest(store)
    assert check(loader) == 40


def test_break_and_an_error_in_the_users_loop_leave_nothing(store):
    loader = fs.DataLoader(fetched(store))
    for _ in loader:
        assert world.background_threads()
        break
    world.assert_at_rest(store)
    with contextlib.suppress(KeyboardInterrupt):
        for _ in loader:
            raise KeyboardInterrupt
    world.assert_at_rest(store)


@pytest.mark.parametrize("ending", ["an error", "close"])
def test_the_coming_batches_are_freed_while_the_error_or_the_iterator_is_kept(store, ending):
    sampled, calls = [], itertools.count()

    def note(batch):
        sampled.append(weakref.ref(batch.input_nodes))
        return batch

    def fail_second(batch):
        if next(calls) == 1:
            raise KeyError
        return batch

    pipe = world.sampled().transform(note).fetch_feature(store, ["feat"]).transform(fail_second)
    batches = iter(fs.DataLoader(pipe, lookahead=8))
    next(batches)
    if ending == "close":
        batches.close()
    else:
        with pytest.raises(KeyError) as kept:
            next(batches)
        assert kept.tb
    assert len(sampled) > 2
    assert [nodes for nodes in sampled[2:] if nodes() is not None] == []


PRELUDE = """
import pathlib, signal, sys, threading, time
import featstore as fs
from featstore.storage.source import RowSource
from tests.pipeline import world

signal.signal(signal.SIGINT, signal.default_int_handler)
store = world.make_store(pathlib.Path(sys.argv[1]))
loader = fs.DataLoader(world.fetched(store, world.OUTSIDERS))
"""


def start_script(body, folder):
    root = Path(__file__).parents[2]
    return subprocess.Popen(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(body), folder],
        env={**os.environ, "PYTHONPATH": f"{root}{os.pathsep}{root / 'kernels'}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(process, seconds):
    with process:
        try:
            return process.communicate(timeout=seconds)[0], process.returncode
        finally:
            process.kill()


def test_ctrl_c_at_any_moment_leaves_nothing_and_the_loader_goes_on(tmp_path):
    script = """
        world.check(batch for batch, _ in zip(loader, range(3)))

        def train():  # In Python 3.13, a Ctrl-C at a loop's end escapes a `try` in its own frame.
            batches = 0
            for _ in range(1000):
                for batch in loader:
                    if (batches := batches + 1) == 1:
                        print("running", flush=True)

        for _ in range(20):
            try:
                train()
            except KeyboardInterrupt:
                pass
            world.assert_at_rest(store)
        print(world.check(batch for batch, _ in zip(loader, range(30))))
    """
    process = start_script(script, tmp_path)
    for _ in range(20):
        if process.stdout.readline() == "running\n":
            process.send_signal(signal.SIGINT)
    assert output_of(process, 60) == ("30\n", 0)


def test_exit_does_not_wait_for_workers_that_wait_for_the_disk(tmp_path):
    script = """
        fetch = RowSource.fetch
        RowSource.fetch = lambda *args: (time.sleep(0.05), fetch(*args))
        batches = iter(loader)
        next(batches)
        print("leaving", flush=True)
    """
    process = start_script(script, tmp_path)
    assert process.stdout.readline() == "leaving\n"
    assert output_of(process, 20) == ("", 0)


@pytest.mark.parametrize("loader_per_batch", [False, True])
def test_memory_is_flat(store, loader_per_batch):
    loader = fs.DataLoader(fetched(store, batch_size=100))

    def footprint_after(rounds):
        for _ in range(rounds):
            check(fs.DataLoader(fetched(store, batch_size=400)) if loader_per_batch else loader)
        pooled = store.stats().output_bytes + loader.stats().scratch_bytes
        return np.array([tracemalloc.get_traced_memory()[0], pooled, psutil.Process().num_fds()])

    footprint_after(3)
    tracemalloc.start()
    try:
        before = footprint_after(5)
        python, pooled, files = footprint_after(40) - before
    finally:
        tracemalloc.stop()
    assert python < 100_000
    assert pooled < 4_000_000  # A few batches. The 40 rounds return over 20 MB of rows.
    assert files <= 0


def test_stats_count_batches_and_name_the_stages_that_were_waited_for(store):
    loader = fs.DataLoader(fetched(store).copy_to("cpu").transform(lambda batch: batch))
    assert (loader.stats().batches, loader.stats().wait_seconds) == (0, {})
    check(loader)
    earlier = loader.stats()
    check(itertools.islice(loader, 5))
    stats = loader.stats()
    assert (earlier.batches, stats.batches) == (40, 45)
    stages = {"sample_neighbor", "disk", "fetch_feature", "copy_to", "transform"}
    assert set(stats.wait_seconds) == stages
    assert all(0 < earlier.wait_seconds[name] < stats.wait_seconds[name] for name in stages)
    assert stats.scratch_bytes >= 4 * NODES


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: fs.DataLoader([1, 2]), TypeError, "FeatureStore.prefetch"),
        (lambda: fs.DataLoader(world.sampler(), num_workers=-1), ValueError, "num_workers"),
        (lambda: fs.DataLoader(world.sampler(), lookahead=-1), ValueError, "lookahead"),
        (lambda: fs.DataLoader(world.sampler(), lookahead=None), TypeError, "0 is off"),
        (lambda: world.sampler().sample_neighbor(world.graph(), 10), TypeError, "each layer"),
        (lambda: fs.FeatureStore("feat.npy"), TypeError, "takes a dict"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_blocks_without_dgl_point_to_pyg(monkeypatch):
    monkeypatch.setitem(sys.modules, "dgl", None)
    with pytest.raises(ModuleNotFoundError, match="to_pyg"):
        _ = next(iter(world.sampled())).blocks


def test_a_features_own_read_runs_beside_training(monkeypatch):
    """It may wait for something other than the CPU, so the workers must not take turns."""
    has_read_ahead = threading.Event()

    class Remote(fs.Feature):
        def read(self, ids):
            if ids[0] == 1:
                has_read_ahead.set()
            return super().read(ids)

    monkeypatch.setattr(torch, "get_num_threads", os.cpu_count)
    store = fs.FeatureStore({"feat": Remote(torch.eye(4))})
    pipe = fs.ItemSampler(fs.ItemSet(4), 1).sample_neighbor(fs.Graph.from_edges([3], [3]), [1])
    loader = fs.DataLoader(pipe.fetch_feature(store, ["feat"]))
    assert len(list(loader)) == 4  # Only now is the feature known to be in memory.
    has_read_ahead.clear()
    batches = iter(loader)
    next(batches)
    assert has_read_ahead.wait(20)
