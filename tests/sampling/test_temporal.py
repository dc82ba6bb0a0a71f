"""Temporal sampling under GraphBolt's names, against plain Python."""

from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import featstore as fs
from featstore.sampling.types import by_type, endpoints
from tests.pipeline import world

NOW = 1_700_000_000_000_000_000  # As a float64, this is the same for 256 nanoseconds.
NAMES = "seeds", "timestamp"
BY_EDGE, BY_NODE = {"edge_timestamp_attr_name": "t"}, {"node_timestamp_attr_name": "t"}


class RandomGraph:
    """It has ties, repeated edges, edges of weight zero, and columns both short and long."""

    def __init__(self, rng, is_typed):
        self.counts = {"a": 12, "b": 3} if is_typed else {None: 12}
        kinds = ["a:x:a", "b:y:a", "a:z:b"] if is_typed else [None]
        self.edges = {
            kind: [rng.integers(self.counts[end], size=200) for end in endpoints(kind)]
            for kind in kinds
        }
        self.edges[kinds[0]][1][:80] = 0
        self.edge_times = {kind: NOW + rng.integers(30, size=200) for kind in kinds}
        self.node_times = {kind: NOW + rng.integers(30, size=n) for kind, n in self.counts.items()}
        self.weights = {kind: rng.integers(3, size=200) for kind in kinds}
        self.graph = fs.Graph.from_edges(self.edges, num_nodes=self.counts)
        self.graph.add_edge_weights("t", self.edge_times).add_edge_weights("w", self.weights)
        self.graph.add_node_attribute("t", self.node_times)

    def visible(self, kind, node, time, options):
        """By `(relation, edge id)`, the time of each edge that the node may pick."""
        found = {}
        for relation, (sources, targets) in self.edges.items():
            source_type, target_type = endpoints(relation)
            for edge in np.flatnonzero(targets == node).tolist() if target_type == kind else ():
                times = [self.edge_times[relation][edge]] * (BY_EDGE.keys() <= options.keys())
                if BY_NODE.keys() <= options.keys():
                    times.append(self.node_times[source_type][sources[edge]])
                is_weighty = not options["prob_name"] or self.weights[relation][edge]
                if is_weighty and time - (options["time_window"] or NOW) < max(times) < time:
                    found[relation, edge] = max(times)
        return found


def picks_by_node(case, layer, times):
    """What each `(type, position)` picked, and the times that the layer's sources inherit."""
    picked, inherited = {own: [] for own in times}, dict(times)
    sources, edge_ids = by_type(layer.original_row_node_ids), by_type(layer.original_edge_ids)
    for relation, csc in by_type(layer.sampled_csc).items():
        source, target = endpoints(relation)
        for row, column, edge in zip(
            *csc.edge_index().tolist(), edge_ids[relation].tolist(), strict=True
        ):
            assert sources[source][row] == case.edges[relation][0][edge]
            assert (source, row) not in inherited
            inherited[source, row] = times[target, column]
            picked[target, column].append((relation, edge))
    return picked, inherited


@pytest.mark.parametrize("seed", range(48))
def test_every_node_picks_from_just_the_past_of_its_seed(seed):
    rng = np.random.default_rng(seed)
    case, method = RandomGraph(rng, is_typed=seed % 2), ("uniform", "last", "labor")[seed % 3]
    options = {
        **(BY_EDGE, BY_NODE, BY_EDGE | BY_NODE)[rng.integers(3)],
        "prob_name": rng.choice([None, "w"]),
        "time_window": rng.choice([None, 8]),
        "replace": method != "last" and rng.random() < 0.3,
    }
    kind, fanouts = next(iter(case.counts)), [2, int(rng.choice([3, 3, -1]))]
    stamps = NOW + rng.integers(35, size=4)
    items = fs.ItemSet(([0, 0, 5, 7], stamps), NAMES)
    pipe = fs.ItemSampler(fs.HeteroItemSet({kind: items}) if kind else items, 4, seed=seed)
    if method == "labor":
        (batch,) = pipe.temporal_sample_layer_neighbor(case.graph, fanouts, **options)
    else:
        (batch,) = pipe.temporal_sample_neighbor(
            case.graph, fanouts, temporal_strategy=method, **options
        )
    times = {(kind, i): time for i, time in enumerate(stamps.tolist())}
    for layer, fanout in zip(batch.sampled_subgraphs[::-1], fanouts[::-1], strict=True):
        picked, times = picks_by_node(case, layer, times)
        for (own, i), edges in picked.items():
            node = int(by_type(layer.original_column_node_ids)[own][i])
            visible = case.visible(own, node, times[own, i], options)
            assert set(edges) <= visible.keys()
            if options["replace"] and fanout > 0:
                assert len(edges) == fanout * bool(visible)
                continue
            count = len(visible) if fanout < 0 else min(fanout, len(visible))
            assert len(edges) == len(set(edges)) == count
            if method == "last":
                assert (
                    sorted(map(visible.get, edges))[::-1] == sorted(visible.values())[::-1][:count]
                )


def star(times, **weights):
    """Node 0 has an edge from each other node, with these times."""
    graph = fs.Graph.from_edges(np.arange(len(times)) + 1, np.zeros(len(times), int))
    for name, values in {"t": times, **weights}.items():
        graph.add_edge_weights(name, torch.as_tensor(values))
    return graph


def centre_at(time, count=1, batch_size=None):
    items = fs.ItemSet((np.zeros(count, int), np.full(count, time)), NAMES)
    return fs.ItemSampler(items, batch_size or count, seed=0)


@pytest.mark.parametrize("is_labor", [False, True])
def test_every_set_of_earlier_edges_is_equally_likely(is_labor):
    graph, options = star([9, 3, 0, 4, 7, 2, 5, 1]), {**BY_EDGE, "time_window": 6}
    if is_labor:  # The nodes of one batch share their random numbers.
        pipe = centre_at(7, 600, 1).temporal_sample_layer_neighbor(graph, [2], **options)
    else:
        pipe = centre_at(7, 6000).temporal_sample_neighbor(graph, [2], **options)
    pairs = torch.cat([batch.edge_ids(0) for batch in pipe]).view(-1, 2).sort().values
    counts = Counter(map(tuple, pairs.tolist()))
    assert counts.keys() == set(combinations([1, 3, 5, 6], 2))
    assert chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize(("replace", "fanout"), [(False, 1), (True, 3)])
def test_earlier_edges_are_drawn_by_their_weights(replace, fanout):
    graph = star([9, 3, 2, 1, 0], w=[9.0, 1, 0, 2, 3])
    pipe = centre_at(5, 6000).temporal_sample_neighbor(graph, [fanout], replace, "w", **BY_EDGE)
    counts = next(iter(pipe)).edge_ids(0).bincount().numpy()
    assert counts[0] == counts[2] == 0
    assert chisquare(counts[[1, 3, 4]], np.array([1000, 2000, 3000]) * fanout).pvalue > 1e-3


@pytest.mark.parametrize(
    ("time", "window", "expected"),
    [
        (-(2**63), None, []),
        (-(2**63) + 1, 2**63 - 1, [0]),
        (2**63 - 1, None, [0, 1, 2]),
        (2**63 - 1, 2**63 - 1, [2]),
        (1, 0, []),
    ],
)
def test_times_are_exact_at_the_ends_of_int64(time, window, expected):
    graph = star([-(2**63), 0, 2**63 - 2, 2**63 - 1])
    (batch,) = centre_at(time).temporal_sample_neighbor(graph, [-1], time_window=window, **BY_EDGE)
    assert batch.edge_ids(0).tolist() == expected


@pytest.mark.parametrize("kind", [None, "b:y:a", "a:x:a"])
def test_both_ends_of_a_pair_and_of_its_negatives_have_its_time(kind):
    case = RandomGraph(np.random.default_rng(0), is_typed=bool(kind))
    stamps = [NOW + 3, NOW + 25]
    items = fs.ItemSet((torch.tensor([[1, 0], [1, 0]]), stamps), NAMES)
    pipe = fs.ItemSampler(fs.HeteroItemSet({kind: items}) if kind else items, 2, seed=0)
    pipe = pipe.sample_uniform_negative(case.graph, 2)
    (batch,) = pipe.temporal_sample_neighbor(case.graph, [-1], **BY_EDGE)
    (layer,), times = batch.sampled_subgraphs, {}
    pairs, places, origins = (
        by_type(typed)[kind].tolist()
        for typed in (batch.seeds, batch.compacted_seeds, batch.indexes)
    )
    nodes = {}
    for pair, positions, origin in zip(pairs, places, origins, strict=True):
        for end, node, i in zip(endpoints(kind), pair, positions, strict=True):
            assert by_type(layer.original_column_node_ids)[end][i] == node
            nodes[end, i], times[end, i] = node, stamps[origin]
    assert len(nodes) == 12
    options = {**BY_EDGE, "prob_name": None, "time_window": None}
    for own, edges in picks_by_node(case, layer, times)[0].items():
        assert set(edges) == case.visible(own[0], nodes[own], times[own], options).keys()


def test_a_relation_with_no_times_is_always_seen():
    edges = {"a:x:a": ([1, 2], [0, 0]), "a:y:a": ([1, 2], [0, 0])}
    graph = fs.Graph.from_edges(edges, num_nodes={"a": 3})
    graph.add_edge_weights("t", {"a:x:a": torch.tensor([5, 1])})
    pipe = fs.ItemSampler(fs.HeteroItemSet({"a": fs.ItemSet(([0], [3]), NAMES)}), 1)
    (batch,) = pipe.temporal_sample_neighbor(graph, [-1], **BY_EDGE)
    assert [ids.tolist() for ids in batch.edge_ids(0).values()] == [[1], [0, 1]]
    with pytest.raises(ValueError, match="a:y:a, which have no times"):
        pipe.temporal_sample_neighbor(graph, [1], temporal_strategy="last", **BY_EDGE)


def test_a_pipe_keeps_the_times_that_it_was_built_with():
    graph = star(times := torch.tensor([1, 5]))
    first = centre_at(3).temporal_sample_neighbor(graph, [-1], **BY_EDGE)
    times[:] = torch.tensor([5, 1])
    second = centre_at(3).temporal_sample_neighbor(graph, [-1], **BY_EDGE)
    assert [next(iter(pipe)).edge_ids(0).tolist() for pipe in (first, second)] == [[0], [1]]


def test_after_copy_to_a_gpu_the_future_stays_hidden(gpu):
    pipe = centre_at(3).copy_to(gpu).temporal_sample_neighbor(star([1, 5]), [2], **BY_EDGE)
    (batch,) = fs.DataLoader(pipe)
    assert batch.input_nodes.tolist() == [0, 1]


def test_rows_are_read_ahead_and_an_epoch_resumes(tmp_path):
    graph = world.graph()
    times = torch.arange(graph.total_num_edges) * 7 % 100
    graph = fs.Graph.from_csc(graph.csc_indptr, graph.indices).add_edge_weights("t", times)
    items = fs.ItemSet((world.COMMUNITY, 50 + world.COMMUNITY % 50), NAMES)

    def pipe():
        start = fs.ItemSampler(items, 10, shuffle=True, seed=3)
        return start.temporal_sample_neighbor(graph, world.FANOUTS, **BY_EDGE)

    expected = [batch.input_nodes.tolist() for batch in pipe()]
    with world.make_store(tmp_path) as store:
        loader = fs.DataLoader(pipe().fetch_feature(store, ["feat"]))
        for number, batch in enumerate(loader):
            assert batch.input_nodes.tolist() == expected[number]
            assert torch.equal(batch.node_features["feat"], world.rows(batch.input_nodes))
            if number == 2:
                state = loader.state_dict()
        assert store.stats().prefetched_rows > 0 == store.stats().disk.hits
        loader.load_state_dict(state)
        assert [batch.input_nodes.tolist() for batch in loader] == expected[3:]


@pytest.mark.parametrize(
    ("times", "items", "options", "error", "message"),
    [
        ([1.0], ([0], [1]), BY_EDGE, TypeError, "t must be integers"),
        ([1], ([0], [1.0]), BY_EDGE, TypeError, "timestamp must be integers"),
        ([1], ([0],), BY_EDGE, ValueError, 'named "timestamp"'),
        ([1], ([0], [1]), BY_NODE, ValueError, "no node attribute 't'"),
        ([1], ([0], [1]), {}, ValueError, "edge_timestamp_attr_name"),
        ([1], ([0], [1]), BY_EDGE | {"time_window": -1}, ValueError, "time_window"),
        ([1], ([0], [1]), BY_EDGE | {"temporal_strategy": "new"}, ValueError, "'new'"),
        ([1], ([2], [1]), BY_EDGE, IndexError, "id 2"),
    ],
)
def test_bad_input_is_named(times, items, options, error, message):
    pipe = fs.ItemSampler(fs.ItemSet(items, NAMES[: len(items)]), 1)
    with pytest.raises(error, match=message):
        list(pipe.temporal_sample_neighbor(star(times), [1], **options))
