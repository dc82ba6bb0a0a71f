"""PyG's loaders and stores put every value where it belongs, or say why they cannot."""

import numpy as np
import pytest
import torch

import featstore as fs

pyg = pytest.importorskip("torch_geometric.data")

from torch_geometric.testing import MyFeatureStore, MyGraphStore  # noqa: E402

from featstore.interop.pyg import (  # noqa: E402
    FeatureStore,
    GraphStore,
    LinkNeighborLoader,
    NeighborLoader,
    NeighborSampler,
)

T = torch.tensor
RELATION = "a", "r", "a"


@pytest.fixture
def data():
    edges = {"edge_index": T([[1, 2, 3, 4], [3, 0, 0, 1]]), "time": T([5, 6, 7, 8])}
    return pyg.Data(x=torch.arange(10.0).view(5, 2), y=torch.arange(5), **edges)


class Sizeless(MyFeatureStore):
    def _get_tensor_size(self, attr):
        return None


def stores(kind, tables, size=None, features=MyFeatureStore):
    """Three nodes and six edges."""
    features, graph = features(), MyGraphStore()
    for (group, name), values in tables.items():
        features.put_tensor(values, group_name=group, attr_name=name, index=None)
    edges = T([0, 1, 2, 0, 1, 2]), T([1, 2, 0, 2, 0, 1])
    graph.put_edge_index(edges, edge_type=kind, layout="coo", size=size)
    return features, graph


@pytest.mark.parametrize(("name", "alias"), [("feat", "x"), ("label", "y")])
def test_writes_to_pygs_names_reach_the_feature(tmp_path, name, alias):
    np.save(path := tmp_path / "rows.npy", np.ones((4, 1), np.float32))
    for table in (torch.ones(4, 1), fs.Feature(path, writable=True)):
        store = FeatureStore(fs.FeatureStore({name: table}))
        store.update_tensor(torch.full((4, 1), 2.0), None, alias, None)
        store.update_tensor(torch.zeros(2, 1), None, alias, T([0, 1]))
        store.put_tensor(T([[7.0]]), None, alias, T([3]))
        assert len(store.store) == 1
        for own in (name, alias):
            assert store.get_tensor(None, own, None).ravel().tolist() == [0, 0, 2, 7]
    assert np.load(path).ravel().tolist() == [0, 0, 2, 7]


def test_a_data_serves_as_a_store(data):
    for graph in (GraphStore(fs.Graph.from_pyg(data)), data):
        (batch,) = NeighborLoader((data, graph), [5], T([0]))
        assert (batch.y.tolist(), batch.x[:, 0].tolist()) == ([0, 2, 3], [0, 4, 6])
    assert batch.time.tolist() == [6, 7]


@pytest.mark.parametrize("kind", [None, RELATION])
def test_a_store_need_not_tell_its_sizes(kind):
    tables = {(kind and "a", "x"): torch.arange(3), (kind, "weight"): torch.arange(6)}
    seeds = ("a", T([0])) if kind else T([0])
    (batch,) = NeighborLoader(stores(kind, tables, (3, 3), Sizeless), [5], seeds)
    assert sorted((batch[kind] if kind else batch).weight.tolist()) == [2, 4]


@pytest.mark.parametrize(
    ("group", "message"), [(RELATION, "7 entries, for 6 edges"), (None, "group_name None")]
)
def test_an_attribute_that_has_no_place_is_refused(group, message):
    with pytest.raises(ValueError, match=message):
        NeighborLoader(stores(RELATION, {(group, "w"): torch.ones(7)}, (3, 3)), [5], "a")


def test_nodes_are_not_counted_by_an_attribute_of_edges():
    tables = {(None, "weight"): torch.arange(6)}
    with pytest.raises(ValueError, match="give put_edge_index a size"):
        NeighborLoader(stores(None, tables), [5])
    loader = NeighborLoader(stores(None, tables | {(None, "feat"): torch.arange(4)}), [5])
    assert [batch.feat[0].item() for batch in loader] == [0, 1, 2, 3]


@pytest.mark.parametrize("loader", [NeighborLoader, LinkNeighborLoader])
@pytest.mark.parametrize("given", [{"time_attr": "time"}, {"time_window": 1}, {"weight_attr": "w"}])
def test_arguments_that_the_given_sampler_would_ignore_are_refused(data, loader, given):
    with pytest.raises(ValueError, match="but the neighbor_sampler has None"):
        loader(data, [5], neighbor_sampler=NeighborSampler(data, [5]), **given)


def test_batches_that_vary_in_number_resume_between_epochs(data):
    class Growing(list):
        def __iter__(self):
            self.append([len(self)])
            return super().__iter__()

    first, second = (NeighborLoader(data, [1], batch_sampler=Growing([[0]])) for _ in range(2))
    assert len(list(first)) == 2
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 2
    assert second.state_dict()["epoch"] == 2


def test_a_users_inference_sees_the_loaders_own_class(data):
    def inference(loader):
        return loader.__class__

    assert inference(NeighborLoader(data, [5])) is NeighborLoader
