"""A graph whose mapped files change gives an error, or the edges that it was built from."""

import gc
import os
import pickle
import tempfile

import numpy as np
import pytest
import torch

import featstore as fs
from tests.datasets import files

NODES = 3000
ARRAYS = {
    "indptr": np.arange(NODES + 1),
    "indices": np.arange(1, NODES + 1) % NODES,
    "edge_ids": np.arange(NODES)[::-1].copy(),
}


def edit(path):
    np.load(path, mmap_mode="r+")[1:] = 2**30


def save_anew(path):
    np.save(path, np.load(path) + 2**30)


def cut(path):
    os.truncate(path, 0)


def move_and_edit(path):
    edit(path.rename(path.with_name("moved.npy")))


def rename_over(path):
    np.save(other := path.with_name("other.npy"), np.load(path) + 2**30)
    other.replace(path)


@pytest.fixture
def graph(tmp_path):
    for name, array in ARRAYS.items():
        np.save(tmp_path / f"{name}.npy", array)
        os.utime(tmp_path / f"{name}.npy", (1, 1))  # The clock may not tick before the change.
    return fs.Graph.from_csc(*(np.load(tmp_path / f"{name}.npy", "r") for name in ARRAYS))


def start():
    return fs.ItemSampler(fs.ItemSet(torch.arange(2000, 2020)), 10)


def assert_sound(graph):
    batch = next(iter(start().sample_neighbor(graph, [1])))
    assert batch.input_nodes.tolist() == [*range(2000, 2011)]
    assert torch.equal(batch.edge_ids(0), NODES - 1 - batch.seeds)


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize("change", [edit, save_anew, cut, move_and_edit])
def test_whatever_reads_a_changed_file_raises(graph, tmp_path, name, change):
    graph.add_edge_weights("w", torch.ones(NODES))
    loader = fs.DataLoader(start().sample_layer_neighbor(graph, [1]))
    batches = iter(start().sample_neighbor(graph, [1]))
    earlier = next(batches)
    change(tmp_path / f"{name}.npy")
    for call in [
        lambda: next(batches),
        lambda: list(loader),
        lambda: earlier.edge_ids(0),
        lambda: start().sample_neighbor(graph, [1], prob_name="w"),
        lambda: pickle.dumps(graph),
    ]:
        with pytest.raises(ValueError, match=rf"{name}\.npy has changed.*new graph"):
            call()


def test_a_loader_that_reads_ahead_raises(graph, tmp_path):
    np.save(tmp_path / "feat.npy", np.zeros((NODES, 64), np.float32))
    with fs.FeatureStore({"feat": tmp_path / "feat.npy"}, cpu_cache="256KiB") as store:
        loader = fs.DataLoader(start().sample_neighbor(graph, [1]).fetch_feature(store, ["feat"]))
        cut(tmp_path / "indices.npy")
        with pytest.raises(ValueError, match="has changed"):
            list(loader)


def test_a_changed_file_is_not_copied_to_a_gpu(graph, tmp_path, gpu):
    pipe = start().copy_to(gpu).sample_neighbor(graph.to(gpu), [1])
    cut(tmp_path / "indices.npy")
    with pytest.raises(ValueError, match="has changed"):
        list(pipe)


def test_pygs_interfaces_raise(graph, tmp_path):
    pytest.importorskip("torch_geometric")
    from featstore.interop.pyg import FeatureStore, GraphStore, NeighborLoader

    edges = GraphStore(graph)
    loader = NeighborLoader((FeatureStore(), edges), [1])
    cut(tmp_path / "indices.npy")
    for call in (edges.coo, edges.csc, lambda: list(loader)):
        with pytest.raises(ValueError, match="has changed"):
            call()


def test_a_datasets_mapped_graph_is_watched(tmp_path, monkeypatch):
    monkeypatch.setattr("featstore.datasets.dataset._GRAPH_SHARE", 0)  # As if it were too large.
    folder = files.write_ondisk(tmp_path / "toy", files.toy())
    graph = fs.open_dataset(folder, cache_dir=tmp_path / "cache").graph
    pipe = fs.ItemSampler(fs.ItemSet(5), 5).sample_neighbor(graph, [1])
    cut(*(tmp_path / "cache").rglob("indices.npy"))
    with pytest.raises(ValueError, match="has changed"):
        list(pipe)


@pytest.mark.parametrize("change", [os.unlink, rename_over, lambda path: path.chmod(0o400)])
def test_an_intact_mapping_stays_sound_also_when_pickled(graph, tmp_path, change):
    change(tmp_path / "indices.npy")
    assert_sound(graph)
    assert_sound(pickle.loads(pickle.dumps(graph)))


def test_an_unpickled_graph_watches_its_files(graph, tmp_path):
    twin = pickle.loads(pickle.dumps(graph))
    cut(tmp_path / "indices.npy")
    with pytest.raises(ValueError, match="has changed"):
        assert_sound(twin)


def test_a_file_that_was_cut_before_the_graph_is_built(graph, tmp_path):
    indices = np.load(tmp_path / "indices.npy", "r")
    cut(tmp_path / "indices.npy")
    with pytest.raises(ValueError, match="has changed"):
        fs.Graph.from_csc(ARRAYS["indptr"], indices)


def test_an_edit_through_the_mapping_that_wrote_the_file(tmp_path):
    indices = np.lib.format.open_memmap(path := tmp_path / "new.npy", "w+", np.int64, (NODES,))
    indices[:] = ARRAYS["indices"]
    os.utime(path, (1, 1))
    graph = fs.Graph.from_csc(ARRAYS["indptr"], indices, ARRAYS["edge_ids"])
    indices[2000] = 0
    indices.flush()
    if path.stat().st_mtime == 1:
        pytest.skip("this file system does not record writes through a mapping")
    with pytest.raises(ValueError, match="has changed"):
        assert_sound(graph)


@pytest.mark.parametrize("kind", ["copy on write", "nameless", "unlinked"])
def test_a_mapping_that_cannot_be_watched_is_copied(graph, tmp_path, kind):
    if kind == "nameless":
        with tempfile.TemporaryFile(dir=tmp_path) as file:
            indices = np.memmap(file, np.int64, "w+", shape=NODES)
        indices[:] = ARRAYS["indices"]
    else:
        indices = np.load(tmp_path / "indices.npy", "c" if kind == "copy on write" else "r+")
    if kind == "unlinked":
        os.unlink(tmp_path / "indices.npy")
    graph = fs.Graph.from_csc(ARRAYS["indptr"], indices, ARRAYS["edge_ids"])
    indices[:] = 0
    assert_sound(graph)


def test_a_graph_closes_what_it_opened(graph):
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    assert_sound(pickle.loads(pickle.dumps(graph)))
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= before
