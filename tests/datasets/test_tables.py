"""Tables as data teams have them, the field's formats, and the sets that are made of them."""

import datetime as dt
import json

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse
import torch

import featstore as fs
from tests.datasets.files import edges_of, labels_of, toy, write
from tests.storage.test_safetensors import save

GRAPH = toy()
EDGES = pa.table({"w": np.arange(300), "dst": GRAPH.edges[:, 1], "src": GRAPH.edges[:, 0]})
PATH = "u,v\n0,1\n1,2\n2,3\n"


def json_lines(table):
    return "".join(json.dumps(row) + "\n" for row in table.to_pylist())


def as_csv(table, header=True):
    rows = [table.column_names] * header + [row.values() for row in table.to_pylist()]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def saved_by_hugging_face(folder):
    names = ["data-00000-of-00002.arrow", "data-00001-of-00002.arrow"]
    write(folder / "d/state.json", json.dumps({"_data_files": [{"filename": n} for n in names]}))
    for name, part in zip([*names, "cache-1.arrow"], (EDGES[:99], EDGES[99:], EDGES), strict=True):
        with pa.ipc.new_stream(folder / "d" / name, EDGES.schema) as stream:
            stream.write_table(part, 40)
    return "d"


def csv_parts(folder, argument):
    write(folder / "d/_SUCCESS", "")
    write(folder / "d/part-1.csv", as_csv(EDGES[:100]))
    write(folder / "d/part-2.csv", as_csv(EDGES[100:200].select(["src", "w", "dst"])))
    write(folder / "d/part-3.csv", as_csv(EDGES[:0]))
    write(folder / "d/part-10.csv", as_csv(EDGES[200:], header=False))
    return argument


TABLES = {
    "JSON Lines": lambda d: write(d / "e.jsonl.gz", json_lines(EDGES)).name,
    "JSON Lines by content": lambda d: write(d / "e.txt", json_lines(EDGES)).name,
    "Feather": lambda d: pyarrow.feather.write_feather(EDGES, d / "e.feather") or "e.feather",
    "Hugging Face": saved_by_hugging_face,
    "a folder": lambda d: csv_parts(d, "d"),
    "a pattern": lambda d: csv_parts(d, "d/*"),
    "several files": lambda d: csv_parts(d, "d/part-1.csv d/part-2.csv --edges d/part-10.csv"),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_as_they_come(command, piece_sizes, name):
    converted = command.convert(f"--edges {TABLES[name](command.folder)}")
    assert (converted.edges, converted.features) == (
        GRAPH.edges.tolist(),
        {"w": [[i] for i in range(300)]},
    )


def test_a_line_is_skipped_in_its_own_part(command):
    command.write(a_csv="0,1\n1,2\n2,3\n", b_csv="3,4\n4\n4,5\n5,6\n")
    assert len(command.follow("--edges a.csv b.csv", "--for b.csv --skip-lines 2").edges) == 6


def test_an_array_of_no_edges(command):
    command.write(e_npy=np.zeros((0, 2), np.int64))
    assert command.convert("--edges e.npy --num-nodes 3").num_nodes == 3


def test_arrays_in_parts(command):
    command.write(e1_npy=GRAPH.edges[:99].T, e2_npy=GRAPH.edges[99:].T)
    command.write(x1_npy=GRAPH.features[:7], x2_npy=GRAPH.features[7:])
    converted = command.convert("--edges e?.npy --features x1.npy x2.npy")
    assert (converted.edges, converted.features["feat"]) == (
        GRAPH.edges.tolist(),
        GRAPH.features.tolist(),
    )


def test_hive_partitions_are_columns(command):
    table = EDGES.append_column("year", [2020 + np.arange(300) // 100])
    table = table.append_column("kind", [["a/b", "c"] * 150])
    pyarrow.dataset.write_dataset(
        table, "d", format="parquet", partitioning=["year", "kind"], partitioning_flavor="hive"
    )
    converted = command.convert("--edges d")
    order = np.ravel(converted.features["w"])
    assert converted.edges == GRAPH.edges[order].tolist()
    assert np.ravel(converted.features["year"]).tolist() == (2020 + order // 100).tolist()
    assert np.ravel(converted.features["kind"]).tolist() == (order % 2).tolist()


def test_each_column_of_a_table_of_nodes_finds_its_place(command):
    command.write(
        e_csv=PATH,
        n_csv="name,id,age,vector,notes,train_mask,is_test,label,country\n"
        'Ann,3,31,"0.5,1.5",,True,False,1,FR\nBob,2,40,"2.5,3.5",,False,True,0,DE\n'
        'Cy,1,22,"4.5,5.5",,True,False,1,\nDee,0,22,"6.5,7.5",,False,False,0,FR\n',
    )
    converted = command.convert("--edges e.csv --features n.csv")
    assert converted.features == {
        "feat": [[31, 0.5, 1.5], [40, 2.5, 3.5], [22, 4.5, 5.5], [22, 6.5, 7.5]],
        "country": [[1], [0], [2], [1]],
    }
    assert converted.sets == {
        "train_set": {"seeds": [0, 2], "labels": [1, 1]},
        "test_set": {"seeds": [1], "labels": [0]},
    }
    for line in ("left out column 'name'", "left out column 'notes'", "isolated"):
        assert line in command.printed
    assert fs.open_dataset("out").feature["country"].metadata() == {
        "vocabulary": ["DE", "FR", None]
    }
    converted = command.convert("--edges e.csv --features n.csv --feature-columns vector age")
    assert {name: rows[0] for name, rows in converted.features.items()} == {"feat": [0.5, 1.5, 31]}


def test_a_last_column_of_text_is_no_label(command):
    command.write(e_csv=PATH, n_csv="id,x,country\n0,.5,FR\n1,.5,DE\n2,.5,FR\n3,.5,DE\n")
    assert command.convert("--edges e.csv --features n.csv").task == {}


def test_a_column_may_name_the_sets(command):
    command.write(e_csv=PATH, y_csv="node,split,y\n3,test,1\n1,train,0\n0,val,1\n2,,0\n")
    sets = command.convert("--edges e.csv --labels y.csv").sets
    assert [items["seeds"] for items in sets.values()] == [[1], [0], [3]]


def test_whole_numbers_are_not_rounded_unasked(command):
    counts = [20_000_001 + i for i in range(4)]
    command.write(e_csv=PATH)
    pq.write_table(pa.table({"id": range(4), "count": counts}), "n.parquet")
    command.refuse(arguments := "--edges e.csv --features n.parquet")
    assert "would round 20000001 in column 'count'" in command.error
    converted = command.follow(arguments, "--dtype float64")
    assert converted.features["feat"] == [[count] for count in counts]


def test_nulls_in_lists_and_late_fractions(command, piece_sizes):
    table = pa.table({"id": range(4), "x": [None, [1, 2], [3, None], [5, 6]]})
    pq.write_table(table, "n.parquet")
    command.write(e_csv="src,dst,w\n" + "0,1,2\n" * 2100 + "1,2,0.5\n" + "0,1,3\n" * 99)
    converted = command.follow("--edges e.csv --features n.parquet", "--for n.parquet --fill 0")
    assert converted.features["feat"] == [[0, 0], [1, 2], [3, 0], [5, 6]]
    assert converted.features["w"] == [[2]] * 2100 + [[0.5]] + [[3]] * 99


def test_text_that_spans_lines(command, piece_sizes):
    rows = "".join(f'{i},"Title {i}\n\n# ""{i}"", more",{i}.5\n' for i in range(150))
    command.write(e_csv=PATH, n_csv=f"id,abstract,x\n{rows}")
    arguments = "--edges e.csv --features n.csv"
    assert command.convert(arguments).features == {"feat": [[i + 0.5] for i in range(150)]}
    command.write(n_csv=f"id,abstract,x\n{rows}150,a,oops\n")
    assert "n.csv, line 452: 'oops'" in command.refuse(arguments)


def test_too_many_categories(command):
    command.write(e_csv="src,dst,tag\n" + "".join(f"0,1,t{i // 3}\n" for i in range(30_006)))
    assert command.convert("--edges e.csv").features == {}
    assert "more than 10,000 values" in command.printed
    assert "too many for categories" in command.refuse("--edges e.csv --categorical tag")
    assert "10,000 relations" in command.refuse("--edges e.csv --relation-column tag")


def test_triples_keep_their_relations(command, piece_sizes):
    relations = ["likes", "rdf:type", "/film" * 60]
    rows = [(f"n{u:02}", relations[i % 3], f"n{v:02}", i) for i, (u, v) in enumerate(GRAPH.edges)]
    command.write(e_tsv="".join("\t".join(map(str, row)) + "\n" for row in rows))
    command.convert("--edges e.tsv --relation-column 2")
    data = fs.open_dataset("out")
    for i, relation in enumerate(relations):
        edge_type = f"node:{relation.replace(':', '%3A')}:node"
        assert edges_of(data.graph, edge_type) == sorted(GRAPH.edges[i::3].tolist())
        assert data.feature.read("edge", edge_type, "column4").ravel().tolist() == [
            *range(i, 300, 3)
        ]
    command.convert("--edges e.tsv --relation-column 2 --split 0.8 0 0.2")
    data = fs.open_dataset("out")
    assert sum(data.graph.num_edges.values()) + len(data.tasks[0].test_set) == 300


def test_the_fields_formats(command):
    dense = np.array([[0, 2, 0], [2, 0, 3], [0, 3, 0.0]])
    scipy.io.mmwrite("m.mtx", scipy.sparse.coo_matrix(dense), symmetry="symmetric")
    csr = scipy.sparse.csr_matrix(dense)
    parts = ("data", "indices", "indptr", "shape")
    np.savez("g.npz", **{f"{m}{p}": getattr(csr, p) for m in ("link_", "bag.") for p in parts})
    save(command.folder / "t.safetensors", other=torch.ones(2), x=torch.tensor(dense).float())
    for edges, features in [
        ("m.mtx", "m.mtx"),
        ("g.npz:link", "g.npz:bag"),
        ("m.mtx", "t.safetensors"),
    ]:
        converted = command.convert(f"--edges {edges} --features {features}")
        assert sorted(converted.edges) == np.argwhere(dense).tolist()
        assert converted.features["column3"] == [[dense[u, v]] for u, v in converted.edges]
        assert converted.features["feat"] == dense.tolist()


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_a_task_for_each_split(command, axes):
    masks = np.arange(60) % 4 == np.arange(3)[:, None]
    arrays = {"train": masks.transpose(axes), "test": np.arange(60) % 4 == 3}
    np.savez("g.npz", edges=GRAPH.edges, y=GRAPH.labels, **arrays)
    command.convert("--edges g.npz --labels g.npz --train g.npz:train --test g.npz:test")
    tasks = fs.open_dataset("out").tasks
    assert [task.train_set[:][0].tolist() for task in tasks] == [
        [*range(i, 60, 4)] for i in range(3)
    ]
    assert [len(task.test_set) for task in tasks] == [15] * 3


@pytest.mark.parametrize("spell", [str, lambda i: str(7 * i + 1), "user{}".format])
def test_sets_stay_put_as_the_data_grows(command, spell):
    def sets(count, labelled):
        order = np.random.default_rng(count).permutation(count)
        edges = "".join(f"{spell(i)},{spell(i // 2)}\n" for i in order)
        labels = "".join(f"{spell(i)},{i % 2}\n" for i in order)
        command.write(e_csv=f"src,dst\n{edges}", y_csv=f"id,label\n{labels}")
        converted = command.convert(f"--edges e.csv --split .6 .2 .2 {'--labels y.csv' * labelled}")
        ids = np.array(converted.ids or range(count))
        return [set(map(str, ids[items["seeds"]].tolist())) for items in converted.sets.values()]

    for labelled in (True, False):
        before, after = sets(2000, labelled), sets(2200, labelled)
        assert all(old < new for old, new in zip(before, after, strict=True))
        assert list(map(len, before)) == pytest.approx([1200, 400, 400], abs=70)


def test_edges_split_by_time_and_sample_by_it(command):
    start = 1_700_000_000_000_000_001
    times = start + np.random.default_rng(0).permutation(300)
    pq.write_table(EDGES.append_column("at", [pa.array(times, pa.timestamp("ns"))]), "e.parquet")
    converted = command.convert("--edges e.parquet --split-by-time")
    found = [sorted(items["timestamp"]) for items in converted.sets.values()]
    assert found == [[*range(start + a, start + b)] for a, b in ((0, 180), (180, 240), (240, 300))]
    assert converted.edges == GRAPH.edges[times < start + 180].tolist()

    graph = fs.open_dataset("out").graph
    items = fs.ItemSet((torch.arange(60), torch.full((60,), start + 50)), ("seeds", "timestamp"))
    pipe = fs.ItemSampler(items, batch_size=60)
    (batch,) = pipe.temporal_sample_neighbor(graph, [-1], edge_timestamp_attr_name="at")
    assert len(batch.sampled_subgraphs[0].sampled_csc.indices) == 50


def test_nodes_split_at_given_times(command):
    days = ["2021-03-01", "2020-01-01T01:00:00", "2022-01-01", "2021-01-01"]
    rows = "".join(f"{i},{day},0.5,{i % 2}\n" for i, day in enumerate(days))
    command.write(e_csv=PATH, n_csv=f"id,joined,x,label\n{rows}")
    arguments = "--edges e.csv --features n.csv --split-by-time 2021-01-01"
    converted = command.convert(f"{arguments} 2021-06-01")
    assert [items["seeds"] for items in converted.sets.values()] == [[1], [0, 3], [2]]
    assert labels_of(converted) == {0: 0, 1: 1, 2: 0, 3: 1}
    seconds = [
        dt.datetime.fromisoformat(d).replace(tzinfo=dt.timezone.utc).timestamp() for d in days
    ]
    joined = fs.open_dataset("out").graph.node_attributes["joined"]
    assert joined.tolist() == [int(second) * 10**9 for second in seconds]
    assert "'soon' is not an ISO 8601 time" in command.refuse(f"{arguments} soon")
    assert "--time-column" in command.refuse("--edges e.csv --split-by-time")
