"""A hub of ten million neighbours, and tables past 32 bits, through whole pipelines."""

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.sampling.hops import HopSampler
from featstore.sampling.neighbor import Picker
from tests.support.tables import assert_same, random_table, sparse_file, stored

pytestmark = pytest.mark.slow
DEGREE = 10_000_000


@pytest.fixture(scope="module")
def star():
    """Edge `i` runs from node `i + 1` to the hub, node 0. The last edge runs back to node 1."""
    src, dst = np.append(np.arange(1, DEGREE + 1), 0), np.append(np.zeros(DEGREE, np.int64), 1)
    weights = np.ones(DEGREE + 1, np.float32)
    weights[DEGREE - 1] = 1e15
    return fs.Graph.from_edges(src, dst).add_edge_weights("last", weights)


def from_hub(count=1):
    return fs.ItemSampler(fs.ItemSet([0] * count), count, seed=0)


@pytest.mark.parametrize("fanout", [10, 100_000])
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("weights", [None, "last"])
@pytest.mark.parametrize("stage", ["sample_neighbor", "sample_layer_neighbor"])
def test_picks_from_a_hub(star, stage, weights, replace, fanout):
    (batch,) = getattr(from_hub(2), stage)(star, [fanout], replace=replace, prob_name=weights)
    csc = batch.sampled_subgraphs[0].sampled_csc
    sources = batch.input_nodes[csc.indices]
    assert csc.indptr.tolist() == [0, fanout, 2 * fanout]
    assert torch.equal(sources, batch.edge_ids(0) + 1)
    assert replace or len(sources[:fanout].unique()) == fanout
    if weights:
        assert DEGREE in sources
    else:
        assert sources.double().mean() == pytest.approx(DEGREE / 2, abs=1.5 * DEGREE / fanout**0.5)


def test_a_gpu_picks_the_same_from_a_hub(star, gpu):
    (expected,) = from_hub(2).sample_neighbor(star, [2, 10])
    (batch,) = from_hub(2).copy_to(gpu).sample_neighbor(star, [2, 10])
    assert batch.input_nodes.tolist() == expected.input_nodes.tolist()


def test_every_neighbour_of_a_hub_through_a_small_cache(star, tmp_path):
    store = fs.FeatureStore({"id": stored(torch.arange(DEGREE + 1).int(), tmp_path)}, "4MiB")
    (batch,) = fs.DataLoader(
        from_hub().sample_neighbor(star, [-1, -1]).fetch_feature(store, ["id"])
    )
    assert [len(layer.sampled_csc.indices) for layer in batch.sampled_subgraphs] == [
        DEGREE + 1,
        DEGREE,
    ]
    assert torch.equal(batch.input_nodes, torch.arange(DEGREE + 1))
    assert torch.equal(batch.node_features["id"], batch.input_nodes.int())


def test_the_sum_over_a_hub(star):
    store = fs.FeatureStore({"id": torch.arange(DEGREE + 1).double()})
    (batch,) = from_hub().sample_neighbor(star, [-1]).fetch_feature(store, ["id"], aggregate="sum")
    assert batch.aggregated_features["id"].neighbors.tolist() == [DEGREE * (DEGREE + 1) / 2]


def test_disjoint_trees_through_a_hub(star):
    hops = HopSampler(Picker(star), [1, 1_000_000], disjoint=True).sample([1, 1], key=0)
    assert all(1_000_001 <= count <= 1_000_002 for count in np.bincount(hops.trees[None]))


@pytest.mark.parametrize("cache", [0, "64KiB", "600MiB"])
@pytest.mark.parametrize(("num_rows", "width"), [(2**31 + 9, 3), (2**21 + 9, 2048)])
def test_a_loader_on_a_table_past_32_bits(tmp_path, num_rows, width, cache):
    """With the largest cache, the hot rows' index spans all the rows."""
    ids = np.concatenate([np.arange(20), num_rows - 1 - np.arange(20), [num_rows // 2]])
    rows = dict(zip(ids.tolist(), random_table((len(ids), width), torch.uint8), strict=True))
    edges = {"far:to:near": (np.tile(ids, 8), np.arange(8).repeat(len(ids)))}
    graph = fs.Graph.from_edges(edges, num_nodes={"far": num_rows, "near": 8})
    source = sparse_file(tmp_path / "huge", num_rows, rows)
    store = fs.FeatureStore({("node", "far", "x"): source}, cache)
    pipe = fs.ItemSampler(fs.HeteroItemSet({"near": fs.ItemSet(8)}), 2, shuffle=True, seed=0)
    seen = set()
    for batch in fs.DataLoader(
        pipe.sample_neighbor(graph, [30]).fetch_feature(store, {"far": ["x"]})
    ):
        far = batch.input_nodes["far"].tolist()
        assert_same(batch.node_features["far", "x"], torch.stack([rows[row] for row in far]))
        seen.update(far)
    assert seen == set(rows)


def test_memory_past_32_bits_is_gathered_summed_and_updated_in_place(device):
    table = torch.from_numpy(np.zeros((2**22 + 9, 512), np.float16))  # Untouched pages are free.
    ids, values = [len(table) - 1, 3, 2**21 + 1], torch.arange(3 * 512).half().view(3, 512)
    feature = fs.Feature(table, 0, 0, device)
    feature.update(values, ids)
    assert_same(table[ids], values)
    assert_same(feature.read(ids), values)
    own, neighbors = feature.aggregate(ids, [0, 2], [0, 2], "sum")
    assert_same(own, values[:1].float())
    assert_same(neighbors, values[[0, 2]].float().sum(0, keepdim=True))
