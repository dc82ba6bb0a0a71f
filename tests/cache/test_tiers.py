"""What the caches keep, and what they report."""

import numpy as np
import pytest
import torch

import featstore as fs
from tests.support.tables import assert_same, hits_of, random_ids, random_table, stored

TABLE = random_table((20_000, 64))
ROW = 256
TENTH = TABLE.nbytes // 10
HOT = torch.arange(7, 20_000, 40)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return stored(TABLE, tmp_path_factory.mktemp("tiers"))


@pytest.mark.parametrize("rows_of_cache", [0, 1, 8])
def test_no_request_is_too_large_for_a_cache(path, device, rows_of_cache):
    budget = rows_of_cache * (ROW + 64)
    feature, ids = fs.Feature(path, budget, budget, device), random_ids(20_000, 100)
    for _ in range(2):
        assert_same(feature.read(ids), TABLE[ids])


def test_a_read_larger_than_staging(tmp_path, device):
    table = random_table((5, 300_000), torch.uint8)
    feature = fs.Feature(stored(table, tmp_path), 0, 0, device)
    assert_same(feature.read([4, 0, 2]), table[[4, 0, 2]])


def test_each_row_is_a_hit_in_one_tier(path, gpu):
    feature, ids = fs.Feature(path, 100 * ROW, 20 * ROW, gpu), HOT[:60]
    assert hits_of(feature, ids) == {"gpu": 0, "cpu": 0, "disk": 60}
    requests, hits = feature.stats().disk_requests, hits_of(feature, ids)
    assert 15 <= hits["gpu"] <= 20
    assert (hits["cpu"], hits["disk"]) == (60 - hits["gpu"], 0)
    stats = feature.stats()
    assert stats.disk_requests == requests
    assert all(tier.bytes_served == tier.hits * ROW for tier in stats.tiers.values())
    assert stats.hit_rates["disk"] == 0.5
    assert 0 < stats.pinned_bytes <= 100 * ROW + stats.staging_floor_bytes


def test_without_a_gpu_there_are_two_tiers(path):
    feature = fs.Feature([path, TABLE], TENTH, "1GiB")
    assert hits_of(feature, [1, 1, 20_001]) == {"gpu": 0, "cpu": 1, "disk": 2}
    assert hits_of(feature, [1, 2, 20_001]) == {"gpu": 0, "cpu": 2, "disk": 1}
    assert (feature.stats().gpu.memory_bytes, feature.stats().pinned_bytes) == (0, 0)


def test_a_table_that_just_fits_is_held_whole_and_once(tmp_path, device):
    table = TABLE[:100]
    feature = fs.Feature(stored(table, tmp_path), table.nbytes, table.nbytes, device)
    tier = "cpu" if device == "cpu" else "gpu"
    assert hits_of(feature, range(100))[tier] == 100
    stats = feature.stats()
    assert stats.cpu.memory_bytes + stats.gpu.memory_bytes == table.nbytes


@pytest.mark.parametrize("budget", [0, 100, 10_000, TENTH, TABLE.nbytes - 1])
def test_budgets_are_kept_and_used(path, device, budget):
    feature = fs.Feature(path, budget, budget, device)
    feature.read(HOT[:20])
    stats = feature.stats()
    for tier in [stats.cpu] if device == "cpu" else [stats.cpu, stats.gpu]:
        assert budget - 2 * ROW <= tier.memory_bytes <= tier.budget_bytes <= budget
    assert stats.staging_floor_bytes <= 1 << 20


def test_resize_changes_only_what_is_given(path, gpu):
    feature = fs.Feature(path, 10_000, 20_000, gpu)
    feature.read([1])
    feature.resize(cpu_cache="5kB")
    with pytest.raises(ValueError, match="gpu_cache"):
        feature.resize(0, "lots")
    assert_same(feature.read([1]), TABLE[[1]])
    assert (feature.stats().cpu.budget_bytes, feature.stats().gpu.budget_bytes) == (5000, 20_000)
    assert feature.stats().rows_requested == 2


@pytest.mark.parametrize("order", ["sequential", "shuffled"])
@pytest.mark.parametrize("step", [100, 5000, 20_000])
def test_a_scan_does_not_flush_the_hot_set(path, step, order):
    feature = fs.Feature(path, TENTH)
    for _ in range(2):
        feature.read(HOT)
    scan = (
        np.arange(20_000) if order == "sequential" else np.random.default_rng(0).permutation(20_000)
    )
    for ids in torch.from_numpy(scan).split(step):
        assert_same(feature.read(ids), TABLE[ids])
    assert hits_of(feature, HOT)["disk"] == 0


def test_a_long_run_is_read_past_a_full_cache_with_its_updates(tmp_path, device):
    table = torch.arange(2000 * 256, dtype=torch.float32).view(2000, 256)
    feature = fs.Feature(stored(table, tmp_path, "npy"), 100_000, 20_000, device, writable=True)
    feature.read(torch.arange(0, 2000, 10))
    table[10] = -1
    feature.update(table[10:11], torch.tensor([10]))
    run = torch.arange(5, 1100)
    missed = hits_of(feature, run)["disk"]
    assert hits_of(feature, run)["disk"] == missed < len(run)  # It neither evicts nor is cached.
    assert_same(feature.read(run), table[run])
    run[[3, 700]] = run[[700, 3]]
    assert_same(feature.read(run), table[run])


@pytest.mark.parametrize("size", [600, 1300])
def test_a_new_working_set_replaces_an_old_one(path, size):
    feature = fs.Feature(path, TENTH)
    for old in torch.arange(1, 20_000, 10).split(500):
        for _ in range(4):
            feature.read(old)
    new = torch.arange(size) * 10
    missed = [hits_of(feature, new)["disk"] for _ in range(30)]
    assert missed[-1] <= size // 20, missed


def test_skewed_reads_come_near_the_best_fixed_choice(path):
    feature, generator = fs.Feature(path, TENTH), np.random.default_rng(0)
    chance = generator.permutation(1 / np.arange(1, 20_001))
    chance /= chance.sum()
    batches = generator.choice(20_000, (150, 500), p=chance)
    hit_rate = np.mean([hits_of(feature, ids)["cpu"] / 500 for ids in batches][-50:])
    assert hit_rate > 0.9 * np.sort(chance)[-TENTH // ROW :].sum()


def test_rows_read_ahead_are_hits_and_hot_rows_outlive_a_scan(path):
    store = fs.FeatureStore({"x": path}, TENTH)
    batches = [torch.cat([HOT, random_ids(20_000, 50, seed)]) for seed in range(40)]
    for ids in store.prefetch(batches, lambda ids: ids):
        assert_same(store["x"].read(ids), TABLE[ids])
    assert store.stats().hit_rates["disk"] < 0.01
    assert store.stats().prefetched_rows >= len(HOT)
    for ids in store.prefetch(torch.arange(20_000).split(200), lambda ids: ids):
        assert_same(store["x"].read(ids), TABLE[ids])
    assert hits_of(store["x"], HOT)["disk"] == 0


@pytest.mark.parametrize("kind", ["npy", "tensor"])
def test_the_hottest_rows_go_to_the_gpu(tmp_path, gpu, kind):
    store = fs.FeatureStore({"x": stored(TABLE[:2000], tmp_path, kind)}, 200 * ROW, 12 * ROW, gpu)
    batches = [torch.cat([random_ids(2000, 10, seed), HOT[40:48]]) for seed in range(8)]
    for ids in store.prefetch(batches, lambda ids: ids, lookahead=8):
        assert_same(store["x"].read(ids), TABLE[ids])
    assert hits_of(store["x"], HOT[40:48])["gpu"] == 8


def test_one_id_of_a_partly_cached_vector(tmp_path, device):
    np.save(tmp_path / "labels.npy", np.arange(1000) * 3)
    feature = fs.Feature(tmp_path / "labels.npy", 1000, 200, device)
    assert [feature[5].tolist(), feature[5].tolist()] == [15, 15]
