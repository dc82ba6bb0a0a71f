import errno
import os
import pickle
import re

import numpy as np
import pytest
import torch

import featstore as fs
from tests.support.tables import assert_same, random_table, stored

TABLE = random_table((50, 7))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table é.npy"


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)], ids=str)
def test_every_npy_version(path, version):
    with open(path, "wb") as file:
        np.lib.format.write_array(file, TABLE.numpy(), version)
        file.write(b"what follows the array is ignored, as NumPy ignores it")
    assert_same(fs.Feature(path, 0).read(), TABLE)


@pytest.mark.parametrize("dtype", [">f2", ">i8", ">c8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_foreign_layouts_in_three_dimensions(path, dtype, order):
    array = np.arange(60).reshape(5, 4, 3).astype(dtype, order=order)
    np.save(path, array)
    with fs.Feature(path, 0, writable=True) as feature:
        assert np.array_equal(feature.read([4, 1]).numpy(), array[[4, 1]])
        feature.update(feature.read([0]), [3])
    assert np.array_equal(np.load(path), array[[0, 1, 2, 0, 4]])


def test_a_read_only_file_is_opened_for_reading_only(path):
    np.save(path, TABLE.numpy())
    path.chmod(0o444)
    feature = fs.Feature(path, 0)
    assert_same(feature.read(), TABLE)
    # Permissions do not bind root, but these links show how each descriptor was opened.
    links = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    modes = [os.lstat(link).st_mode for link in links if os.path.realpath(link) == str(path)]
    assert {mode & 0o700 for mode in modes} == {0o500}


@pytest.mark.parametrize("kept", [0, 3, 9, 60, 128, -28, -1])
def test_a_truncated_npy_is_named(path, kept):
    np.save(path, TABLE.numpy())
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=rf"{path.name} is (cut short|not a whole \.npy)"):
        fs.Feature(path)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda file: file.write(TABLE.numpy().tobytes()), "RawFile"),
        (lambda file: np.savez(file, x=TABLE.numpy()), "an archive"),
        (lambda file: torch.save(TABLE, file), "an archive"),
        (lambda file: np.save(file, np.float32(1)), "not a table of rows"),
        (lambda file: np.save(file, np.array([{}, {}])), "numbers or bools"),
        (lambda file: np.save(file, np.array(["a", "b"])), "numbers or bools"),
        (lambda file: np.save(file, np.zeros(3, "i4,f4")), "numbers or bools"),
    ],
    ids=["headerless", "npz", "torch", "scalar", "objects", "text", "records"],
)
def test_other_contents_are_refused_by_name(path, save, message):
    with open(path, "wb") as file:
        save(file)
    with pytest.raises((ValueError, TypeError), match=f"{path.name}.*{message}"):
        fs.Feature(path)


@pytest.mark.parametrize("row_shape", [7, (7,), [7], TABLE.shape[1:]], ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, np.float32, "float32", "<f4", ">f4"], ids=str)
def test_raw_files(path, dtype, row_shape):
    array = TABLE.numpy()
    (array.byteswap() if dtype == ">f4" else array).tofile(path)
    assert_same(fs.Feature(fs.RawFile(path, dtype, row_shape), 0).read(), TABLE)


@pytest.mark.parametrize("row_shape", [9, 0, -7])
def test_a_raw_file_must_hold_whole_rows(path, row_shape):
    TABLE.numpy().tofile(path)
    with pytest.raises(ValueError, match=f"{path.name} has 1,400 bytes"):
        fs.Feature(fs.RawFile(path, torch.float32, row_shape))


def test_a_header_is_never_read_as_rows(path):
    np.save(path, np.zeros((4, 32), np.float32))  # The header is as long as a row.
    with pytest.raises(ValueError, match=r"has a \.npy header"):
        fs.Feature(fs.RawFile(path, torch.float32, 32))
    torch.save(TABLE, path)
    with pytest.raises(ValueError, match="an archive"):
        fs.Feature(fs.RawFile(path, torch.uint8))


@pytest.mark.parametrize("cache", [0, 500, "auto"])
def test_a_mapped_array_is_written_through(tmp_path, device, cache):
    path = stored(TABLE, tmp_path)
    with fs.Feature(np.load(path, mmap_mode="r+")[10:], cache, cache, device) as feature:
        assert_same(feature.read([0, 39]), TABLE[[10, 49]])
        feature.update(TABLE[:1], [39])
        assert_same(feature.read([39]), TABLE[:1])
        assert feature.stats().pinned_bytes != TABLE[10:].nbytes, "a mapped file was page-locked"
    assert_same(torch.from_numpy(np.load(path)[49]), TABLE[0])


def test_relative_paths_survive_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    name = stored(TABLE, tmp_path).name
    feature = fs.Feature([name, f"~/{name}"])
    monkeypatch.chdir(tmp_path.parent)
    assert_same(pickle.loads(pickle.dumps(feature)).read(), TABLE.repeat(2, 1))


@pytest.mark.parametrize("shape", [(0, 4), (9,), (300, 2, 3)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.bfloat16], ids=str)
def test_create_fill_and_reopen(path, shape, dtype):
    table = random_table(shape, dtype)
    with fs.Feature.create(path, shape, dtype, cpu_cache=500) as feature:
        assert_same(feature.read(), torch.zeros_like(table))
        feature.update(table, torch.arange(len(table)))
    assert_same(fs.Feature(path).read(), table)
    assert np.load(path).shape == shape
    assert (path.stat().st_size - table.nbytes) % 4096 == 0


@pytest.mark.parametrize("dtype", [torch.float32, np.float32, np.dtype("f4"), "float32"], ids=repr)
def test_a_created_file_is_a_plain_npy(path, dtype):
    assert fs.Feature.create(path, (3, 2), dtype).dtype == torch.float32
    assert np.load(path).dtype == np.float32


def test_create_never_replaces_a_file(path):
    path.write_text("precious")
    with pytest.raises(FileExistsError):
        fs.Feature.create(path, (3, 2), torch.float32)
    assert path.read_text() == "precious"


@pytest.mark.parametrize(
    ("shape", "cache", "message"),
    [((), 0, "shape"), ((3, -1), 0, "shape"), ((3,), "x", "cpu_cache")],
)
def test_a_refused_create_leaves_no_file(path, shape, cache, message):
    with pytest.raises(ValueError, match=message):
        fs.Feature.create(path, shape, torch.float32, cpu_cache=cache)
    assert not path.exists()


def test_a_full_disk_is_found_out_at_once(path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(OSError, match=f"No space.*{re.escape(path.name)}"):
        fs.Feature.create(path, (3, 2), torch.float32)
    assert not path.exists()
