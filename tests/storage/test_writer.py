"""Updates of files, by each way that they can take."""

import os

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.storage import page_cache
from tests.support.tables import assert_same, random_ids, random_table, stored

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
    store = page_cache._store_rows

    def store_some(fd, offsets, *rest):
        return allowed and store(fd, offsets[:allowed], *rest)

    monkeypatch.setattr(page_cache, "_store_rows", store_some)
    assert_updates(stored(TABLE, tmp_path), IDS["dense"])


def test_storing_past_the_end_of_a_file_stops_short_and_does_not_crash(tmp_path):
    (path := tmp_path / "x").write_bytes(bytes(8192))
    values, offsets = np.ones((3000, 8), np.uint8), np.arange(3000) * 16
    with open(path, "r+b") as file:
        done = page_cache._store_rows(file.fileno(), offsets, values.ctypes.data, 8)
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
