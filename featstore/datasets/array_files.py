"""Arrays in files: .npy, .npz archives, safetensors, files with no header, and plain CSV.

The files are read and written, never mapped, so that they add nothing to the resident memory.
"""

from __future__ import annotations

import io
import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from featstore.datasets.lazy_array import (
    Array,
    DatasetError,
    FileRows,
    LazyArray,
    ahead,
    chunk_ranges,
)
from featstore.storage import npy, safetensors


class ArrayFile(LazyArray):
    """A .npy file, the array `member` of an .npz archive, or a file with no header.

    For the last, `raw` gives the dtype and the shape of a row.
    """

    def __init__(
        self,
        path: Path,
        member: str | None = None,
        raw: tuple[DTypeLike, tuple[int, ...]] | None = None,
    ) -> None:
        self.files, self.member, self.is_raw = (path,), member, raw is not None
        self.shape: tuple[int, ...]
        self.dtype: np.dtype[Any]
        with self._open() as (file, size):
            if raw is None:
                self.shape, self._by_column, self.dtype = self._read_header(file)
            else:
                self.dtype, self._by_column = np.dtype(raw[0]), False
                row_bytes = self.dtype.itemsize * math.prod(raw[1])
                self.shape = (size // row_bytes, *raw[1])
                if size % row_bytes:
                    raise DatasetError(f"{self}: {size:,} bytes are not rows of {row_bytes} bytes")
            self.offset = file.tell()
        needed = self.offset + math.prod(self.shape) * self.dtype.itemsize
        if size < needed:
            raise DatasetError(f"{self}: cut short, at {size:,} of {needed:,} bytes")

    @property
    def is_usable_in_place(self) -> bool:
        """Whether a `Feature` can read its rows straight from the file."""
        return self.member is None and not self._by_column and self.dtype.isnative

    def transposed(self) -> ArrayFile:
        flipped = copy(self)
        flipped.shape, flipped._by_column = self.shape[::-1], not self._by_column
        return flipped

    def chunks(self) -> Iterator[Array]:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return self.read_ranges(chunk_ranges(self.shape[0], row_bytes))

    def count_rows(self) -> int:
        return self.shape[0]

    def rows(self, start: int, stop: int) -> Array:
        (chunk,) = self.read_ranges([(min(start, self.shape[0]), min(stop, self.shape[0]))])
        return chunk

    def read_ranges(self, ranges: Iterable[tuple[int, int]]) -> Iterator[Array]:
        """Yields the rows from each start to its stop, in one pass if the ranges ascend."""
        rows, row_shape = self.shape[0], self.shape[1:]
        width = math.prod(row_shape)
        with ExitStack() as stack:
            # Seeking back in an archive starts it again, so there each column has its own stream.
            streams = max(width, 1) if self._by_column and self.member else 1
            files = [stack.enter_context(self._open())[0] for _ in range(streams)]
            for start, stop in ranges:
                if self._by_column:
                    chunk = np.empty((stop - start, width), self.dtype)
                    for column in range(width):
                        file = files[column % streams]
                        chunk[:, column] = self._values(file, column * rows + start, stop - start)
                else:
                    chunk = self._values(files[0], start * width, (stop - start) * width)
                shape = (stop - start, *row_shape)
                chunk = chunk.reshape(shape, order="F" if self._by_column else "C")
                yield chunk.astype(self.dtype.newbyteorder("="), order="C", copy=False)

    def _values(self, file: io.BufferedIOBase, first: int, count: int) -> Array:
        values = np.empty(count, self.dtype)
        file.seek(self.offset + first * self.dtype.itemsize)
        if file.readinto(values.view(np.uint8).data) != values.nbytes:
            raise DatasetError(f"{self}: cut short while it was being read")
        return values

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, int]]:
        if self.member is None:
            with self.path.open("rb") as file:
                yield file, self.path.stat().st_size
            return
        with _archive(self.path) as archive:
            if (name := f"{self.member}.npy") not in archive.namelist():
                raise DatasetError(f"{self.path}: holds no array named {self.member!r}")
            with archive.open(name) as member:
                yield member, archive.getinfo(name).file_size

    def _read_header(self, file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        try:
            header = npy.read_layout(file, str(self))
        except ValueError:
            raise DatasetError(f"{self}: not a .npy file of rows, or a damaged one") from None
        if header.dtype.hasobject:
            raise DatasetError(f"{self}: holds Python objects, which are never unpickled")
        return header.shape, header.fortran_order and len(header.shape) > 1, header.dtype

    def __str__(self) -> str:
        return str(self.path) if self.member is None else f"{self.path}:{self.member}"


class JoinedFiles(LazyArray):
    """The rows of several files, one after another: a dataset's first, and one for each append."""

    def __init__(self, parts: Sequence[LazyArray]) -> None:
        self.parts, self.files = parts, tuple(part.path for part in parts)

    def chunks(self) -> Iterator[Array]:
        # Node numbers are in wider integers from the append that needs them.
        dtype = np.result_type(*(ArrayFile(path).dtype for path in self.files))
        return (rows.astype(dtype, copy=False) for part in self.parts for rows in part.chunks())

    def count_rows(self) -> int:
        return sum(part.count_rows() for part in self.parts)


class SafetensorsArray(ArrayFile):
    """The tensor `name` of a safetensors file."""

    def __init__(self, path: Path, name: str) -> None:
        self._name = name
        super().__init__(path)

    @staticmethod
    def names(path: Path) -> list[str]:
        with path.open("rb") as file, _as_dataset_error():
            return list(safetensors.read_header(file, str(path)))

    def _read_header(self, file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        with _as_dataset_error():
            layout = safetensors.read_layout(file, str(self.path), self._name)
        file.seek(layout.data_offset)
        return layout.shape, False, layout.dtype


@contextmanager
def _as_dataset_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise DatasetError(str(error)) from None


class ScratchArray(LazyArray):
    """Rows that were parsed from `origin` and saved in a temporary .npy file."""

    def __init__(self, saved: Path, origin: FileRows) -> None:
        self.files, self._origin, self._file = origin.files, origin, ArrayFile(saved)
        self._decode: Callable[[int, Array], Array] | None = None
        self._ranges: Sequence[tuple[int, int]] | None = None

    @property
    def finished_file(self) -> ArrayFile | None:
        """The temporary file, if it holds just these rows."""
        return self._file if self._decode is None and self._ranges is None else None

    def decoded(self, decode: Callable[[int, Array], Array]) -> ScratchArray:
        """Returns the array whose chunks are `decode(first_saved_row, saved_rows)`."""
        other = copy(self)
        other._decode = decode
        return other

    def only(self, ranges: Sequence[tuple[int, int]]) -> ScratchArray:
        """Returns the saved rows from each start to its stop. Each range is one chunk."""
        other = copy(self)
        other._ranges = ranges
        return other

    def chunks(self) -> Iterator[Array]:
        rows, *row_shape = self._file.shape
        row_bytes = math.prod(row_shape) * self._file.dtype.itemsize
        ranges = self._ranges or list(chunk_ranges(rows, row_bytes))
        for (start, _), chunk in zip(ranges, self._file.read_ranges(ranges), strict=True):
            yield self._decode(start, chunk) if self._decode else chunk

    def describe_row(self, row: int) -> str:
        return self._origin.describe_row(row)


def edge_array(array: ArrayFile, *, rows_are_edges: bool) -> LazyArray:
    """Returns (E, 2) edges from an array of either orientation. The flag settles a 2 by 2 one."""
    if len(array.shape) != 2 or 2 not in array.shape:
        raise DatasetError(f"{array}: edges need the shape (2, E) or (E, 2), not {array.shape}")
    as_stored = rows_are_edges if array.shape == (2, 2) else array.shape[1] == 2
    return array if as_stored else array.transposed()


def has_npy_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX


def npz_members(path: Path) -> list[str]:
    with _archive(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise DatasetError(f"{path}: not a whole .npz file ({error})") from None


def write_npy(path: Path, chunks: Iterable[Array], *, transpose: bool = False) -> int:
    """Writes a sector-aligned .npy and returns its number of rows."""
    with NpyWriter(path, transpose=transpose) as writer:
        for chunk in ahead(chunks):
            writer.append(chunk)
    return writer.rows


def save_npy(table: LazyArray, path: Path) -> ArrayFile:
    """Saves a table that will be read more than once, so that it is parsed only once."""
    write_npy(path, table.chunks_with_progress("reading"))
    return ArrayFile(path)


class NpyWriter:
    """Writes rows as they come, and the header once their number is known.

    With `transpose`, the header describes the same bytes as the transposed array in Fortran order.
    """

    def __init__(self, path: Path, *, transpose: bool = False) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self.rows, self._transpose = path, 0, transpose
        self._file = path.open("wb")
        self._file.seek(npy.DATA_OFFSET)

    def append(self, chunk: Array) -> None:
        self._dtype, self._row_shape = chunk.dtype, chunk.shape[1:]
        self._file.write(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
        self.rows += len(chunk)

    def __enter__(self) -> NpyWriter:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._file as file:
            if error is None:
                shape = (self.rows, *self._row_shape)[:: -1 if self._transpose else 1]
                file.seek(0)
                file.write(npy.header(shape, self._dtype, self._transpose))


class CsvFile(LazyArray):
    """A dataset's text file of numbers, which has no header and needs no guessing.

    `dtype` and `missing_is_nan` are those of `TabularFile.numbers`.
    """

    def __init__(
        self, path: Path, dtype: DTypeLike | None = None, *, missing_is_nan: bool = False
    ) -> None:
        self.files, self._dtype, self._missing_is_nan = (path,), dtype, missing_is_nan
        self._numbers: LazyArray | None = None

    def chunks(self) -> Iterator[Array]:
        # Arrow is slow to import, and a dataset's text is parsed only when it is first opened.
        from featstore.datasets.tabular.options import ReadOptions, UnclearError
        from featstore.datasets.tabular.text_file import TextFile

        try:
            file = TextFile(self.path, ReadOptions(advises=False))
        except UnclearError:
            file = TextFile(self.path, ReadOptions(advises=False, header=False))
        self._numbers = file.numbers(self._dtype, self._missing_is_nan)
        return self._numbers.chunks()

    def describe_row(self, row: int) -> str:
        return self._numbers.describe_row(row) if self._numbers else super().describe_row(row)
