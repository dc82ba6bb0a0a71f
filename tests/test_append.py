"""Features, graphs and embeddings that grow."""

import errno
import os
import threading

import numpy as np
import pytest
import torch

import featstore as fs
from tests.support.tables import assert_same, hits_of, random_ids, random_table, stored

TABLE = random_table((4000, 64))
OLD = 3000


@pytest.fixture
def path(tmp_path):
    return stored(TABLE[:OLD], tmp_path)


@pytest.mark.parametrize("budgets", [("auto", "auto"), (200_000, 0), ("auto", 0), (0, 200_000)])
def test_caches_stay_warm_and_numpy_reads_the_file(path, device, budgets):
    feature, ids = fs.Feature(path, *budgets, device, writable=True), torch.arange(0, 500, 25)
    feature.read(ids)
    hits = hits_of(feature, ids)
    for rows in TABLE[OLD:].split(200):
        before = feature.stats().disk_bytes_read
        new = feature.append(rows)
        assert hits_of(feature, ids) == hits
        assert feature.stats().disk_bytes_read - before < TABLE.nbytes / 2 or hits["disk"]
        assert_same(feature.read(new[:5]), rows[:5])
    assert_same(feature[::97], TABLE[::97])
    assert_same(torch.from_numpy(np.load(path)), TABLE)


def test_a_whole_copy_does_not_outgrow_its_budget(path):
    budget = TABLE[: OLD + 10].nbytes
    feature = fs.Feature(path, budget, writable=True)
    for rows in TABLE[OLD:].split(200):
        feature.read([0])
        feature.append(rows)
        assert feature.stats().cpu.memory_bytes <= budget
    assert_same(feature.read(), TABLE)


def test_an_empty_file_grows(tmp_path):
    feature = fs.Feature.create(tmp_path / "new.npy", (0, 64), torch.float32)
    assert feature.read().shape == (0, 64)
    for rows in TABLE.split(1500):
        feature.append(rows)
    assert_same(feature.read(), TABLE)


def test_readers_go_on_while_the_rows_are_written(path, monkeypatch):
    feature, seen, sync = fs.Feature(path, 0, writable=True), [], os.fsync

    feature.read([0])

    def sync_after_a_read(fd):
        reader = threading.Thread(target=lambda: seen.append(feature.read()))
        reader.start()
        reader.join()
        seen.append(torch.from_numpy(np.load(path)))  # What a kill would leave now.
        sync(fd)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync_after_a_read)
        feature.append(TABLE[OLD:])
    assert len(seen) == 2
    for rows in seen:
        assert_same(rows, TABLE[:OLD])


@pytest.mark.slow
def test_threads_append_and_update_beside_a_loader(path, device):
    feature = fs.Feature(path, 300_000, 100_000, writable=True)
    graph = fs.Graph.from_edges(random_ids(OLD, 9000), random_ids(OLD, 9000, 1), OLD)
    pipe = fs.ItemSampler(fs.ItemSet(300, "seeds"), 20).sample_neighbor(graph, [3])
    store = fs.FeatureStore({"x": feature}, 300_000, 100_000)
    loader, added = fs.DataLoader(pipe.fetch_feature(store, ["x"]).copy_to(device)), []

    def append(part):
        for rows in part.split(125):
            added.append((feature.append(rows), rows))
            feature.update(TABLE[:1], [0])

    threads = [threading.Thread(target=append, args=[part]) for part in TABLE[OLD:].chunk(2)]
    for epoch in range(2):
        for number, batch in enumerate(loader):
            if (epoch, number) == (0, 3):
                [thread.start() for thread in threads]
            assert_same(batch.node_features["x"], TABLE[batch.input_nodes.cpu()])
        [thread.join() for thread in threads]
    assert len(feature) == len(TABLE)
    for ids, rows in added:
        assert_same(feature.read(ids[::25]), rows[::25])


def test_the_rows_of_a_killed_append_are_ignored_and_replaced(path):
    with path.open("ab") as file:
        file.write(bytes(range(250)) * 9)
    feature = fs.Feature(path, writable=True)
    assert len(feature) == OLD
    feature.append(TABLE[OLD : OLD + 1])
    assert_same(fs.Feature(path).read(), TABLE[: OLD + 1])


def test_another_feature_on_the_file_refuses_to_read_or_overwrite(path):
    other = fs.Feature(path, writable=True)
    fs.Feature(path, writable=True).append(TABLE[OLD:])
    for call in (other.read, lambda: other.append(TABLE[:1])):
        with pytest.raises(OSError, match=r"appended to.*make a new feature"):
            call()
    assert_same(fs.Feature(path).read(), TABLE)


def test_a_packed_copy_is_removed(path):
    feature = fs.Feature(path, 200_000, writable=True)
    graph = fs.Graph.from_edges(random_ids(OLD, 9000), random_ids(OLD, 9000, 1), OLD)
    pipe = fs.ItemSampler(fs.ItemSet(300, "seeds"), 20).sample_neighbor(graph, [3])
    fs.pack(pipe.fetch_feature(fs.FeatureStore({"x": feature}, 200_000), ["x"]))
    feature.read([0])
    assert list(path.parent.glob("*.packed/*"))
    feature.append(TABLE[OLD:])
    assert not list(path.parent.glob("*.packed/*"))
    assert_same(feature.read(), TABLE)


def test_a_full_disk_leaves_the_table_as_it_was(path, monkeypatch):
    feature, size, write = fs.Feature(path, writable=True), path.stat().st_size, os.pwrite

    def write_a_little(fd, data, offset):
        if offset > size:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(fd, data[:100], offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", write_a_little)
        with pytest.raises(OSError, match=f"No space.*{path.name}"):
            feature.append(TABLE[OLD:])
    assert path.stat().st_size == size
    assert_same(feature.read(), TABLE[:OLD])


def test_what_cannot_grow_is_refused(path, tmp_path):
    for kind in ("tensor", "raw", "fortran", "big-endian"):
        with pytest.raises(TypeError, match=r"only a \.npy file can grow"):
            fs.Feature(stored(TABLE, tmp_path, kind), writable=True).append(TABLE)
    with pytest.raises(PermissionError, match="writable=True"):
        fs.Feature(path).append(TABLE)
    with pytest.raises(TypeError, match="float64"):
        fs.Feature(path, writable=True).append(TABLE.double())
    with pytest.raises(ValueError, match="shape"):
        fs.Feature(path, writable=True).append(TABLE[0])
    with path.open("ab") as file:
        np.save(file, [1, 2])
    with pytest.raises(ValueError, match="another array follows"):
        fs.Feature(path, writable=True).append(TABLE)


def assert_same_graph(graph, expected):
    assert graph.num_nodes == expected.num_nodes
    for kind, edges in expected.relations.items():
        for ours, theirs in zip(graph.relations[kind].arrays, edges.arrays, strict=True):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("undirected", [False, True])
def test_an_extended_graph_equals_one_built_whole(undirected):
    old, new = random_ids(50, 600).view(2, -1), random_ids(70, 200, 1).view(2, -1)
    graph = fs.Graph.from_edges(*old, undirected=undirected)
    whole = fs.Graph.from_edges(*torch.cat([old, new], 1), undirected=undirected)
    assert_same_graph(graph.extended(*new, undirected=undirected), whole)
    assert graph.extended([], [], 99).num_nodes == 99
    with pytest.raises(ValueError, match="cannot fall below 50"):
        graph.extended([0], [1], 10)


def test_a_typed_graph_gains_nodes_edges_and_relations():
    old, new = {"a:x:b": ([0, 1], [2, 0]), "b:y:b": ([1], [2])}, {"b:z:a": ([4], [1])}
    graph = fs.Graph.from_edges(old, num_nodes={"a": 2, "b": 3})
    whole = fs.Graph.from_edges(
        old | new | {"a:x:b": ([0, 1, 1], [2, 0, 2])}, None, {"a": 2, "b": 5}
    )
    assert_same_graph(graph.extended(new | {"a:x:b": ([1], [2])}, num_nodes={"b": 5}), whole)


@pytest.mark.parametrize("cpu_cache", ["auto", 50_000])
def test_an_embedding_resumes_in_a_larger_table(tmp_path, cpu_cache):
    def step(embedding):
        embedding(torch.arange(0, 700, 3)).square().sum().backward()
        embedding.optimizer.step()
        embedding.zero_grad()

    small = fs.Embedding(701, 16, fs.SparseAdam())
    step(small)
    small.save(tmp_path / "saved")
    large = fs.Embedding(2000, 16, fs.SparseAdam(), cpu_cache=cpu_cache)
    fresh = large(torch.arange(701, 2000)).detach()
    large.load(tmp_path / "saved", grow=True)
    step(small)
    step(large)
    assert_same(large(torch.arange(2000)), torch.cat([small(torch.arange(701)), fresh]))
    with pytest.raises(fs.CheckpointError, match="shape"):
        fs.Embedding(700, 16, None).load(tmp_path / "saved", grow=True)


@pytest.mark.parametrize("undirected", [False, True])
def test_an_extended_graph_keeps_its_weights_and_attributes(undirected):
    edges, ages, weights = random_ids(20, 200).view(2, -1), torch.arange(25), torch.arange(100) % 3

    def built(nodes, count):
        graph = fs.Graph.from_edges(*edges[:, :count], nodes, undirected)
        graph.add_node_attribute("age", ages[:nodes])
        return graph.add_edge_weights("w", weights[:count])

    def extended(**rows):
        return built(20, 60).extended(*edges[:, 60:], 25, undirected, **rows)

    whole, nodes = built(25, 100), {"age": ages[20:]}
    graph = extended(node_attributes=nodes, edge_attributes={"w": weights[60:]})
    assert torch.equal(graph.node_attributes["age"], ages)
    assert torch.equal(graph.edge_attributes["w"], whole.edge_attributes["w"])
    taken = [g.sample_neighbors(ages, -1, probs_name="w").original_edge_ids for g in (graph, whole)]
    assert torch.equal(*taken)
    assert torch.equal(graph.extended([], []).edge_attributes["w"], whole.edge_attributes["w"])
    assert "w" not in extended(node_attributes=nodes, edge_attributes={"w": None}).edge_attributes
    with pytest.raises(ValueError, match="new nodes need their 'age'"):
        extended()
    with pytest.raises(ValueError, match="new edges need their 'w'"):
        extended(node_attributes=nodes)
    with pytest.raises(ValueError, match="100 entries"):
        extended(node_attributes=nodes, edge_attributes={"w": weights})


def test_only_the_types_that_grow_need_new_attributes():
    edges = {"a:x:a": ([0], [1]), "a:y:a": ([1], [0]), "a:z:a": ([1], [1])}
    graph = fs.Graph.from_edges(edges, num_nodes={"a": 2})
    graph.add_edge_weights("w", {"a:x:a": torch.tensor([2]), "a:y:a": torch.tensor([3])})
    rows = {"w": {"a:x:a": torch.tensor([4]), "a:new:a": torch.tensor([5])}}
    grown = graph.extended({"a:x:a": ([1], [0]), "a:new:a": ([0], [0])}, edge_attributes=rows)
    typed = {kind: own.tolist() for kind, own in grown.edge_attributes.typed("w").items()}
    assert typed == {"a:x:a": [4, 2], "a:y:a": [3], "a:new:a": [5]}
    with pytest.raises(ValueError, match="old edges of a:z:a have no 'w'"):
        graph.extended({"a:z:a": ([0], [0])}, edge_attributes={"w": {"a:z:a": torch.tensor([4])}})
