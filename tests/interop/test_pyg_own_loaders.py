"""PyG's `NodeLoader` and `LinkLoader` on our sampler treat a feature as they treat a tensor."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import featstore as fs
from tests.pipeline import world

pytest.importorskip("torch_geometric")
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader
from torch_geometric.sampler import NegativeSampling

from featstore.interop.pyg import FeatureStore, GraphStore, NeighborLoader, NeighborSampler

WRITES, WRITTEN = ("author", "writes", "paper"), ("paper", "rev_writes", "author")
pytestmark = pytest.mark.filterwarnings("ignore:Unable to accurately infer")


def plain(edges=90):
    """The last node has no edges, so PyG could not tell the number of nodes from them."""
    ends = torch.from_numpy(np.random.default_rng(0).integers(19, size=(2, edges)))
    data = Data(x=world.rows(range(20)).bfloat16(), edge_index=ends, y=torch.arange(20))
    data.edge_attr, data.w = world.rows(range(edges), 2), torch.arange(edges)
    return data


def typed():
    data, ends = HeteroData(), plain().edge_index
    data["paper"].x, data["paper"].y = world.rows(range(20)), torch.arange(20)
    data["author"].x = -world.rows(range(25))
    data[WRITES].edge_index, data[WRITTEN].edge_index = ends, ends.flip(0)
    data[WRITES].w = torch.arange(90)
    return data


def with_features(data):
    data = copy.copy(data)
    for part in data.stores:
        for name in {"x", "edge_attr", "w"} & set(part.keys()):
            part[name] = fs.Feature(part[name])
    return data


def nodes(data, sampler, **options):
    seeds = "paper" if isinstance(data, HeteroData) else None
    return NodeLoader(data, sampler, seeds, batch_size=8, **options)


def links(data, sampler, **options):
    pairs = WRITES if isinstance(data, HeteroData) else None
    negatives = NegativeSampling("binary")
    return LinkLoader(data, sampler, pairs, neg_sampling=negatives, batch_size=32, **options)


def batches(loader):
    torch.manual_seed(0)
    return [
        [{**part.to_dict(), "num_nodes": 0} for part in batch.stores]
        for _ in range(2)
        for batch in loader
    ]


def assert_same(loader, expected):
    torch.testing.assert_close(batches(loader), batches(expected), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"disjoint": True}, {"subgraph_type": "bidirectional"}])
@pytest.mark.parametrize("make", [plain, typed, lambda: plain(edges=20)])
@pytest.mark.parametrize("load", [nodes, links])
def test_batches_equal_those_from_tensors(load, make, options):
    loaders = [
        load(data, NeighborSampler(data, [2, 2], **options))
        for data in (with_features(make()), make())
    ]
    assert_same(*loaders)


@pytest.mark.parametrize("in_worker", [False, True])
def test_with_worker_processes(in_worker):
    options = {"num_workers": 1, "filter_per_worker": in_worker}
    sampler = NeighborSampler(plain(), [2])
    assert_same(*(links(data, sampler, **options) for data in (with_features(plain()), plain())))


@pytest.mark.parametrize("make", [plain, typed])
def test_the_sampler_need_never_have_seen_the_data(make):
    sampler, data = NeighborSampler(fs.Graph.from_pyg(make()), [2]), with_features(make())
    for part in data.node_stores:
        part.is_node_attr("y" if "y" in part else "x")  # PyG remembers what it makes of them.
    assert_same(links(data, sampler), links(make(), sampler))


def test_a_feature_on_disk_may_come_later_and_stays_in_the_data(tmp_path):
    data, seen = plain(), []
    data.n_id = torch.arange(20) + 1000  # PyG keeps these, so they are not the rows to read.

    def note(batch):
        seen.append(type(batch.x))
        return batch

    loader = links(data, NeighborSampler(data, [2]), transform=note)
    np.save(tmp_path / "x.npy", world.rows(range(20)).numpy())
    with fs.Feature(tmp_path / "x.npy") as feature:
        data.x = feature
        for batch in loader:
            assert torch.equal(batch.x, world.rows(batch.n_id - 1000))
        assert data.x is feature
    assert seen == [torch.Tensor] * 3


def test_a_type_that_the_sampler_lacks_has_no_rows():
    data = typed()
    sampler = NeighborSampler(data, [2])
    data["venue"].x = fs.Feature(world.rows(range(3)))
    assert next(iter(nodes(data, sampler)))["venue"].x.shape == (0, world.WIDTH)


def test_seeds_that_pyg_has_miscounted_are_refused():
    loader = nodes(with_features(plain()), NeighborSampler(plain(), [2]))
    with pytest.raises(ValueError, match=r"set data\.num_nodes = 20"):
        next(iter(loader))


def test_a_feature_of_the_wrong_length_is_named():
    data = plain()
    data.h = fs.Feature(torch.ones(7))
    with pytest.raises(ValueError, match="h has 7 rows"):
        next(iter(links(data, NeighborSampler(data, [2]))))


def test_an_edge_feature_is_not_taken_for_the_nodes():
    data = Data(edge_index=plain().edge_index, w=fs.Feature(torch.arange(90)))
    (batch,) = NeighborLoader(data, [2], batch_size=99)
    assert batch.batch_size == 19
    assert torch.equal(batch.w, batch.e_id)


@pytest.mark.parametrize("make", [plain, lambda: with_features(plain())])
def test_our_loader_on_a_graph_that_lacks_the_last_nodes(make):
    data = make()
    sampler = NeighborSampler(fs.Graph.from_edges(*data.edge_index), [2])
    (batch,) = NeighborLoader(data, [2], [3, 4], neighbor_sampler=sampler, batch_size=2)
    assert torch.equal(batch.x, plain().x[batch.n_id])
    assert torch.equal(batch.y, batch.n_id)


def test_transposed_pairs_are_refused():
    pairs, graph = plain().edge_index.T, fs.Graph.from_pyg(plain())
    stores = FeatureStore(), GraphStore(graph)
    for data, given in [(plain(), pairs), (typed(), (WRITES, pairs)), (stores, (None, pairs))]:
        with pytest.raises(ValueError, match=r"edge_label_index must have two rows.*transpose"):
            next(iter(LinkLoader(data, NeighborSampler(data, [1]), given)))


def test_a_subclass_of_the_sampler_may_stand_in_between():
    class Wrapping(NeighborSampler):
        @property
        def edge_permutation(self):
            return super().edge_permutation

    data = with_features(plain())
    batch = next(iter(links(data, Wrapping(data, [2]))))
    assert torch.equal(batch.x, plain().x[batch.n_id])


def test_threads_may_share_a_loader():
    data, rows = with_features(plain()), plain().x
    loader = nodes(data, NeighborSampler(data, [2]))

    def is_right(_):
        return all(torch.equal(batch.x, rows[batch.n_id]) for batch in loader)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(100)))
