"""Our batches in DGL's layers, and our store in GraphBolt's pipeline."""

import numpy as np
import pytest
import torch

import featstore as fs
from tests.pipeline import world

dgl = pytest.importorskip("dgl")
gb = pytest.importorskip("dgl.graphbolt")
nn = pytest.importorskip("dgl.nn")
pytestmark = pytest.mark.dgl


def through(convs, blocks, x):
    for conv, block in zip(convs, blocks, strict=True):
        x = conv(block, x)
    return x


def edges_of(block):
    """Sorted (source, destination, edge), by the graph's ids."""
    src, dst = block.edges(order="eid")
    ids = block.srcdata[dgl.NID][src], block.dstdata[dgl.NID][dst], block.edata[dgl.EID]
    return sorted(zip(*(part.tolist() for part in ids), strict=True))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.SAGEConv(4, 4, "mean"),
        lambda: nn.SAGEConv(4, 4, "pool"),
        lambda: nn.GraphConv(4, 4, norm="right", allow_zero_in_degree=True),
        lambda: nn.GINConv(torch.nn.Linear(4, 4)),
    ],
    ids=["mean", "pool", "GraphConv", "GINConv"],
)
def test_layers_and_gradients_equal_the_full_graphs_with_edge_weights(make):
    torch.manual_seed(0)
    convs, x = torch.nn.ModuleList([make(), make()]), torch.randn(50, 4)
    (src, dst), weights = torch.randint(49, (2, 120)), torch.rand(120)
    whole, seeds = dgl.graph((src, dst), num_nodes=50), torch.tensor([49, *range(10)])
    whole.edata["w"] = weights
    (batch,) = fs.DataLoader(
        fs.ItemSampler(fs.ItemSet(seeds), len(seeds))
        .sample_neighbor(fs.Graph.from_edges(src, dst, 50), [-1, -1])
        .fetch_feature(fs.FeatureStore({"x": x, ("edge", None, "w"): weights}), ["x"], ["w"])
    )

    def run(graphs, x, rows):
        for conv, graph in zip(convs, graphs, strict=True):
            x = conv(graph, x, edge_weight=graph.edata["w"])
        return x[rows], torch.autograd.grad(x[rows].sum(), convs.parameters())

    assert batch.blocks is batch.blocks
    ours = run(batch.blocks, batch.blocks[0].srcdata["x"], slice(None))
    torch.testing.assert_close(ours, run([whole, whole], x, seeds), rtol=1e-4, atol=1e-4)


def test_isolated_seeds_give_empty_blocks():
    graph = fs.Graph.from_edges([0], [1], 4)
    (batch,) = fs.ItemSampler(fs.ItemSet([2, 3]), 2).sample_neighbor(graph, [3])
    assert batch.blocks[0].num_edges() == 0
    assert nn.SAGEConv(4, 5, "mean")(batch.blocks[0], torch.ones(2, 4)).shape == (2, 5)


@pytest.mark.parametrize(
    ("indptr", "indices", "error", "message"),
    [
        ([0, 1, 3], [0, 1], ValueError, "runs from 0 to 3"),
        ([0, 5, 2], [0, 1], ValueError, "falls after node 1"),
        ([1, 1, 2], [0, 1], ValueError, "runs from 1 to 2"),
        ([0, 1], [0], ValueError, "indptr needs 2"),
        ([0, 0, 1], [3], IndexError, "comes from source 3"),
    ],
)
def test_an_unsound_layer_never_reaches_dgl(indptr, indices, error, message):
    csc = fs.CSCFormatBase(torch.tensor(indptr), torch.tensor(indices))
    with pytest.raises(error, match=message):
        fs.SampledSubgraph(csc, torch.arange(2), torch.arange(3)).to_dgl()


def test_cora_blocks_equal_dgls_own_with_full_fanouts(real_data):
    cora = real_data / "cora-ondisk"
    table = torch.from_numpy(np.load(cora / "node-feat.npy"))
    src, dst = torch.tensor(np.loadtxt(cora / "edges.csv", int, delimiter=",").T)
    whole, items = dgl.graph((src, dst)), np.load(cora / "nodeclassification" / "train-node.npy")
    convs = [nn.SAGEConv(table.size(1), 8, "mean"), nn.SAGEConv(8, 7, "mean")]
    loader = fs.DataLoader(
        fs.ItemSampler(fs.ItemSet(items), 32, shuffle=True, seed=0)
        .sample_neighbor(fs.Graph.from_edges(src, dst), [-1, -1])
        .fetch_feature(fs.FeatureStore({"feat": cora / "node-feat.npy"}, "2MiB"), ["feat"])
    )
    assert len(loader) == 5
    for batch in loader:
        sampler = dgl.dataloading.NeighborSampler([-1, -1])
        nodes, _, blocks = sampler.sample(whole, batch.seeds.long())
        assert list(map(edges_of, batch.blocks)) == list(map(edges_of, blocks))
        ours = through(convs, batch.blocks, batch.blocks[0].srcdata["feat"])
        torch.testing.assert_close(ours, through(convs, blocks, table[nodes]))


def test_typed_blocks_equal_the_full_graph_with_an_empty_relation():
    torch.manual_seed(0)
    counts = {"b": 9, "a": 20}
    edges = {
        (src, name, dst): tuple(torch.randint(counts[end], (count,)) for end in (src, dst))
        for src, name, dst, count in [("b", "y", "a", 25), ("a", "x", "b", 30), ("a", "z", "a", 0)]
    }
    x = {kind: torch.randn(count, 4) for kind, count in counts.items()}
    convs = [
        nn.HeteroGraphConv({name: nn.SAGEConv(4, 4, "mean") for name in "xyz"}) for _ in range(2)
    ]
    expected = through(convs, [dgl.heterograph(edges, counts)] * 2, x)
    graph = fs.Graph.from_edges({":".join(key): e for key, e in edges.items()}, num_nodes=counts)
    store = fs.FeatureStore(
        {("node", kind, "x"): rows for kind, rows in x.items()}
        | {("edge", "b:y:a", "src"): edges["b", "y", "a"][0]}
    )
    for batch in fs.DataLoader(
        fs.ItemSampler(fs.HeteroItemSet({"a": fs.ItemSet(20)}), 6)
        .sample_neighbor(graph, [-1, -1])
        .fetch_feature(store, {"a": ["x"], "b": ["x"]}, {"b:y:a": ["src"]})
    ):
        ours = through(convs, batch.blocks, batch.blocks[0].srcdata["x"])
        torch.testing.assert_close(ours["a"], expected["a"][batch.seeds["a"]])
        for block in batch.blocks:
            sources = block.srcnodes["b"].data[dgl.NID][block.edges(etype="y", order="eid")[0]]
            assert torch.equal(block.edges["y"].data["src"], sources)


@pytest.fixture
def store(tmp_path):
    with world.make_store(tmp_path) as store:
        yield store
        world.assert_at_rest(store)


def graphbolt_samples():
    edges = world.graph().relations[None]
    graph = gb.fused_csc_sampling_graph(
        *(torch.from_numpy(part).long() for part in (edges.indptr, edges.indices))
    )
    items = gb.ItemSet(torch.from_numpy(world.COMMUNITY), names="seeds")
    return gb.ItemSampler(items, batch_size=10, shuffle=True).sample_neighbor(graph, world.FANOUTS)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_store_in_graphbolts_pipeline(store, workers):
    pipe = graphbolt_samples().fetch_feature(store, node_feature_keys=["feat"]).copy_to("cpu")
    loader = gb.DataLoader(pipe, num_workers=workers)
    assert world.check(loader) + world.check(loader) == 80
    assert store.stats().hit_rates["cpu"] > 0.3


def test_a_feature_in_graphbolts_store(store):
    theirs = gb.BasicFeatureStore({("node", None, "feat"): store["feat"]})
    assert theirs.size("node", None, "feat") == (world.WIDTH,)
    assert world.check(gb.DataLoader(graphbolt_samples().fetch_feature(theirs, ["feat"]))) == 40


def test_prefetch_reads_ahead_of_graphbolts_loader(store):
    def fetch(batch):
        batch.node_features = {"feat": store.read("node", None, "feat", batch.input_nodes)}
        return batch

    loader = gb.DataLoader(graphbolt_samples())
    for _ in range(2):
        batches = store.prefetch(loader, ids=lambda batch: batch.input_nodes)
        assert world.check(map(fetch, batches)) == 40
    assert store.stats().disk.hits == 0
