import pickle

import numpy as np
import pytest
import torch

import featstore as fs

nn = pytest.importorskip("torch_geometric.nn")


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.SAGEConv(4, 4),
        lambda: nn.GraphConv(4, 4),
        lambda: nn.GATConv(4, 4, add_self_loops=False),
    ],
    ids=["SAGEConv", "GraphConv", "GATConv"],
)
def test_pyg_layers_on_full_neighbourhoods_equal_the_full_graph(make):
    torch.manual_seed(0)
    convs, x, edge_index = [make(), make()], torch.randn(50, 4), torch.randint(49, (2, 120))
    expected = convs[1](convs[0](x, edge_index), edge_index)
    pipe = (
        fs.ItemSampler(fs.ItemSet([49, 3, 3, *range(20)]), 8)
        .sample_neighbor(fs.Graph.from_edges(*edge_index, 50), [-1, -1])
        .fetch_feature(fs.FeatureStore({"x": x}), ["x"])
    )
    for batch in pipe:
        hidden = batch.node_features["x"]
        for conv, layer in zip(convs, batch.sampled_subgraphs, strict=True):
            hidden, edges, size = layer.to_pyg(hidden)
            hidden = conv(hidden, edges, size=size)
        torch.testing.assert_close(hidden, expected[batch.seeds])


def test_typed_layers_equal_the_full_graph_with_an_empty_relation():
    torch.manual_seed(0)
    counts = {"a": 20, "b": 9}
    edges = {
        (src, name, dst): torch.stack([torch.randint(counts[end], (count,)) for end in (src, dst)])
        for src, name, dst, count in [("a", "x", "b", 30), ("b", "y", "a", 25), ("a", "z", "a", 0)]
    }
    x = {kind: torch.randn(count, 4) for kind, count in counts.items()}
    convs = [nn.HeteroConv({key: nn.SAGEConv(4, 4) for key in edges}) for _ in range(2)]
    expected = convs[1](convs[0](x, edges), edges)
    graph = fs.Graph.from_edges({":".join(key): e for key, e in edges.items()}, num_nodes=counts)
    store = fs.FeatureStore({("node", kind, "x"): rows for kind, rows in x.items()})
    pipe = (
        fs.ItemSampler(fs.HeteroItemSet({"a": fs.ItemSet(20)}), 6)
        .sample_neighbor(graph, [-1, -1])
        .fetch_feature(store, {"a": ["x"], "b": ["x"]})
    )
    for batch in pipe:
        hidden = {kind: batch.node_features[kind, "x"] for kind in counts}
        for conv, layer in zip(convs, batch.sampled_subgraphs, strict=True):
            pairs, edge_index, size = layer.to_pyg(hidden)
            assert pairs.keys() == edge_index.keys() == size.keys() == edges.keys()
            hidden = dict.fromkeys(counts, 0)
            for key in edges:
                hidden[key[2]] += conv.convs[key](pairs[key], edge_index[key], size=size[key])
        torch.testing.assert_close(hidden["a"], expected["a"][batch.seeds["a"]])


def test_a_layer_can_be_built_by_hand():
    csc = fs.CSCFormatBase(*(torch.tensor(ids, dtype=torch.int32) for ids in ([0, 0, 2], [2, 0])))
    (x, x_dst), edge_index, size = fs.SampledSubgraph(csc).to_pyg(torch.arange(3))
    assert (x.tolist(), x_dst.tolist(), size) == ([0, 1, 2], [0, 1], (3, 2))
    assert (edge_index.tolist(), edge_index.dtype) == ([[2, 0], [1, 1]], torch.int64)


@pytest.fixture
def batch():
    graph = fs.Graph.from_edges(*np.random.default_rng(0).integers(5000, size=(2, 50_000)))
    return next(iter(fs.ItemSampler(fs.ItemSet(4), 4).sample_neighbor(graph, [2, 2])))


def test_a_pickled_batch_has_its_edge_ids_but_not_the_graph(batch):
    pickled = pickle.dumps(batch)
    assert len(pickled) < 10_000
    assert torch.equal(pickle.loads(pickled).edge_ids(0), batch.edge_ids(0))


def test_to_moves_every_tensor(batch):
    batch.weights = {"mine": [torch.ones(2)]}
    layer = batch.to("meta").sampled_subgraphs[1]
    moved = [batch.seeds, batch.input_nodes, batch.weights["mine"][0], layer.original_edge_ids]
    moved += [layer.sampled_csc.indptr, layer.sampled_csc.indices, layer.original_row_node_ids]
    assert all(tensor.is_meta for tensor in moved)
