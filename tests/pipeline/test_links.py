from functools import partial

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import featstore as fs
from tests.pipeline import world

BUYS, BOUGHT = "user:buys:item", "item:bought:user"


def edges_of(layer):
    sources, targets = layer.sampled_csc.edge_index()
    ends = layer.original_row_node_ids[sources], layer.original_column_node_ids[targets]
    return list(zip(*(x.tolist() for x in (*ends, layer.original_edge_ids)), strict=True))


def shop():
    pairs = torch.tensor([[0, 5], [0, 6], [1, 5], [2, 40]])
    edges = {BUYS: tuple(pairs.T), BOUGHT: tuple(pairs.flip(1).T)}
    graph = fs.Graph.from_edges(edges, num_nodes={"user": 3, "item": 50})
    return graph, fs.ItemSampler(fs.HeteroItemSet({BUYS: fs.ItemSet(pairs[:2])}), 2, seed=0)


def test_negatives_keep_their_source_and_are_uniform(run):
    graph, pairs = fs.Graph.from_edges([0], [19]), torch.tensor([[3, 4], [5, 6]], dtype=torch.int32)
    loader = run(fs.ItemSampler(fs.ItemSet(pairs), 2, seed=0).sample_uniform_negative(graph, 2000))
    (batch,), (later,) = loader, loader
    assert batch.seeds[:2].tolist() == pairs.tolist()
    assert batch.indexes.tolist() == [0, 1] + [0] * 2000 + [1] * 2000
    assert torch.equal(batch.labels, (torch.arange(4002) < 2).float())
    assert batch.seeds[:, 0].tolist() == pairs[batch.indexes, 0].tolist()
    assert chisquare(batch.seeds[2:, 1].bincount(minlength=20)).pvalue > 1e-3
    assert not torch.equal(batch.seeds, later.seeds)


@pytest.mark.parametrize("width", [2, 3])
def test_compacted_seeds_point_into_the_last_layers_destinations(run, width):
    rows = torch.from_numpy(np.random.default_rng(0).integers(30, size=(40, width)))
    for batch in run(fs.ItemSampler(fs.ItemSet(rows), 16).sample_neighbor(world.graph(), [2, 2])):
        nodes = batch.sampled_subgraphs[-1].original_column_node_ids
        assert nodes.tolist() == list(dict.fromkeys(batch.seeds.flatten().tolist()))
        assert torch.equal(nodes[batch.compacted_seeds], batch.seeds)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("form", ["stage", "function", "after the fetch"])
def test_exactly_the_seed_edges_are_excluded(run, reverse, form):
    src, dst = np.random.default_rng(0).integers(25, size=(2, 400))  # With repeated edges.
    graph = fs.Graph.from_edges(src, dst)
    store = fs.FeatureStore({("edge", None, "id"): torch.arange(400)})

    def sampled():
        items = fs.ItemSet(np.stack([src, dst], 1)[:60])
        return fs.ItemSampler(items, 20, seed=0).sample_neighbor(graph, [6, 9])

    def fetch(pipe):
        return pipe.fetch_feature(store, edge_feature_keys=["id"])

    function = partial(fs.exclude_seed_edges, include_reverse_edges=reverse)
    pipe = {
        "stage": fetch(sampled().exclude_seed_edges(reverse)),
        "function": fetch(sampled().transform(function)),
        "after the fetch": fetch(sampled()).exclude_seed_edges(reverse),
    }[form]
    for batch, whole in zip(run(pipe), sampled(), strict=True):
        banned = {tuple(pair) for pair in batch.seeds.tolist()}
        banned |= {pair[::-1] for pair in banned if reverse}
        for i, layer in enumerate(batch.sampled_subgraphs):
            before = edges_of(whole.sampled_subgraphs[i])
            assert edges_of(layer) == [edge for edge in before if edge[:2] not in banned] != before
            assert torch.equal(batch.edge_features[i]["id"], layer.original_edge_ids)


def test_typed_pairs_get_negatives_and_lose_their_reverses(run):
    graph, start = shop()
    (batch,) = run(
        start.sample_uniform_negative(graph, 3)
        .sample_neighbor(graph, [-1])
        .exclude_seed_edges(True, {BUYS: BOUGHT})
    )
    seeds, compacted = batch.seeds[BUYS], batch.compacted_seeds[BUYS]
    assert seeds[2:, 1].max() > 2
    assert torch.equal(batch.input_nodes["user"][compacted[:, 0]], seeds[:, 0])
    assert torch.equal(batch.input_nodes["item"][compacted[:, 1]], seeds[:, 1])
    assert set(batch.edge_ids(0)[BUYS].tolist()) - {3} == {2}
    assert batch.edge_ids(0)[BOUGHT].tolist() == []


@pytest.mark.parametrize("how", ["sample_neighbor", "sample_layer_neighbor"])
@pytest.mark.parametrize("transformed", [False, True])
def test_the_lookahead_foresees_negatives(store, how, transformed):
    def pipe():
        start = fs.ItemSampler(fs.ItemSet(world.COMMUNITY.reshape(-1, 2)), 4, shuffle=True, seed=0)
        start = start.sample_uniform_negative(world.graph(), 1)
        start = start.transform(lambda batch: batch) if transformed else start
        sampled = getattr(start, how)(world.graph(), world.FANOUTS)
        return sampled.exclude_seed_edges().fetch_feature(store, ["feat"])

    batches = list(fs.DataLoader(pipe()))
    assert world.check(batches) == 50
    assert store.stats().prefetched_rows > 1000
    assert store.miss_rate < 0.02
    assert list(map(world.contents, batches)) == list(map(world.contents, pipe()))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda g, p: p.sample_uniform_negative(g, 0), ValueError, "negative_ratio"),
        (lambda g, p: world.sampler().sample_uniform_negative(g, 1), ValueError, "must be pairs"),
        (lambda g, p: world.sampled().exclude_seed_edges(), ValueError, "must be pairs"),
        (lambda g, p: p.exclude_seed_edges(), ValueError, "after sample_neighbor"),
        (lambda g, p: world.sampled().sample_uniform_negative(g, 1), ValueError, "come before"),
        (
            lambda g, p: world.sampler([[0, -4]]).sample_neighbor(world.graph(), [1]),
            IndexError,
            "id -4",
        ),
    ],
)
def test_misuse_is_named(make, error, message):
    with pytest.raises(error, match=message):
        list(make(*shop()))


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        (None, "need a reverse_etypes_mapping"),
        ({}, "need a reverse_etypes_mapping"),
        ({BUYS: "item:bougt:user"}, "names 'item:bougt:user'"),
        ({"user:buy:item": BOUGHT}, "names 'user:buy:item'"),
        ({BOUGHT: BUYS}, f"add '{BUYS}': '{BOUGHT}'"),
        ({BUYS: BUYS}, "cannot be the reverse"),
    ],
)
def test_a_mapping_that_would_exclude_no_reverses_is_refused(mapping, message):
    graph, start = shop()
    with pytest.raises(ValueError, match=message):
        list(start.sample_neighbor(graph, [1]).exclude_seed_edges(True, mapping))
