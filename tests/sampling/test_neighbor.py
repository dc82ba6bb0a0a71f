"""The structure of samples, against the edge lists that the graphs were built from."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import featstore as fs
from featstore.sampling import scratch

COUNTS = {"a": 7, "b": 5}
RELATIONS = ["a:x:a", "b:y:a", "a:z:b"]


def sample(graph, seeds, fanouts, replace=False, seed=0):
    items = (
        fs.HeteroItemSet({kind: fs.ItemSet(ids) for kind, ids in seeds.items()})
        if isinstance(seeds, dict)
        else fs.ItemSet(seeds)
    )
    sampler = fs.ItemSampler(items, len(items), seed=seed)
    (batch,) = sampler.sample_neighbor(graph, fanouts, replace)
    return batch


def expected_picks(degree, fanout, replace):
    if fanout < 0:
        return degree
    return fanout * bool(degree) if replace else min(degree, fanout)


def checked_picks(csc, edge_ids, sources, targets, edges, replace):
    """Checks that each pick is a real edge. Returns the picks and the degree of each target."""
    src, dst = edges
    local_sources, local_targets = csc.edge_index()
    assert len(csc.indptr) == len(targets) + 1
    assert sources[local_sources].tolist() == src[edge_ids.numpy()].tolist()
    assert targets[local_targets].tolist() == dst[edge_ids.numpy()].tolist()
    if not replace:
        pairs = list(zip(local_targets.tolist(), edge_ids.tolist(), strict=True))
        assert len(set(pairs)) == len(pairs)
    return np.array([csc.indptr.diff().tolist(), [(dst == node).sum() for node in targets.numpy()]])


def edge_lists(sources, targets):
    pairs = st.tuples(st.integers(0, sources - 1), st.integers(0, targets - 1))
    return st.lists(pairs, max_size=40).map(lambda p: np.array(p, np.int64).reshape(-1, 2).T)


FANOUT = st.integers(-1, 4)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    edges=edge_lists(12, 12),
    seeds=st.lists(st.integers(0, 11), min_size=1, max_size=8),
    fanouts=st.lists(FANOUT, min_size=1, max_size=3),
    replace=st.booleans(),
)
def test_layers_hold_real_edges_and_number_nodes_by_first_use(edges, seeds, fanouts, replace):
    batch = sample(fs.Graph.from_edges(*edges, 12), seeds, fanouts, replace)
    nodes = seeds
    for layer, fanout in zip(batch.sampled_subgraphs[::-1], fanouts[::-1], strict=True):
        sources, targets = layer.original_row_node_ids, layer.original_column_node_ids
        assert targets.tolist() == nodes
        ids = layer.original_edge_ids
        picks, degrees = checked_picks(layer.sampled_csc, ids, sources, targets, edges, replace)
        assert picks.tolist() == [expected_picks(degree, fanout, replace) for degree in degrees]
        nodes = nodes + [n for n in dict.fromkeys(edges[0][ids.numpy()]) if n not in nodes]
        assert sources.tolist() == nodes
    assert batch.input_nodes.tolist() == batch.node_ids().tolist() == nodes
    assert batch.seeds.tolist() == seeds


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    edges=st.fixed_dictionaries({r: edge_lists(COUNTS[r[0]], COUNTS[r[-1]]) for r in RELATIONS}),
    seeds=st.dictionaries(
        st.sampled_from("ab"), st.lists(st.integers(0, 4), min_size=1, max_size=4), min_size=1
    ),
    fanouts=st.lists(
        FANOUT | st.lists(FANOUT, min_size=3, max_size=3).map(torch.tensor), min_size=1, max_size=2
    ),
    replace=st.booleans(),
)
def test_typed_fanouts_are_totals_or_per_relation(edges, seeds, fanouts, replace):
    graph = fs.Graph.from_edges({kind: edges[kind] for kind in RELATIONS}, num_nodes=COUNTS)
    batch = sample(graph, seeds, fanouts, replace)
    nodes = {kind: seeds.get(kind, []) for kind in COUNTS}
    for layer, fanout in zip(batch.sampled_subgraphs[::-1], fanouts[::-1], strict=True):
        sources, targets = layer.original_row_node_ids, layer.original_column_node_ids
        assert {kind: ids.tolist() for kind, ids in targets.items()} == nodes
        counts = []
        for kind in RELATIONS:
            csc, ids = layer.sampled_csc[kind], layer.original_edge_ids[kind]
            ends = sources[kind[0]], targets[kind[-1]]
            counts.append(checked_picks(csc, ids, *ends, edges[kind], replace))
            reached = dict.fromkeys(edges[kind][0][ids.numpy()])
            nodes[kind[0]] = nodes[kind[0]] + [n for n in reached if n not in nodes[kind[0]]]
        assert {kind: ids.tolist() for kind, ids in sources.items()} == nodes
        draws = (
            [(counts[0] + counts[1], fanout), (counts[2], fanout)]
            if isinstance(fanout, int)
            else zip(counts, fanout.tolist(), strict=True)
        )
        for (picks, degrees), most in draws:
            assert picks.tolist() == [expected_picks(degree, most, replace) for degree in degrees]


@pytest.mark.parametrize(("seeds", "fanout"), [([2, 2, 3], 5), ([0, 1], 0)])
def test_isolated_seeds_and_a_fanout_of_zero_give_empty_layers(seeds, fanout):
    batch = sample(fs.Graph.from_edges([0, 1], [1, 0], 4), seeds, [fanout, fanout])
    assert batch.input_nodes.tolist() == seeds
    for layer in batch.sampled_subgraphs:
        assert layer.sampled_csc.indptr.tolist() == [0] * (len(seeds) + 1)
        assert layer.sampled_csc.edge_index().shape == (2, 0)
        assert layer.original_edge_ids.shape == (0,)


def large_graph():
    return fs.Graph.from_edges(*np.random.default_rng(0).integers(20_000, size=(2, 200_000)))


def nodes_of(graph, seed):
    return sample(graph, np.arange(seed, seed + 500), [6, 6], seed=seed).input_nodes.tolist()


def test_a_sample_depends_on_neither_earlier_batches_nor_other_threads():
    alone = [nodes_of(large_graph(), seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = pool.map(nodes_of, itertools.repeat(large_graph()), [*range(4)] * 5)
        assert list(together) == alone * 5


def test_the_numbering_survives_wrapping_around_and_an_oversized_batch(monkeypatch):
    graph = large_graph()
    expected = nodes_of(graph, 0)
    monkeypatch.setattr(scratch, "MOST_NODES_PER_BATCH", 30_000)
    with pytest.raises(ValueError, match="at most 30,000 nodes"):
        sample(graph, np.arange(5000), [-1, -1])
    assert all(nodes_of(graph, 0) == expected for _ in range(8))


@pytest.mark.parametrize(
    ("seeds", "fanouts", "error", "message"),
    [
        ([0, 3], [1], IndexError, "id 3 at position 1 .* the graph has 3 nodes"),
        ([-1], [1], IndexError, "id -1"),
        ([0.5], [1], TypeError, "seeds must be integers"),
        ({"a": [0]}, [1], ValueError, "node type is 'a'"),
        ([0], [], ValueError, "fanouts"),
        ([0], [-2], ValueError, "-2"),
        ([0], [2**31], ValueError, "fanout"),
        ([0], [1.5], TypeError, "fanouts must be integers"),
        ([0], [[1, 2]], ValueError, "1 relations"),
    ],
)
def test_bad_seeds_and_fanouts_are_named(seeds, fanouts, error, message):
    with pytest.raises(error, match=message):
        sample(fs.Graph.from_edges([0, 1], [1, 2]), seeds, fanouts)
