"""Reads that each want rows from all over a file share their passes over it."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import featstore as fs
from featstore.storage import shared_pass
from featstore.storage.reader import DiskReader
from featstore.storage.shared_pass import SharedPass
from tests.pipeline import world
from tests.support.layers import assert_aggregated, random_layer, random_numbers
from tests.support.tables import assert_same, random_ids, random_table, stored

ROWS = 6000
TABLE = random_table((ROWS, 64))


@pytest.fixture(autouse=True)
def _small_stripes(monkeypatch):
    monkeypatch.setattr(shared_pass, "_SMALLEST_STRIPE", 200_000)


def at_once(feature, calls, monkeypatch):
    """Makes the calls on threads, which all join the pass before any stripe is read."""
    feature.read([0])
    feature._cache.tiers.fetcher._pass._is_shared = True
    barrier, read_stripe, joined = threading.Barrier(len(calls)), SharedPass._read_stripe, set()

    def after_all_have_joined(shared, rider, deliver):
        if rider not in joined:
            joined.add(rider)
            barrier.wait(60)
        return read_stripe(shared, rider, deliver)

    monkeypatch.setattr(SharedPass, "_read_stripe", after_all_have_joined)
    with ThreadPoolExecutor(len(calls)) as pool:
        return [pool.submit(*call) for call in calls]


@pytest.mark.parametrize("shards", [1, 3])
def test_three_reads_take_one_pass(tmp_path, monkeypatch, device, shards):
    feature = fs.Feature([stored(part, tmp_path) for part in TABLE.chunk(shards)], 0, 0, device)
    ids = [random_ids(ROWS, 300, seed) for seed in range(3)]
    for own, rows in zip(
        ids, at_once(feature, [(feature.read, i) for i in ids], monkeypatch), strict=True
    ):
        assert_same(rows.result(), TABLE[own])
    stats = feature.stats()
    assert stats.disk_bytes_read < 1.1 * TABLE.nbytes
    assert stats.disk.hits == 901


def test_reads_of_a_quarter_of_a_pass_share_their_requests(tmp_path, monkeypatch):
    feature, ids = fs.Feature(stored(TABLE, tmp_path), 0), torch.arange(0, ROWS, 200)
    for i, rows in enumerate(
        at_once(feature, [(feature.read, ids + i) for i in range(3)], monkeypatch)
    ):
        assert_same(rows.result(), TABLE[ids + i])
    assert feature.stats().disk_requests < 1.5 * len(ids)


def test_fused_reads_share_too(tmp_path, monkeypatch):
    table = random_numbers((ROWS, 64), torch.float32)
    feature = fs.Feature(stored(table, tmp_path), 0)
    layers = [(random_ids(ROWS, 900, seed), *random_layer(50, 900, seed=seed)) for seed in range(3)]
    results = at_once(feature, [(feature.aggregate, *layer) for layer in layers], monkeypatch)
    for layer, result in zip(layers, results, strict=True):
        assert_aggregated(result.result(), table[layer[0]], *layer[1:])
    assert feature.stats().disk_bytes_read < 1.1 * table.nbytes


def test_a_bad_sector_fails_only_the_read_that_needs_it(tmp_path, monkeypatch):
    feature, fetch = fs.Feature(stored(TABLE, tmp_path), 0), DiskReader.fetch

    def failing(reader, rows, *others):
        if 3001 in rows:
            raise OSError(errno.EIO, "bad sector")
        fetch(reader, rows, *others)

    monkeypatch.setattr(DiskReader, "fetch", failing)
    even, odd = torch.arange(0, ROWS, 2), torch.arange(1, ROWS, 2)
    good, bad = at_once(feature, [(feature.read, even), (feature.read, odd)], monkeypatch)
    assert_same(good.result(), TABLE[even])
    assert bad.exception().errno == errno.EIO
    assert not feature._cache.tiers.fetcher._pass._riders


def test_reads_that_come_and_go_get_their_own_rows(tmp_path):
    feature = fs.Feature([stored(TABLE[:5000], tmp_path), TABLE[5000:]], 100_000)
    ids = [random_ids(ROWS, 200 + 100 * (seed % 7), seed) for seed in range(60)]
    with ThreadPoolExecutor(4) as pool:
        for own, rows in zip(ids, pool.map(feature.read, ids), strict=True):
            assert_same(rows, TABLE[own])


def test_where_each_batch_is_a_whole_pass_the_cache_makes_that_shorter(tmp_path):
    with world.make_store(tmp_path, cpu_cache=3 * world.TENTH) as store:
        pipe = world.fetched(store, torch.arange(world.NODES), 2500)
        assert world.check(fs.DataLoader(pipe)) == 8
        before = store.stats().disk_bytes_read
        store["feat"].read(random_ids(world.NODES, 10_000))
        assert store.stats().disk_bytes_read - before < 7.6 * world.TENTH
