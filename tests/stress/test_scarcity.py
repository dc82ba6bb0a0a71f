"""Too little of something: cache, or file descriptors."""

import contextlib
import gc
import os
import resource

import numpy as np
import psutil
import pytest
import torch

import featstore as fs
from tests.pipeline import world
from tests.support.mounts import mounted
from tests.support.processes import run_child
from tests.support.tables import assert_same, random_ids, random_table, stored
from tests.support.threads import forks_beside_threads

SHARDS = 1000
TABLE = random_table((3 * SHARDS, 33))
SLOT = world.ROW_BYTES + 50


def slow(*values):
    return (pytest.param(value, marks=pytest.mark.slow) for value in values)


@pytest.mark.parametrize("slots", [0, 2, *slow(1, 3, 7, 30, 130, 300, 700)])
@pytest.mark.parametrize("lookahead", ["auto", *slow(1, 1000)])
def test_a_loader_within_a_tiny_budget(tmp_path, slots, lookahead):
    files = {
        "feat": world.write_table(tmp_path / "a.npy"),
        "id": stored(torch.arange(20_000), tmp_path),
    }
    budget = slots * SLOT + 1
    with fs.FeatureStore(files, budget) as store:
        pipe = world.fetched(store, batch_size=25, keys=[*files])
        loader = fs.DataLoader(pipe, lookahead=lookahead)
        batches = [*loader, *loader]
        assert world.check(batches) == 32
        assert all(torch.equal(b.node_features["id"], b.input_nodes) for b in batches)
        assert store.stats().cpu.memory_bytes <= budget
        world.assert_at_rest(store)


@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "on_gpu"), [(0, 1), (1, 0), (1, 1), (5, 3)])
def test_a_loader_within_tiny_budgets_on_a_gpu(tmp_path, gpu, cpu, on_gpu):
    with world.make_store(tmp_path, cpu * SLOT, gpu_cache=on_gpu * SLOT) as store:
        loader = fs.DataLoader(world.fetched(store, world.COMMUNITY[:6], 2).copy_to(gpu))
        assert world.check([*loader, *loader]) == 6
        world.assert_at_rest(store)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    files = [stored(part, folder) for part in TABLE.split(3)]
    fs.Feature(files[0], 0).read()  # From a first use on, forks let go of torch's threads.
    return files


def open_files():
    return psutil.Process().num_fds()


def allow_files(soft, hard):
    """So many more than are open now. Only for a child: a hard limit cannot be raised again."""
    gc.freeze()  # So that no earlier garbage closes its files.
    # The limit is on a descriptor's number, and earlier tests may have left high ones open.
    listed = map(int, os.listdir("/proc/self/fd"))
    taken = {number for number in listed if os.path.lexists(f"/proc/self/fd/{number}")}
    free = [number for number in range(len(taken) + hard) if number not in taken]
    resource.setrlimit(resource.RLIMIT_NOFILE, (free[soft - 1] + 1, free[hard - 1] + 1))


@forks_beside_threads
@pytest.mark.parametrize("cache", [20_000, *slow(0, "auto")])
def test_a_thousand_shards_raise_a_low_soft_limit(shards, cache):
    def use():
        allow_files(soft=32, hard=2 * SHARDS + 100)
        before, ids = open_files(), random_ids(len(TABLE), 2000)
        with fs.FeatureStore({"x": shards}, cache, writable=True) as store:
            store["x"].update(TABLE[ids], ids)
            pipe = fs.ItemSampler(fs.ItemSet(ids), 200).fetch_feature(store, ["x"])
            for batch in fs.DataLoader(pipe):
                assert_same(batch.node_features["x"], TABLE[batch.seeds])
        assert open_files() == before

    run_child("fork", use)


@forks_beside_threads
@pytest.mark.parametrize("kind", ["npy", "fortran"])
@pytest.mark.parametrize("writable", [False, True])
def test_too_many_shards_for_the_hard_limit(tmp_path, kind, writable):
    files = [stored(part, tmp_path, kind) for part in TABLE[:120].split(3)]

    def use():
        for allowed in (23, 22, 21):  # Each of a shard's descriptors is the one too many once.
            allow_files(allowed, allowed)
            before = open_files()
            with pytest.raises(OSError, match=r"Too many open files.*ulimit -n.*\.npy") as caught:
                fs.Feature(files, writable=writable)
            assert open_files() == before, caught
        assert_same(fs.Feature(files[:5], 0, writable=writable).read(), TABLE[:15])

    run_child("fork", use)


@pytest.mark.parametrize("kind", ["column-major", "big-endian", "memmap", "plain"])
def test_updating_a_sparse_file_on_a_full_disk_is_an_error(tmp_path, kind):
    def use(folder):
        dtype, by_columns = ">f4" if kind == "big-endian" else "f4", kind == "column-major"
        path, shape = folder / "x.npy", (100_000, 16)
        mapped = np.lib.format.open_memmap(path, "w+", dtype, shape, by_columns)
        feature = fs.Feature(mapped if kind == "memmap" else path, 0, writable=True)
        feature.update(torch.ones(1, 16), [0])
        with pytest.raises(OSError, match="No space"):
            (folder / "filler").write_bytes(bytes(2 << 20))
        with pytest.raises(OSError, match="Errno 28"):
            feature.update(torch.ones(1, 16), [50_000])
        if kind != "memmap":  # On tmpfs, even a read of a hole through a map needs room.
            with contextlib.suppress(OSError):
                assert not feature.read([50_000]).any()
        (folder / "filler").unlink()
        feature.update(torch.ones(1, 16), [50_000])
        assert feature.read([0, 1, 50_000]).sum(1).tolist() == [16, 0, 16]

    with mounted(tmp_path / "small", "tmpfs", "size=1m") as folder:
        run_child("fork", use, folder)
