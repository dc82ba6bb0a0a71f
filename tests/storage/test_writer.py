"""Updates of files, by each way that they can take, and files that change under a feature."""

import errno
import os
import shutil

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.storage import mapping, page_cache, writer
from tests.support.tables import FILE_KINDS, assert_same, random_ids, random_table, stored

ROWS = 12_000
TABLE, OTHER = (random_table((ROWS, 33), seed=seed) for seed in range(2))
IDS = {
    "one": torch.tensor([ROWS - 1]),
    "sparse": torch.arange(5, ROWS, 400),
    "dense": random_ids(ROWS, 9000),
    "a run": torch.arange(100, 11_000),
}


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def assert_updates(path, ids):
    with fs.Feature(path, 0, writable=True) as feature:
        feature.update(OTHER[ids], ids)
        expected = TABLE.index_put([ids], OTHER[ids])
        assert_same(feature.read(), expected)
    assert_same(torch.from_numpy(np.load(path)), expected)


@pytest.mark.parametrize("is_cold", [False, True])
@pytest.mark.parametrize("ids", IDS)
def test_an_update_changes_its_rows_and_no_others(tmp_path, ids, is_cold):
    path = stored(TABLE, tmp_path)
    if is_cold:
        evict(path)
    assert_updates(path, IDS[ids])


@pytest.mark.parametrize("allowed", [0, 1000])
def test_rows_that_the_mapping_did_not_take_are_written(tmp_path, monkeypatch, allowed):
    def store_some(fd, offsets, *rest):
        return allowed and mapping.store_rows(fd, offsets[:allowed], *rest)

    monkeypatch.setattr(writer, "store_rows", store_some)
    assert_updates(stored(TABLE, tmp_path), IDS["dense"])


def test_storing_past_the_end_of_a_file_stops_short_and_does_not_crash(tmp_path):
    (path := tmp_path / "x").write_bytes(bytes(8192))
    values, offsets = np.ones((3000, 8), np.uint8), np.arange(3000) * 16
    with open(path, "r+b") as file:
        done = mapping.store_rows(file.fileno(), offsets, values.ctypes.data, 8)
    assert done in (0, 512)  # None, where the system refuses the call.
    assert sum(path.read_bytes()) == 8 * done


def test_values_may_be_a_map_of_the_same_file(tmp_path):
    values = torch.from_numpy(np.load(path := stored(TABLE, tmp_path), "r+"))
    fs.Feature(path, writable=True).update(values[:-1], np.arange(1, ROWS))
    assert_same(values[1:], TABLE[:-1])


@pytest.mark.parametrize("cached_bytes", [0, 1, 700_001, 2**40])
def test_a_table_loads_whole_from_the_page_cache_and_the_disk(tmp_path, monkeypatch, cached_bytes):
    read = page_cache.read_cached
    monkeypatch.setattr(page_cache, "_PIECE_BYTES", 100_000)
    monkeypatch.setattr(
        page_cache, "read_cached", lambda fd, offset, out: read(fd, offset, out[:cached_bytes])
    )
    feature = fs.Feature([stored(part, tmp_path) for part in TABLE.split([7000, 5000])])
    assert_same(feature.read(), TABLE)
    assert feature.stats().disk_bytes_read >= TABLE.nbytes


@pytest.mark.parametrize("kind", FILE_KINDS)
@pytest.mark.parametrize("cache", [0, 50_000])
@pytest.mark.parametrize("writable", [False, True])
def test_a_file_that_is_saved_anew_is_neither_read_nor_written(tmp_path, kind, cache, writable):
    sources = [stored(table, tmp_path, kind) for table in (TABLE, OTHER)]
    path, other = (getattr(source, "path", source) for source in sources)
    feature = fs.Feature(sources[0], cache, writable=writable)
    assert_same(feature.read([1]), TABLE[[1]])
    shutil.copyfile(other, path)
    with pytest.raises(OSError, match=f"saved anew.*{path.name}"):
        feature.read([1, 2])
    with pytest.raises(OSError, match=path.name):
        feature.update(TABLE[:1], [0])
    assert_same(fs.Feature(sources[0]).read(), OTHER)


def test_a_file_that_is_saved_anew_is_not_loaded_whole(tmp_path):
    feature = fs.Feature(path := stored(TABLE, tmp_path))
    np.save(path, OTHER.double().numpy())
    with pytest.raises(OSError, match="saved anew"):
        feature.read([0])


@pytest.mark.parametrize("first", [0, ord("."), ord("/")])
def test_a_file_that_is_saved_anew_is_noticed_whatever_it_starts_with(tmp_path, first):
    np.arange(100).tofile(path := tmp_path / "labels")
    feature = fs.Feature(fs.RawFile(path, torch.int64), 0)
    np.arange(first, first + 100).tofile(path)
    with pytest.raises(OSError, match="saved anew"):
        feature.read([1])


def test_only_a_lack_of_memory_maps_keeps_a_file_from_opening(tmp_path, monkeypatch):
    path, failures = stored(TABLE, tmp_path), [errno.ENOMEM, errno.ENODEV]

    def fail(*arguments):
        raise OSError(failures.pop(), "cannot map")

    monkeypatch.setattr("featstore.storage.mapping.Mapping", fail)
    assert_same(fs.Feature(path).read(), TABLE)
    with pytest.raises(OSError, match=f"max_map_count.*{path.name}"):
        fs.Feature(path)


def test_other_changes_to_a_file_are_not_taken_for_that(tmp_path):
    feature = fs.Feature(path := stored(TABLE, tmp_path), 0)
    with fs.Feature(path, writable=True) as second:
        second.update(OTHER[:5], range(5))
    os.utime(path)
    evict(path)
    os.replace(stored(OTHER, tmp_path), path)
    assert_same(feature.read([4, 5]), torch.stack([OTHER[4], TABLE[5]]))
