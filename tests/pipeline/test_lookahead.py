"""What knowing the future buys, in counts of rows and requests."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.sampling.neighbor import NeighborSampler
from tests.pipeline import world
from tests.pipeline.world import (
    COMMUNITY,
    HUBS,
    NODES,
    OUTSIDERS,
    ROW_BYTES,
    TENTH,
    check,
    counting,
    fetched,
    share_cached,
)


@pytest.fixture
def samples(monkeypatch):
    """Grows by one for every batch that is sampled."""
    calls, sample = [], NeighborSampler.sample
    monkeypatch.setattr(NeighborSampler, "sample", lambda *a: calls.append(1) or sample(*a))
    return calls


def test_reads_wait_for_nothing_and_requests_are_fewer(store):
    def two_epochs(lookahead):
        store.resize()
        loader = fs.DataLoader(fetched(store), lookahead=lookahead)
        with counting(store) as spent:
            assert check(loader) + check(loader) == 80
        return spent

    plain, planned = two_epochs(0), two_epochs("auto")
    assert (plain.prefetched, planned.waited) == (0, 0)
    assert plain.cpu + plain.waited == planned.cpu
    assert planned.requests < plain.requests / 2
    assert store.stats().cpu.memory_bytes <= TENTH


@pytest.mark.parametrize(("lookahead", "is_planned"), [("auto", False), (4, True)])
def test_a_tiny_epoch_is_planned_only_once_unless_asked(store, samples, lookahead, is_planned):
    loader = fs.DataLoader(fetched(store, OUTSIDERS[:20], 5), lookahead=lookahead)
    assert check(loader) == 4 < len(samples)
    samples.clear()
    assert check(loader) == 4
    assert (len(samples) > 4) == is_planned


@pytest.mark.parametrize("lookahead", [1, 4, 1000])
@pytest.mark.parametrize("workers", [1, 4])
def test_any_window_leaves_nothing_to_wait_for(store, lookahead, workers):
    loader = fs.DataLoader(fetched(store, OUTSIDERS[:200], 5), workers, lookahead)
    assert check(loader) + check(loader) == 80
    assert store.stats().disk.hits == 0


@pytest.mark.parametrize("place", ["before the sampler", "after the sampler"])
def test_a_transform_does_not_turn_the_planning_off(store, place):
    pipe = world.sampler()
    pipe = pipe.transform(lambda batch: batch) if place == "before the sampler" else pipe
    pipe = pipe.sample_neighbor(world.graph(), world.FANOUTS).transform(lambda batch: batch)
    loader = fs.DataLoader(pipe.fetch_feature(store, ["feat"]))
    assert check(loader) + check(loader) == 80
    assert store.stats().disk.hits == 0
    check(fs.DataLoader(fetched(store, OUTSIDERS[:400], shuffle=False)))
    assert share_cached(store["feat"], COMMUNITY) > 0.9


def test_an_epoch_starts_with_its_first_rows_already_read(store):
    loader = fs.DataLoader(fetched(store, OUTSIDERS[:400], 5))
    check(loader)
    upcoming = world.sampled(OUTSIDERS[:400], 5)
    upcoming.set_epoch(1)
    first = next(iter(upcoming)).input_nodes
    upcoming.set_epoch(9)
    other = next(iter(upcoming)).input_nodes
    assert share_cached(store["feat"], first) > 0.75 > share_cached(store["feat"], other)


def test_a_table_that_fits_is_read_once_and_sampled_once(store, samples):
    store.resize("auto")
    loader = fs.DataLoader(fetched(store))
    check(loader)
    with counting(store) as spent:
        check(loader)
    assert (spent.requests, spent.waited, len(samples)) == (0, 0, 80)


def test_hot_rows_are_the_often_sampled_and_not_the_hubs(store):
    check(fs.DataLoader(fetched(store)))
    check(fs.DataLoader(fetched(store, OUTSIDERS[:200], shuffle=False)))  # Turns the ring over.
    assert share_cached(store["feat"], COMMUNITY) > 0.95
    assert share_cached(store["feat"], HUBS) < 0.4


@pytest.mark.parametrize("on_disk", [True, False])
def test_the_hottest_rows_are_on_the_gpu(tmp_path, gpu, on_disk):
    hottest, warm = COMMUNITY[:20], COMMUNITY[20:60]
    batches = [[*hottest, *warm[i % 2 :: 2], *OUTSIDERS[10 * i : 10 * i + 10]] for i in range(8)]
    path = world.write_table(tmp_path / "feat.npy")
    feature = fs.Feature(path if on_disk else np.load(path), TENTH, 30 * ROW_BYTES)
    start = world.sampler(np.concatenate(batches), 50, shuffle=False)
    list(fs.DataLoader(start.fetch_feature(fs.FeatureStore({"x": feature}), ["x"]).copy_to(gpu)))
    with counting(feature) as spent:
        assert torch.equal(feature.read(hottest, device=gpu).cpu(), world.rows(hottest))
    assert spent.gpu == len(hottest)
    assert feature.stats().disk.hits == 0
    assert feature.stats().gpu.memory_bytes <= 30 * ROW_BYTES


@pytest.mark.parametrize("shuffle", [False, True])
def test_validation_neither_profiles_nor_reads_past_its_end_nor_evicts(store, samples, shuffle):
    check(fs.DataLoader(fetched(store)))
    for seed in range(3):
        samples.clear()
        with counting(store) as spent:
            check(fs.DataLoader(fetched(store, OUTSIDERS[:150], shuffle=shuffle, seed=seed)))
        assert len(samples) == 2 * 15  # Once to plan and once for real.
        assert spent.waited < 0.05 * spent.cpu  # The ring was sized for training's few misses.
        assert spent.prefetched <= spent.cpu
    assert share_cached(store["feat"], COMMUNITY) > 0.95


def test_training_replaces_hot_rows_that_validation_chose(store):
    validation = fs.DataLoader(fetched(store, OUTSIDERS[:400], shuffle=False))
    for loader in (validation, fs.DataLoader(fetched(store)), validation):
        check(loader)
    assert share_cached(store["feat"], COMMUNITY) > 0.95


@pytest.mark.parametrize("through", ["loader", "read", "prefetch"])
def test_a_sequential_pass_makes_few_requests_and_keeps_the_hot_rows(store, through):
    check(fs.DataLoader(fetched(store)))
    chunks = torch.arange(NODES).split(500)
    with counting(store) as spent:
        if through == "loader":
            list(fs.DataLoader(fs.ItemSampler(fs.ItemSet(NODES), 500).fetch_feature(store, "feat")))
        else:
            for ids in store.prefetch(chunks, lambda ids: ids) if through == "prefetch" else chunks:
                store["feat"].read(ids)
    assert spent.requests <= 3 * len(chunks)
    assert share_cached(store["feat"], COMMUNITY) > 0.95


def test_the_budget_goes_to_the_feature_that_gains_most(tmp_path):
    paths = {kind: world.write_table(tmp_path / f"{kind}.npy") for kind in ("busy", "idle")}
    store = fs.FeatureStore({("node", kind, "feat"): p for kind, p in paths.items()}, 2 * TENTH)
    rng = np.random.default_rng(0)
    seeds = {"busy": rng.choice(OUTSIDERS[:3000], 12_000), "idle": rng.choice(COMMUNITY[:20], 400)}
    items = fs.HeteroItemSet({kind: fs.ItemSet(ids) for kind, ids in seeds.items()})
    pipe = fs.ItemSampler(items, 200, shuffle=True, seed=0)
    for batch in fs.DataLoader(pipe.fetch_feature(store, {kind: ["feat"] for kind in seeds})):
        for kind, ids in batch.seeds.items():
            assert torch.equal(batch.node_features[kind, "feat"], world.rows(ids))
    busy, idle = (store["node", kind, "feat"].stats() for kind in seeds)
    assert busy.cpu.budget_bytes > 4 * idle.cpu.budget_bytes
    assert busy.cpu.memory_bytes + idle.cpu.memory_bytes <= 2 * TENTH
    assert store.stats().hit_rates["disk"] < 0.02


def test_features_of_different_widths_are_all_read_ahead(store, tmp_path):
    store["narrow"] = world.write_table(tmp_path / "narrow.npy", 16)
    store["tiny"] = world.write_table(tmp_path / "tiny.npy", 1)
    store.resize(2 * TENTH)
    loader = fs.DataLoader(fetched(store, keys=["feat", "narrow", "tiny"]))
    for batch in itertools.chain(loader, loader):
        for values in batch.node_features.values():
            assert torch.equal(values, world.rows(batch.input_nodes, values.size(1)))
    assert store.stats().disk.hits == 0
    assert store.stats().cpu.memory_bytes <= 2 * TENTH


def loaders_of(store, lookahead="auto"):
    seeds = [COMMUNITY, OUTSIDERS[:400], HUBS[:400]]
    return [
        fs.DataLoader(fetched(store, s, shuffle=s is not seeds[2]), 0, lookahead) for s in seeds
    ]


def test_interleaved_loaders_share_a_store_and_still_gain(store):
    def waited(lookahead):
        store.resize(4 * TENTH)  # A ring with room for several batches of each.
        steps = zip(*loaders_of(store, lookahead), strict=True)
        with counting(store) as spent:
            assert check(itertools.chain.from_iterable(steps)) == 120
        return spent.waited

    assert waited("auto") < 0.5 * waited(0)


def test_validation_within_an_epoch(store):
    training, _, validation = loaders_of(store)
    for step, batch in enumerate(training):
        assert check([batch]) == 1
        if step % 15 == 0:
            assert check(validation) == 40
    assert share_cached(store["feat"], COMMUNITY) > 0.95


def test_loaders_share_a_store_from_threads_while_it_is_updated_and_resized(store):
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(check, itertools.chain(x, x, x)) for x in loaders_of(store)]
        for step in range(30):
            store["feat"].update(world.rows(COMMUNITY), COMMUNITY)
            if step % 10 == 9:
                store.resize(TENTH + 1000 * step)
        assert [run.result(60) for run in runs] == [120] * 3
