"""Shards that are files."""

from __future__ import annotations

import contextlib
import errno
import io
import math
import mmap
import os
import stat
import weakref
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from featstore.dtypes import Ids, stored_dtype, torch_dtype
from featstore.storage import descriptors, npy, page_cache
from featstore.storage.arrays import StridedShard
from featstore.storage.mapping import RewriteWatch
from featstore.storage.shard import Shard
from featstore.storage.writer import write_rows

_READ_ONLY = "it was opened without writable=True"
LARGEST_SECTOR = 4096


@dataclass(frozen=True)
class RawFile:
    """A file of rows with no header. The number of rows follows from its size."""

    path: str | os.PathLike[str]
    dtype: torch.dtype | DTypeLike
    row_shape: int | Sequence[int] = ()

    def layout(self, file_size: int) -> npy.Layout:
        row_shape = tuple(map(int, np.atleast_1d(self.row_shape)))
        named_by_torch = isinstance(self.dtype, torch.dtype) or hasattr(torch, str(self.dtype))
        dtype = stored_dtype(torch_dtype(self.dtype)) if named_by_torch else np.dtype(self.dtype)  # type: ignore[arg-type]
        row_bytes = math.prod(row_shape) * dtype.itemsize
        if min(row_shape, default=1) < 1 or file_size % row_bytes:
            raise ValueError(
                f"{self.path} has {file_size:,} bytes, which is not a whole number of rows of "
                f"{self.dtype} {row_shape}: it is cut short, or the dtype or row shape is wrong"
            )
        return npy.Layout((file_size // row_bytes, *row_shape), dtype, 0)


def open_file(source: str | RawFile, writable: bool) -> Shard:
    path = os.fspath(source.path) if isinstance(source, RawFile) else source
    if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for its writer.
        raise ValueError(f"{path} is not a regular file")
    with descriptors.for_shard(path), open(path, "r+b" if writable else "rb", buffering=0) as file:
        descriptors.keep_spares(file.fileno())
        size = os.fstat(file.fileno()).st_size
        start = file.read(len(np.lib.format.MAGIC_PREFIX))
        if start.startswith(b"PK\x03\x04") and zipfile.is_zipfile(file):
            raise ValueError(
                f"{path} is an archive, as np.savez and torch.save write, whose rows cannot be "
                "read in place; load it, and pass the array or write that with np.save"
            )
        file.seek(0)
        if not isinstance(source, RawFile):
            layout = npy.read_layout(file, path)
        elif start == np.lib.format.MAGIC_PREFIX:
            raise ValueError(f"{path} has a .npy header; pass its path without fs.RawFile")
        else:
            layout = source.layout(size)
        if size < layout.file_size:
            raise ValueError(
                f"{path} is cut short: it has {size:,} bytes, and its header, "
                f"{layout.dtype} {layout.shape}, needs {layout.file_size:,}"
            )
        try:
            dtype = torch_dtype(layout.dtype)
        except TypeError as error:
            raise TypeError(f"{path}: {error}") from None
        by_columns = layout.fortran_order and len(layout.shape) > 1
        foreign = (by_columns or not layout.dtype.isnative) and 0 not in layout.shape
        return (MappedFileShard if foreign else FileShard)(path, file, layout, dtype)


def cut_short(path: str) -> OSError:
    return OSError(errno.EIO, "The file was cut short while it was open", path)


class FileShard(Shard):
    """Row-major rows, which the disk reader fetches past the page cache where it can."""

    on_disk = True

    def __init__(self, path: str, file: io.FileIO, layout: npy.Layout, dtype: torch.dtype) -> None:
        super().__init__(path, layout.shape, dtype, None if file.writable() else _READ_ONLY)
        self.data_offset, self._watch = layout.data_offset, RewriteWatch(file.fileno(), path)
        with contextlib.ExitStack() as opened:
            self.fd, self.sector = _open_direct(path) or (os.dup(file.fileno()), 1)
            opened.callback(os.close, self.fd)
            # Writes are buffered. A direct read flushes them first.
            self._write_fd = os.dup(file.fileno()) if file.writable() else None
            if self._write_fd is not None:
                opened.callback(os.close, self._write_fd)
            self._close = weakref.finalize(self, opened.pop_all().close)
        self._close.atexit = False
        self._written, self._sync = False, _Sync(path)

    def read_at_hand(self, first: int, out: Tensor) -> int:
        try:
            buffered = os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY)
        except OSError:
            return 0
        try:
            offset = self.data_offset + first * self.row_bytes
            return page_cache.read_cached(buffered, offset, out.numpy().ravel()) // self.row_bytes
        finally:
            os.close(buffered)

    def check_current(self) -> None:
        self._watch.check()

    def write(self, rows: Ids, values: Tensor) -> None:
        assert self._write_fd is not None
        if os.fstat(self._write_fd).st_size < self.data_offset + self.size:
            raise cut_short(self.name)  # Writing would fill the lost rows with zeros.
        self.check_current()
        self._written = True
        failure = write_rows(
            self._write_fd, self.data_offset, rows, values.data_ptr(), self.row_bytes
        )
        if failure:
            raise OSError(failure, os.strerror(failure), self.name)

    def flush(self) -> None:
        if self._written and self._write_fd is not None:
            self._sync(os.fsync, self._write_fd)
            self._written = False

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._close()
            self._watch.close()


class MappedFileShard(StridedShard):
    """A column-major or byte-swapped file. Right, but slow unless it fits in memory."""

    on_disk = True

    def __init__(self, path: str, file: io.FileIO, layout: npy.Layout, dtype: torch.dtype) -> None:
        self._sync, self._watch = _Sync(path), RewriteWatch(file.fileno(), path)
        access = mmap.ACCESS_WRITE if file.writable() else mmap.ACCESS_READ
        self._map = mmap.mmap(file.fileno(), layout.file_size, access=access)
        array = np.frombuffer(self._map, layout.dtype, offset=layout.data_offset)
        super().__init__(
            array.reshape(layout.shape, order="F" if layout.fortran_order else "C"), path, dtype
        )
        self.refusal = None if file.writable() else _READ_ONLY

    def check_current(self) -> None:
        self._watch.check()

    def fetch(self, rows: Ids, out: Tensor, positions: Ids) -> None:
        self._check_size()
        super().fetch(rows, out, positions)

    def write(self, rows: Ids, values: Tensor) -> None:
        self._check_size()
        self.check_current()
        super().write(rows, values)

    def flush(self) -> None:
        if self.refusal is None:
            self._sync(self._map.flush)

    def _check_size(self) -> None:
        if self._map.size() < len(self._map):  # Touching the lost part would kill the process.
            raise cut_short(self.name)


@dataclass
class _Sync:
    """Linux drops the pages that it failed to write, so a sync that works later proves nothing."""

    path: str
    failure: int | None = None

    def __call__(self, sync: Callable[..., object], *args: int) -> None:
        try:
            sync(*args)
        except OSError as error:
            self.failure = error.errno
        if self.failure:
            cause = f"{os.strerror(self.failure)}, so updates may have been lost"
            raise OSError(self.failure, cause, self.path)


def _open_direct(path: str) -> tuple[int, int] | None:
    """A descriptor for direct reads and their alignment, if the file system allows them."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
    except (AttributeError, OSError):
        return None
    with mmap.mmap(-1, LARGEST_SECTOR) as page:
        for sector in (512, LARGEST_SECTOR):
            with memoryview(page)[:sector] as buffer:
                try:
                    os.preadv(fd, [buffer], 0)
                except OSError:
                    continue
                # Linux waives alignment in a hole, so a file that starts with one proves nothing.
                return fd, sector if any(buffer) else LARGEST_SECTOR
    os.close(fd)
    return None
