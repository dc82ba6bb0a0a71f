"""Each parser gives the right answer or its own error, which names the input."""

import functools
import json
import operator
import shutil
import struct
import tempfile
import zlib
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import featstore as fs
from featstore.datasets import DatasetError
from featstore.embedding.checkpoint import MANIFEST_NAME, CheckpointError
from featstore.runtime.limits import parse_bytes
from tests.datasets import files
from tests.device.test_allocator import CUDA, OFF, ON, Torch
from tests.support.tables import to_numpy
from tests.support.training import make, rows_of


def fuzz(examples):
    return settings(
        derandomize=True,
        deadline=None,
        report_multiple_bugs=False,
        max_examples=examples,
        suppress_health_check=[*HealthCheck],
    )


@pytest.fixture
def fresh(tmp_path):
    """Makes a folder for one example."""
    return lambda: Path(tempfile.mkdtemp(dir=tmp_path))


def outcome(errors, naming, function, *args, **options):
    """The result, or None after one of `errors` whose message has `naming` in it."""
    try:
        return function(*args, **options)
    except errors as error:
        if str(naming) in str(error):
            return None
        raise


def edits(pieces):
    """Where to cut, how much, and what to put there."""
    edit = st.tuples(st.integers(0, 9999), st.integers(0, 3), st.sampled_from(pieces))
    return st.lists(edit, min_size=1, max_size=3)


def edited(data, changes):
    for place, length, piece in changes:
        place %= len(data) + 1
        data = data[:place] + piece + data[place + length :]
    return data


def places(tree, path=()):
    yield path
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield from places(tree[key], (*path, key))


def change_one_value(tree, data, words):
    *parents, key = data.draw(st.sampled_from([*places(tree)][1:]))
    parent = functools.reduce(operator.getitem, parents, tree)
    odd = [None, True, 0, -1, 1, 2**70, 1.5, "", "\0", [], [1], [[]], {}, {"a": 1}]
    if (value := data.draw(st.sampled_from([..., *odd, *words]))) is ...:
        del parent[key]
    else:
        parent[key] = value


UNITS = {"": 1, "B": 1, "kB": 1000, "K": 1024, "MiB": 2**20, "GB": 10**9, "Gi": 2**30, "tib": 2**40}


@fuzz(100)
@example("8.2", "", "GB")
@given(
    st.builds("{}.{}".format, st.integers(1, 10**6), st.integers(0, 999)),
    st.sampled_from(["", " ", "\t"]),
    st.sampled_from([*UNITS]),
)
def test_a_budget_is_read_exactly(number, space, unit):
    assert parse_bytes(space + number + space + unit) == int(Fraction(number) * UNITS[unit])


@fuzz(150)
@example("9" * 400)
@example("9" * 5000)
@example("9000000000TiB")
@given(st.text("0123456789 .,-+_%eEGiBk\n\u0663") | st.floats() | st.integers() | st.none())
def test_any_budget(amount):
    size = outcome(ValueError, "cpu_cache", parse_bytes, amount, "cpu_cache")
    assert size is None or 0 <= size < 2**63


def check_against_numpy(path):
    feature = outcome((TypeError, ValueError), path, fs.Feature, path, 0)
    if feature is not None:
        ids = [0, len(feature) - 1][: len(feature)]
        expected = np.load(path)
        assert feature.shape == expected.shape
        native = expected[ids].astype(expected.dtype.newbyteorder("="))
        assert to_numpy(feature.read(ids)).tobytes() == native.tobytes()


def npy_file(path, header, version=b"\1\0"):
    length = struct.pack("<H" if version[0] == 1 else "<I", len(header))
    return files.write(path, b"\x93NUMPY" + version + length + header + bytes(range(256)) * 4)


@pytest.mark.slow
@fuzz(500)
@given(
    descr=st.sampled_from(
        [
            *["<f4", ">f4", "|u1", ">c8", "<f16", "<U2", "|S0", "|V4", "|O", "<M8[s]", "2f4", ""],
            *[("<f4", (2,)), [], [("a", "<i2"), ("b", "<i2")], [("bfloat16", "<i2")]],
            *[[("bfloat16", ">i2")], [("float32", "<i2"), ("b", "<i2")], [("float64", "|O")]],
        ]
    ),
    shape=st.lists(st.sampled_from([0, 1, 2, 3, 5, -1, True, 2**31, 2**63, 2**70]), max_size=4),
    fortran_order=st.booleans(),
    version=st.sampled_from([b"\1\0", b"\2\0", b"\3\0", b"\4\0", b"\1\1"]),
)
def test_any_npy_fields(fresh, descr, shape, fortran_order, version):
    header = {"descr": descr, "fortran_order": fortran_order, "shape": tuple(shape)}
    check_against_numpy(npy_file(fresh() / "x.npy", repr(header).encode(), version))


@pytest.mark.filterwarnings("ignore")
@fuzz(100)
@given(edits([b"", b"\0", b"\xff", b"0", b"9", b"-", b",", b"(", b"'", b">", b"L", b"\n"]))
def test_a_damaged_npy_header(fresh, changes):
    header = b"{'descr': '<i2', 'fortran_order': False, 'shape': (12, 3, 4), }\n"
    check_against_numpy(npy_file(fresh() / "x.npy", edited(header, changes)))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    with make("adam") as embedding:
        embedding.save(folder)
        return folder, rows_of(embedding)


def check_manifest(folder, text, rows):
    files.write(folder / MANIFEST_NAME, text)
    paths = outcome(CheckpointError, folder, fs.checkpoint_files, folder)
    assert paths is None or torch.equal(fs.Feature(paths).read(), rows)


@pytest.mark.slow
@fuzz(200)
@example([(0, 0, b"[" * 10**5)])
@given(edits([b"", b"\0", b"\xff", b"1", b"-", b'"', b"[", b"}", b",", b" "]))
def test_a_damaged_manifest(fresh, checkpoint, changes):
    folder = shutil.copytree(checkpoint[0], fresh() / "copy")
    check_manifest(folder, edited((folder / MANIFEST_NAME).read_bytes(), changes), checkpoint[1])


@pytest.mark.slow
@fuzz(400)
@given(st.data())
def test_a_manifest_that_another_program_got_wrong(fresh, checkpoint, data):
    folder = shutil.copytree(checkpoint[0], fresh() / "copy")
    fields = json.loads((folder / MANIFEST_NAME).read_text())
    del fields["crc32"]
    change_one_value(fields, data, ["weight", "state", "extra", MANIFEST_NAME])
    fields["crc32"] = zlib.crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
    check_manifest(folder, json.dumps(fields), checkpoint[1])


def check_metadata(folder, text):
    files.write(folder / "metadata.yaml", text)
    dataset = outcome(DatasetError, folder, fs.open_dataset, folder, cache_dir=folder / "derived")
    if dataset is not None:
        assert files.edges_of(dataset.graph) == sorted(files.toy().edges.tolist())
        assert all(len(dataset.feature[key].read()) for key in dataset.feature)


@pytest.mark.slow
@fuzz(250)
@given(st.data())
def test_any_value_in_metadata_yaml(fresh, data):
    folder = files.write_ondisk(fresh(), files.toy(), edge_features=True)
    fields = yaml.safe_load((folder / "metadata.yaml").read_text())
    words = ["node", "edge", "graph", "a:b:c", "csv", "numpy", "seeds", "feat.npy", "edges.csv"]
    change_one_value(fields, data, words)
    check_metadata(folder, yaml.safe_dump(fields))


@pytest.mark.slow
@fuzz(200)
@example([(0, 0, b"a: 2024-13-01\n")])
@example([(0, 0, b"[" * 10**4)])
@given(edits([b"", b"\0", b"\xff", b"\t", b" ", b"\n", b"- ", b": ", b"&a ", b"*a", b"!!int "]))
def test_a_damaged_metadata_yaml(fresh, changes):
    folder = files.write_ondisk(fresh(), files.toy())
    check_metadata(folder, edited((folder / "metadata.yaml").read_bytes(), changes))


EDGE_LISTS = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=3, max_size=12)


@pytest.mark.slow
@fuzz(100)
@given(
    edges=EDGE_LISTS,
    cell=st.sampled_from(["{}", '"{}"', "{}.0", "{:.3e}", "{:3}"]),
    delimiter=st.sampled_from([",", ", ", ";", "\t", " ", "  ", "|"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    start=st.sampled_from(["", "\ufeff", "# 2 3\n", "% sym\n", "\n", "src{0}dst\n", "a{0}b\n"]),
)
def test_edges_in_any_dialect(fresh, edges, cell, delimiter, newline, start):
    edges = [*edges, *((node, node) for node in range(10))]
    lines = (delimiter.join(map(cell.format, edge)) for edge in edges)
    path = files.write(fresh() / "edges.txt", start.format(delimiter) + newline.join(lines))
    assert files.convert_files(fresh() / "out", edges=path).edges == [*map(list, edges)]


@pytest.mark.slow
@fuzz(400)
@example([(0, 0)], [(0, 0, b"x" * 200_000)])
@given(
    EDGE_LISTS,
    edits([*(bytes([c]) for c in b'\0\xff\x0b\x0c\r\n\t ,;|"#%-.ex'), b"nan"]),
)
def test_damaged_text(fresh, edges, changes):
    text = edited("".join(f"{src},{dst}\n" for src, dst in edges).encode(), changes)
    path = files.write(fresh() / "edges.txt", text)
    converted = outcome(DatasetError, path, files.convert_files, fresh() / "out", edges=path)
    assert converted is None or np.max(converted.edges, initial=-1) < converted.num_nodes


OPTIONS = [ON, OFF, "backend:native", "backend:cudaMallocAsync", "max_split_size_mb:128"]
OPTIONS += ["roundup_power2_divisions:[256:1,512:2,>:4]", "garbage_collection_threshold:0.6"]


@pytest.mark.filterwarnings("ignore:featstore turned on")
@fuzz(40)
@given(
    st.lists(st.sampled_from(OPTIONS), max_size=4),
    st.sampled_from([",", ", ", " , "]),
    st.sampled_from([":", ": ", " : "]),
    st.booleans(),
)
def test_any_allocator_settings_are_kept_and_obeyed(options, comma, colon, is_old):
    last = dict(option.split(":", 1) for option in options)
    with pytest.MonkeyPatch.context() as patch:
        model = Torch(patch, is_old)
        model.start({CUDA: comma.join(options).replace(":", colon)})
        before = model.settings
        is_on = model._enable()
    is_allowed = last.get("backend") != "cudaMallocAsync"
    assert is_on == (is_allowed and last.get("expandable_segments") != "False")
    added = [ON] if is_on and "expandable_segments" not in last else []
    assert model.settings == ",".join(filter(None, [before, *added]))
