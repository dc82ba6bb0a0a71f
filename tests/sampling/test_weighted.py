"""Weights, masks and LABOR: what is always true of a sample, and how samples are distributed."""

import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import featstore as fs
from featstore_kernels.sample import race

SAMPLERS = ["sample_neighbor", "sample_layer_neighbor"]
STARS = 20_000


def sample(graph, seeds, fanouts, how="sample_neighbor", seed=0, **options):
    items = fs.ItemSet(seeds)
    items = items if None in graph.node_counts else fs.HeteroItemSet({"n": items})
    pipe = getattr(fs.ItemSampler(items, len(items), seed=seed), how)(graph, fanouts, **options)
    return next(iter(pipe))


def stars(weights):
    """Every centre has leaves of its own, so that even LABOR's draws are independent."""
    count = len(weights) * STARS
    graph = fs.Graph.from_edges(STARS + np.arange(count), np.arange(count) // len(weights))
    return graph.add_edge_weights("w", np.tile(weights, STARS))


def random_graph():
    rng = np.random.default_rng(0)
    src, dst = rng.integers(300, size=6000), (299 * rng.random(6000) ** 3).astype(int)
    weights = rng.random(6000) * (rng.random(6000) < 0.7)
    graph = fs.Graph.from_edges(src, dst, 300)
    graph.add_edge_weights("w", weights).add_edge_weights("mask", torch.tensor(weights > 0))
    return graph, src, dst, weights


def assert_fits(outcomes, chances):
    counts = Counter(outcomes)
    assert counts.keys() <= chances.keys()
    expected = np.array(list(chances.values())) * counts.total()
    assert chisquare([counts[outcome] for outcome in chances], expected).pvalue > 1e-3


def pair_chances(weights):
    """Of each set of two, drawn by weight one after the other."""
    p = np.array(weights) / sum(weights)
    return {
        (a, b): p[a] * p[b] * (1 / (1 - p[a]) + 1 / (1 - p[b]))
        for a, b in itertools.combinations(np.flatnonzero(p), 2)
    }


def picked_leaves(batch, degree):
    return (batch.edge_ids(0) % degree).view(STARS, -1).numpy()


@pytest.mark.parametrize("how", SAMPLERS)
@pytest.mark.parametrize("name", [None, "w", "mask"])
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("fanout", [-1, 0, 1, 7, 100])
def test_each_node_gets_its_fanout_of_real_edges_that_have_weight(how, name, replace, fanout):
    graph, src, dst, weights = random_graph()
    allowed = weights > 0 if name else np.ones(len(src), bool)
    batch = sample(graph, np.arange(300), [fanout], how, replace=replace, prob_name=name)
    layer, ids = batch.sampled_subgraphs[0], batch.edge_ids(0).numpy()
    sources, targets = layer.sampled_csc.edge_index()
    assert np.array_equal(layer.original_row_node_ids[sources], src[ids])
    assert np.array_equal(targets, dst[ids])
    assert allowed[ids].all()
    expected = np.bincount(dst[allowed], minlength=300)
    if fanout >= 0:
        expected = fanout * (expected > 0) if replace else np.minimum(expected, fanout)
    assert np.array_equal(layer.sampled_csc.indptr.diff(), expected)
    assert (replace and fanout >= 0) or len(set(ids)) == len(ids)


@pytest.mark.parametrize(
    ("how", "weights"),
    [
        ("sample_neighbor", [1.0, 0, 2, 5, 0.5, 3]),
        ("sample_neighbor", [1e-30, 2e-30, 5e-30]),
        ("sample_neighbor", [True, False, True, True, True]),
        ("sample_layer_neighbor", [True, False, True, True, True, True]),
    ],
)
def test_sets_are_distributed_as_successive_draws(how, weights):
    batch = sample(stars(weights), np.arange(STARS), [2], how, prob_name="w")
    assert_fits(map(tuple, np.sort(picked_leaves(batch, len(weights)))), pair_chances(weights))


@pytest.mark.parametrize("how", SAMPLERS)
def test_draws_with_replacement_are_independent_and_by_weight(how):
    p = np.array([1.0, 2, 5]) / 8
    batch = sample(stars(p), np.arange(STARS), [3], how, replace=True, prob_name="w")
    chances = {draw: p[list(draw)].prod() for draw in itertools.product(range(3), repeat=3)}
    assert_fits(map(tuple, picked_leaves(batch, 3)), chances)


def test_weighted_labor_takes_the_least_uniform_number_over_weight():
    batch = sample(stars([1.0, 4]), np.arange(STARS), [1], SAMPLERS[1], prob_name="w")
    assert_fits(picked_leaves(batch, 2)[:, 0], {0: 1 / 8, 1: 7 / 8})


@pytest.mark.parametrize(("how", "heavy"), [(SAMPLERS[0], [2.0, 5]), (SAMPLERS[1], [1.0, 1])])
def test_a_total_fanout_weighs_relations_against_each_other(how, heavy):
    edges = np.arange(2 * STARS), np.arange(2 * STARS) // 2
    counts = {"n": STARS, "a": 2 * STARS, "b": 2 * STARS}
    graph = fs.Graph.from_edges({"a:x:n": edges, "b:y:n": edges}, num_nodes=counts)
    graph.add_edge_weights("w", {"b:y:n": np.tile(heavy, STARS)})
    ids = sample(graph, np.arange(STARS), [2], how, prob_name="w").edge_ids(0)
    leaves = torch.cat([own // 2 * 4 + own % 2 + 2 * i for i, own in enumerate(ids.values())])
    assert_fits(
        map(tuple, (leaves.sort()[0] % 4).view(-1, 2).numpy()), pair_chances([1, 1, *heavy])
    )


def test_labor_shares_sources_and_with_layer_dependency_across_layers_too():
    graph = fs.Graph.from_edges(*np.indices((200, 200)).reshape(2, -1))

    def sources(how, **options):
        layers = sample(graph, np.arange(50), [5, 5], how, **options).sampled_subgraphs
        return [set(x.original_row_node_ids[x.sampled_csc.indices].tolist()) for x in layers]

    assert len(sources(SAMPLERS[0])[1]) > 100
    outer, inner = sources(SAMPLERS[1])
    assert len(outer) == len(inner) == 5
    assert outer != inner
    outer, inner = sources(SAMPLERS[1], layer_dependency=True)
    assert outer == inner != sources(SAMPLERS[1], layer_dependency=True, seed=1)[0]


@pytest.mark.parametrize("how", SAMPLERS)
def test_samples_depend_on_neither_the_chunks_nor_pickling(how, monkeypatch):
    graph, seeds = random_graph()[0], np.arange(300)
    expected = sample(graph, seeds, [3], how, prob_name="w").edge_ids(0)
    monkeypatch.setattr(race, "_CANDIDATES_AT_ONCE", 50)
    again = sample(pickle.loads(pickle.dumps(graph)), seeds, [3], how, prob_name="w")
    assert torch.equal(again.edge_ids(0), expected)


def test_without_deduplication_each_edge_has_its_own_source():
    graph = fs.Graph.from_edges([1, 1, 0], [0, 2, 1])
    batch = sample(graph, [0, 2], [-1, -1], deduplicate=False)
    assert batch.input_nodes.tolist() == [0, 2, 1, 1, 1, 1, 0, 0]
    assert batch.sampled_subgraphs[0].sampled_csc.indices.tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("values", "name", "message"),
    [
        ([1.0, -1], "w", "entry 1 is -1"),
        ([np.nan, 1], "w", "entry 0 is nan"),
        ([1, np.inf], "w", "finite"),
        ([1.0], "w", "w has 1 entries"),
        (np.ones((2, 2)), "w", "one number per edge"),
        ({"a:b:c": [1, 1]}, "w", "edge type 'a:b:c'"),
        ([1, 1], "v", r"no edge weights 'v'; the graph has \['w'\]"),
    ],
)
def test_bad_weights_are_named(values, name, message):
    graph = fs.Graph.from_edges([0, 1], [1, 2])
    with pytest.raises((ValueError, IndexError), match=message):
        sample(graph.add_edge_weights("w", values), [1], [1], prob_name=name)


@pytest.mark.parametrize("form", [torch.tensor, np.array, lambda w: fs.Feature(torch.tensor(w))])
def test_a_new_pipe_has_weights_that_were_changed_in_place(form):
    weights = form([1.0, 0.0])
    graph = fs.Graph.from_edges([1, 2], [0, 0]).add_edge_weights("w", weights)
    assert sample(graph, [0], [1], prob_name="w").edge_ids(0).tolist() == [0]
    if isinstance(weights, fs.Feature):
        weights.update(torch.tensor([0.0, 1.0]), [0, 1])
    else:
        weights[0], weights[1] = 0, 1
    assert sample(graph, [0], [1], prob_name="w").edge_ids(0).tolist() == [1]
