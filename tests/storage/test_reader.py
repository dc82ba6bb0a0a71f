"""The disk reader, on every engine that a system may leave it."""

import errno
import os
from pathlib import Path

import pytest
import torch

import featstore as fs
from featstore.storage import reader
from tests.support.tables import assert_same, random_ids, random_table, stored

TABLE = random_table((3000, 33))


def refuse(*args):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.fixture(
    params=["io_uring", "threads", "io_uring-buffered", "threads-buffered"], autouse=True
)
def engine(request, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)  # So that there are several rings.
    if "threads" in request.param:
        monkeypatch.setattr(reader, "IoUring", refuse)
    elif reader.Engine(0, 1).name != "io_uring":
        pytest.skip("this system refuses io_uring")
    if "buffered" in request.param:
        real_open = os.open

        def open_buffered(path, flags, *args, **options):
            return (refuse if flags & os.O_DIRECT else real_open)(path, flags, *args, **options)

        monkeypatch.setattr(os, "open", open_buffered)
    return request.param.removesuffix("-buffered")


def descriptors_of(path):
    links = Path("/proc/self/fd").iterdir()
    return [int(link.name) for link in links if link.resolve() == path.resolve()]


def test_the_engine_is_the_one_that_the_system_allows(engine):
    assert reader.Engine(1 << 20, 512).name == engine


@pytest.mark.parametrize("kind", ["npy", "raw"])
@pytest.mark.parametrize("width", [1, 33, 511, 512, 4097, 8191, 300_001, (1 << 20) + 1])
def test_any_width_up_to_the_last_row(tmp_path, kind, width):
    table = random_table((min((3 << 20) // width + 1, 9000), width), torch.uint8)
    feature, last = fs.Feature(stored(table, tmp_path, kind), 0), len(table) - 1
    for ids in ([last], [last, 0, last], random_ids(len(table), last // 9 + 1), range(len(table))):
        assert_same(feature.read(ids), table[list(map(int, ids))])


def test_more_requests_than_the_queue_holds(tmp_path):
    table, step = random_table((1500, 8), torch.uint8), 8192
    with fs.Feature.create(
        tmp_path / "x.npy", (1500 * step, 8), torch.uint8, cpu_cache=0
    ) as feature:
        feature.update(table, torch.arange(1500) * step)
        ids = random_ids(1500, 140_000)
        assert_same(feature.read(ids * step), table[ids])


def test_many_files(tmp_path):
    files = [stored(part, tmp_path) for part in TABLE.split(71)]
    ids = random_ids(3000, 2000)
    assert_same(fs.Feature(files, 0).read(ids), TABLE[ids])


def test_neighbours_and_repeats_share_a_request(tmp_path):
    feature = fs.Feature(stored(TABLE, tmp_path), 0)
    feature.read([12, 10, 2999, 11, 10, 14])
    stats = feature.stats()
    assert stats.disk_requests == 2
    assert 6 * 132 <= stats.disk_bytes_read <= 4 * 4096


def test_a_sequential_pass_reads_each_byte_about_once_in_long_requests(tmp_path):
    table = random_table((20_000, 100))
    feature = fs.Feature(stored(table, tmp_path), 0)
    assert_same(feature.read(), table)
    stats = feature.stats()
    assert table.nbytes <= stats.disk_bytes_read <= 1.2 * table.nbytes
    assert stats.disk_bytes_read / stats.disk_requests > 16 << 10


@pytest.mark.parametrize("lost_bytes", [1, 200_000])
@pytest.mark.parametrize("kind", ["npy", "fortran"])
@pytest.mark.parametrize("cache", [0, 50_000, "auto"])
def test_a_file_cut_short_while_open(tmp_path, kind, cache, lost_bytes):
    path = stored(TABLE[100:], tmp_path, kind)
    feature = fs.Feature([stored(TABLE[:100], tmp_path), path], cache, writable=True)
    whole, ids = path.read_bytes(), torch.arange(2999, 0, -40)
    os.truncate(path, len(whole) - lost_bytes)
    for attempt in (lambda: feature.read(ids), lambda: feature.update(TABLE[[200]], [200])):
        with pytest.raises(OSError, match=f"cut short.*{path.name}"):
            attempt()
    assert path.stat().st_size == len(whole) - lost_bytes
    with path.open("r+b") as file:
        file.write(whole)
    assert_same(feature.read(ids), TABLE[ids])


@pytest.mark.parametrize("ahead", [False, True], ids=["plain", "prefetched"])
def test_a_failed_read_leaves_no_wrong_row_and_no_lost_slot(tmp_path, device, ahead):
    path = stored(TABLE, tmp_path)
    store = fs.FeatureStore({"x": path}, 12_000, 4000, device)
    feature, ids = store["x"], torch.arange(0, 3000, 60)
    feature.read([1])
    (descriptor,) = descriptors_of(path)
    working, unreadable = os.dup(descriptor), os.open(path, os.O_WRONLY)

    os.dup2(unreadable, descriptor)
    for _ in range(3):
        batches = store.prefetch([ids] * 3, lambda ids: ids) if ahead else [ids]
        with pytest.raises(OSError, match=path.name) as failure:
            list(map(feature.read, batches))
        assert failure.value.errno == errno.EBADF
    os.dup2(working, descriptor)
    os.close(working)
    os.close(unreadable)

    assert_same(feature.read(ids), TABLE[ids])
    from_disk = feature.stats().disk.hits
    assert_same(feature.read(ids), TABLE[ids])
    assert feature.stats().disk.hits == from_disk


def test_a_write_that_fails_half_way_leaves_the_cache_true_to_the_files(tmp_path):
    paths = [stored(part, tmp_path) for part in TABLE.chunk(2)]
    feature, ids = fs.Feature(paths, 50_000, writable=True), [0, 2999]
    feature.read(ids)
    with open(paths[1], "rb") as read_only:
        for descriptor in set(descriptors_of(paths[1])) - {read_only.fileno()}:
            os.dup2(read_only.fileno(), descriptor)
    with pytest.raises(OSError, match=paths[1].name):
        feature.update(torch.ones(2, 33), ids)
    assert_same(feature.read(ids), fs.Feature(paths).read(ids))


@pytest.mark.parametrize("kind", ["npy", "fortran"])
def test_closing_leaves_no_descriptor(tmp_path, kind):
    path, before = stored(TABLE, tmp_path, kind), set(os.listdir("/proc/self/fd"))
    with fs.Feature(path, 5000, writable=True) as feature:
        feature.read([1, 2])
    assert len(os.listdir("/proc/self/fd")) <= len(before)
