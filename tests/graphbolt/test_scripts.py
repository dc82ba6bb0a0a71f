"""What GraphBolt's scripts do, with no DGL."""

import numpy as np
import pytest
import torch
import yaml

import featstore as fs
import featstore.graphbolt as gb
from tests.pipeline import world

INDPTR, INDICES = torch.tensor([0, 2, 3, 3, 5]), torch.tensor([2, 3, 3, 0, 1])


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A typed dataset whose relations are not listed alphabetically, with a mask in its graph."""
    monkeypatch.setenv("FEATSTORE_CACHE_DIR", str(tmp_path / "derived"))
    (folder := tmp_path / "toy-seeds").mkdir()

    def saved(file, array, **fields):
        np.save(folder / f"{file}.npy", array)
        return {"format": "numpy", "path": f"{file}.npy", **fields}

    edges = [saved(r, [[2, 1, 0], [1, 0, 0]], type=f"n:{r}:n") for r in "za"]
    mask = saved("mask", [True, False, True], domain="edge", type="n:z:n", name="mask")
    items = [{"type": "n", "data": [saved("seeds", [0, 1], name="seeds")]}]
    metadata = {
        "dataset_name": "toy",
        "graph": {"nodes": [{"type": "n", "num": 3}], "edges": edges, "feature_data": [mask]},
        "feature_data": [saved("x", world.rows(range(3)), domain="node", type="n", name="x")],
        "tasks": [{"name": name, "train_set": items} for name in ("first", "second")],
    }
    (folder / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    return tmp_path


def test_a_script_on_a_downloaded_dataset(root):
    dataset = gb.BuiltinDataset("toy", root)
    dataset.yaml_data["feature_data"][0]["in_memory"] = False
    (task,) = dataset.load(tasks="second").tasks
    graph, features = dataset.graph.pin_memory_().to("cuda"), dataset.feature.pin_memory_()
    assert graph.edge_type_to_id == {"n:a:n": 0, "n:z:n": 1}
    key = ("node", "n", "x")
    features[key] = gb.gpu_cached_feature(gb.cpu_cached_feature(features[key], 0, "sieve"), 1000)
    pipe = gb.CopyTo(gb.ItemSampler(task.train_set, 2), "cpu", non_blocking=True)
    pipe = gb.LayerNeighborSampler(
        pipe, graph, [torch.tensor([0, 5])], prob_name="mask", asynchronous=True, batch_dependency=1
    )
    pipe = gb.FeatureFetcher(pipe, features.to("pinned"), {"n": ["x"]}, overlap_fetch=True)
    (batch,) = gb.DataLoader(gb.MiniBatchTransformer(pipe), overlap_graph_fetch=True)
    assert {k: v.tolist() for k, v in batch.edge_ids(0).items()} == {"n:a:n": [], "n:z:n": [2, 0]}
    assert torch.equal(batch.node_features["n", "x"], world.rows(batch.node_ids()["n"]))
    assert features[key].miss_rate == 1 > features.miss_rate > 0


def test_scripts_reach_into_a_datasets_items_and_features(root):
    dataset = gb.BuiltinDataset("toy", root).load()
    items = dataset.tasks[0].train_set._itemsets["n"]
    items._items = tuple(column.to(dataset.graph.indices.dtype) for column in items._items)
    (batch,) = gb.ItemSampler(dataset.tasks[0].train_set, 2)
    assert (batch.seeds["n"].dtype, items._items[0].tolist()) == (torch.int32, [0, 1])
    assert dataset.all_nodes_set._itemsets["n"]._items == 3
    with pytest.raises(ValueError, match="has 2 items, not 1"):
        items._items = (torch.tensor([0]),)

    store, key = gb.TorchBasedFeatureStore([]), ("node", "n", "x")
    store._features = dataset.feature._features
    assert isinstance(store[key], gb.DiskBasedFeature)
    store.update(*key, world.rows([5, 6, 7]))
    assert not isinstance(store[key], gb.DiskBasedFeature)
    (batch,) = gb.ItemSampler(dataset.all_nodes_set, 3).fetch_feature(store, {"n": ["x"]})
    assert torch.equal(batch.node_features["n", "x"], world.rows([5, 6, 7]))


def test_an_untyped_feature_has_a_type_of_none(tmp_path):
    (tmp_path / "metadata.yaml").write_text("feature_data: [{domain: node, name: feat}]")
    assert gb.OnDiskDataset(tmp_path).yaml_data["feature_data"][0]["type"] is None


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_store_of_described_files(tmp_path, in_memory):
    np.save(path := tmp_path / "x.npy", world.rows(range(3)))
    fields = {"domain": "edge", "name": "x", "path": path, "in_memory": in_memory, "unit": "m"}
    store = gb.TorchBasedFeatureStore([gb.OnDiskFeatureData(format="numpy", **fields)])
    assert torch.equal(store.read("edge", None, "x", torch.tensor([2])), world.rows([2]))
    assert store.metadata("edge", None, "x") == {"unit": "m"}
    assert isinstance(store["edge", None, "x"], gb.DiskBasedFeature) != in_memory
    with pytest.raises(ValueError, match="format 'torch'"):
        gb.TorchBasedFeatureStore([gb.OnDiskFeatureData(format="torch", **fields)])


def test_a_typed_layer_has_the_shape_of_the_item_samplers_library():
    kind, x = "a:x:b", {"a": torch.arange(3), "b": torch.arange(5, 7)}
    graph = fs.Graph.from_edges({kind: ([0, 1, 2], [0, 0, 0])}, num_nodes={"a": 3, "b": 1})
    items = fs.HeteroItemSet({kind: fs.ItemSet(torch.tensor([[2, 0]]))})

    def layer(library):
        pipe = library.ItemSampler(items, 1).sample_neighbor(graph, [-1]).exclude_seed_edges()
        return next(iter(library.DataLoader(pipe))).sampled_subgraphs[0].to_pyg(x)

    edges = torch.tensor([[1, 2], [0, 0]])
    torch.testing.assert_close(layer(gb), ((x, {"b": x["b"][:1]}), {kind: edges}, {kind: (3, 1)}))
    torch.testing.assert_close(layer(fs).x, {("a", "x", "b"): (x["a"], x["b"][:1])})


def test_what_a_dataset_cannot_do_is_named(root):
    with pytest.raises(FileNotFoundError, match="cora-seeds"):
        gb.BuiltinDataset("cora", root)
    dataset = gb.OnDiskDataset(root / "toy-seeds")
    with pytest.raises(ValueError, match="no task 'third'"):
        dataset.load(["third"])
    dataset.yaml_data["feature_data"][0]["path"] = "other.npy"
    with pytest.raises(NotImplementedError, match="yaml_data"):
        dataset.load()


def test_a_fused_graph_is_split_by_type_and_its_attributes_go_by_position():
    graph = gb.fused_csc_sampling_graph(
        INDPTR,
        INDICES,
        node_type_offset=torch.tensor([0, 2, 4]),
        type_per_edge=torch.tensor([1, 1, 1, 0, 0]),
        node_type_to_id={"b": 1, "a": 0},
        edge_type_to_id={"b:y:a": 1, "a:x:b": 0},
        edge_attributes={
            gb.ORIGINAL_EDGE_ID: torch.tensor([2, 0, 1, 1, 0]),
            "p": torch.tensor([0.0, 1, 2, 1, 1]),
        },
    )
    assert (graph.num_edges, graph.node_type_to_id) == ({"a:x:b": 2, "b:y:a": 3}, {"a": 0, "b": 1})
    start = gb.ItemSampler(gb.ItemSetDict({"a": gb.ItemSet(2)}), 2)
    (batch,) = start.sample_neighbor(graph, [9], prob_name="p")
    assert batch.edge_ids(0)["b:y:a"].tolist() == [0, 1]
    assert batch.input_nodes["b"].tolist() == [1]
    with pytest.raises(ValueError, match="needs node_type_offset"):
        gb.fused_csc_sampling_graph(INDPTR, INDICES, node_type_to_id={"a": 0})


def test_features_share_a_cache_by_size_and_users_may_bring_their_own(tmp_path):
    class Doubles(gb.Feature):
        def read(self, ids=None):
            return 2 * ids

    paths = {width: world.write_table(tmp_path / f"{width}.npy", width) for width in (16, 48)}
    cached = gb.cpu_cached_feature({w: gb.DiskBasedFeature(p) for w, p in paths.items()}, 1 << 20)
    features = {"own": Doubles(), "ram": cached[16].read_into_memory(), "disk": cached[48]}
    store = gb.BasicFeatureStore(features).to("cpu").pin_memory_()
    (batch,) = gb.ItemSampler(gb.ItemSet(4), 3, None, True).fetch_feature(store, list(features))
    assert batch.node_features["own"].tolist() == [0, 2, 4]
    assert torch.equal(batch.node_features["ram"], world.rows(range(3), 16))
    assert torch.equal(batch.node_features["disk"], world.rows(range(3), 48))
    assert [own.stats().cpu.budget_bytes for own in cached.values()] == [1 << 18, 3 << 18]
    with pytest.raises(TypeError, match="Doubles"):
        gb.cpu_cached_feature(Doubles(), 1)


def test_read_async_keeps_its_contract_and_is_never_stale(device):
    feature, ids = gb.TorchBasedFeature(world.rows(range(9))).to(device), torch.tensor([4, 2])
    steps = list(feature.read_async(ids))
    assert len(steps) == feature.read_async_num_stages(ids.device)
    assert torch.equal(steps[-1].wait().cpu(), world.rows(ids))
    feature.update(world.rows([0, 1]), ids)
    assert torch.equal(steps[-1].wait().cpu(), world.rows([0, 1]))
    with pytest.raises(IndexError, match="id 9"):
        next(feature.read_async([9])).wait()


def test_a_batch_built_by_hand_loses_its_seed_edges():
    layer = gb.SampledSubgraphImpl(sampled_csc=gb.CSCFormatBase(indptr=INDPTR, indices=INDICES))
    batch = gb.MiniBatch(seeds=torch.tensor([[3, 0]]), sampled_subgraphs=[layer])
    csc = gb.exclude_seed_edges(batch, include_reverse_edges=True).sampled_subgraphs[0].sampled_csc
    assert (csc.indices.tolist(), gb.expand_indptr(csc.indptr).tolist()) == ([2, 3, 1], [0, 1, 3])


@pytest.mark.parametrize(
    ("option", "error"),
    [
        ({"cooperative": True}, NotImplementedError),
        ({"layer_dependancy": True}, TypeError),
    ],
)
def test_an_argument_that_would_change_results_is_refused_by_name(option, error):
    with pytest.raises(error, match=next(iter(option))):
        world.sampler().sample_layer_neighbor(world.graph(), [1], **option)


def test_a_loaders_third_argument_is_graphbolts():
    loader = gb.DataLoader(world.sampled(), 3, False, True)
    assert (loader.num_workers, loader._lookahead) == (3, "auto")
    assert gb.DataLoader(world.sampled(), 0, True, lookahead=5)._lookahead == 5


def deal_and_resume(rank):
    first, second = (
        gb.DistributedItemSampler(gb.ItemSet(37), 4, None, True, True, True) for _ in range(2)
    )
    batches = iter(first)
    taken, state = next(batches).seeds.tolist(), first.state_dict()
    second.load_state_dict(state)
    (expected,), (resumed,) = batches, second
    assert torch.equal(resumed.seeds, expected.seeds)
    return state, taken + resumed.seeds.tolist()


def test_ranks_share_the_items_and_resume_from_one_state(four_ranks):
    states, seeds = zip(*four_ranks.run(deal_and_resume), strict=True)
    assert states == states[:1] * 4
    assert len(np.unique(seeds)) == 32
