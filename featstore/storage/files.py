"""Shards that are files."""

from __future__ import annotations

import contextlib
import errno
import math
import mmap
import operator
import os
import resource
import stat
import weakref
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from featstore.dtypes import Ids, scaled_shape, stored_dtype, torch_dtype
from featstore.storage import npy, page_cache, safetensors, sectors
from featstore.storage.arrays import StridedShard
from featstore.storage.page_cache import fault_in_pages, write_rows
from featstore.storage.shard import RowType, Shard, check_shape
from featstore.storage.watches import FileWatch, OpenedFile

_READ_ONLY = "it was opened without writable=True"
LARGEST_SECTOR = 4096


@dataclass(frozen=True)
class RawFile:
    """A file of rows with no header, as a source for `Feature`.

    Args:
        path: The file. The number of rows follows from its size.
        dtype: A torch or NumPy type, or the name of one.
        row_shape: The shape of one row. By default, a row is a single value.
        offset: The number of bytes before the first row, such as another program's header.

    Example:
        >>> np.arange(6, dtype=np.int32).tofile("rows.bin")
        >>> fs.Feature(fs.RawFile("rows.bin", torch.int32, 2)).read([2])
        tensor([[4, 5]], dtype=torch.int32)
    """

    path: str | os.PathLike[str]
    dtype: torch.dtype | DTypeLike
    row_shape: int | Sequence[int] = ()
    offset: int = 0

    def _layout(self, file_size: int) -> npy.Layout:
        if not 0 <= (offset := operator.index(self.offset)) <= file_size:
            raise ValueError(f"{self.path} has {file_size:,} bytes, so no offset of {offset:,}")
        file_size -= offset
        row_shape = tuple(map(int, np.atleast_1d(self.row_shape)))
        named_by_torch = isinstance(self.dtype, torch.dtype) or hasattr(torch, str(self.dtype))
        dtype = stored_dtype(torch_dtype(self.dtype)) if named_by_torch else np.dtype(self.dtype)  # type: ignore[arg-type]
        row_bytes = math.prod(row_shape) * dtype.itemsize
        if min(row_shape, default=1) < 1 or file_size % row_bytes:
            raise ValueError(
                f"{self.path} has {file_size:,} bytes{' after its offset' * bool(offset)}, which "
                f"is not a whole number of rows of {self.dtype} {row_shape}: it is cut short, or "
                "the dtype or row shape is wrong"
            )
        return npy.Layout((file_size // row_bytes, *row_shape), dtype, offset)


def open_file(source: str | RawFile, writable: bool) -> Shard:
    path, tensor = (
        (os.fspath(source.path), None)
        if isinstance(source, RawFile)
        else safetensors.split_name(source)
    )
    if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for its writer.
        raise ValueError(f"{path} is not a regular file")
    with (
        _explaining_descriptor_limit(path),
        open(path, "r+b" if writable else "rb", buffering=0) as file,
    ):
        _keep_spare_descriptors(file.fileno())
        status = os.fstat(file.fileno())
        size = status.st_size
        start = file.read(len(np.lib.format.MAGIC_PREFIX))
        is_archive = start.startswith(b"PK\x03\x04") and zipfile.is_zipfile(file)
        if is_archive and not (isinstance(source, RawFile) and source.offset):
            raise ValueError(
                f"{path} is an archive, as np.savez and torch.save write, whose rows cannot be "
                "read in place; load it, and pass the array or write that with np.save"
            )
        file.seek(0)
        if not isinstance(source, RawFile) and path.endswith(safetensors.SUFFIX):
            layout = safetensors.read_layout(file, path, tensor)
        elif not isinstance(source, RawFile):
            layout = npy.read_layout(file, path)
        elif start == np.lib.format.MAGIC_PREFIX and not source.offset:
            raise ValueError(f"{path} has a .npy header; pass its path without fs.RawFile")
        else:
            layout = source._layout(size)
        if size < layout.file_size:
            raise ValueError(
                f"{path} is cut short: it has {size:,} bytes, and its header, "
                f"{layout.dtype} {layout.shape}, needs {layout.file_size:,}"
            )
        opened = OpenedFile(path, file, status, os.pread(file.fileno(), file.tell(), 0))
        if (row_shape := scaled_shape(layout.dtype)) is not None and len(layout.shape) == 1:
            in_bytes = layout._replace(shape=(*layout.shape, layout.dtype.itemsize))
            shard = FileShard(opened, in_bytes, torch.uint8)
            shard.row_type = RowType(torch.float32, torch.Size(row_shape), is_scaled=True)
            return shard
        try:
            dtype = torch_dtype(layout.dtype)
        except TypeError as error:
            raise TypeError(f"{path}: {error}") from None
        by_columns = layout.fortran_order and len(layout.shape) > 1
        foreign = (by_columns or not layout.dtype.isnative) and 0 not in layout.shape
        return (MappedFileShard if foreign else FileShard)(opened, layout, dtype)


class FileShard(Shard):
    """Row-major rows, which the disk reader fetches past the page cache where it can."""

    on_disk = True
    watch: FileWatch

    def __init__(self, file: OpenedFile, layout: npy.Layout, dtype: torch.dtype) -> None:
        path, stream = file.path, file.stream
        super().__init__(path, layout.shape, dtype, None if stream.writable() else _READ_ONLY)
        self.data_offset, self._layout = layout.data_offset, layout
        self.is_npy = file.header.startswith(np.lib.format.MAGIC_PREFIX)
        with contextlib.ExitStack() as opened:
            self.fd, self.sector = _open_direct(path) or (os.dup(stream.fileno()), 1)
            opened.callback(os.close, self.fd)
            # Writes are buffered. A direct read flushes them first.
            self._write_fd = os.dup(stream.fileno()) if stream.writable() else None
            if self._write_fd is not None:
                opened.callback(os.close, self._write_fd)
            self._close = weakref.finalize(self, opened.pop_all().close)
        self._close.atexit = False
        self._written, self._sync, self.watch = False, _Sync(path), FileWatch(file, self.fd)

    def read_from_page_cache(self, first: int, out: Tensor) -> int:
        try:
            buffered = os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY)
        except OSError:
            return 0
        try:
            offset = self.data_offset + first * self.row_bytes
            return page_cache.read_cached(buffered, offset, out.numpy().ravel()) // self.row_bytes
        finally:
            os.close(buffered)

    def check_layout(self) -> None:
        self.watch.check_layout()

    def write(self, rows: Ids, values: Tensor) -> None:
        assert self._write_fd is not None
        with self.watch.writing():
            self._written = True
            failure = write_rows(
                self._write_fd, self.data_offset, rows, values.data_ptr(), self.row_bytes
            )
        if failure:
            raise OSError(failure, os.strerror(failure), self.name)

    def stage(self, values: Tensor) -> None:
        """Puts rows on the disk after the last one. They are not the table's until `commit`."""
        assert self._write_fd is not None
        self._header_with(len(values))
        end, magic = self.data_offset + self.size, np.lib.format.MAGIC_PREFIX
        with self.watch.growing():
            if os.pread(self._write_fd, len(magic), end) == magic:
                raise ValueError(f"cannot append to {self.name}: another array follows its rows")
            try:
                data, done = values.numpy().reshape(-1).data, 0
                while done < len(data):
                    done += os.pwrite(self._write_fd, data[done:], end + done)
                os.ftruncate(self._write_fd, end + done)  # A killed append may have left more.
            except OSError as error:
                os.ftruncate(self._write_fd, end)
                raise OSError(error.errno, error.strerror, self.name) from None
            self._sync(os.fsync, self._write_fd)

    def commit(self, count: int) -> None:
        """Makes the staged rows the table's by one small write, which a kill cannot divide."""
        assert self._write_fd is not None
        with self.watch.growing(header := self._header_with(count)):
            os.pwrite(self._write_fd, header, 0)
            self._written, self.num_rows = True, self.num_rows + count

    def _header_with(self, more_rows: int) -> bytes:
        check_shape(self.name, shape := (self.num_rows + more_rows, *self.row_shape), self.dtype)
        header = npy.header(shape, self._layout.dtype, size=self.data_offset)
        if len(header) > self.data_offset:
            raise ValueError(
                f"cannot append to {self.name}: its header has no room for a longer shape; "
                "save it again with np.save"
            )
        return header

    def flush(self) -> None:
        if self._written and self._write_fd is not None:
            self._sync(os.fsync, self._write_fd)
            self._written = False

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._close()


class MappedFileShard(StridedShard):
    """A column-major or byte-swapped file, read through a map. It is slow unless it fits in RAM."""

    on_disk = True
    watch: FileWatch

    def __init__(self, file: OpenedFile, layout: npy.Layout, dtype: torch.dtype) -> None:
        path, stream = file.path, file.stream
        access = mmap.ACCESS_WRITE if stream.writable() else mmap.ACCESS_READ
        with contextlib.ExitStack() as opened:
            opened.callback(os.close, fd := os.dup(stream.fileno()))
            self._map = mmap.mmap(fd, layout.file_size, access=access)
            self._close = weakref.finalize(self, opened.pop_all().close)
        self._close.atexit = False
        array = np.frombuffer(self._map, layout.dtype, offset=layout.data_offset)
        super().__init__(
            array.reshape(layout.shape, order="F" if layout.fortran_order else "C"), path, dtype
        )
        self.read_only_reason = None if stream.writable() else _READ_ONLY
        self._has_holes = file.status.st_blocks * 512 < layout.file_size
        self._sync, self.watch = _Sync(path), FileWatch(file, fd)

    @property
    def writes_to_a_file(self) -> bool:
        return self.read_only_reason is None

    def check_layout(self) -> None:
        self.watch.check_layout()

    def fetch(self, rows: Ids, out: Tensor, positions: Ids) -> int:
        self.check_layout()  # Touching a part that has been cut off would kill the process.
        if self._has_holes:
            fault_in_pages(self.array, rows, self.name, for_writing=False)
        super().fetch(rows, out, positions)
        return len(rows)

    def write(self, rows: Ids, values: Tensor) -> None:
        with self.watch.writing():
            super().write(rows, values)

    def flush(self) -> None:
        if self.read_only_reason is None:
            self._sync(self._map.flush)


@dataclass
class _Sync:
    """Syncs a file, and repeats any earlier failure: Linux drops the pages that it cannot write."""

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
    stated = sectors.stated_sector(fd)
    if 0 < (sector := _probed_sector(fd) if stated is None else stated) <= LARGEST_SECTOR:
        return fd, sector
    os.close(fd)
    return None


def _probed_sector(fd: int) -> int:
    """The smallest direct read that works, or 0 if none does."""
    with mmap.mmap(-1, LARGEST_SECTOR) as page:
        for sector in (sectors.SMALLEST_SECTOR, LARGEST_SECTOR):
            with memoryview(page)[:sector] as buffer:
                try:
                    os.preadv(fd, [buffer], 0)
                except OSError:
                    continue
                # Linux waives alignment in a hole, so a file that starts with one proves nothing.
                return sector if any(buffer) else LARGEST_SECTOR
    return 0


def _keep_spare_descriptors(any_open: int) -> None:
    """Doubles the limit on open files once half are in use, as a thousand shards would reach it."""
    os.close(in_use := os.dup(any_open))  # The lowest that is free.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * in_use:
        wanted = 2 * soft if hard == resource.RLIM_INFINITY else min(2 * soft, hard)
        with contextlib.suppress(OSError, ValueError):  # The system may have a limit of its own.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextlib.contextmanager
def _explaining_descriptor_limit(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        cause = (
            f"{error.strerror}: each shard takes one, or two if it is writable, and this process "
            f"may have {most:,}. Raise `ulimit -n`, or use fewer shards"
        )
        raise OSError(error.errno, cause, path) from None
