"""Shares that are not held whole, on one host: mapped hot rows and a joint lookahead."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

import featstore as fs
from featstore.distributed.local_partition import AnnouncedRows
from tests.support.cuda import simulated_cuda
from tests.support.groups import hosts_of, shared_memory_in_use
from tests.support.layers import assert_aggregated, random_layer, random_numbers
from tests.support.tables import assert_same, random_ids, random_table, stored

ROWS, WIDTH, BATCH = 40_000, 32, 100
HOT = torch.arange(7, ROWS, 800)
BUDGET = 500_000


def loader_of(feature, batches, hot_part=0.5, shuffle=True):
    hot = HOT[random_ids(len(HOT), int(4 * batches * BATCH * hot_part))]
    seeds = torch.cat([hot, random_ids(ROWS, 4 * batches * BATCH - len(hot), 1)])
    pipe = fs.DistributedItemSampler(fs.ItemSet(seeds), BATCH, shuffle=shuffle, seed=0)
    return fs.DataLoader(pipe.fetch_feature(fs.FeatureStore({"x": feature}), ["x"]))


def run_epoch(loader, table, in_step=False):
    for batch in loader:
        assert_same(batch.node_features["x"], table[batch.seeds])
        if in_step:
            dist.barrier()


def sent_for(feature, table, ids):
    before = feature.stats().remote_bytes_read
    assert_same(feature.read(ids), table[ids])
    return feature.stats().remote_bytes_read - before


def train(rank, table, path, options):
    before = shared_memory_in_use()
    with fs.Feature(path, BUDGET, group=dist.group.WORLD, **options) as feature:
        run_epoch(loader := loader_of(feature, 40), table, in_step=True)
        stats, own = feature.stats(), feature.share_stats()
        feature.resize(cpu_cache=BUDGET * 3 // 4)  # Which leaves no local cache.
        sent = sent_for(feature, table, HOT)
        assert feature.stats().cpu.memory_bytes <= BUDGET * 3 // 4
        feature.resize(cpu_cache=BUDGET)
        run_epoch(loader, table)
        assert feature.stats().cpu.budget_bytes == stats.cpu.budget_bytes == BUDGET
    assert not shared_memory_in_use() - before  # Though the loader lives on.
    return sent, stats.cpu.memory_bytes, own.disk.hits, own.prefetched_rows


@pytest.mark.parametrize(
    "options", [{"read_group_size": 2}, {"partition": [9000, 12_000, 8000, 11_000]}], ids=str
)
def test_hot_rows_are_mapped_and_owners_read_the_rest_ahead(four_ranks, tmp_path, options):
    path = stored(table := random_table((ROWS, WIDTH)), tmp_path)
    sent, memory, waited, ahead = zip(*four_ranks.run(train, table, path, options), strict=True)
    assert not any(sent)
    assert 0.9 * BUDGET < min(memory) <= max(memory) <= BUDGET
    assert sum(waited) < sum(ahead) / 2


def write_hot_rows(rank, table, path, group_size):
    options = {"group": dist.group.WORLD, "read_group_size": group_size, "writable": True}
    ids = torch.cat([HOT, HOT + 1])
    with fs.Feature(path, BUDGET, **options) as feature:
        loader = loader_of(feature, 20)
        if rank != 3:  # It neither maps hot rows nor reads ahead, and still holds them.
            run_epoch(loader, table)
        for writer in (0, 3):
            feature.sync()
            table[ids] = random_table((len(ids), WIDTH), seed=writer + 1)
            if rank == writer:
                feature.update(table[ids], ids)
                assert_same(feature.read(ids), table[ids])
            feature.sync()
            assert rank == 3 or not sent_for(feature, table, HOT)
            assert_same(feature.read(ids), table[ids])
        run_epoch(loader, table)
        feature.sync()
        for _ in range(5):
            feature.update(torch.full((len(ids), WIDTH), float(rank)), ids)
        feature.sync()
        return feature.read()


@pytest.mark.parametrize("group_size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_owners_keep_hot_rows_up_to_date(four_ranks, tmp_path, group_size):
    path = stored(table := random_table((ROWS, WIDTH)), tmp_path)
    for seen in four_ranks.run(write_hot_rows, table, path, group_size):
        assert_same(seen, torch.from_numpy(np.load(path)))


def write_to_idle_owners(rank, table, source):
    with fs.Feature(source, BUDGET, group=dist.group.WORLD, writable=True) as feature:
        if rank == 0:  # Its batch has only hot rows, so the owners are never asked for any.
            pipe = fs.ItemSampler(fs.ItemSet(HOT.repeat(20)), 20 * len(HOT), shuffle=True, seed=0)
            run_epoch(
                fs.DataLoader(pipe.fetch_feature(fs.FeatureStore({"x": feature}), ["x"])), table
            )
            feature.update(-table[HOT], HOT)
        feature.sync()
        return feature.read(HOT), feature.stats().remote_bytes_read


@pytest.mark.parametrize("in_memory", [False, True])
def test_an_owner_that_has_served_nothing_updates_its_hot_rows(four_ranks, tmp_path, in_memory):
    table = random_numbers((ROWS, WIDTH), torch.float32)
    source = table.numpy().copy() if in_memory else stored(table, tmp_path)
    for rank, (rows, sent) in enumerate(four_ranks.run(write_to_idle_owners, table, source)):
        assert_same(rows, -table[HOT])
        assert bool(sent) == bool(rank)


def churn(rank, table, path, group_size):
    """Each rank rewrites rows of its own, while all train and resize."""
    options = {"group": dist.group.WORLD, "read_group_size": group_size, "writable": True}
    own, stop = torch.cat([HOT[rank::4], HOT[rank::4] + 1]), threading.Event()
    is_constant = torch.ones(ROWS, dtype=torch.bool).index_fill_(
        0, torch.cat([HOT, HOT + 1]), False
    )

    def write():
        for step in itertools.count():
            feature.update(values := random_table((len(own), WIDTH), seed=step), own)
            assert_same(feature.read(own), values)
            if step % 20 == 19:
                feature.resize(cpu_cache=BUDGET + step)
            if stop.is_set():
                return

    with fs.Feature(path, BUDGET, **options) as feature, ThreadPoolExecutor(1) as thread:
        loader, writing = loader_of(feature, 20), thread.submit(write)
        try:
            for batch in itertools.chain(loader, loader):
                kept = is_constant[batch.seeds]
                assert_same(batch.node_features["x"][kept], table[batch.seeds[kept]])
        finally:
            stop.set()
        writing.result()
        feature.sync()
        return feature.read()


@pytest.mark.slow
@pytest.mark.parametrize("group_size", [2, 4])
def test_no_write_is_lost_while_a_pool_forms(four_ranks, tmp_path, group_size):
    path = stored(table := random_table((ROWS, WIDTH)), tmp_path)
    for seen in four_ranks.run(churn, table, path, group_size):
        assert_same(seen, torch.from_numpy(np.load(path)))


def pools(rank, table, path, host_size, shuffle):
    with hosts_of(host_size):
        feature = fs.Feature(path, BUDGET, group=dist.group.WORLD)
    with feature:
        run_epoch(loader_of(feature, 10, shuffle=shuffle), table)
        feature.resize(cpu_cache=BUDGET)
        return sent_for(feature, table, HOT) == 0


@pytest.mark.parametrize(("host_size", "shuffle"), [(2, True), (4, False)])
def test_only_training_on_one_host_makes_a_pool(four_ranks, tmp_path, host_size, shuffle):
    path = stored(table := random_table((ROWS, WIDTH)), tmp_path)
    assert not any(four_ranks.run(pools, table, path, host_size, shuffle))


def ask_for_hot_rows(rank, table, path):
    partition = [15_000, 0, 12_000, 13_000]
    with fs.Feature(path, BUDGET, group=dist.group.WORLD, partition=partition) as feature:
        run_epoch(loader_of(feature, 10), table)
        feature.resize(cpu_cache=BUDGET)
        feature.sync()
        before = feature.share_stats().cpu.hits
        feature.sync()
        sent = sent_for(feature, table, HOT)
        feature.sync()
        return sent, feature.share_stats().cpu.hits - before


def test_a_rank_whose_share_fits_asks_for_hot_rows_and_they_count_as_hits(four_ranks, tmp_path):
    path = stored(table := random_table((ROWS, WIDTH)), tmp_path)
    sent, hits = zip(*four_ranks.run(ask_for_hot_rows, table, path), strict=True)
    assert sent == (0, table[HOT].nbytes, 0, 0)
    assert sum(hits) == len(HOT)


def aggregate(rank, table):
    with fs.Feature(table, BUDGET // 2, group=dist.group.WORLD) as feature:
        run_epoch(loader_of(feature, 10), table)
        ids, layer = torch.cat([HOT, HOT + 1]), random_layer(50, 2 * len(HOT))
        assert_aggregated(feature.aggregate(ids, *layer), table[ids], *layer)


def test_mapped_hot_rows_are_aggregated(four_ranks):
    four_ranks.run(aggregate, random_numbers((ROWS, WIDTH), torch.float16))


def train_on_a_gpu(rank, table, path, gpu_cache):
    options = {"group": dist.group.WORLD, "writable": True}
    with simulated_cuda(rank), fs.Feature(path, BUDGET, gpu_cache, "cuda", **options) as feature:
        run_epoch(loader_of(feature, 8, hot_part=0.9), table)
        ids, layer = torch.cat([HOT, HOT[:9] + 1]), random_layer(10, 59)
        for values in (table[ids], -table[ids]):
            feature.sync()
            if rank == 1:
                feature.update(values, ids)
            feature.sync()
            rows = feature.read(ids)
            assert rows.is_cuda
            assert_same(rows, values)
            assert_aggregated(feature.aggregate(ids, *layer), values, *layer)
        return feature.stats()


@pytest.mark.slow
@pytest.mark.parametrize("gpu_cache", [0, 8000])
def test_a_pool_works_with_the_gpu_tier(four_ranks, cuda, tmp_path, gpu_cache):
    path = stored(table := random_numbers((ROWS, WIDTH), torch.float32), tmp_path)
    for stats in four_ranks.run(train_on_a_gpu, table, path, gpu_cache):
        assert bool(stats.gpu.hits) == bool(gpu_cache)
        assert stats.hit_rates["disk"] < 0.3


def test_an_inbox_that_nobody_empties_keeps_only_the_newest_rows():
    inbox = AnnouncedRows(most_rows=5)
    for start in range(0, 8, 2):
        inbox.put(np.arange(start, start + 2))
    assert [rows.tolist() for rows in inbox.take(1)] == [[4, 5]]
    inbox.put(np.arange(0))
    inbox.put(np.arange(3))
    assert [rows.tolist() for rows in inbox.take(9)] == [[6, 7], [0, 1, 2]]


def copy_to_a_gpu(rank, table):
    with (
        simulated_cuda(rank),
        fs.Feature(table, "1MB", "1MB", "cuda", group=dist.group.WORLD) as feature,
    ):
        assert_same(feature.read(), table)
        return feature.stats().gpu.hits, feature.stats().remote_bytes_read


def test_a_gpu_copies_mapped_shares_without_asking_their_owners(four_ranks, cuda):
    assert four_ranks.run(copy_to_a_gpu, random_table((200, 8))) == [(200, 0)] * 4
