"""A dataset that was appended to equals one converted whole, up to the numbers of its nodes."""

import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import featstore as fs
from featstore.cli import main
from tests.datasets.files import edges_of

DAYS = [range(40), range(40, 55), range(55, 60)]
NAMES = {"names": "n{}".format, "sparse": lambda node: 7 * (99 - node), "rows": int}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_days(name, has_weights=True):
    """Each day's edges touch a node of that day, and it brings a new colour and a new class."""
    rng = np.random.default_rng(0)
    for day, nodes in enumerate(DAYS):
        rows = [
            f"{name(n)},{n}.5,{-n}.25,{'zyxw'[n % (day + 2)]}ish,{'dcba'[n % (day + 2)]}"
            for n in nodes
        ]
        Path(f"n{day}.csv").write_text("\n".join(["id,x,y,colour,label", *rows]))
        pairs = [(n, int(rng.integers(nodes.stop)))[:: rng.choice([1, -1])] for n in [*nodes] * 3]
        rows = [f"{name(a)},{name(b)}" + f",{a + b}.5" * has_weights for a, b in pairs]
        Path(f"e{day}.csv").write_text("\n".join(["src,dst" + ",weight" * has_weights, *rows]))


def convert(arguments):
    return main(["convert", *shlex.split(arguments)])


def contents(path):
    """All that a dataset holds, in terms of the original ids."""
    dataset = fs.open_dataset(path)
    ids = dataset.original_ids(torch.arange(dataset.graph.num_nodes))
    assert dataset.node_numbers(ids).tolist() == list(range(len(ids)))
    edges, found = dataset.graph.relations[None], {}
    pairs = ids[np.stack([edges.indices, np.repeat(range(len(ids)), np.diff(edges.indptr))], 1)]
    found["edges"] = sorted(pairs.tolist())
    for key in dataset.feature.keys():  # noqa: SIM118
        rows = (feature := dataset.feature[key]).read().tolist()
        if words := feature.metadata().get("vocabulary"):
            rows = [words[code] for (code,) in rows]
        if key[0] == "edge":
            rows = [rows[i] for i in edges.edge_ids]
        found[key] = sorted(zip((ids if key[0] == "node" else pairs).tolist(), rows, strict=True))
    for task in dataset.tasks:
        found["classes"], names = task.metadata.get("num_classes"), task.metadata.get("class_names")
        for name in ("train_set", "validation_set", "test_set"):
            items = (own := getattr(task, name)).take(range(len(own)))
            seeds = ids[items["seeds"].numpy()].tolist()
            labels = [names[label] for label in items["labels"]] if names else seeds
            found[name] = sorted(zip(seeds, labels, strict=True))
    return found


@pytest.mark.parametrize(
    ("ids", "has_nodes", "options"),
    [
        ("names", True, ""),
        ("sparse", True, "--undirected --dtype int8 --seed 3"),
        ("rows", True, "--self-loops --split 0.5 0.3 0.2"),
        ("rows", False, "--undirected"),
        ("names", False, "--split 0.8 0.1 0.1"),
        ("sparse", False, ""),
    ],
)
@pytest.mark.slow
def test_appending_equals_converting_whole(ids, has_nodes, options, piece_sizes):
    write_days(NAMES[ids], has_weights="loops" not in options)

    def files(day):
        return f"--edges e{day}.csv" + f" --features n{day}.csv" * has_nodes

    assert convert(f"{files('*')} {options} --out whole") == 0
    assert convert(f"{files(0)} {options} --out grown") == 0
    first = fs.open_dataset("grown")
    for day in (1, 2):
        assert convert(f"{files(day)} {options * (day - 1)} --out grown --append") == 0
    assert contents("grown") == contents("whole")
    assert not Path("cache").exists()  # The merged graph is the one that was opened.
    old, grown = torch.arange(40), fs.open_dataset("grown")
    assert grown.original_ids(old).tolist() == first.original_ids(old).tolist()
    for key in first.feature.keys():  # noqa: SIM118
        assert torch.equal(grown.feature[key].read(old), first.feature[key].read(old))
    assert convert("grown --out joined") == 0
    assert contents("joined") == contents("whole")
    versions = [
        yaml.safe_load(Path(name, "metadata.yaml").read_text())["featstore"]["version"]
        for name in ("grown", "joined")
    ]
    assert versions == [2, 1]


@pytest.mark.slow
def test_a_kill_at_any_point_leaves_the_old_dataset_or_the_new(monkeypatch):
    write_days(NAMES["names"])
    convert("--edges e0.csv --features n0.csv --out grown")
    old, copies = contents("grown"), []
    adding = "--edges e1.csv --features n1.csv --append --out"

    def copying_first(call):
        def step(*arguments, **options):
            shutil.copytree("grown", f"killed{len(copies)}", symlinks=True)
            copies.append(f"killed{len(copies)}")
            return call(*arguments, **options)

        return step

    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        for name in ("fsync", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        assert convert(f"{adding} grown") == 0
    new, seen = contents("grown"), [contents(copy) for copy in copies]
    stale = seen.count(old)
    assert 0 < stale < len(seen)
    assert seen == [old] * stale + [new] * (len(seen) - stale)
    for copy in copies[:stale:4] + copies[stale - 1 : stale] * ((stale - 1) % 4 > 0):
        assert convert(f"{adding} {copy}") == 0
        assert contents(copy) == new


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        ("id,x,y,colour,label\nn3,1,2,red,a", "", "has the id 'n3' already"),
        ("id,y,x,colour,label\nnew,1,2,red,a", "", "names or order"),
        ("id,x,y,label\nnew,1,2,a", "", "lack the dataset's feature 'colour'"),
        ("id,x,y,colour,label\nother,1,2,red,a", "", "'new' is not among"),
        ("id,x,y,colour,label\nnew,1,2,red,01", "", "classes are names; say --categorical"),
        ("id,x,y,colour,label\nnew,1,2,red,a", "--undirected", "another --undirected"),
    ],
)
def test_files_that_do_not_fit_change_nothing(nodes, options, message, capsys):
    write_days(NAMES["names"])
    convert("--edges e0.csv --features n0.csv --out grown")
    old = contents("grown")
    Path("n.csv").write_text(nodes)
    Path("e.csv").write_text("src,dst,weight\nnew,n1,2.5")
    assert convert(f"--edges e.csv --features n.csv --out grown --append {options}") == 1
    assert message in capsys.readouterr().err
    assert contents("grown") == old


def test_a_typed_dataset_gains_one_type_of_nodes():
    Path("a.csv").write_text("user,film\nann,10\nbob,30")
    Path("b.csv").write_text("user,film\ncy,30\nann,30")
    assert convert("--edges user:saw:film=a.csv --undirected --out grown") == 0
    assert convert("--edges user:saw:film=b.csv --out grown --append") == 0
    dataset = fs.open_dataset("grown")
    assert edges_of(dataset.graph, "film:rev_saw:user") == [[0, 0], [1, 0], [1, 1], [1, 2]]
    assert dataset.node_numbers([["cy", "dee"]], "user", default=-1).tolist() == [[2, -1]]
    assert dataset.original_ids(1, "film") == 30
    with pytest.raises(KeyError, match="20"):
        dataset.node_numbers([10, 20], "film")
    with pytest.raises(TypeError, match="strings"):
        dataset.node_numbers([1], "user")
    with pytest.raises(ValueError, match="node_type must be one of"):
        dataset.original_ids([0])


def test_arrays_with_no_ids_count_on_and_can_be_updated():
    for day, edges in enumerate(([[0, 1], [1, 2], [2, 0]], [[3, 0], [4, 3], [1, 4]])):
        np.save(f"e{day}.npy", edges)
        np.save(f"x{day}.npy", np.full((3 - day, 2), day, np.float32))
        np.save(f"y{day}.npy", np.arange(3 - day) + 2 * day)
        files = f"--edges e{day}.npy --features x{day}.npy --labels y{day}.npy"
        assert convert(f"{files} --out grown {'--append' * day}") == 0
    dataset = fs.open_dataset("grown", writable=True)
    dataset.feature["feat"].update(torch.full((2, 2), 7.0), [0, 4])
    assert fs.open_dataset("grown").feature["feat"].read()[:, 0].tolist() == [7, 0, 0, 1, 7]
    assert dataset.tasks[0].metadata["num_classes"] == 4
    with pytest.raises(ValueError, match="convert --append"):
        dataset.feature["feat"].append(torch.ones(1, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "has_weights"),
    [
        ("--undirected", True),
        ("--self-loops", False),
        ("--undirected --self-loops --split 0.6 0.2 0.2", False),
    ],
)
def test_a_listed_edge_replaces_an_added_reverse_or_loop(options, has_weights):
    rng = np.random.default_rng(0)
    for day in range(5):  # So few nodes give many repeats, reverses and loops.
        pairs = rng.integers(6 + day, size=(30, 2))
        rows = [f"n{a},n{b}" + f",{a * b}.5" * has_weights for a, b in pairs]
        Path(f"e{day}.csv").write_text("\n".join(["src,dst" + ",weight" * has_weights, *rows]))
    assert convert(f"--edges e*.csv {options} --out whole") == 0
    for day in range(3):
        assert convert(f"--edges e{day}.csv {options} --out grown {'--append' * bool(day)}") == 0
    assert convert("grown --out joined") == 0
    for out in ("grown", "joined"):
        for day in (3, 4):
            assert convert(f"--edges e{day}.csv --out {out} --append") == 0
        assert contents(out) == contents("whole")


def test_an_added_reverse_cannot_get_other_features(capsys):
    for name, rows in {"a": "x,y,1.5\ny,z,2.5", "b": "x,z,1.5\nz,y,3.5", "c": "z,y,2.5"}.items():
        Path(f"{name}.csv").write_text(f"src,dst,weight\n{rows}")
    assert convert("--edges a.csv --undirected --out grown") == 0
    old = contents("grown")
    assert convert("--edges b.csv --out grown --append") == 1
    assert "b.csv, line 3: --undirected added this edge before" in capsys.readouterr().err
    assert convert("--edges c.csv --out grown --append") == 0
    assert contents("grown") == old


def test_only_a_relation_that_undirected_made_is_mirrored(capsys):
    Path("a.csv").write_text("src,dst\nann,bob\nbob,ann")
    saw, seen = "--edges user:saw:film=a.csv", "--edges film:rev_saw:user=a.csv"
    assert convert(f"{saw} {seen} --undirected --out listed") == 0
    assert convert(f"{saw} --out listed --append") == 0
    assert fs.open_dataset("listed").graph.num_edges == {"user:saw:film": 4, "film:rev_saw:user": 2}
    assert convert(f"{saw} --undirected --out made") == 0
    assert convert(f"{seen} --out made --append") == 1
    assert "--undirected makes the edges of 'film:rev_saw:user'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("first", "then", "status"),
    [
        ("--seed 3", "--seed 0", 1),
        ("", "--seed 0", 0),
        ("--seed 0", "--seed 3", 1),
        ("", "--split-by-time", 1),
    ],
)
@pytest.mark.slow
def test_an_option_that_looks_like_nothing_is_compared_too(first, then, status, capsys):
    write_days(NAMES["names"])
    assert convert(f"--edges e0.csv --features n0.csv --out grown {first}") == 0
    assert convert(f"--edges e1.csv --features n1.csv --out grown --append {then}") == status
    assert (f"another {then.split()[0]}" in capsys.readouterr().err) == status


@pytest.mark.slow
def test_an_append_follows_the_latest_split():
    write_days(NAMES["names"])
    assert convert("--edges e0.csv --features n0.csv --seed 3 --out first") == 0
    assert convert("first --split 0.4 0.3 0.3 --out grown") == 0
    assert convert("--edges e1.csv --features n1.csv --out grown --append") == 0
    assert convert("--edges e[01].csv --features n[01].csv --split 0.4 0.3 0.3 --out whole") == 0
    assert contents("grown") == contents("whole")


@pytest.mark.parametrize(
    ("edges", "options"),
    [
        ("", ""),
        ("", "--self-loops --undirected"),
        ("--edges header.csv", "--categorical weight"),
        ("--edges blank.csv --for blank.csv --header", ""),
        ("--edges none.npy", ""),
    ],
)
@pytest.mark.slow
def test_a_day_may_have_nodes_and_no_edges(edges, options):
    write_days(NAMES["names"], has_weights="loops" not in options)
    Path("header.csv").write_text("src,dst,weight\n")
    Path("blank.csv").touch()
    np.save("none.npy", np.empty((0, 2), np.int64))
    assert convert(f"--edges e[02].csv --features n*.csv {options} --out whole") == 0
    assert convert(f"--edges e0.csv --features n0.csv {options} --out grown") == 0
    assert convert(f"{options} --features n1.csv --out grown --append {edges}") == 0
    assert fs.open_dataset("grown").graph.num_nodes == 55
    assert convert(f"--edges e2.csv --features n2.csv {options} --out grown --append") == 0
    assert contents("grown") == contents("whole")


@pytest.mark.slow
def test_a_day_may_have_no_new_nodes_or_nothing_at_all(capsys):
    write_days(NAMES["names"])
    Path("none.csv").write_text("id,x,y,colour,label\n")
    Path("e.csv").write_text("src,dst,weight\nn1,n2,0.5\n")
    assert convert("--edges e0.csv e.csv --features n0.csv --out whole") == 0
    assert convert("--edges e0.csv --features n0.csv --out grown") == 0
    for edges in ("--edges e.csv", ""):
        assert (
            convert(f"{edges} --features none.csv --label-column label --out grown --append") == 0
        )
        assert contents("grown") == contents("whole")
    assert convert("--out grown --append") == 1
    assert "--append needs --edges, --features" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("edges", "prefix", "counts"),
    [
        ("user:saw:film=e.csv --ignore-columns how --undirected", "user=", {"user": 3, "film": 2}),
        ("e.csv --relation-column how --split 0.5 0.25 0.25", "", {"node": 3}),
    ],
)
@pytest.mark.slow
def test_a_typed_dataset_gains_nodes_with_no_edges(edges, prefix, counts):
    Path("e.csv").write_text("src,dst,how\nann,bob,saw\nbob,ann,saw")
    Path("a.csv").write_text("id,x\nann,0.5\nbob,1.5")
    Path("b.csv").write_text("id,x\ncy,2.5")
    assert convert(f"--edges {edges} --features {prefix}a.csv --out grown") == 0
    assert convert(f"--features {prefix}b.csv --out grown --append") == 0
    dataset, kind = fs.open_dataset("grown"), next(iter(counts))
    assert dataset.graph.num_nodes == counts
    assert dataset.feature.read("node", kind, "feat", dataset.node_numbers(["cy"], kind)) == 2.5


@pytest.mark.parametrize("by", ["files", "column"])
def test_sets_that_the_user_gave_get_no_nodes_at_random(by, capsys):
    Path("e.csv").write_text("src,dst\nann,bob\nbob,ann")
    Path("a.csv").write_text("id,x,label,split\nann,0.5,p,train\nbob,1.5,q,test")
    Path("b.csv").write_text("id,x,label\ncy,2.5,p\ndee,3.5,q")
    for name, ids in {"train": "ann", "test": "bob", "new": "cy\ndee"}.items():
        Path(f"{name}.csv").write_text(f"id\n{ids}")
    sets = "--train train.csv --test test.csv" * (by == "files")
    assert convert(f"--edges e.csv --features a.csv {sets} --out grown") == 0
    assert convert("--edges e.csv --features b.csv --out grown --append") == 1
    assert "b.csv: the dataset's sets were given" in capsys.readouterr().err
    assert convert("--edges e.csv --features b.csv --test new.csv --out grown --append") == 0
    (task,) = fs.open_dataset("grown").tasks
    assert task.train_set.take(range(len(task.train_set)))["seeds"].tolist() == [0]
    assert task.test_set.take(range(len(task.test_set)))["seeds"].tolist() == [1, 2, 3]


def test_a_day_may_bring_only_labels_or_only_a_count():
    Path("e.csv").write_text("src,dst\n0,1\n1,2\n2,0")
    Path("a.csv").write_text("id,label\n0,p\n1,q")
    Path("b.csv").write_text("id,label\n2,q\n4,p")
    assert convert("--edges e.csv --labels a.csv --split 1 0 0 --out grown") == 0
    assert convert("--num-nodes 5 --out grown --append") == 0
    assert convert("--labels b.csv --out grown --append") == 0
    dataset = fs.open_dataset("grown")
    items = dataset.tasks[0].train_set.take(range(4))
    assert (items["seeds"].tolist(), items["labels"].tolist()) == ([0, 1, 2, 4], [0, 1, 1, 0])
    assert (dataset.graph.num_nodes, dataset.graph.num_edges) == (5, 3)
