"""Where the rows go that leave an embedding's cache.

A disk takes many rows in one write for the price of a few scattered ones. So a row is not written
back to where it was: rows fill the gaps of one extent in memory, which is then written whole, and
the extent with the most gaps is the next. An index says where each row's latest record is.
"""

from __future__ import annotations

import errno
import math
import os
import secrets
import shutil
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from featstore.dtypes import Ids
from featstore.embedding.initial_values import Filler, Shapes, Tables
from featstore.ids import index_dtype, sort_together
from featstore.runtime import pages
from featstore.storage import npy
from featstore.storage.files import LARGEST_SECTOR, FileShard, open_file
from featstore.storage.reader import SMALLEST_MEASURED, DiskReader
from featstore.storage.watches import cut_short

_NOWHERE = 0
_LARGEST_EXTENT = 1 << 20
_FEWEST_EXTENTS = 64
_FEWEST_RECORDS = 16
# The file's spare room, as a part of the table's size. With less, each write moves more old rows.
_LEAST_SPARE, _AMPLE_SPARE = 0.1, 0.5
_SMALL_INDEX = 64 << 10


class WorkingFile:
    """A file of evicted rows, for one thread at a time. No error or Ctrl-C loses a written row.

    Args:
        buffer_bytes: the size of each of its two buffers for reads.
        index_bytes: the most memory for the index. A larger one is a mapped file.
        unwritten: gives the rows that were never written.
        report: is told the requests and the bytes of each read.
    """

    def __init__(
        self,
        folder: Path,
        num_rows: int,
        shapes: Shapes,
        buffer_bytes: int,
        index_bytes: int,
        unwritten: Filler,
        report: Callable[[int, int], None],
    ) -> None:
        self._unwritten, self._report = unwritten, report
        fields = [(name, np.float32, shape) for name, shape in shapes.items()]
        self._record = record = np.dtype([*fields, ("row", np.int64)])
        size = num_rows * record.itemsize
        wanted = min(size // _FEWEST_EXTENTS, _LARGEST_EXTENT)
        sectors = -(-max(wanted, _FEWEST_RECORDS * record.itemsize) // LARGEST_SECTOR)
        self._extent = pages.zeros(sectors * LARGEST_SECTOR, is_inherited=False)
        self._capacity = len(self._extent) // record.itemsize - 1

        folder.mkdir(parents=True, exist_ok=True)
        spare = np.clip((shutil.disk_usage(folder).free / size - 1) / 2, _LEAST_SPARE, _AMPLE_SPARE)
        self._live = np.zeros(math.ceil(num_rows * (1 + spare) / self._capacity), np.int32)
        """How many rows each extent has. An interrupt can leave a count too high, never low."""
        num_records = self._first_record(len(self._live))
        self._file, self._fd = _nameless(folder, (num_records, record.itemsize), _open_for_writes)
        self._close = weakref.finalize(self, os.close, self._fd)
        self._close.atexit = False
        for extent in range(len(self._live))[: SMALLEST_MEASURED // len(self._extent)]:
            self._transfer(os.pwritev, extent)  # For the reader to measure the disk on.
        self._reader = DiskReader([(0, self._file)], buffer_bytes, report)
        self._read_buffer = pages.zeros(max(buffer_bytes // record.itemsize, 1), record)

        buffers = [self._extent, self._live, self._read_buffer, self._reader.engine.staging]
        dtype = np.dtype(index_dtype(num_records))
        if num_rows * dtype.itemsize <= max(index_bytes, _SMALL_INDEX):
            buffers.append(index := pages.zeros(num_rows, dtype))
        else:
            index = mapped_zeros(folder, (num_rows,), dtype)
        self._index = index
        self.memory_bytes = sum(buffer.nbytes for buffer in buffers)

        self._open: int | None = None
        """The extent in memory, whose copy on the disk is out of date."""
        self._gaps = np.empty(0, np.int64)

    def read(self, rows: Ids, tables: Tables, places: Ids) -> None:
        """`tables[places] = self[rows]`."""
        records, order = sort_together(self._index[rows].astype(np.int64), np.arange(len(rows)))
        rows, places = rows[order], places[order]
        unwritten, step = int(records.searchsorted(_NOWHERE, "right")), len(self._read_buffer)
        for start in range(0, unwritten, step):
            part = slice(start, min(start + step, unwritten))
            for name, table in tables.items():
                values = np.empty((len(rows[part]), *table.shape[1:]), np.float32)
                self._unwritten(name, rows[part], torch.from_numpy(values))
                table[places[part]] = values
        for start in range(unwritten, len(rows), step):
            part = slice(start, start + step)
            arrived = self._fetch(records[part], rows[part])
            for name, table in tables.items():
                table[places[part]] = arrived[name]

    def write(self, rows: Ids, tables: Tables, places: Ids) -> None:
        """`self[rows] = tables[places]`, for distinct rows."""
        while len(rows):
            while self._open is None or not len(self._gaps):
                self._next_extent()
            count = min(len(rows), len(self._gaps))
            gaps, self._gaps = self._gaps[:count], self._gaps[count:]
            first, records = self._records_of(self._open)
            records["row"][gaps] = rows[:count]
            for name, table in tables.items():
                records[name][gaps] = table[places[:count]]
            former = self._index[rows[:count]].astype(np.int64)
            self._live[self._open] += count
            self._index[rows[:count]] = first + gaps
            extents = former[former != _NOWHERE] * self._record.itemsize // len(self._extent)
            np.subtract.at(self._live, extents, np.int32(1))
            rows, places = rows[count:], places[count:]

    def close(self) -> None:
        self._close()
        self._file.close()

    def _fetch(self, records: Ids, rows: Ids) -> NDArray[Any]:
        arrived, positions = self._read_buffer[: len(rows)], np.arange(len(rows))
        if self._open is not None:
            first, in_memory = self._records_of(self._open)
            here = slice(*records.searchsorted([first, first + self._capacity]))
            arrived[here] = in_memory[records[here] - first]
            positions = np.delete(positions, here)
        self._reader.fetch(records[positions], arrived.ctypes.data, positions)
        if (arrived["row"] != rows).any():
            raise OSError(errno.EIO, "The disk returned other rows than it took", self._file.name)
        return arrived

    def _next_extent(self) -> None:
        """Writes the open extent, and opens the one with the most gaps."""
        if self._open is not None:
            self._transfer(os.pwritev, self._open)
            self._open = None
        extent, gaps = int(self._live.argmin()), np.arange(self._capacity)
        if self._live[extent]:
            self._transfer(os.preadv, extent)
            self._report(1, len(self._extent))
            first, records = self._records_of(extent)
            gaps = gaps[self._index.take(records["row"], mode="clip") != first + gaps]
            self._live[extent] = self._capacity - len(gaps)
        self._gaps, self._open = gaps, extent

    def _transfer(self, call: Callable[..., int], extent: int) -> None:
        offset, rest = self._file.data_offset + extent * len(self._extent), self._extent
        while len(rest):
            try:
                done = call(self._fd, [rest], offset)
            except OSError as error:
                raise OSError(error.errno, error.strerror, self._file.name) from None
            if not done:
                raise cut_short(self._file.name)
            offset, rest = offset + done, rest[done:]

    def _first_record(self, extent: int) -> int:
        """Records are numbered as if they filled the file. Those on an extent's edge are unused."""
        return extent * len(self._extent) // self._record.itemsize + 1

    def _records_of(self, extent: int) -> tuple[int, NDArray[Any]]:
        """The number of the first, and all of them, while the extent is the one in memory."""
        first = self._first_record(extent)
        offset = first * self._record.itemsize - extent * len(self._extent)
        return first, np.ndarray(self._capacity, self._record, self._extent.data, offset)


def mapped_zeros(folder: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array in a nameless file. Its space is reserved, so a full disk is an error here."""
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    mapped = _nameless(folder, (shape[0], row_bytes), lambda path: np.load(path, "r+"))
    return np.asarray(mapped).view(dtype).reshape(shape)


def _nameless(folder: Path, shape: tuple[int, int], open_it: Callable[[str], Any]) -> Any:
    """Creates a file of zeros, opens it and unlinks it, so that it vanishes with the process."""
    path = str(folder / f"embedding-{secrets.token_hex(8)}.npy")
    npy.create(path, shape, torch.uint8)
    try:
        return open_it(path)
    finally:
        os.unlink(path)


def _open_for_writes(path: str) -> tuple[FileShard, int]:
    """Opens the file for reads and writes. Without O_DIRECT, O_DSYNC makes disk errors show."""
    file = open_file(path, writable=False)
    assert isinstance(file, FileShard)
    return file, os.open(path, os.O_RDWR | (os.O_DIRECT if file.sector > 1 else os.O_DSYNC))
