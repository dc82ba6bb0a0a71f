import contextlib
import gc
import os
import pickle
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import featstore as fs
from featstore.distributed import group_source
from tests.support.cuda import simulated_cuda
from tests.support.groups import hosts_of, last_ranks, random_partition, shared_memory_in_use
from tests.support.tables import assert_same, break_rows_from, random_ids, random_table, stored

ROWS = 3000
SHAPES = [((33,), torch.float32), ((), torch.int64), ((2, 3), torch.bfloat16), ((5,), torch.bool)]
# Ranks, ranks per reader group, and ranks per host.
TEAMS = [(2, 2, 4), (2, 2, 1), (3, 3, 2), (4, 4, 4), (4, 4, 1), (4, 2, 2), (4, 2, 1), (4, 1, 4)]
QUICK = [(3, 3, 2), (4, 2, 2)]
TEAMS = [pytest.param(team, marks=[] if team in QUICK else pytest.mark.slow) for team in TEAMS]


def budget_for(rank, seed, table):
    return ["auto", 0, table.nbytes // 10][(rank * (seed % 2) + seed) % 3]


def read_random_partitions(rank, team, tables, sources):
    size, group_size, host_size = team
    group = last_ranks(size)
    with hosts_of(host_size):
        for seed, (table, source) in enumerate(zip(tables, sources, strict=True) if group else ()):
            with fs.Feature(
                source,
                cpu_cache=budget_for(rank, seed, table),
                group=group,
                partition=random_partition(ROWS, group_size, (seed, *team)),
                read_group_size=group_size,
            ) as feature:
                # Reads are not collective: ranks make different numbers of them, or none.
                for count in [0, 1, 700, 2 * ROWS, 700][: 5 * (rank != seed) - rank % 2]:
                    ids = random_ids(ROWS, count, (rank, count))
                    assert_same(feature.read(ids), table[ids])
                with pytest.raises(IndexError, match=f"id {ROWS}"):
                    feature.read([ROWS])


@pytest.mark.parametrize("team", TEAMS, ids=str)
def test_reads_match_a_single_table(four_ranks, tmp_path, team):
    tables = [random_table((ROWS, *shape), dtype, i) for i, (shape, dtype) in enumerate(SHAPES)]
    kinds = ["npy", "raw", "tensor", "fortran"]
    sources = [
        [stored(part, tmp_path, kind) for part in table.split([1234, ROWS - 1234])]
        for table, kind in zip(tables, kinds, strict=True)
    ]
    four_ranks.run(read_random_partitions, team, tables, sources)


def write_in_rounds(rank, team, table, path, cpu_cache):
    size, group_size, host_size = team
    group, expected = last_ranks(size), table.clone()
    with hosts_of(host_size):
        if group is None:
            return None
        partition = random_partition(ROWS, group_size, team)
        options = {"group": group, "partition": partition, "read_group_size": group_size}
        with fs.Feature(path, cpu_cache, writable=True, **options) as feature:
            for turn in range(3):
                assert_same(feature.read(), expected)  # Which also fills the caches.
                assert_same(feature[:50], expected[:50])
                feature.sync()
                chosen = np.random.default_rng(turn).permutation(ROWS)[:900].reshape(size, -1)
                values = random_table((*chosen.shape, 33), seed=turn + 1)
                version, mine = feature.version, group.rank()
                if mine != turn:
                    feature.update(values[mine], chosen[mine])
                    assert_same(feature.read(chosen[mine]), values[mine])
                feature.sync()
                assert feature.version > version or (size == 2 and mine != turn)
                for writer in set(range(size)) - {turn}:
                    expected[chosen[writer]] = values[writer]
            assert_same(feature.read(), expected)
            feature.sync()
            for _ in range(5):  # Everybody writes the same rows: any may win, but on all ranks.
                feature.update(torch.full((100, 33), float(rank)), np.arange(0, ROWS, 30))
            feature.flush()
            feature.sync()
            return feature.read()


@pytest.mark.parametrize("cpu_cache", ["auto", 40_000])
@pytest.mark.parametrize("team", TEAMS, ids=str)
def test_updates_reach_every_rank_and_the_file(four_ranks, tmp_path, team, cpu_cache):
    path = stored(table := random_table((ROWS, 33)), tmp_path)
    for seen in four_ranks.run(write_in_rounds, team, table, path, cpu_cache)[-team[0] :]:
        assert_same(seen, torch.from_numpy(np.load(path)))


def read_on_a_gpu(rank, table, path, host_size, cpu_cache, gpu_cache):
    with hosts_of(host_size), simulated_cuda(rank):
        options = {"group": dist.group.WORLD, "partition": [10, 0, 150, 40], "writable": True}
        with fs.Feature(path, cpu_cache, gpu_cache, "cuda", **options) as feature:
            # Slots go to the rows that must be asked for, so every share gets an id.
            ids = torch.cat([random_ids(200, 17, rank), torch.tensor([0, 10, 160])])
            for _ in range(2):
                rows = feature.read(ids)
                assert rows.is_cuda
                assert_same(rows, table[ids])
            feature.sync()
            if rank == 1:
                feature.update(table.flip(0), torch.arange(200))
            feature.sync()
            assert_same(feature.read(ids), table.flip(0)[ids])
            return feature.stats().gpu.hits


@pytest.mark.slow
@pytest.mark.parametrize("gpu_cache", [0, 4000, "auto"])
@pytest.mark.parametrize(("host_size", "cpu_cache"), [(4, "auto"), (2, "auto"), (4, 3000)])
def test_partitions_work_with_the_gpu_tier(
    four_ranks, cuda, tmp_path, host_size, cpu_cache, gpu_cache
):
    path = stored(table := random_table((200, 16)), tmp_path)
    hits = four_ranks.run(read_on_a_gpu, table, path, host_size, cpu_cache, gpu_cache)
    assert all(bool(count) == bool(gpu_cache) for count in hits)


def hold_and_read(rank, path, group_size, host_size):
    with hosts_of(host_size):
        feature = fs.Feature(path, group=dist.group.WORLD, read_group_size=group_size)
    hot = random_ids(ROWS, 100).repeat(7)
    feature.read(hot)
    first = feature.stats()
    feature.read(hot)
    again = feature.stats()
    feature.close()
    return first, again, len(hot.unique())


@pytest.mark.parametrize("group_size", [1, 2, 4])
def test_a_reader_group_reads_and_holds_one_copy(four_ranks, tmp_path, group_size):
    path = stored(table := random_table((ROWS, 128)), tmp_path)
    for stats, _, _ in four_ranks.run(hold_and_read, path, group_size, 4):
        assert stats.cpu.memory_bytes == table.nbytes // group_size
        assert stats.disk_bytes_read == pytest.approx(table.nbytes / group_size, rel=0.05)
        assert (stats.remote_bytes_read, stats.hit_rates["cpu"]) == (0, 1)


def test_remote_rows_are_sent_once_and_then_cached(four_ranks, tmp_path):
    path = stored(table := random_table((ROWS, 128)), tmp_path)
    results = four_ranks.run(hold_and_read, path, 4, 1)
    assert sum(first.remote_bytes_read for first, _, _ in results) == 3 * results[0][2] * 512
    for first, again, _ in results:
        assert again.remote_bytes_read == first.remote_bytes_read
        assert again.cpu.memory_bytes < table.nbytes / 2


def read_from_threads(rank, table, path):
    """Rebuilding caches takes locks alone, while other ranks' requests keep coming."""
    with hosts_of(1), pytest.MonkeyPatch.context() as patch:
        patch.setattr(group_source, "_REQUEST_BYTES", 10_000)
        feature = fs.Feature(path, 60_000, group=dist.group.WORLD)
    right = []

    def read(seed):
        for ids in random_ids(ROWS, (8, 400), (rank, seed)):
            right.append(torch.equal(feature.read(ids), table[ids]))

    threads = [threading.Thread(target=read, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        feature.resize(cpu_cache=60_000)
        time.sleep(0.01)
    feature.close()
    return right


def test_threads_and_resizes_do_not_deadlock(four_ranks, tmp_path):
    path = stored(table := random_table((ROWS, 16), torch.int64), tmp_path)
    assert four_ranks.run(read_from_threads, table, path) == [[True] * 24] * 4


def read_a_failing_disk(rank, table, path):
    feature = fs.Feature(path, cpu_cache=0, group=dist.group.WORLD)
    with pytest.MonkeyPatch.context() as patch, feature:
        break_rows_from(ROWS - 1, patch)
        feature.sync()
        with pytest.raises(OSError, match="bad sector"):
            feature.read([ROWS - 1])
        assert_same(feature.read([0, ROWS * 3 // 4]), table[[0, ROWS * 3 // 4]])


def test_an_owners_error_reaches_the_reader_and_serving_goes_on(four_ranks, tmp_path):
    table = random_table((ROWS, 16))
    four_ranks.run(read_a_failing_disk, table, stored(table, tmp_path))


def misuse(rank, folder):
    table, world = torch.zeros(1000, 16), dist.group.WORLD
    with fs.Feature(table, group=world) as feature:
        with pytest.raises(PermissionError, match="writable=True"):
            feature.update(table[:1], [999])
        with pytest.raises(ValueError, match="needs ids"):
            feature.update(table)
        with pytest.raises(TypeError, match="build it on each rank"):
            pickle.dumps(feature)
        with pytest.raises(ValueError, match="smaller budget"):
            fs.FeatureStore({"x": feature}, cpu_cache=100)
        with pytest.raises(ValueError, match="smaller budget"):
            feature.resize(cpu_cache=100)
    with pytest.raises(ValueError, match="closed"):
        feature.read([0])
    feature.close()

    with fs.Feature.create(folder / "new.npy", (8, 2), torch.int64, group=world) as feature:
        feature.update(torch.full((1, 2), rank + 1), [7 - 2 * rank])
    with pytest.raises(FileExistsError):
        fs.Feature.create(folder / "new.npy", (8, 2), torch.int64, group=world)
    options = {"group": world, "cpu_cache": "plenty"}
    with pytest.raises(ValueError, match="cpu_cache"):
        fs.Feature.create(folder / "new.npy", (8, 2), torch.int64, overwrite=True, **options)
    dist.barrier()  # The first rank puts the old file back.
    assert np.load(folder / "new.npy")[:, 0].tolist() == [0, 4, 0, 3, 0, 2, 0, 1]

    feature = fs.Feature(table, group=world)
    with pytest.raises(RuntimeError, match="rank 0 has 'close' and rank 1 has 'sync'") as raised:
        feature.sync() if rank else feature.close()
    assert raised.type is RuntimeError
    with contextlib.suppress(fs.RankLostError):
        feature.close()


def test_create_and_what_is_refused(four_ranks, tmp_path):
    four_ranks.run(misuse, tmp_path)


def update_an_own_copy(rank):
    table = torch.zeros(4, 2)
    with fs.Feature(table, group=dist.group.WORLD, read_group_size=1) as feature:
        with pytest.raises(PermissionError, match="writable=True"):
            feature.update(torch.ones(1, 2), [rank])
        assert not feature.read().any()


def test_an_update_that_no_other_rank_would_see_is_refused(four_ranks):
    four_ranks.run(update_an_own_copy)


def overfill_a_store(rank):
    table, world = torch.zeros(1000, 16), dist.group.WORLD
    with fs.Feature(table, group=world) as one, fs.Feature(table, group=world) as other:
        store = fs.FeatureStore({"one": one}, cpu_cache=table.nbytes // 3)
        with pytest.raises(ValueError, match="smaller budget"):
            store["other"] = other
        fs.FeatureStore({"one": one, "other": other}, cpu_cache=table.nbytes // 2)


def test_shares_must_fit_their_stores_budget_together(four_ranks):
    four_ranks.run(overfill_a_store)


def leftovers(rank):
    def counts():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), threading.active_count(), shared_memory_in_use()

    def use():
        feature = fs.Feature(torch.ones(100, 4), group=dist.group.WORLD)
        feature.read()
        assert len(shared_memory_in_use() - before[2]) == 4
        feature.close()
        return feature

    before = counts()
    closed = [use() for _ in range(3)]
    return before, counts(), len(closed)


def test_close_frees_threads_sockets_and_shared_memory(four_ranks):
    for before, after, _ in four_ranks.run(leftovers):
        assert after == before
