import itertools

import numpy as np
import pytest
import torch

import featstore as fs
from tests.pipeline import world
from tests.pipeline.world import COMMUNITY, FANOUTS, fetched, rows


def test_transforms_run_once_per_batch_and_in_order_wherever_they_stand(store, run):
    seen = [[], [], [], []]

    def note(place):
        return lambda batch: seen[place].append(batch.seeds.tolist()) or batch

    pipe = (
        world.sampler()
        .transform(note(0))
        .sample_neighbor(world.graph(), FANOUTS)
        .transform(note(1))
        .fetch_feature(store, ["feat"])
        .transform(note(2))
        .copy_to("cpu")
        .transform(note(3))
    )
    batches, yielded = run(pipe), []
    for batch in itertools.chain(batches, batches):
        yielded.append(batch.seeds.tolist())
        store["feat"].update(rows([0]), [0])  # Every prepared batch goes stale.
    assert seen == [yielded] * 4


def test_later_stages_see_what_a_transform_did(store, run):
    def shift_seeds(batch):
        return fs.MiniBatch(seeds=batch.seeds + 1)

    def flip_nodes(batch):
        batch.input_nodes = (world.NODES - 1) - batch.input_nodes
        return batch

    pipe = (
        world.sampler(np.arange(200), shuffle=False)
        .transform(shift_seeds)
        .sample_neighbor(world.graph(), FANOUTS)
        .transform(flip_nodes)
        .fetch_feature(store, ["feat"])
    )
    batches = list(run(pipe))
    assert world.check(batches) == 20
    assert batches[0].input_nodes[0] == world.NODES - 2


def test_without_a_sampler_the_seeds_rows_are_fetched(store, run):
    for batch in run(world.sampler().fetch_feature(store, "feat")):
        assert torch.equal(batch.node_features["feat"], rows(batch.seeds))


def test_a_second_fetch_adds_to_the_first(store, run):
    others = fs.FeatureStore({"id": torch.arange(world.NODES)})
    for batch in run(fetched(store).transform(lambda batch: batch).fetch_feature(others, ["id"])):
        assert world.check([batch])
        assert torch.equal(batch.node_features["id"], batch.input_nodes)


@pytest.mark.parametrize("undirected", [False, True])
def test_edge_features_follow_the_input_order_of_unsorted_edges(tmp_path, run, undirected):
    edges = np.random.default_rng(0).integers(500, size=(4000, 2))
    np.save(tmp_path / "ends.npy", edges)
    sources = {"id": torch.arange(len(edges)), "ends": tmp_path / "ends.npy"}
    store = fs.FeatureStore({("edge", None, k): v for k, v in sources.items()}, cpu_cache=30_000)
    pipe = (
        world.sampler(np.arange(100))
        .sample_neighbor(fs.Graph.from_edges(*edges.T, undirected=undirected), [2, 0, 3])
        .fetch_feature(store, edge_feature_keys=["id", "ends"])
    )
    for batch in run(pipe):
        for layer, features in zip(batch.sampled_subgraphs, batch.edge_features, strict=True):
            ends, stored = (
                layer.original_row_node_ids[layer.sampled_csc.edge_index()].T,
                features["ends"],
            )
            if undirected:
                ends, stored = ends.sort().values, stored.sort().values
            assert torch.equal(ends, stored)
            assert torch.equal(features["id"], layer.original_edge_ids)


def test_typed_features_with_a_type_that_is_never_reached(tmp_path, run):
    edges = {"a:x:b": np.random.default_rng(0).integers(300, size=(2, 900)), "c:y:b": ([], [])}
    graph = fs.Graph.from_edges(edges, num_nodes={"a": world.NODES, "b": 300, "c": world.NODES})
    path = world.write_table(tmp_path / "feat.npy")
    store = fs.FeatureStore(
        {("node", kind, "feat"): path for kind in "abc"}
        | {("edge", kind, "id"): torch.arange(len(ends[0])) for kind, ends in edges.items()},
        cpu_cache=world.TENTH,
    )
    pipe = (
        fs.ItemSampler(fs.HeteroItemSet({"b": fs.ItemSet(300)}), 32, shuffle=True)
        .sample_neighbor(graph, [2])
        .fetch_feature(store, {kind: ["feat"] for kind in "abc"}, {kind: ["id"] for kind in edges})
    )
    for batch in run(pipe):
        assert batch.node_features["c", "feat"].shape == (0, world.WIDTH)
        for kind in "abc":
            assert torch.equal(batch.node_features[kind, "feat"], rows(batch.input_nodes[kind]))
        for kind in edges:
            assert torch.equal(batch.edge_features[0][kind, "id"], batch.edge_ids(0)[kind])


def test_seeds_may_be_strided(store, run):
    pairs = torch.arange(100).view(50, 2)

    def first_of_each_pair(batch):
        batch.seeds = batch.seeds[:, 0]
        return batch

    start = fs.ItemSampler(fs.ItemSet(pairs), 50).transform(first_of_each_pair)
    (batch,) = run(start.sample_neighbor(world.graph(), FANOUTS).fetch_feature(store, ["feat"]))
    assert torch.equal(batch.node_features["feat"][:50], rows(pairs[:, 0]))


@pytest.mark.parametrize("copies", [(0,), (1,), (2,), (0, 1, 2)], ids=str)
def test_copy_to_may_stand_anywhere_and_hands_over_every_tensor(store, run, cuda, copies):
    def step(pipe, place):
        return pipe.copy_to("cuda") if place in copies else pipe

    pipe = step(world.sampler(COMMUNITY[:20]), 0).sample_neighbor(world.graph(), FANOUTS)
    batches = list(run(step(step(pipe, 1).fetch_feature(store, ["feat"]), 2)))
    assert world.check(batches) == 2
    for batch in batches:
        csc = batch.sampled_subgraphs[0].sampled_csc
        tensors = [batch.seeds, batch.labels, batch.input_nodes, csc.indptr, csc.indices]
        for tensor in (*tensors, batch.node_features["feat"]):
            assert tensor.is_cuda
            assert cuda.is_kept_for(tensor, torch.cuda.current_stream())


def test_copy_to_moves_what_a_transform_returned(run, cuda):
    pipe = world.sampler().transform(lambda batch: {"pair": (batch.seeds, "text")}).copy_to("cuda")
    seeds, text = next(iter(run(pipe)))["pair"]
    assert seeds.is_cuda
    assert text == "text"


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda s: fetched(s, keys=["nope"]), KeyError, "nope.*the store has.*feat"),
        (lambda s: fetched({"feat": torch.ones(3)}), TypeError, "fs.FeatureStore"),
        (lambda s: world.sampler().sample_neighbor(None, [1]), TypeError, "fs.Graph"),
        (lambda s: world.sampler().transform(lambda batch: None), TypeError, "returned None"),
        (
            lambda s: world.sampled().transform(lambda b: (b,)).fetch_feature(s, ["feat"]),
            TypeError,
            "fetch_feature needs a MiniBatch.*tuple",
        ),
        (
            lambda s: fs.ItemSampler(fs.ItemSet(5, "ids"), 2).sample_neighbor(world.graph(), [1]),
            ValueError,
            'named "seeds"',
        ),
        (
            lambda s: fs.ItemSampler(fs.HeteroItemSet({"a": fs.ItemSet(5)}), 2).fetch_feature(
                s, ["feat"]
            ),
            ValueError,
            "dict by type",
        ),
        (lambda s: fetched(s).sample_neighbor(world.graph(), [1]), ValueError, "before fetch"),
        (lambda s: world.sampled().copy_to("meta"), ValueError, "meta"),
    ],
)
def test_a_pipe_that_cannot_work_says_why(store, run, make, error, message):
    with pytest.raises(error, match=message):
        list(run(make(store)))
