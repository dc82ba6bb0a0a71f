"""`featstore convert --edges`: formats, ids, labels and splits."""

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

from featstore.datasets import DatasetError
from featstore.datasets.memory_limit import MemoryLimit
from featstore.datasets.tabular.id_map import IdMap
from tests.datasets.files import convert_files, labels_of, toy, write

GRAPH = toy()
RING = "0,1\n1,2\n2,3\n3,0\n"


def parquet(path, **columns):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=17)
    return path


def parts(folder, edges):
    for i, part in enumerate(np.array_split(edges, 12)):
        parquet(folder / f"part-{i}.parquet", u=part[:, 0], v=part[:, 1])
    return folder


def npz(path, **arrays):
    np.savez_compressed(path, **arrays)
    return path


EDGE_FILES = {
    "E by 2": lambda d, e: write(d / "e.npy", e),
    "2 by E": lambda d, e: write(d / "e.npy", e.T.copy()),
    "Fortran": lambda d, e: write(d / "e.npy", e.T),
    "big-endian": lambda d, e: write(d / "e.npy", e.astype(">u2")),
    "floats": lambda d, e: write(d / "e.npy", e.astype(np.float64)),
    "npz": lambda d, e: npz(d / "e.npz", edge_index=e.T.copy(), x=e),
    "npz member": lambda d, e: f"{npz(d / 'e.npz', a=e + 1, b=e)}:b",
    "raw": lambda d, e: f"{write(d / 'e.bin', e.astype(np.int32).tobytes())}:int32",
    "Parquet": lambda d, e: parquet(d / "e.parquet", dst=e[:, 1], src=e[:, 0]),
    "Parquet parts": lambda d, e: parts(d / "edges", e),
}
FEATURE_FILES = {
    "npy": lambda d, x: write(d / "x.npy", x),
    "Fortran": lambda d, x: write(d / "x.npy", np.asfortranarray(x)),
    "raw": lambda d, x: f"{write(d / 'x.bin', x.tobytes())}:float32x4",
    "CSV": lambda d, x: write(d / "x.csv.gz", x),
    "lists": lambda d, x: parquet(d / "x.parquet", id=range(len(x)), embedding=x.tolist()),
}


@pytest.mark.parametrize("name", EDGE_FILES)
def test_edge_formats(tmp_path, piece_sizes, name):
    converted = convert_files(tmp_path / "out", edges=EDGE_FILES[name](tmp_path, GRAPH.edges))
    assert (converted.edges, converted.num_nodes) == (GRAPH.edges.tolist(), GRAPH.nodes)


@pytest.mark.parametrize("name", FEATURE_FILES)
def test_feature_formats(tmp_path, piece_sizes, name):
    edges, features = write(tmp_path / "e.csv", RING), FEATURE_FILES[name](tmp_path, GRAPH.features)
    converted = convert_files(tmp_path / "out", edges=edges, features=features)
    assert converted.features["feat"] == GRAPH.features.tolist()
    assert np.load(tmp_path / "out/features/node-feat.npy", mmap_mode="r").offset == 4096


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
def test_sparse_matrices(tmp_path, piece_sizes, form):
    dense = np.triu(np.arange(64.0).reshape(8, 8) % 3)
    scipy.sparse.save_npz(path := tmp_path / "m.npz", scipy.sparse.coo_matrix(dense).asformat(form))
    converted = convert_files(tmp_path / "out", edges=path, features=path)
    assert sorted(converted.edges) == np.argwhere(dense).tolist()
    assert converted.features["feat"] == dense.tolist()
    assert converted.features["column3"] == [[dense[u, v]] for u, v in converted.edges]


def test_an_adjacency_matrix_keeps_its_isolated_nodes(tmp_path):
    matrix = scipy.sparse.coo_matrix(([1, 1], ([2, 5], [5, 2])), shape=(9, 9))
    scipy.sparse.save_npz(path := tmp_path / "m.npz", matrix)
    converted = convert_files(tmp_path / "out", edges=path)
    assert (converted.edges, converted.num_nodes, converted.ids) == ([[2, 5], [5, 2]], 9, None)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("e.npy", np.eye(4)),
        ("e.csv", np.arange(1, 401).reshape(20, 20)),
        ("e.csv", "time,u,v\n5,0,1\n6,1,2\n7,2,0\n"),
        ("e.csv", "u,weight,v\n0,1,1\n1,1,2\n2,3,0\n"),
    ],
)
def test_columns_that_may_not_be_the_ends_are_asked_about(tmp_path, name, content):
    with pytest.raises(DatasetError, match="--edge-columns"):
        convert_files(tmp_path / "out", edges=write(tmp_path / name, content))


@pytest.mark.parametrize(
    "text",
    [
        "Unnamed: 0,u,v\n0,2,1\n1,1,0\n",
        ",Unnamed: 0,u,v\n0,0,2,1\n1,1,1,0\n",
        ",u,v\n0,2,1\n1,1,0\n",
        "id1,id2,note\n2,1,a\n1,0,b\n",
    ],
)
def test_the_ends_are_found_beside_other_columns(tmp_path, text):
    converted = convert_files(tmp_path / "out", edges=write(tmp_path / "e.csv", text))
    assert (converted.edges, converted.features) == ([[2, 1], [1, 0]], {})


@pytest.mark.parametrize("spell", [lambda i: 10**17 - 977 * i, lambda i: f"n{i}", "{:03}".format])
def test_ids_follow_their_rows(tmp_path, piece_sizes, spell):
    order = np.random.default_rng(0).permutation(GRAPH.nodes).tolist()
    edges = "".join(f"{spell(u)} {spell(v)}\n" for u, v in GRAPH.edges.tolist())
    rows = "".join(f"{spell(i)}\t{i}.5\t{'abc'[i % 3]}\n" for i in order)
    files = {"edges": write(tmp_path / "e.txt", edges), "features": write(tmp_path / "x.tsv", rows)}
    converted = convert_files(tmp_path / "out", **files)
    assert converted.ids == [spell(i) for i in order]
    assert [[order[u], order[v]] for u, v in converted.edges] == GRAPH.edges.tolist()
    assert converted.features["feat"] == [[i + 0.5] for i in order]
    assert labels_of(converted) == {row: i % 3 for row, i in enumerate(order)}
    assert converted.task["class_names"] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("text", "options", "ids", "count"),
    [
        ("0,1\n1,3\n", {}, None, 4),
        ("3,1\n1,2\n", {}, [1, 2, 3], 3),
        ("0,900\n900,-4\n", {}, [-4, 0, 900], 3),
        ("3,1\n1,2\n", {"num_nodes": {None: 9}}, None, 9),
        ("10,9\n9,x\n", {"string_ids": True}, ["10", "9", "x"], 3),
    ],
)
def test_numbering_from_edges_alone(tmp_path, text, options, ids, count):
    converted = convert_files(tmp_path / "out", edges=write(tmp_path / "e.csv", text), **options)
    assert (converted.ids, converted.num_nodes) == (ids, count)


@pytest.mark.parametrize("kind", [int, str])
def test_the_id_map_grows(kind):
    values = [kind(v) for v in np.random.default_rng(0).integers(-(10**4), 10**4, 20_000).tolist()]
    array = pa.array(values)
    ids = IdMap(array.type, MemoryLimit())
    rows = np.concatenate([ids.rows(array[i : i + 700], add=True) for i in range(0, 20_000, 700)])
    assert ids.originals().to_pylist() == list(dict.fromkeys(values))
    assert ids.originals().take(rows).to_pylist() == values
    ids.sort()
    assert ids.originals().to_pylist() == sorted(set(values))
    assert ids.originals().take(ids.rows(array)).to_pylist() == values
    assert ids.rows(pa.array([kind(10**5)])).tolist() == [-1]


def test_too_many_ids_for_the_limit():
    limit = MemoryLimit(psutil.Process().memory_info().rss + (400 << 20))
    with pytest.raises(DatasetError, match="ids needs a --memory-limit"):
        IdMap(pa.int64(), limit).rows(pa.array(np.arange(2_000_000)), add=True)


@pytest.mark.parametrize(
    ("text", "labels", "classes"),
    [
        ("1\n0\n2\n1\n", {0: 1, 1: 0, 2: 2, 3: 1}, 3),
        ("label\n1.0\n0.0\nnan\n-1\n", {0: 1, 1: 0}, 2),
        ('""\n1\n0\n1\n', {1: 1, 2: 0, 3: 1}, 2),
        ("1\n-1\n-1\n1\n", {0: 1, 1: 0, 2: 0, 3: 1}, 2),
        ("node,year\n3,2020\n0,1999\n", {3: 1, 0: 0}, 2),
        ("label,id\nb,3\na,0\nNA,1\n", {3: 1, 0: 0}, 2),
        ("b b\na\nb b\na\n", {0: 1, 1: 0, 2: 1, 3: 0}, 2),
        ("0.5\n1\n2\n3\n", {0: 0.5, 1: 1, 2: 2, 3: 3}, None),
        ("id,a,b,c\n2,0,1,1\n1,1,0,0\n", {2: [0, 1, 1], 1: [1, 0, 0]}, 3),
    ],
)
def test_labels(tmp_path, text, labels, classes):
    files = {"edges": write(tmp_path / "e.csv", RING), "labels": write(tmp_path / "y.csv", text)}
    converted = convert_files(tmp_path / "out", **files)
    assert (labels_of(converted), converted.task.get("num_classes")) == (labels, classes)


def test_whole_numbers_can_be_targets_of_a_regression(tmp_path):
    edges, labels = write(tmp_path / "e.csv", RING), tmp_path / "y.csv"
    files = {"edges": edges, "labels": write(labels, "1990\n-1\nNA\n7\n"), "regression": True}
    converted = convert_files(tmp_path / "out", **files)
    assert converted.task["name"] == "node_regression"
    assert labels_of(converted) == {0: 1990, 1: -1, 3: 7}
    for text, message in {"a\nb\na\nb\n": "y.csv, line", "1\n1e39\n2\n3\n": "too large"}.items():
        write(labels, text)
        with pytest.raises(DatasetError, match=message):
            convert_files(tmp_path / "refused", **files)
    with pytest.raises(DatasetError, match="--regression needs labels"):
        convert_files(tmp_path / "refused", edges=edges, regression=True)


@pytest.mark.parametrize("how", ["named", "commented", "same file", "column", "also elsewhere"])
def test_a_label_never_stays_among_the_features(tmp_path, how):
    header = {"commented": "# x,label\n", "same file": "", "column": ""}.get(how, "x,label\n")
    files = {"features": write(tmp_path / "x.csv", header + "0.5,1\n1.5,0\n2.5,0\n3.5,1\n")}
    files |= {
        "same file": {"labels": files["features"]},
        "column": {"label_column": ["-1"]},
        "also elsewhere": {"labels": write(tmp_path / "y.npy", np.array([1.0, 0, 0, 1]))},
    }.get(how, {})
    converted = convert_files(tmp_path / "out", edges=write(tmp_path / "e.csv", RING), **files)
    assert converted.features["feat"] == [[0.5], [1.5], [2.5], [3.5]]
    assert labels_of(converted) == {0: 1, 1: 0, 2: 0, 3: 1}


@pytest.mark.parametrize(
    ("role", "name", "content", "message"),
    [
        ("features", "x.npy", np.zeros((3, 2)), r"e\.csv, line 4: 3 is not among the rows 0 to 2"),
        (
            "features",
            "x.csv",
            "id,a\n0,.1\n1,.2\n2,.3\n",
            r"e\.csv, line 4: 3 is not among the ids",
        ),
        ("features", "x.csv", "id,a\n0,.1\n1,.2\n0,.3\n", "line 4: repeats the id 0 of line 2"),
        ("features", "x.csv", ".1,.2\n.1,\n.1,.2\n.1,.2\n", "line 2: column 2 has no value"),
        ("features", "x.csv", ".1\n1e39\n.1\n.1\n", "line 2: 1e[+]39 is too large for float32"),
        ("features", "x.npy", np.array([{}] * 4), "never unpickled"),
        ("features", "x.npy", np.array(["a"] * 4), "must be numbers"),
        ("features", "x.pt", b"PK", "pickles are never loaded"),
        ("features", "x.bin", b"\0" * 8, "say what a raw file holds"),
        ("features", "x.npz", b"PK", "not a whole .npz"),
        ("features", "x.parquet", b"PAR1", "not a whole Parquet"),
        ("labels", "y.csv", "id,y\n1,0\n2,1\n1,1\n", "line 4: repeats the id of line 2"),
        ("labels", "y.csv", "0\n1\ninf\n1\n", "line 3: the label is inf"),
    ],
)
def test_bad_node_files(tmp_path, role, name, content, message):
    files = {"edges": write(tmp_path / "e.csv", RING), role: write(tmp_path / name, content)}
    with pytest.raises(DatasetError, match=message):
        convert_files(tmp_path / "out", **files)


def test_node_ids_name_the_rows_of_an_array(tmp_path):
    files = {
        "edges": write(tmp_path / "e.csv", "b,a\na,b\n"),
        "features": write(tmp_path / "x.npy", np.eye(2)),
    }
    with pytest.raises(DatasetError, match="--node-ids"):
        convert_files(tmp_path / "out", **files)
    ids = write(tmp_path / "ids.npy", np.array(["b", "a"]))
    assert convert_files(tmp_path / "out", **files, node_ids=ids).edges == [[0, 1], [1, 0]]


def test_further_columns_become_edge_features(tmp_path):
    text = "w,src,dst,note,time,clock\n1,0,1,a,1700000000000000001,1700000000.5\n0.5,1,2,b,7,2\n"
    options = {"undirected": True}
    converted = convert_files(tmp_path / "out", options, edges=write(tmp_path / "e.csv", text))
    assert converted.edges == [[0, 1], [1, 2], [1, 0], [2, 1]]
    assert converted.features == {
        "w": [[1], [0.5]] * 2,
        "time": [[1700000000000000001], [7]] * 2,
        "clock": [[1700000000.5], [2]] * 2,
    }


def test_given_sets(tmp_path):
    files = {
        "edges": write(tmp_path / "e.csv", RING),
        "labels": write(tmp_path / "y.npy", np.array([1, 0, 1, -1])),
    }
    sets = {
        "train_set": write(tmp_path / "train.txt", "2\n0\n"),
        "test_set": write(tmp_path / "test.npy", np.arange(4) == 1),
    }
    assert convert_files(tmp_path / "out", sets=sets, **files).sets == {
        "train_set": {"seeds": [2, 0], "labels": [1, 1]},
        "test_set": {"seeds": [1], "labels": [0]},
    }
    for text, cause in (("1\n0\n", "is in two sets"), ("1\n3\n", "has no label")):
        sets["test_set"] = write(tmp_path / "test.txt", text)
        with pytest.raises(DatasetError, match=rf"test\.txt, line 2: this node {cause}"):
            convert_files(tmp_path / "other", sets=sets, **files)


@pytest.mark.parametrize(
    "text",
    [
        "0\n0\n1\n1\n",
        ",0\n0,2\n1,3\n",
        ",mask\n0,False\n1,False\n2,True\n3,True\n",
        ",label\n2,1\n3,0\n",
    ],
)
def test_sets_as_numpy_and_pandas_save_them(tmp_path, text):
    converted = convert_files(
        tmp_path / "out",
        edges=write(tmp_path / "e.csv", RING),
        labels=write(tmp_path / "y.npy", np.array([1, 0, 1, 0])),
        sets={"train_set": write(tmp_path / "train.csv", text)},
    )
    assert converted.sets["train_set"]["seeds"] == [2, 3]


def test_random_node_splits(tmp_path):
    files = {
        "edges": write(tmp_path / "e.npy", GRAPH.edges),
        "labels": write(tmp_path / "y.npy", GRAPH.labels),
    }
    first, again, other = (
        convert_files(tmp_path / str(i), {"split": (0.7, 0.2, 0.1), "seed": seed}, **files)
        for i, seed in enumerate((1, 1, 2))
    )
    assert [len(items["seeds"]) for items in first.sets.values()] == [40, 16, 4]
    assert labels_of(first) == dict(enumerate(GRAPH.labels))
    assert first.sets == again.sets != other.sets


def test_held_out_edges_leave_the_graph_in_both_directions(tmp_path, piece_sizes):
    edges = np.concatenate([GRAPH.edges, GRAPH.edges[:99, ::-1]])
    path = write(tmp_path / "e.csv", np.column_stack([edges, edges.sum(axis=1)]))
    options = {"split": (0.6, 0.2, 0.2), "undirected": True}
    converted = convert_files(tmp_path / "out", options, edges=path)
    train, valid, test = (items["seeds"] for items in converted.sets.values())
    assert sorted(train + valid + test) == sorted(edges.tolist())
    assert 0.5 < len(train) / len(edges) < 0.7
    assert not any(edge in converted.edges for edge in valid + test)
    assert converted.features["column3"] == [[u + v] for u, v in converted.edges]
