"""What PyG's own code, and scripts that were written for it, expect of a loader."""

import copy
import pickle
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, SubsetRandomSampler

import featstore as fs
from tests.pipeline import world

pytest.importorskip("torch_geometric")
from torch_geometric import data as pyg
from torch_geometric.loader import ImbalancedSampler, NodeLoader
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import subgraph

from featstore.interop.pyg import (
    FeatureStore,
    GraphStore,
    LinkNeighborLoader,
    NeighborLoader,
    NeighborSampler,
)

EDGES = torch.from_numpy(np.random.default_rng(0).integers(29, size=(2, 120)))
WRITES = ("author", "writes", "paper")


@pytest.fixture
def data():
    x = torch.from_numpy(np.random.default_rng(0).random((30, 4), np.float32))
    return pyg.Data(x=x, edge_index=EDGES, y=torch.arange(30))


def seeds_of(loader):
    return [batch.n_id[: batch.batch_size].tolist() for batch in loader]


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("form", ["tensor", "feature", "stores"])
def test_a_models_inference_equals_its_forward(data, form, cache):
    model = GraphSAGE(4, 8, num_layers=2).eval()
    expected = model(data.x, data.edge_index)
    if form == "feature":
        data.x = fs.Feature(data.x)
    if form == "stores":
        data = FeatureStore(fs.FeatureStore({"feat": data.x})), GraphStore(fs.Graph.from_pyg(data))
    loader = NeighborLoader(data, [-1], batch_size=8)
    torch.testing.assert_close(model.inference(loader, cache=cache), expected)


def test_calling_a_loader_gives_those_seeds_and_leaves_the_epoch(data):
    data.x = fs.Feature(x := data.x)
    loader = NeighborLoader(data, [2], [9, 8, 7], batch_size=2, shuffle=True, seed=0)
    expected = seeds_of(pickle.loads(pickle.dumps(loader)))
    for positions in ([2, 0], torch.tensor([2, 0])):
        batch = loader(positions)
        assert (seeds_of([batch]), batch.input_id.tolist()) == ([[7, 9]], [2, 0])
        assert torch.equal(batch.x, x[batch.n_id])
    assert seeds_of(loader) == expected
    with pytest.raises(IndexError, match="has 3 seeds"):
        loader([3])


def test_a_sampler_chooses_the_order_of_every_epoch(data):
    sampler = DistributedSampler(range(30), num_replicas=2, rank=1)
    loader = NeighborLoader(data, [2], sampler=sampler, batch_size=4, drop_last=True)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        assert seeds_of(loader) == np.reshape(list(sampler)[:12], (len(loader), 4)).tolist()
    balanced = ImbalancedSampler((data.y == 5).long(), num_samples=400)
    (seeds,) = seeds_of(NeighborLoader(data, [0], sampler=balanced, batch_size=400))
    assert 100 < seeds.count(5) < 300
    with pytest.raises(ValueError, match="shuffle"):
        NeighborLoader(data, [2], sampler=sampler, shuffle=True)


def test_a_batch_sampler_may_change_and_be_resumed(data):
    batches = [[3], [1, 1, 2], [0, 29]]
    loader = NeighborLoader(data, [2], batch_sampler=batches)
    epoch = iter(loader)
    next(epoch)
    state, rest = loader.state_dict(), [batch.n_id.tolist() for batch in epoch]
    loader.load_state_dict(state)
    assert [batch.n_id.tolist() for batch in loader] == rest
    batches.append([4])
    assert seeds_of(loader) == batches
    with pytest.raises(TypeError, match="needs a length"):
        NeighborLoader(data, [2], batch_sampler=iter(batches))


def test_the_batches_that_a_sampler_chose_are_read_ahead(tmp_path):
    with world.make_store(tmp_path) as store:
        stores = FeatureStore(store), GraphStore(world.graph())
        sampler = SubsetRandomSampler(world.COMMUNITY.tolist())
        loader = NeighborLoader(stores, world.FANOUTS, sampler=sampler, batch_size=10)
        for batch in [*loader, *loader]:
            assert torch.equal(batch.x, world.rows(batch.n_id))
        assert store.stats().prefetched_rows > 0 == store.stats().disk.hits


def test_epochs_from_disk_may_differ_in_length_and_have_their_output_transformed(tmp_path):
    batches = []
    with world.make_store(tmp_path) as store:
        stores = FeatureStore(store), GraphStore(world.graph())
        options = {"batch_sampler": batches, "transform_sampler_output": copy.copy}
        loader = NeighborLoader(stores, world.FANOUTS, lookahead=8, **options)
        for length in (12, 6, 0, 4, 9):
            batches[:] = np.resize(world.COMMUNITY, (length, 5)).tolist()
            epoch = list(loader)
            assert seeds_of(epoch) == batches
            assert all(torch.equal(batch.x, world.rows(batch.n_id)) for batch in epoch)
        world.assert_at_rest(store)


def test_the_batch_is_built_from_the_transformed_sampler_output(data):
    data.x, data.w, calls = fs.Feature(x := data.x), fs.Feature(torch.arange(120)), []

    def edit(output):
        calls.append(output.metadata[0].tolist())
        output.row, output.col, output.edge = output.col[1:], output.row[1:], output.edge[1:]
        output.node = torch.cat([output.node, torch.tensor([29])])
        return output

    for batch in NeighborLoader(data, [2], batch_size=15, transform_sampler_output=edit):
        assert batch.y[-1] == 29
        assert torch.equal(batch.x, x[batch.n_id])
        assert torch.equal(batch.n_id[batch.edge_index], EDGES[:, batch.w].flip(0))
    assert calls == [[*range(15)], [*range(15, 30)]]


@pytest.mark.parametrize("option", [{"subgraph_type": "induced"}, {"directed": False}])
@pytest.mark.parametrize("kind", [NeighborLoader, LinkNeighborLoader])
def test_an_induced_subgraph_has_every_edge_between_its_nodes(data, kind, option):
    data.w = fs.Feature(torch.arange(120))
    batch = kind(data, [1, 1], **option)([0, 1, 2])
    _, expected = subgraph(batch.n_id, EDGES, torch.arange(120), num_nodes=30)
    assert batch.w.sort().values.tolist() == expected.tolist()
    assert torch.equal(batch.n_id[batch.edge_index], EDGES[:, batch.e_id])
    assert "num_sampled_edges" not in batch


def test_an_induced_subgraph_of_typed_data():
    data = pyg.HeteroData(author={"num_nodes": 3}, paper={"num_nodes": 2})
    data[WRITES].edge_index = torch.tensor([[2, 0, 2], [1, 0, 0]])
    data["paper", "by", "author"].edge_index = data[WRITES].edge_index.flip(0)
    batch = NeighborLoader(data, [-1], "paper", subgraph_type="induced")([1])
    assert batch[WRITES].e_id.tolist() == batch["by"].e_id.tolist() == [0]


def test_edge_features_of_a_bidirectional_subgraph(data):
    data.w = fs.Feature(torch.arange(120))
    batch = NeighborLoader(data, [2], subgraph_type="bidirectional")([0, 1])
    assert torch.equal(
        batch.n_id[batch.edge_index].sort(0).values, EDGES[:, batch.w].sort(0).values
    )


class DictFeatures(pyg.FeatureStore):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.threads = tables, set()

    def _get_tensor(self, attr):
        self.threads.add(threading.current_thread())
        table = self.tables[attr.group_name, attr.attr_name]
        return table if attr.index is None else table[attr.index]

    def _get_tensor_size(self, attr):
        return self._get_tensor(attr).shape

    def get_all_tensor_attrs(self):
        return [pyg.TensorAttr(*key) for key in self.tables]

    _put_tensor = _remove_tensor = None


class OneRelation(pyg.GraphStore):
    def __init__(self, edges, attr):
        super().__init__()
        self.edges, self.attr = edges, attr

    def _get_edge_index(self, edge_attr):
        return tuple(self.edges)

    def get_all_edge_attrs(self):
        return [copy.copy(self.attr)]

    _put_edge_index = _remove_edge_index = None


@pytest.mark.parametrize("size", [None, (30, 30)])
def test_any_stores_serve(data, size):
    features = DictFeatures({(None, "x"): data.x, (None, "edge_time"): torch.arange(120)})
    stores = features, OneRelation(EDGES, pyg.EdgeAttr(None, "coo", size=size))
    options = {"input_time": torch.full((30,), 60), "time_attr": "edge_time", "batch_size": 30}
    (batch,) = NeighborLoader(stores, [-1], **options)
    assert torch.equal(batch.x, data.x[batch.n_id])
    assert batch.edge_time.sort().values.tolist() == [*range(61)]
    assert torch.equal(batch.n_id[batch.edge_index], EDGES[:, batch.edge_time])
    assert features.threads == {threading.current_thread()}


def test_any_typed_stores_serve_links(data):
    tables = {("paper", "x"): data.x, ("author", "x"): -data.x, (WRITES, "w"): torch.arange(120)}
    stores = DictFeatures(tables), OneRelation(EDGES, pyg.EdgeAttr(WRITES, "coo", size=(30, 30)))
    batch = LinkNeighborLoader(stores, [2], WRITES)([5, 6])
    authors, papers, writes = batch["author"], batch["paper"], batch[WRITES]
    assert torch.equal(authors.x[writes.edge_label_index[0]], -data.x[EDGES[0, 5:7]])
    assert torch.equal(papers.x[writes.edge_index[1]], data.x[EDGES[1, writes.w]])


def test_a_datasets_stores_give_x_and_y(real_data):
    dataset = fs.open_dataset(real_data / "cora-ondisk")
    task, graph = next(t for t in dataset.tasks if "num_classes" in t.metadata), dataset.graph
    labels = torch.full((2708,), -1)
    for items in (task.train_set, task.validation_set, task.test_set):
        labels[items[:][0].long()] = items[:][1].long()
    stores, seeds = (FeatureStore(dataset.feature), GraphStore(graph)), task.train_set[:][0]
    theirs = NodeLoader(stores, NeighborSampler(stores, [5]), seeds, batch_size=140)
    for (batch,) in (NeighborLoader(stores, [5], seeds, batch_size=140), theirs):
        assert batch.x is batch.feat
        assert torch.equal(batch.x, dataset.feature["feat"].read(batch.n_id))
        assert batch.y.tolist() == labels[batch.n_id].tolist()
        assert -1 in batch.y


def test_a_stores_own_x_and_labels_come_first(data):
    store = fs.FeatureStore({"feat": -data.x, "x": data.x, "label": data.y})
    batch = NeighborLoader((FeatureStore(store), GraphStore(fs.Graph.from_pyg(data))), [2])([3])
    assert torch.equal(batch.x, data.x[batch.n_id])
    assert torch.equal(batch.y, batch.n_id)


def test_the_fanouts_may_be_replaced(data):
    loader = NeighborLoader(data, [2, 2])
    loader.node_sampler.num_neighbors = [0]
    assert loader([3]).num_sampled_nodes == [1, 0]


def test_a_samplers_own_way_to_sample_is_never_skipped(data):
    class Own(NeighborSampler):
        def sample_from_nodes(self, index):
            raise AssertionError

    with pytest.raises(TypeError, match="its own sample_from_nodes"):
        NeighborLoader(data, [1], neighbor_sampler=Own(data, [1]))
