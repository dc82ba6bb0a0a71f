"""A packed copy of a table's files, in which rows with a like chance of use lie together.

The copy is one file. It starts with a byte for each row of the table, which is the row's *zone*,
and a checksum of those. From the next sector on come the rows of zone 1, of zone 2 and so on, each
in the order of their ids. Zone 0 has the rows that were left out. The file's folder is named after
the sources and their times, so a copy of rows that have changed since is never found.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from featstore.dtypes import Ids
from featstore.storage.cache_folder import cache_folder, digest
from featstore.storage.files import LARGEST_SECTOR, FileShard
from featstore.storage.npy import Layout
from featstore.storage.watches import OpenedFile
from featstore_kernels.disk.zones import ROWS_PER_BLOCK, count_zones, place_rows

FORMAT_VERSION = 1
FILE_NAME = "rows.bin"
ZONES = 17
LEFT_OUT = 0
"""The zone of the rows that are read from the source. An unpacked table has this zone alone."""
_CHECKSUM_BYTES = 4
Zones = NDArray[np.uint8]
"""The zone of each row of a table."""


def index_bytes(num_rows: int) -> int:
    return num_rows + (num_rows // ROWS_PER_BLOCK + 1) * ZONES * 8


def data_offset(num_rows: int) -> int:
    return -(-(num_rows + _CHECKSUM_BYTES) // LARGEST_SECTOR) * LARGEST_SECTOR


def checksum(zones: Zones) -> bytes:
    """One wrong zone would shift all later rows of two zones."""
    return zlib.crc32(zones.data).to_bytes(_CHECKSUM_BYTES, "little")


def folders(files: Sequence[tuple[int, FileShard]], num_rows: int) -> list[Path]:
    """Where the copy of these files, as they are now, may be: beside them, or in the cache.

    Args:
        files: The table's file shards, each with its first row.
    """
    first = Path(files[0][1].name).resolve()
    layout = [
        (row, os.path.relpath(os.path.realpath(s.name), first), s.data_offset, s.row_bytes)
        for row, s in files
    ]
    stamps = [shard.watch.version for _, shard in files]
    name = f"{digest((layout, num_rows))}.v{FORMAT_VERSION}.{digest(stamps)}"
    parents = [first.with_name(f"{first.name}.packed")]
    with contextlib.suppress(RuntimeError):  # The user may have no home folder.
        parents.append(cache_folder(None, "packed") / f"{first.name}-{digest(str(first))}.packed")
    return [parent / name for parent in parents]


def remove_outdated(folder: Path) -> None:
    """Removes the copies of the same files that were made before they last changed."""
    with contextlib.suppress(OSError):
        for other in folder.parent.glob(f"{folder.stem}.*"):
            if other != folder:
                shutil.rmtree(other, ignore_errors=True)


class PackedCopy:
    """A copy that was found for a table, with rows of `row_bytes`."""

    def __init__(self, folder: Path, num_rows: int, row_bytes: int) -> None:
        self.folder, self.num_rows, self.row_bytes = folder, num_rows, row_bytes
        self.is_current = True

    def open(self) -> PackedRows | None:
        """Loads its index. Returns None if the file has been deleted or damaged."""
        try:
            return PackedRows(self)
        except (OSError, ValueError):
            return None

    def discard(self) -> None:
        """Ends its use and removes it, as the table is changing."""
        self.is_current = False
        shutil.rmtree(self.folder, ignore_errors=True)


class PackedRows:
    """An open copy. Its rows are numbered on from the table's, and those are their *places*."""

    def __init__(self, copy: PackedCopy) -> None:
        self.copy, path, count = copy, os.fspath(copy.folder / FILE_NAME), copy.num_rows
        with open(path, "rb", buffering=0) as file:
            self.zones: Zones = np.fromfile(file, np.uint8, count)
            is_whole = len(self.zones) == count and file.read(_CHECKSUM_BYTES) == checksum(
                self.zones
            )
            if not is_whole or self.zones.max() >= ZONES:
                raise ValueError(f"{path} has no whole index")
            sizes = (counts := _counts_by_block(self.zones)).sum(0)
            shape = count - int(sizes[LEFT_OUT]), copy.row_bytes
            layout = Layout(shape, np.dtype(np.uint8), data_offset(count))
            if (status := os.fstat(file.fileno())).st_size != layout.file_size:
                raise ValueError(f"{path} does not have the rows of its index")
            self.shard = FileShard(OpenedFile(path, file, status, b""), layout, torch.uint8)
            if not os.path.sameopenfile(file.fileno(), self.shard.fd):
                raise ValueError(f"{path} was packed again while it was being opened")
        self._firsts = counts.cumsum(0) - counts + (count + zone_starts(sizes))

    def places(self, rows: Ids) -> Ids:
        """A row that is left out keeps its number, and so does every row of an outdated copy."""
        if not self.copy.is_current:
            return rows
        place_rows(self.zones, self._firsts, rows, places := np.empty_like(rows))
        return places


def zone_sizes(zones: Zones) -> Ids:
    return _counts_by_block(zones).sum(0)  # type: ignore[no-any-return]


def _counts_by_block(zones: Zones) -> Ids:
    count_zones(zones, counts := np.zeros((len(zones) // ROWS_PER_BLOCK + 1, ZONES), np.int64))
    return counts


def zone_starts(sizes: Ids) -> Ids:
    """How many rows come before each zone in the copy, given each zone's number of rows."""
    return sizes.cumsum() - sizes - sizes[LEFT_OUT]  # type: ignore[no-any-return]
