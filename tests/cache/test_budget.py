"""One budget among several features."""

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.cache.budget import Claim, divide
from featstore.runtime import limits
from tests.support.tables import hits_of, random_ids, random_table, stored

TABLE = random_table((8000, 64))
SIZE = TABLE.nbytes


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return stored(TABLE, tmp_path_factory.mktemp("budget"))


def shares(store, names):
    """The CPU budget of each feature, once all have been read."""
    for name in [*names, *names]:
        store[name].read([0])
    return [store[name].stats().cpu.budget_bytes for name in names]


def test_only_features_in_use_take_a_share(path):
    store = fs.FeatureStore({"a": path, "b": path, "in memory": TABLE}, SIZE)
    assert shares(store, ["a", "in memory"]) == [SIZE, 0]
    assert shares(store, "ab") == [SIZE // 2] * 2
    assert 0.99 * SIZE < store.stats().cpu.memory_bytes <= SIZE


def test_the_gpu_budget_is_shared_too(path, gpu):
    store = fs.FeatureStore({"a": path, "b": TABLE}, 10_000, 20_000, gpu)
    assert shares(store, "ab") == [10_000, 0]
    assert 19_000 < store.stats().gpu.memory_bytes <= 20_000


def test_a_features_own_budget_caps_its_share(path):
    store = fs.FeatureStore({"a": fs.Feature(path, 1000), "b": path}, SIZE // 2)
    capped, other = shares(store, "ab")
    assert capped <= 1000
    assert SIZE // 2 - 1000 <= other <= SIZE // 2 - capped


def test_a_tiny_feature_is_held_whole(path, tmp_path):
    store = fs.FeatureStore({"a": path, "b": stored(TABLE[:500, 0], tmp_path)}, SIZE // 10)
    assert shares(store, "ab")[1] == 2000
    assert hits_of(store["b"], range(500))["disk"] == 0


@pytest.mark.parametrize("how", ["delete", "close", "rebind"])
def test_a_share_that_is_given_up_goes_to_the_others(path, how):
    store = fs.FeatureStore({"a": path, "b": path}, SIZE)
    shares(store, "ab")
    if how == "delete":
        del store["b"]
    elif how == "close":
        store["b"].close()
    else:
        store["b"].update(TABLE)
    assert shares(store, "a") == [SIZE]


def test_a_feature_stays_in_the_budget_of_the_store_that_still_has_it(path):
    feature = fs.Feature(path)
    first, second = (fs.FeatureStore({"a": feature}, 10_000) for _ in range(2))
    del first["a"]
    assert shares(second, "a") == [10_000]


def test_resizing_a_store(path):
    store = fs.FeatureStore({"a": path, "b": path}, 2 * SIZE)
    assert shares(store, "ab") == [SIZE, SIZE]
    store.resize(cpu_cache=10_000)
    assert store.stats().cpu.memory_bytes <= 10_000
    assert shares(store, "ab") == [5000, 5000]


def test_the_budget_goes_where_it_saves_the_most(path):
    keys = [("node", "busy", "x"), ("node", "quiet", "x")]
    store = fs.FeatureStore(dict.fromkeys(keys, path), SIZE // 2)
    batches = [
        {"busy": random_ids(2500, 800, seed) * 3, "quiet": torch.arange(5)} for seed in range(30)
    ]
    for batch in store.prefetch(batches, lambda batch: batch):
        for kind, ids in batch.items():
            store.read("node", kind, "x", ids)
    busy, quiet = shares(store, keys)
    assert busy > 2500 * 256
    assert busy + quiet <= SIZE // 2


@pytest.mark.parametrize("ranks", [1, 4])
def test_auto_budgets_together_stay_within_a_ranks_part_of_free_memory(path, monkeypatch, ranks):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.setattr(limits, "available_memory", lambda: 1 << 33)
    with open(huge := path.with_name("huge"), "wb") as file:
        file.truncate(1 << 36)
    features = [fs.Feature(fs.RawFile(huge, torch.uint8, 4096)) for _ in range(3)]
    assert 0.25 < shares(features, [0])[0] * ranks / (1 << 33) <= 0.5
    assert 0.25 < sum(shares(features, range(3))) * ranks / (1 << 33) <= 0.5
    for feature in features:
        feature.close()


def test_auto_leaves_most_of_the_gpu_to_the_model(path, cuda):
    cuda.free_memory = SIZE
    feature = fs.Feature(path, device="cuda")
    feature.read([0])
    assert 0 < feature.stats().gpu.memory_bytes <= SIZE / 4


@pytest.mark.parametrize("seed", range(20))
def test_a_division_spends_the_total_and_no_more(seed):
    generator = np.random.default_rng(seed)
    needs = [int(need) for need in 10 ** generator.uniform(0, 9, generator.integers(1, 6))]
    costs = [
        (lambda size, need=need: (need - size) ** 2 / need) if generator.random() < 0.7 else None
        for need in needs
    ]
    total = int(sum(needs) * generator.uniform(0, 1.2))
    given = divide(total, list(map(Claim, needs, costs)))
    assert all(0 <= share <= need for share, need in zip(given, needs, strict=True))
    assert min(total, sum(needs)) - len(needs) <= sum(given) <= total


def test_a_division_sees_past_a_cliff():
    all_or_nothing = Claim(900, lambda size: 0 if size == 900 else 100)
    assert divide(1000, [all_or_nothing, Claim(1000, lambda size: 10 - size / 100)])[0] == 900
