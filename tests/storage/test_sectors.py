"""The alignment of direct reads is the one that Linux states, even where a smaller read works."""

import os
import struct
from types import SimpleNamespace

import pytest

import featstore as fs
from featstore.storage import sectors
from featstore.storage.files import open_file
from tests.support.tables import assert_same, random_table, stored

TABLE = random_table((50, 77))
EXT4, BTRFS = 0xEF53, 0x9123683E


def linux_that_says(file_system, alignments):
    """The offsets are those of `struct statx` in linux/stat.h."""

    def statx(fd, path, flags, wanted, answer):
        struct.pack_into("I", answer, 0, wanted if alignments else 0)
        struct.pack_into("II", answer, 0x98, *alignments or (0, 0))
        return 0

    def fstatfs(fd, answer):
        struct.pack_into("L", answer, 0, file_system)
        return 0

    return SimpleNamespace(statx=statx, fstatfs=fstatfs)


def sector_of(path):
    shard = open_file(str(path), False)
    shard.close()
    return shard.sector


@pytest.mark.parametrize(
    ("file_system", "alignments", "sector"),
    [(EXT4, (4, 4096), 4096), (EXT4, (0, 0), 1), (EXT4, (512, 65536), 1), (BTRFS, None, 4096)],
    ids=["stated", "refused", "too large", "btrfs"],
)
def test_the_stated_alignment_is_used(tmp_path, monkeypatch, file_system, alignments, sector):
    if sector_of(path := stored(TABLE, tmp_path)) == 1:
        pytest.skip("this file system refuses direct reads")
    monkeypatch.setattr(sectors, "_libc", linux_that_says(file_system, alignments))
    monkeypatch.setattr(os, "fstatvfs", lambda fd: SimpleNamespace(f_bsize=4096))
    assert sector_of(path) == sector
    assert_same(fs.Feature(path, 0).read([49, 3]), TABLE[[49, 3]])


def test_where_linux_does_not_say_a_read_is_tried(tmp_path, monkeypatch):
    real = sector_of(path := stored(TABLE, tmp_path))
    monkeypatch.setattr(sectors, "_libc", linux_that_says(EXT4, None))
    assert 1 <= sector_of(path) <= real
    assert_same(fs.Feature(path, 0).read([49, 3]), TABLE[[49, 3]])
