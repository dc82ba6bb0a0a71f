"""Our loader, sampler and stores in PyG, with no pyg-lib."""

import json
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import featstore as fs
from bench import ROOT, environments
from tests.pipeline import world

pytest.importorskip("torch_geometric")
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader
from torch_geometric.sampler import NegativeSampling

from featstore.interop.pyg import FeatureStore, GraphStore, NeighborLoader, NeighborSampler
from tests.interop import pyg_cases

WRITES = ("author", "writes", "paper")


@pytest.fixture
def data():
    """The last node has no edges, so PyG could not tell the number of nodes from them."""
    edges = torch.from_numpy(np.random.default_rng(0).integers(59, size=(2, 400)))
    return Data(x=world.rows(range(60)), edge_index=edges, y=torch.arange(60))


@pytest.fixture
def typed():
    data = HeteroData()
    data["paper"].x, data["author"].num_nodes = world.rows(range(4)), 3
    data[WRITES].edge_index = torch.tensor([[2, 0, 1], [1, 1, 0]])
    data["paper", "cites", "paper"].edge_index = torch.empty(2, 0, dtype=torch.long)
    return data


def check(batch, edges):
    assert torch.equal(batch.x.cpu(), world.rows(batch.n_id))
    assert torch.equal(batch.n_id[batch.edge_index], edges[:, batch.e_id])


@pytest.mark.slow
def test_batches_equal_pyg_libs_on_cora_acm_and_collegemsg(real_data, tmp_path):
    script = [environments.interpreter("pyg"), "-m", "tests.interop.pyg_cases"]
    subprocess.run([*script, real_data, tmp_path / "theirs.json"], cwd=ROOT, check=True)
    theirs = json.loads((tmp_path / "theirs.json").read_text())

    def link_loader(data, num_neighbors, *links, **options):
        names = {"disjoint", "time_attr", "temporal_strategy"} & options.keys()
        sampler = NeighborSampler(data, num_neighbors, **{n: options.pop(n) for n in names})
        return LinkLoader(data, sampler, *links, **options)

    pygs_own = SimpleNamespace(NeighborLoader=NeighborLoader, LinkNeighborLoader=link_loader)
    for classes in (fs.interop.pyg, pygs_own):
        ours = pyg_cases.digests(real_data, classes)
        assert [name for name in theirs if ours[name] != theirs[name]] == []


@pytest.mark.parametrize("disjoint", [False, True])
def test_features_of_nodes_and_edges_and_each_node_expanded_once(data, disjoint):
    data.x, data.edge_attr = fs.Feature(data.x), fs.Feature(torch.arange(400))
    loader = NeighborLoader(data, [3, 2], batch_size=16, shuffle=True, disjoint=disjoint)
    batches = list(loader)
    assert len(batches) == len(loader) == 4
    assert sorted(torch.cat([b.n_id[: b.batch_size] for b in batches]).tolist()) == [*range(60)]
    degrees = data.edge_index[1].bincount(minlength=60)
    for batch in batches:
        check(batch, data.edge_index)
        assert torch.equal(batch.y, batch.n_id)
        assert torch.equal(batch.edge_attr, batch.e_id)
        limits = torch.tensor([3, 2, 0]).repeat_interleave(torch.tensor(batch.num_sampled_nodes))
        taken = batch.edge_index[1].bincount(minlength=batch.num_nodes)
        assert torch.equal(taken, degrees[batch.n_id].minimum(limits))
        trees = batch.batch if disjoint else torch.zeros_like(batch.n_id)
        assert torch.equal(*trees[batch.edge_index])
        assert len((trees * 60 + batch.n_id).unique()) == batch.num_nodes


def test_rows_on_disk_are_read_ahead_within_their_stores_budget(tmp_path):
    with world.make_store(tmp_path) as store:
        stores = FeatureStore(store), GraphStore(world.graph())
        seeds = torch.from_numpy(world.COMMUNITY)
        for batch in NeighborLoader(stores, world.FANOUTS, seeds, batch_size=10, shuffle=True):
            assert torch.equal(batch.feat, world.rows(batch.n_id))
        stats = store.stats()
        assert stats.prefetched_rows > 0 == stats.disk.hits
        assert stats.cpu.budget_bytes <= world.TENTH
        world.assert_at_rest(store)


def test_scripts_may_change_the_loaders_data_and_resume(data):
    loader = NeighborLoader(data, [2], batch_size=30, shuffle=True, transform=lambda b: (b,))
    batches = iter(loader)
    next(batches)
    state, (expected,) = loader.state_dict(), next(batches)
    del loader.data.x
    loader.data.h = world.rows(range(60))
    loader.load_state_dict(state)
    ((batch,),) = loader
    assert "x" not in batch
    assert torch.equal(batch.h, expected.x)


def test_weights_pick_neighbours():
    edges = torch.tensor([[1, 2, 3], [0, 0, 0]])
    data = Data(edge_index=edges, edge_weight=torch.tensor([1.0, 0, 3]), num_nodes=4)
    seeds, options = torch.zeros(4000).long(), {"weight_attr": "edge_weight", "disjoint": True}
    (batch,) = NeighborLoader(data, [1], seeds, batch_size=4000, seed=0, **options)
    assert chisquare(batch.e_id.bincount()[[0, 2]], [1000, 3000]).pvalue > 1e-3


@pytest.mark.parametrize("subgraph_type", ["directional", "bidirectional"])
@pytest.mark.parametrize("is_typed", [False, True])
def test_batches_are_assembled_as_by_pygs_own_loader(data, typed, is_typed, subgraph_type):
    typed["paper", "rev_writes", "author"].edge_index = typed[WRITES].edge_index.flip(0)
    given, nodes = (typed, "paper") if is_typed else (data, None)
    for part in given.edge_stores:
        part.edge_attr = torch.arange(part.num_edges)
    sampler = NeighborSampler(given, [-1, -1], subgraph_type)
    own = NeighborLoader(given, [-1, -1], nodes, neighbor_sampler=sampler, batch_size=3)
    for ours, theirs in zip(own, NodeLoader(given, sampler, nodes, batch_size=3), strict=True):
        for part, expected in zip(ours.stores, theirs.stores, strict=True):
            made, wanted = ({**one.to_dict(), "num_nodes": 0} for one in (part, expected))
            torch.testing.assert_close(made, wanted)


def test_bidirectional_samples_have_each_edge_both_ways(data):
    batch = next(iter(NeighborLoader(data, [2], batch_size=5, subgraph_type="bidirectional")))
    assert batch.is_undirected()
    assert batch.num_edges > 10


def test_typed_data_with_an_empty_relation(typed):
    typed["paper"].x, typed[WRITES].rank = fs.Feature(typed["paper"].x), fs.Feature(torch.arange(3))
    (batch,) = NeighborLoader(typed, [-1, -1], ("paper", torch.tensor([1, 3])), batch_size=2)
    assert torch.equal(batch["paper"].x, world.rows([1, 3]))
    assert batch["author"].n_id.tolist() == [2, 0]
    assert batch[WRITES].rank.tolist() == [0, 1]
    assert batch["cites"].edge_index.shape == (2, 0)


def test_types_that_the_sampler_lacks_are_empty_in_a_batch(typed):
    sampler, held_out = NeighborSampler(typed, [-1]), ("paper", "is_in", "venue")
    typed["venue"].x, typed[held_out].edge_index = world.rows(range(2)), torch.ones(2, 3).long()
    typed[held_out].edge_attr = torch.arange(3)
    batch = next(iter(NeighborLoader(typed, [-1], "paper", neighbor_sampler=sampler)))
    assert (batch["venue"].num_nodes, len(batch["venue"].x)) == (0, 0)
    assert (batch[held_out].edge_index.shape, len(batch[held_out].edge_attr)) == ((2, 0), 0)
    assert (typed["venue"].num_nodes, typed[held_out].num_edges) == (2, 3)


@pytest.mark.parametrize("workers", [0, 1])
def test_pygs_own_loaders_run_on_our_stores(data, workers):
    stores = FeatureStore(fs.FeatureStore({"x": data.x})), GraphStore(fs.Graph.from_pyg(data))
    sampler, options = NeighborSampler(stores, [2, 2]), {"batch_size": 20, "num_workers": workers}
    nodes = list(NodeLoader(stores, sampler, torch.arange(60), **options))
    pairs, negatives = data.edge_index[:, :20], NegativeSampling("binary", 2)
    (links,) = LinkLoader(stores, sampler, (None, pairs), neg_sampling=negatives, **options)
    for batch in [*nodes, links]:
        check(batch, data.edge_index)
    assert torch.equal(links.n_id[links.edge_label_index[:, :20]], pairs)
    assert links.edge_label.tolist() == [1] * 20 + [0] * 40


def test_pygs_node_loader_on_typed_stores(typed):
    features, graph = FeatureStore(), GraphStore()
    features["paper", "x", None] = typed["paper"].x
    graph.put_edge_index(typed[WRITES].edge_index, WRITES, "coo", size=(3, 4))
    (batch,) = NodeLoader((features, graph), NeighborSampler(graph, [-1]), "paper", batch_size=4)
    assert torch.equal(batch["paper"].x, typed["paper"].x)
    assert batch["author"].n_id.tolist() == [1, 2, 0]


@pytest.mark.parametrize("index", [torch.tensor([3, 1]), np.array([3, 1]), slice(1, 4), 2])
def test_the_feature_store_reads_and_updates_by_any_index(index):
    store, table = FeatureStore(), world.rows(range(5))
    store.put_tensor(table.clone(), "paper", "x", None)
    assert torch.equal(store.get_tensor("paper", "x", index), table[index])
    assert store.get_tensor_size("paper", "x", index) == table[index].shape
    table[index] = -1
    store.update_tensor(table[index], "paper", "x", index)
    assert torch.equal(store["paper", "x", None], table)
    store.get_all_tensor_attrs()[0].index = index
    assert not store.get_all_tensor_attrs()[0].is_set("index")
    assert [store.remove_tensor("paper", "x", None) for _ in range(2)] == [True, False]
    with pytest.raises(KeyError, match="index=None"):
        store.put_tensor(table[index], "paper", "x", index)


@pytest.mark.parametrize("source", [str, lambda path: np.load(path, mmap_mode="r+")])
@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy])
def test_an_update_of_every_row_reaches_a_writable_file(tmp_path, source, form):
    np.save(path := tmp_path / "x.npy", np.zeros((5, world.WIDTH), np.float32))
    table = world.rows(range(5))
    with fs.FeatureStore({"x": source(path)}, writable=True) as ours:
        store = FeatureStore(ours)
        store.update_tensor(form(table), group_name=None, attr_name="x", index=None)
        table[2] = -1
        store.update_tensor(table[2], None, "x", 2)
        for other in (table[:4], str(path)):
            with pytest.raises(ValueError, match="put_tensor"):
                store.update_tensor(other, None, "x", None)
        with pytest.raises(TypeError, match="float64"):
            store.update_tensor(table.double(), None, "x", None)
    assert np.array_equal(np.load(path), table)


def test_an_update_of_every_row_replaces_a_tensor_or_a_read_only_file(tmp_path):
    np.save(path := tmp_path / "x.npy", zeros := np.zeros(5))
    store = FeatureStore(fs.FeatureStore({"file": path, "memory": torch.from_numpy(zeros)}))
    for name in ("file", "memory", "new"):
        store.update_tensor(torch.ones(5), None, name, None)
        assert torch.equal(store.get_tensor(None, name, None), torch.ones(5))
    assert not zeros.any()
    assert not np.load(path).any()


@pytest.mark.parametrize("given", ["coo", "csr", "csc"])
def test_the_graph_store_converts_between_layouts(given):
    forms = {
        "coo": [[0, 1, 2], [0, 1, 1]],
        "csr": [[0, 1, 2, 3], [0, 1, 1]],
        "csc": [[0, 1, 2], [0, 1, 3]],
    }
    store = GraphStore()
    store.put_edge_index(tuple(map(torch.tensor, forms[given])), WRITES, given, size=(3, 2))
    assert {k: [part.tolist() for part in store[WRITES, k]] for k in forms} == forms
    assert store.remove_edge_index(WRITES, given)
    assert store.get_all_edge_attrs() == []


@pytest.mark.parametrize("undirected", [False, True])
def test_the_graph_store_gives_each_layout_with_its_places_in_coo(data, undirected):
    store = GraphStore(fs.Graph.from_edges(*data.edge_index, 60, undirected))
    row, col, _ = store.coo()
    assert undirected or torch.equal(torch.stack([row, col]), data.edge_index)
    sources, starts, places = store.csc()
    assert places.sort().values.tolist() == [*range(len(row))]
    assert torch.equal(sources, row[places])
    assert torch.equal(torch.repeat_interleave(starts.diff()), col[places])
    starts, targets, places = store.csr()
    assert torch.equal(targets, col[places])
    assert torch.equal(torch.repeat_interleave(starts.diff()), row[places])


def test_to_pyg_data(data, typed):
    start = fs.ItemSampler(fs.ItemSet((torch.arange(5), torch.arange(5))), 5)
    pipe = start.sample_neighbor(fs.Graph.from_pyg(data), [-1, -1])
    (batch,) = pipe.fetch_feature(fs.FeatureStore({"feat": data.x}), ["feat"])
    result, inner = batch.to_pyg_data(), batch.sampled_subgraphs[0].original_column_node_ids
    expected = data.edge_index[:, torch.isin(data.edge_index[1], inner)].unique(dim=1)
    assert sorted(result.n_id[result.edge_index].T.tolist()) == expected.T.tolist()
    assert torch.equal(result.x, world.rows(result.n_id))
    assert result.y.tolist() == result.n_id[: result.batch_size].tolist()

    start = fs.ItemSampler(fs.HeteroItemSet({"paper": fs.ItemSet([1])}), 1)
    (batch,) = start.sample_neighbor(fs.Graph.from_pyg(typed), [-1])
    assert batch.to_pyg_data()[WRITES].edge_index.tolist() == [[0, 1], [0, 0]]


@pytest.mark.parametrize(
    "option", [{"worker_init_fn": print}, {"collate_fn": list}, {"custom_cls": Data}]
)
def test_what_is_not_supported_is_refused_by_name(data, option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        NeighborLoader(data, [1], **option)


@pytest.mark.parametrize("name", ["h", "edge_attr"])
def test_a_feature_of_the_wrong_length_is_named(data, name):
    loader = NeighborLoader(data, [1])
    data[name] = fs.Feature(torch.ones(700))
    for _ in range(2):
        with pytest.raises(ValueError, match=f"{name} has 700 rows"):
            iter(loader)


def test_a_features_length_and_not_its_name_says_whose_it_is(data):
    data.knowledge, data.w = fs.Feature(torch.arange(60)), fs.Feature(torch.arange(400))
    (batch,) = NeighborLoader(data, [2], [3, 4], batch_size=2)
    assert torch.equal(batch.knowledge, batch.n_id)
    assert torch.equal(batch.w, batch.e_id)


def test_a_store_may_use_one_name_for_nodes_edges_and_the_graph():
    ring = fs.Graph.from_edges(np.arange(9), np.arange(1, 10) % 9, undirected=True)
    nodes, edges = torch.arange(9), -torch.arange(9)
    features = {("edge", None, "feat"): edges, ("edge", None, "w"): edges, "feat": nodes}
    store = fs.FeatureStore(features | {("graph", None, "feat"): torch.ones(1)})
    (batch,) = NeighborLoader((FeatureStore(store), GraphStore(ring)), [-1], [3, 7], batch_size=2)
    assert torch.equal(batch.feat, batch.n_id)
    assert batch.edge_feat.tolist() == batch.w.tolist() == (-batch.e_id).tolist()


def test_a_numpy_mask_picks_seeds(data, typed):
    loader = NeighborLoader(data, [1], np.arange(60) > 57, batch_size=9)
    assert next(iter(loader)).n_id[: len(loader.dataset)].tolist() == [58, 59]
    (batch,) = NeighborLoader(typed, [0], ("paper", np.arange(4) == 3), batch_size=9)
    assert batch["paper"].n_id.tolist() == [3]


def test_a_negative_number_of_nodes_never_reaches_a_kernel(data):
    data.num_nodes = -1
    with pytest.raises(ValueError, match="must not be negative"):
        fs.Graph.from_pyg(data)
    with pytest.raises(ValueError, match="must not be negative"):
        GraphStore().put_edge_index(([0], [0, 1]), WRITES, "csc", size=(-1, 1))


def test_a_list_of_bools_picks_seeds(data, typed):
    (batch,) = NeighborLoader(data, [0], [i > 57 for i in range(60)], batch_size=99)
    assert batch.n_id.tolist() == [58, 59]
    (batch,) = NeighborLoader(typed, [0], ["paper", [False, False, False, True]], batch_size=9)
    assert batch["paper"].n_id.tolist() == [3]


def test_a_transform_may_be_replaced_between_epochs(data):
    loader = NeighborLoader(data, [1], batch_size=60)
    loader.transform = lambda batch: batch.batch_size
    assert list(loader) == [60]


def test_batches_that_were_prepared_ahead_follow_a_tensors_changes(data):
    for step, batch in enumerate(NeighborLoader(data, [2], batch_size=4, num_workers=2)):
        assert torch.equal(batch.y, batch.n_id + step)
        data.y += 1


def test_a_trained_attribute_is_read_after_the_last_step(data):
    data.x = torch.nn.Parameter(torch.zeros(60, 2))
    for step, batch in enumerate(NeighborLoader(data, [2], batch_size=4, num_workers=2)):
        assert (batch.x == step).all()
        batch.x.sum().backward()
        data.x.data += 1
    assert data.x.grad.all()
