"""The options of a conversion, and that its output appears whole or not at all."""

import os
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
import yaml

from featstore.datasets import DatasetError
from featstore.datasets.convert import Options, convert
from featstore.storage.atomic import Draft, drafting
from tests.datasets.files import convert_files, labels_of, read_converted, toy, write, write_ondisk


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_reverses_and_loops_follow_the_given_edges(tmp_path, piece_sizes):
    edges = write(tmp_path / "e.csv", "2,0\n0,1\n1,1\n0,1\n1,0\n")
    converted = convert_files(
        tmp_path / "out", {"undirected": True, "self_loops": True}, edges=edges
    )
    assert converted.edges[:5] == [[2, 0], [0, 1], [1, 1], [0, 1], [1, 0]]
    assert converted.edges[5:] == [[0, 2], [1, 0], [0, 0], [2, 2]]


def test_untyped_features_have_a_null_type_and_the_graph_has_none(tmp_path):
    convert(write_ondisk(tmp_path / "toy", toy()), tmp_path / "out")
    metadata = yaml.safe_load((tmp_path / "out" / "metadata.yaml").read_text())
    assert {feature["type"] for feature in metadata["feature_data"]} == {None}
    assert "type" not in metadata["graph"]["nodes"][0] | metadata["graph"]["edges"][0]


def test_loops_cannot_invent_features(tmp_path):
    with pytest.raises(DatasetError, match="--self-loops"):
        convert_files(tmp_path / "out", {"self_loops": True}, edges=write(tmp_path / "e", "0,1,.5"))


def test_dtype_rounds_but_never_overflows(tmp_path):
    files = {"edges": write(tmp_path / "e.csv", "0,1\n"), "features": tmp_path / "x.npy"}
    write(files["features"], np.array([0.1, 2]))
    assert convert_files(tmp_path / "a", **files).features["feat"] == [[0.1], [2]]
    halves = convert_files(tmp_path / "b", {"dtype": "float16"}, **files).features["feat"]
    assert halves == [[float(np.float16(0.1))], [2]]
    write(files["features"], np.array([0.1, 70000]))
    with pytest.raises(DatasetError, match=r"x\.npy, row 1: 70000\.0 is too large for float16"):
        convert_files(tmp_path / "c", {"dtype": "float16"}, **files)


def test_a_dataset_is_split_again(tmp_path):
    convert(write_ondisk(tmp_path / "toy", toy()), tmp_path / "out", Options(split=(0.9, 0, 0.1)))
    converted = read_converted(tmp_path / "out")
    assert {k: len(v["seeds"]) for k, v in converted.sets.items()} == {
        "train_set": 57,
        "test_set": 3,
    }
    assert labels_of(converted) == dict(enumerate(toy().labels))


def test_existing_data_is_replaced_only_when_asked(tmp_path):
    out, edges = tmp_path / "out", write(tmp_path / "e.csv", "0,1\n")
    out.mkdir()
    convert_files(out, edges=edges)
    with pytest.raises(DatasetError, match="already exists"):
        convert_files(out, edges=write(edges, "1,0\n"))
    with pytest.raises(DatasetError, match="line 2"):
        convert_files(out, {"overwrite": True}, edges=write(tmp_path / "bad.csv", "0,1\n1,\n"))
    with pytest.raises(DatasetError, match="would delete the input"):
        convert_files(out, {"overwrite": True}, edges=write(out / "inside.csv", "1,0\n"))
    with pytest.raises(DatasetError, match="would delete the input"):
        convert(out, out, Options(overwrite=True))
    assert read_converted(out).edges == [[0, 1]]
    assert convert_files(out, {"overwrite": True}, edges=edges).edges == [[1, 0]]
    assert names(tmp_path) == ["bad.csv", "e.csv", "out"]


def test_a_folder_of_other_things_is_never_replaced(tmp_path):
    thesis = write(tmp_path / "out" / "thesis.tex", "years of work")
    with pytest.raises(DatasetError, match="is not a dataset"):
        convert_files(thesis.parent, {"overwrite": True}, edges=write(tmp_path / "e.csv", "0,1\n"))
    assert thesis.read_text() == "years of work"


def test_a_disk_that_fills_leaves_nothing(tmp_path):
    source = write_ondisk(tmp_path / "toy", toy(width=4000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            convert(source, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names(tmp_path) == ["toy"]


@pytest.mark.slow
def test_a_kill_leaves_no_output_and_the_next_run_cleans_up(tmp_path):
    source = write_ondisk(tmp_path / "toy", toy())
    code = (
        "import os, sys, pathlib; from featstore.datasets import convert as c;"
        "c.bundle_csc = lambda *_: os.kill(os.getpid(), 9);"
        "c.convert(*map(pathlib.Path, sys.argv[1:]))"
    )
    killed = subprocess.run([sys.executable, "-c", code, source, tmp_path / "out"])
    assert (killed.returncode, names(tmp_path)) == (-signal.SIGKILL, [".out.partial", "toy"])
    convert(source, tmp_path / "out")
    assert names(tmp_path) == ["out", "toy"]


def test_a_kill_between_the_renames_gives_the_old_data_back(tmp_path):
    draft = Draft(tmp_path / "out")
    write(draft.root / "old" / "data", "old")
    os.mkdir(draft.folder)
    with drafting(draft.target):
        assert (draft.target / "data").read_text() == "old"
