"""All "auto" budgets of a process together stay within half of what is free."""

import gc

import pytest
import torch
import torch.distributed as dist

import featstore as fs
from featstore.cache import budget
from featstore.runtime import limits

MIB = 1 << 20
FREE = 200 * MIB


def zeros(folder, name, size):
    with open(folder / name, "wb") as file:
        file.truncate(size)
    return fs.RawFile(folder / name, torch.float32, 256)


def as_a_new_process(patch):
    gc.collect()
    budget.auto_pool.cache_clear()
    patch.setattr(budget, "_budgets", type(budget._budgets)())
    patch.setattr(limits, "available_memory", lambda: FREE)
    patch.setenv("LOCAL_WORLD_SIZE", "1")


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    as_a_new_process(monkeypatch)
    yield
    budget.auto_pool.cache_clear()


def held(*tables, tier="cpu"):
    return [table.stats().tiers[tier].memory_bytes for table in tables]


def test_stores_that_start_with_a_small_file_share_one_pool(tmp_path):
    sources = {"small": zeros(tmp_path, "small", MIB), "large": zeros(tmp_path, "large", 1 << 30)}
    stores = [fs.FeatureStore(sources) for _ in range(3)]
    for name in ("small", "large", "small", "large"):
        for store in stores:
            store[name].read([0])
            assert sum(held(*stores)) <= FREE / 2
    assert min(held(*stores)) > FREE / 8


def test_a_table_that_is_closed_leaves_its_part_to_the_others(tmp_path):
    first, second = (fs.Feature(zeros(tmp_path, name, 1 << 30)) for name in "ab")
    for feature in (first, second, first):
        feature.read([0])
    assert held(first)[0] <= FREE / 4
    second.close()
    first.read([0])
    assert FREE / 4 < held(first)[0] <= FREE / 2


def test_small_tables_come_and_go_without_emptying_a_warm_cache(tmp_path):
    large = fs.Feature(zeros(tmp_path, "large", 1 << 30))
    for _ in range(3):
        large.read([0, 5000])
        with fs.Feature(zeros(tmp_path, "small", MIB)) as small:
            small.read([0])
            assert held(small) == [MIB]
    assert large.stats().disk.hits == 2


def test_the_pool_shrinks_once_the_program_has_taken_most_of_the_memory(tmp_path, monkeypatch):
    first, second = (fs.Feature(zeros(tmp_path, name, 1 << 30)) for name in "ab")
    first.read([0])
    monkeypatch.setattr(limits, "available_memory", lambda: FREE // 5)
    for feature in (second, first):
        feature.read([0])
    assert sum(held(first, second)) <= 0.51 * FREE / 5


def test_embeddings_draw_on_the_same_pool(tmp_path):
    tables = [fs.Feature(zeros(tmp_path, "large", 1 << 30))]
    for rows in (40_000, 100_000, 100_000):
        tables.append(fs.Embedding(rows, 256, fs.SparseSGD(), directory=tmp_path))
        tables[0].read([0])
        assert sum(held(*tables)) <= FREE / 2
    assert held(tables[1]) == [40_000 * 1024]
    assert min(held(*tables)) > MIB
    for embedding in tables[1:]:
        embedding.close()
    tables[0].read([0])
    assert held(tables[0])[0] > FREE / 4


def test_a_loader_takes_back_what_a_dead_embedding_held(tmp_path):
    store = fs.FeatureStore({"x": zeros(tmp_path, "large", 1 << 30)})
    loader = fs.DataLoader(fs.ItemSampler(fs.ItemSet(4), 4).fetch_feature(store, ["x"]))
    embedding = fs.Embedding(80_000, 256, fs.SparseSGD())
    list(loader)
    assert held(store)[0] < FREE / 8
    del embedding
    gc.collect()
    list(loader)
    assert held(store)[0] > FREE / 4


def test_gpu_budgets_share_a_fifth_of_the_card(tmp_path, cuda):
    cuda.free_memory = 10 * MIB
    source = zeros(tmp_path, "large", 1 << 30)
    features = [fs.Feature(source, 0, device="cuda") for _ in range(3)]
    embedding = fs.Embedding(200, 256, None, device="cuda")
    for feature in features * 2:
        feature.read([0])
    sizes = held(*features, embedding, tier="gpu")
    assert min(sizes) > 0
    assert sum(sizes) <= 2 * MIB


def hold_shares(rank, source):
    with pytest.MonkeyPatch.context() as patch:
        as_a_new_process(patch)
        store = fs.FeatureStore({"x": source})
        store.distribute(dist.group.WORLD)
        with store, fs.Feature(source, group=dist.group.WORLD) as spread:
            tables = [store["x"], spread, fs.Feature(source)]
            for table in tables * 2:
                table.read([0, len(table) - 1])
            sizes = held(*tables)
    budget.auto_pool.cache_clear()
    return sizes


@pytest.mark.parametrize("size", [120 * MIB, 1 << 30], ids=["whole shares", "cached shares"])
def test_the_shares_of_ranks_draw_on_it_too(four_ranks, tmp_path, size):
    for sizes in four_ranks.run(hold_shares, zeros(tmp_path, "table", size)):
        assert min(sizes) > 0
        assert sum(sizes) <= FREE / 2
