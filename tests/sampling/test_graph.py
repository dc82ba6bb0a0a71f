import pickle

import numpy as np
import pytest
import torch

import featstore as fs

SRC, DST = [3, 0, 2, 2, 1, 0, 2], [1, 2, 2, 0, 2, 2, 1]  # Unsorted, with a loop and a repeat.
EDGES = sorted(zip(SRC, DST, range(len(SRC)), strict=True))
INDPTR, INDICES, EDGE_IDS = [0, 1, 3, 7, 7, 7], [2, 3, 2, 0, 2, 1, 0], [3, 0, 6, 1, 2, 4, 5]

FORMS = {
    "list": list,
    "tensor": torch.tensor,
    "int32 tensor": lambda ids: torch.tensor(ids, dtype=torch.int32),
    "uint64": lambda ids: np.array(ids, np.uint64),
    "big-endian": lambda ids: np.array(ids, ">i8"),
    "strided": lambda ids: torch.tensor([ids, ids]).T.contiguous()[:, 0],
}


def whole_layer(graph):
    counts = graph.num_nodes
    items = (
        fs.HeteroItemSet({kind: fs.ItemSet(count) for kind, count in counts.items()})
        if isinstance(counts, dict)
        else fs.ItemSet(counts)
    )
    (batch,) = fs.ItemSampler(items, len(items)).sample_neighbor(graph, [-1])
    return batch.sampled_subgraphs[0]


def edges_of(graph, kind=None):
    """Sorted (source, destination, id). With every node a seed, local ids are the graph's."""
    layer = whole_layer(graph)
    csc, ids = layer.sampled_csc, layer.original_edge_ids
    csc, ids = (csc[kind], ids[kind]) if kind else (csc, ids)
    return sorted(zip(*csc.edge_index().tolist(), ids.tolist(), strict=True))


def mapped(path, values, dtype):
    np.save(path, np.array(values, dtype))
    return np.load(path, mmap_mode="r")


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_both_constructors_keep_every_edge_and_its_id(form):
    for graph in (
        fs.Graph.from_edges(form(SRC), form(DST), 5),
        fs.Graph.from_csc(form(INDPTR), form(INDICES), form(EDGE_IDS)),
    ):
        assert edges_of(graph) == EDGES
        assert (graph.num_nodes, graph.num_edges) == (5, 7)
        assert (graph.total_num_nodes, graph.total_num_edges) == (5, 7)
        assert graph.node_type_to_id is graph.edge_type_to_id is None


def test_edge_ids_default_to_positions_and_may_be_large():
    assert whole_layer(fs.Graph.from_csc(INDPTR, INDICES)).original_edge_ids.tolist() == [*range(7)]
    large = [2**31 + i for i in EDGE_IDS]
    graph = fs.Graph.from_csc(INDPTR, INDICES, large)
    assert whole_layer(graph).original_edge_ids.tolist() == large


def test_undirected_adds_reverses_under_the_same_id_but_not_for_loops():
    reverses = [(dst, src, i) for src, dst, i in EDGES if src != dst]
    assert edges_of(fs.Graph.from_edges(SRC, DST, undirected=True)) == sorted(EDGES + reverses)


@pytest.mark.parametrize(("src", "dst", "count"), [(SRC, DST, 4), ([], [], 0), ([0], [6], 7)])
def test_the_number_of_nodes_defaults_to_the_largest_id(src, dst, count):
    assert fs.Graph.from_edges(src, dst).num_nodes == count


def test_later_edits_to_the_arrays_do_not_reach_the_graph():
    arrays = [np.array(values, np.int32) for values in (INDPTR, INDICES, EDGE_IDS)]
    graph = fs.Graph.from_csc(*arrays)
    for array in arrays:
        array[:] = 10**9
    assert edges_of(graph) == edges_of(pickle.loads(pickle.dumps(graph))) == EDGES


def test_typed_graphs_number_each_type_from_zero():
    counts = {"user": 2, "item": 3, "tag": 1}
    for graph in (
        fs.Graph.from_edges(
            {"user:buys:item": ([1, 0, 1], [2, 2, 0]), "item:has:tag": ([], [])}, num_nodes=counts
        ),
        fs.Graph.from_csc(
            {"user:buys:item": ([0, 1, 1, 3], [1, 1, 0], [2, 0, 1]), "item:has:tag": ([0, 0], [])},
            num_nodes=counts,
        ),
    ):
        assert edges_of(graph, "user:buys:item") == [(0, 2, 1), (1, 0, 2), (1, 2, 0)]
        assert edges_of(graph, "item:has:tag") == []
        assert graph.num_edges == {"user:buys:item": 3, "item:has:tag": 0}
        assert graph.node_type_to_id == {"user": 0, "item": 1, "tag": 2}
        assert graph.edge_type_to_id == {"user:buys:item": 0, "item:has:tag": 1}
        assert (graph.num_nodes, graph.total_num_nodes) == (counts, 6)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32])
def test_a_mapped_topology_stays_on_disk(tmp_path, dtype):
    arrays = [
        mapped(tmp_path / f"{i}.npy", values, dtype)
        for i, values in enumerate((INDPTR, INDICES, EDGE_IDS))
    ]
    graph = fs.Graph.from_csc(*arrays)
    assert edges_of(graph) == EDGES
    assert np.shares_memory(graph.relations[None].indices, arrays[1])
    assert np.shares_memory(graph.relations[None].edge_ids, arrays[2])


def test_a_mapped_topology_pickles_by_path(tmp_path):
    indices = mapped(tmp_path / "indices.npy", np.arange(100_002) % 3, np.int32)[2:]
    graph = fs.Graph.from_csc([0, 2, 5, 100_000], indices)
    pickled = pickle.dumps(graph)
    assert len(pickled) < 10_000
    assert edges_of(pickle.loads(pickled)) == edges_of(graph)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([0, 1], [1, 2], 2), ValueError, r"edge 1 \(1 -> 2\) names node 2"),
        (([0, -1], [1, 0], 2), ValueError, r"edge 1 \(-1 -> 0\) names node -1"),
        (([0, 1], [1]), ValueError, "src has 2 entries, but dst has 1"),
        (([0.0], [1.0]), TypeError, "src must be integers"),
        (([[0, 1], [1, 0]],), ValueError, "one dimension"),
        (([0], [0], -1), ValueError, "num_nodes"),
        (({"a:r:b": ([0], [0])}, None, {"a": 1}), ValueError, "number of b nodes"),
        (({"a-b": ([0], [0])}, None, {"a": 1}), ValueError, "src:rel:dst"),
        (({"a:r:b": ([1], [1])}, None, {"a": 1, "b": 2}), ValueError, "names node 1"),
        (({"a:r:b": ([0], [0])}, None, {"a": 1, "b": 1}, True), ValueError, "undirected"),
    ],
)
def test_bad_edges_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        fs.Graph.from_edges(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1, 2], [0, 2]), r"edge 1 \(2 -> 1\) names node 2"),
        (([0, 1, 2], np.array([-1, 0], np.int32)), "names node -1"),
        (([1, 1, 2], [0, 0]), "must rise from 0 to 2, .* runs from 1 to 2"),
        (([0, 1, 3], [0, 0]), "must rise from 0 to 2, .* runs from 0 to 3"),
        (([0, 2, 1, 2], [0, 0]), "falls after node 1"),
        (([], []), "indptr needs"),
        (([0, 1], [0], None, 5), "indptr needs 5"),
        (([0, 1], [0], [0, 1]), "1 edges, but 2 edge_ids"),
    ],
)
def test_bad_columns_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        fs.Graph.from_csc(*arguments)


@pytest.mark.slow
def test_an_edge_list_past_32_bits(tmp_path):
    count = 2**31 + 3
    indices = np.lib.format.open_memmap(tmp_path / "indices.npy", "w+", np.int8, (count,))
    indices[-3:] = [2, 0, 1]
    graph = fs.Graph.from_csc([0, 2**31, count, count], indices)
    (batch,) = fs.ItemSampler(fs.ItemSet([1]), 1).sample_neighbor(graph, [3])
    assert batch.input_nodes.tolist() == [1, 2, 0]
    assert batch.edge_ids(0).tolist() == [*range(2**31, count)]


def test_a_typed_graphs_edge_ids_are_never_dropped():
    with pytest.raises(TypeError, match="edge_ids go in its dict"):
        fs.Graph.from_csc({"a:r:a": ([0, 1], [0])}, edge_ids={"a:r:a": [7]}, num_nodes={"a": 1})
