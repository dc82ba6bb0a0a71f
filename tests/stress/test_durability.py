"""What a kill leaves in a file. A kill spares the page cache, so syncs are checked apart."""

import contextlib
import errno
import itertools
import multiprocessing
import os
import signal

import numpy as np
import pytest
import torch

import featstore as fs
from tests.support.tables import FILE_KINDS, assert_same, random_table, stored
from tests.support.threads import forks_beside_threads

OLD, NEW = (random_table((600, 33), torch.int32, seed) for seed in range(2))
IDS = np.arange(0, 600, 7)
UPDATED = OLD.index_copy(0, torch.from_numpy(IDS), NEW[IDS])


@contextlib.contextmanager
def killed(target):
    """Runs `target(say_ready)` in a child. The block runs once it is ready, and then it dies."""
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    child = context.Process(target=target, args=[ready.set])
    child.start()
    try:
        assert ready.wait(120)
        yield
    finally:
        child.kill()
        child.join()
    assert child.exitcode == -signal.SIGKILL


@forks_beside_threads
@pytest.mark.parametrize("last_call", ["flush", "close", "update"])
def test_an_update_that_has_returned_survives_a_kill(tmp_path, last_call):
    shards = [stored(part, tmp_path, k) for part, k in zip(OLD.chunk(4), FILE_KINDS, strict=True)]

    def work(say_ready):
        store = fs.FeatureStore({"x": shards}, 20_000, writable=True)
        store["y"] = fs.Feature.create(tmp_path / "y.npy", OLD.shape, OLD.dtype)
        store["y"].update(OLD, range(600))
        for name in "xy":
            store[name].read(IDS)
            store[name].update(NEW[IDS], IDS)
        if last_call != "update":
            getattr(store, last_call)()
        say_ready()
        signal.pause()

    fs.Feature(shards, 20_000).read(IDS)  # The child then has less to compile.
    with killed(work):
        pass
    assert_same(fs.Feature(shards).read(), UPDATED)
    assert_same(torch.from_numpy(np.load(tmp_path / "y.npy")), UPDATED)


@pytest.mark.slow
@forks_beside_threads
@pytest.mark.parametrize("moment", range(6))
def test_a_kill_within_an_update_leaves_new_rows_then_at_most_a_torn_one_then_old(tmp_path, moment):
    path, ids = tmp_path / "x.npy", np.flatnonzero(np.arange(6000) % 500)
    fs.Feature.create(path, (6000, 333), torch.int32).close()
    watched = np.load(path, mmap_mode="r")

    def work(say_ready):
        feature = fs.Feature(path, writable=True)
        for version in itertools.count(1):
            feature.update(torch.full((len(ids), 333), version, dtype=torch.int32), ids[::-1])
            if version == 1:
                say_ready()

    with killed(work):
        while watched[1 + 900 * moment, 0] < 3:
            pass
    table = fs.Feature(path).read().numpy()
    steps = np.diff(table[ids].reshape(-1))
    assert steps[steps != 0].tolist() in ([], [-1])
    assert not table[::500].any()


@pytest.fixture
def synced(monkeypatch):
    """The inodes that have been synced."""
    inodes, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), inodes.append(os.fstat(fd).st_ino)))
    return inodes


@pytest.mark.parametrize("call", ["flush", "close"])
def test_each_written_file_is_synced(tmp_path, synced, call):
    paths = [stored(part, tmp_path) for part in OLD.chunk(3)]
    store = fs.FeatureStore({"x": paths}, writable=True)
    store["x"].update(NEW[:2], [0, 599])
    getattr(store, call)()
    assert sorted(synced) == sorted(path.stat().st_ino for path in paths[::2])


def test_a_created_file_and_its_name_are_synced(tmp_path, synced):
    fs.Feature.create(tmp_path / "x.npy", (3, 2), torch.float32)
    assert synced == [(tmp_path / "x.npy").stat().st_ino, tmp_path.stat().st_ino]


@pytest.mark.parametrize("call", ["flush", "close"])
@pytest.mark.parametrize("failing", [0, 1])
def test_a_failed_sync_is_never_forgotten_and_spares_other_files(tmp_path, synced, failing, call):
    paths, fsync = [stored(part, tmp_path) for part in OLD.chunk(2)], os.fsync
    feature = fs.Feature(paths, writable=True)
    feature.update(NEW[IDS], IDS)

    def failing_once(fd):
        if os.fstat(fd).st_ino == paths[failing].stat().st_ino:
            os.fsync = fsync  # As Linux does, which then drops the pages that it could not write.
            raise OSError(errno.EIO, "Input/output error")
        fsync(fd)

    os.fsync = failing_once  # The fixture restores it.
    for attempt in dict.fromkeys([call, "close"]):
        with pytest.raises(OSError, match=paths[failing].name):
            getattr(feature, attempt)()
        assert paths[1 - failing].stat().st_ino in synced
