import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import yaml

from featstore.datasets import DatasetError, dataset, open_dataset
from featstore.datasets.convert import Options, convert
from featstore.datasets.derived import DerivedCache
from featstore.datasets.formats import igb
from featstore.datasets.lazy_array import ComputedArray
from featstore.datasets.spec import FeatureSpec
from tests.datasets import files
from tests.datasets.files import edges_of, toy, write, write_ondisk

GRAPH = toy()
EDGES = sorted(GRAPH.edges.tolist())
BOTH_WAYS = sorted(EDGES + GRAPH.edges[:, ::-1].tolist())


def sets_of(task):
    return task.train_set, task.validation_set, task.test_set


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def edit_metadata(folder, change):
    metadata = yaml.safe_load((folder / "metadata.yaml").read_text())
    change(metadata)
    write(folder / "metadata.yaml", yaml.safe_dump(metadata))


@pytest.fixture(params=["in place", "converted"])
def opened(request, tmp_path):
    def open_it(folder, undirected=None):
        if request.param == "in place":
            return open_dataset(folder, undirected=undirected)
        convert(folder, tmp_path / "out", Options(undirected=undirected))
        shutil.rmtree(folder)
        return open_dataset(tmp_path / "out")

    return open_it


@pytest.mark.parametrize("writer", [write_ondisk, files.write_ogb_text, files.write_ogb_binary])
def test_layouts(tmp_path, piece_sizes, opened, writer):
    data = opened(writer(tmp_path / "toy", GRAPH))
    assert edges_of(data.graph) == EDGES
    assert np.array_equal(data.feature["feat"].read(), GRAPH.features)
    (task,) = data.tasks
    assert (task.metadata["name"], task.metadata["num_classes"]) == ("node_classification", 3)
    for items, ids in zip(sets_of(task), GRAPH.splits, strict=True):
        seeds, labels = items[:]
        assert (seeds.tolist(), labels.tolist()) == (ids.tolist(), GRAPH.labels[ids].tolist())
        assert labels.dtype == torch.int64
    assert data.all_nodes_set[:].tolist() == list(range(GRAPH.nodes))


@pytest.mark.parametrize(
    ("undirected", "edges"), [(None, BOTH_WAYS), (True, BOTH_WAYS), (False, EDGES)]
)
def test_ogb_mirrors_what_it_lists_once(tmp_path, opened, undirected, edges):
    data = opened(files.write_ogb_text(tmp_path / "ogbn_products", GRAPH), undirected)
    assert edges_of(data.graph) == edges


def test_undirected_is_idempotent(tmp_path, opened):
    symmetric = toy()
    symmetric.edges = np.array(BOTH_WAYS)
    assert edges_of(opened(write_ondisk(tmp_path / "toy", symmetric), True).graph) == BOTH_WAYS


@pytest.mark.parametrize("undirected", [False, True])
def test_each_edge_finds_its_own_feature(tmp_path, piece_sizes, opened, undirected):
    data = opened(write_ondisk(tmp_path / "toy", GRAPH, edge_features=True), undirected)
    edges = data.graph.relations[None]
    rows = data.feature.read("edge", None, "row", edges.edge_ids)[:, 0]
    pairs = np.column_stack([edges.indices, np.repeat(range(GRAPH.nodes), np.diff(edges.indptr))])
    tidy = np.sort if undirected else np.asarray
    assert np.array_equal(tidy(GRAPH.edges[rows]), tidy(pairs))
    assert set(rows.tolist()) == set(range(len(EDGES)))
    assert data.feature.metadata("node", None, "feat") == {"unit": "m"}


def test_typed_ogb(tmp_path, opened):
    data = opened(files.write_ogb_typed(tmp_path / "mag", GRAPH), True)
    assert data.graph.num_nodes == {"author": 5, "paper": GRAPH.nodes}
    assert edges_of(data.graph, "author:writes:paper") == [[i, 2 * i] for i in range(5)]
    assert edges_of(data.graph, "paper:rev_writes:author") == [[2 * i, i] for i in range(5)]
    assert {*map(tuple, edges_of(data.graph, "paper:cites:paper"))} == {*map(tuple, BOTH_WAYS)}
    reltype = data.feature.read("edge", "paper:rev_writes:author", "reltype")
    assert reltype.tolist() == [[i] for i in range(5)]
    assert np.array_equal(data.feature.read("node", "paper", "feat"), GRAPH.features)
    assert data.tasks[0].test_set[:]["paper"][0].tolist() == GRAPH.splits[2].tolist()
    assert len(data.all_nodes_set) == 5 + GRAPH.nodes


def test_typed_binary_ogb(tmp_path, opened):
    (raw := tmp_path / "kg" / "raw").mkdir(parents=True)
    np.savez(raw / "num_nodes_dict.npz", drug=[2], gene=[3])
    np.savez(raw / "num_edges_dict.npz", drug___hits___gene=[2])
    np.savez(raw / "edge_index_dict.npz", drug___hits___gene=[[0, 1], [2, 0]])
    np.savez(raw / "node_feat_dict.npz", gene=np.eye(3))
    data = opened(raw.parent)
    assert edges_of(data.graph, "drug:hits:gene") == [[0, 2], [1, 0]]
    assert np.array_equal(data.feature.read("node", "gene", "feat"), np.eye(3))


@pytest.mark.parametrize(("headers", "typed"), [(True, False), (False, True)])
def test_igb(tmp_path, monkeypatch, opened, headers, typed):
    monkeypatch.setattr(igb, "_WIDTH", 4)
    root = tmp_path / "tiny" / "processed"
    write(root / "paper__cites__paper/edge_index.npy", GRAPH.edges)
    for name, array in (("feat", GRAPH.features), ("label_19", GRAPH.labels.astype(np.float32))):
        write(root / f"paper/node_{name}.npy", array if headers else array.tobytes())
    if typed:
        write(root / "paper__topic__fos/edge_index.npy", np.array([[7, 0], [1, 1]]))
        write(root / "fos/node_feat.npy", GRAPH.features[:2])
    data = opened(root.parent)
    assert edges_of(data.graph, "paper:cites:paper" if typed else None) == EDGES
    assert not typed or edges_of(data.graph, "paper:topic:fos") == [[1, 1], [7, 0]]
    paper = "paper" if typed else None
    assert np.array_equal(data.feature.read("node", paper, "feat"), GRAPH.features)
    validation = data.tasks[0].validation_set[:]
    seeds, labels = validation["paper"] if typed else validation
    assert (seeds.tolist(), labels.tolist()) == (list(range(36, 48)), [0, 1, 2] * 4)


@pytest.mark.parametrize("store", [np.asfortranarray, lambda x: x.astype(">f4")])
def test_foreign_feature_files(tmp_path, opened, store):
    folder = write_ondisk(tmp_path / "toy", GRAPH)
    np.save(folder / "feat.npy", store(GRAPH.features))
    assert np.array_equal(opened(folder).feature["feat"].read(), GRAPH.features)


def test_derived_files_are_built_once_and_again_on_change(tmp_path, cache_folder):
    folder = write_ondisk(tmp_path / "toy", GRAPH)
    source = snapshot(folder)
    open_dataset(folder)
    built = snapshot(cache_folder)
    assert [path.name for path in built if path.suffix == ".npy" and "ind" not in path.name] == []
    open_dataset(folder)
    assert (snapshot(cache_folder), snapshot(folder)) == (built, source)

    path = write(folder / "edges.csv", GRAPH.edges[:, ::-1])
    os.utime(path, ns=(0, source[path] + 1))
    assert edges_of(open_dataset(folder).graph) == sorted(GRAPH.edges[:, ::-1].tolist())
    assert len(snapshot(cache_folder)) == len(built)


def test_a_converted_dataset_brings_its_graph_even_when_moved(tmp_path, cache_folder):
    convert(write_ondisk(tmp_path / "toy", GRAPH), tmp_path / "out", Options(undirected=True))
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert edges_of(open_dataset(moved).graph) == edges_of(
        open_dataset(moved, undirected=True).graph
    )
    assert not cache_folder.exists()
    np.save(moved / "edges.npy", [[0, 1, 2], [1, 2, 3]])
    assert edges_of(open_dataset(moved).graph) == [[0, 1], [1, 2], [2, 3]]
    assert open_dataset(moved, undirected=True).graph.num_edges == 6


def test_ranks_that_start_together_build_once(tmp_path):
    source, builds = write(tmp_path / "source.txt", "x"), []

    def build(folder, scratch):
        builds.append(write(folder / "result.txt", "whole"))

    def rank(i):
        return (
            DerivedCache(tmp_path).get(f"e{i // 8}", [source], build) / "result.txt"
        ).read_text()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(rank, range(160))) == {"whole"}
    assert len(builds) == 20
    assert not list(DerivedCache(tmp_path).folder.glob(".*"))


def test_a_graph_too_large_for_memory_stays_mapped(tmp_path, monkeypatch):
    folder = write_ondisk(tmp_path / "toy", GRAPH)
    assert open_dataset(folder).graph.relations[None].indices.flags.writeable
    monkeypatch.setattr(dataset, "available_memory", lambda: 100)
    graph = open_dataset(folder).graph
    assert not graph.relations[None].indices.flags.writeable
    assert edges_of(graph) == EDGES


@pytest.mark.slow
def test_a_second_open_needs_no_parser(tmp_path):
    open_dataset(folder := files.write_ogb_text(tmp_path / "toy", GRAPH))
    code = (
        "import sys; sys.modules['pyarrow'] = None; from featstore.datasets import open_dataset;"
        "print(open_dataset(sys.argv[1]).graph.num_edges)"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code, folder])) == len(EDGES)


def cut(path):
    path.write_bytes(path.read_bytes()[:-8])


FAULTS = {
    r"edges\.csv, line 3: there is no node 60": lambda d: write(d / "edges.csv", "0,1\n\n1,60\n"),
    r"edges\.csv, line 1: edges need 2 columns": lambda d: write(d / "edges.csv", "0,1,2\n"),
    r"feat\.npy: has 3 rows, but there are 60": lambda d: write(d / "feat.npy", np.eye(3)),
    r"feat\.npy: cut short": lambda d: cut(d / "feat.npy"),
    r"feature_data\[0\]: .*feat\.npy does not exist": lambda d: (d / "feat.npy").unlink(),
    r"setseeds\.npy, row 1: there is no node -1": lambda d: write(
        d / "test_setseeds.npy", np.array([0, -1])
    ),
    r"setlabels\.npy: has 2 rows": lambda d: write(d / "test_setlabels.npy", np.array([0, 1])),
    r"metadata\.yaml, line 2: not YAML": lambda d: write(d / "metadata.yaml", "graph:\n\tnodes:"),
    "not YAML": lambda d: write(d / "metadata.yaml", "graph: !!python/object/apply:id [1]"),
    r"graph\.nodes\[0\]: 'num' is missing": lambda d: edit_metadata(
        d, lambda m: m["graph"]["nodes"][0].clear()
    ),
    "torch files are pickles": lambda d: edit_metadata(
        d, lambda m: m["feature_data"][0].update(format="torch")
    ),
    "newer featstore": lambda d: edit_metadata(d, lambda m: m.update(featstore={"version": 3})),
    "not a folder with": lambda d: (d / "metadata.yaml").unlink(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(tmp_path, opened, message):
    FAULTS[message](folder := write_ondisk(tmp_path / "toy", GRAPH))
    with pytest.raises(DatasetError, match=message):
        opened(folder)


def test_a_set_may_not_name_an_unlabelled_node(tmp_path):
    graph = toy()
    graph.splits[2] = graph.splits[2][1:]
    folder = files.write_ogb_binary(tmp_path / "toy", graph)
    write(folder / "split/time/test.csv.gz", GRAPH.splits[2][::-1])
    with pytest.raises(DatasetError, match=r"test\.csv\.gz, line 15: its label, nan, is not"):
        open_dataset(folder)


def test_a_bad_graph_stops_the_features_that_are_read_beside_it(
    tmp_path, cache_folder, monkeypatch
):
    folder = files.write_ogb_text(tmp_path / "toy", GRAPH)
    write(folder / "raw" / "edge.csv.gz", "0,9999\n")

    def endless():
        while True:
            yield GRAPH.features[:0]

    monkeypatch.setattr(FeatureSpec, "rows", lambda self: ComputedArray(endless, self.table))
    with pytest.raises(DatasetError, match="there is no node 9999"):
        open_dataset(folder)
    assert not list(cache_folder.glob("*/*"))


def test_a_thread_that_outlives_the_main_one_can_open_a_dataset(tmp_path, monkeypatch):
    folder = files.write_ogb_text(tmp_path / "toy", GRAPH)
    open_dataset(folder)
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert np.array_equal(open_dataset(folder).feature["feat"][:], GRAPH.features)
