"""`batch_for` runs a pipe's stages on given seeds, from any number of threads."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import featstore as fs

NODES = 5000
GRAPH = fs.Graph.from_edges(*np.random.default_rng(0).integers(NODES, size=(2, 100_000)), NODES)
X = torch.arange(NODES * 32.0).view(NODES, 32)


def make_pipe(source=X, fanouts=(5, 5), **budgets):
    store = fs.FeatureStore({"feat": source}, **budgets)
    items = fs.ItemSampler(fs.ItemSet(NODES), 4, seed=1)
    return items.sample_neighbor(GRAPH, fanouts).fetch_feature(store, ["feat"]), store


def test_it_gives_the_batch_of_an_epoch_and_leaves_the_epoch_alone():
    pipe, _ = make_pipe(fanouts=[-1, -1])
    state, served = pipe.state_dict(), pipe.batch_for([0, 1, 2, 3])
    assert pipe.state_dict() == state
    batch = next(iter(pipe))
    assert served.seeds.equal(batch.seeds)
    assert served.node_features["feat"].equal(batch.node_features["feat"])
    assert (
        pickle.loads(pickle.dumps(pipe))
        .batch_for([0, 1, 2, 3])
        .input_nodes.equal(batch.input_nodes)
    )


def test_threads_get_what_one_thread_gets(tmp_path):
    np.save(tmp_path / "x.npy", X)
    pipe, _ = make_pipe(tmp_path / "x.npy", cpu_cache="100KiB")
    requests = [[node, node + 1] for node in range(0, 600, 2)]
    with ThreadPoolExecutor(8) as threads:
        batches = list(threads.map(pipe.batch_for, requests))
    for seeds, batch in zip(requests, batches, strict=True):
        assert batch.input_nodes.equal(pipe.batch_for(seeds).input_nodes)
        assert batch.node_features["feat"].equal(X[batch.input_nodes])


def test_a_seed_gives_another_sample_and_updates_are_seen():
    pipe, store = make_pipe(X.clone())
    assert not pipe.batch_for([3], seed=1).input_nodes.equal(
        pipe.batch_for([3], seed=2).input_nodes
    )
    store["feat"].update(torch.zeros(1, 32), [3])
    assert not pipe.batch_for([3]).node_features["feat"][0].any()


def test_types_pairs_times_and_transforms():
    graph = fs.Graph.from_edges({"u:buys:i": ([0, 1], [2, 2])}, num_nodes={"u": 2, "i": 3})
    pipe = fs.ItemSampler(fs.HeteroItemSet({"i": fs.ItemSet(3)}), 1).sample_neighbor(graph, [5])
    assert pipe.batch_for({"i": [2]}).input_nodes["u"].tolist() == [0, 1]
    assert make_pipe()[0].batch_for([[9, 4], [4, 7]]).compacted_seeds.tolist() == [[0, 1], [1, 2]]

    graph = fs.Graph.from_edges([1, 2, 3], [0, 0, 0])
    graph.add_edge_attribute("time", torch.tensor([10, 20, 30]))
    pipe = fs.ItemSampler(fs.ItemSet(0), 1)
    pipe = pipe.temporal_sample_neighbor(graph, [5], edge_timestamp_attr_name="time")
    pipe = pipe.transform(lambda batch: batch.input_nodes.tolist())
    assert pipe.batch_for([0], timestamp=[15]) == [0, 1]


@pytest.mark.parametrize(
    ("seeds", "columns", "error"),
    [([NODES], {}, IndexError), ([0.5], {}, TypeError), ([1], {"labels": [1, 2]}, ValueError)],
)
def test_a_bad_request_fails_alone(seeds, columns, error):
    pipe, _ = make_pipe()
    with pytest.raises(error):
        pipe.batch_for(seeds, **columns)
    assert pipe.batch_for(1).seeds.tolist() == [1]
    assert not len(pipe.batch_for([]).input_nodes)


@pytest.mark.parametrize("samples_there", [False, True])
def test_a_gpu_serves_the_cpus_batches(cuda, samples_there):
    pipe, store = make_pipe(fanouts=[2], gpu_cache="16KiB")
    items = fs.ItemSampler(fs.ItemSet(NODES), 4, seed=1)
    there = (items.copy_to("cuda") if samples_there else items).sample_neighbor(GRAPH, [2])
    there = there.fetch_feature(store, ["feat"]).copy_to("cuda")

    def serve(node):
        rows = there.batch_for([node]).node_features["feat"]
        assert rows.is_cuda
        return rows.cpu()

    with ThreadPoolExecutor(2) as threads:
        for node, rows in enumerate(list(threads.map(serve, range(4)))):
            assert rows.equal(X[pipe.batch_for([node]).input_nodes])
