"""Arrays that may not fit in memory, and so are read in chunks of rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from featstore.ids import index_dtype

Array = NDArray[Any]
T = TypeVar("T")
CHUNK_BYTES = 4 << 20


class DatasetError(ValueError):
    """A dataset's files are wrong or ambiguous.

    The message is one line, which names the file, the place in it and the cause.
    """


class FileRows:
    """Rows that come from a user's files, so that an error can say where a bad one is."""

    files: tuple[Path, ...]
    """Every file that the rows depend on, the main one first."""

    @property
    def path(self) -> Path:
        return self.files[0]

    def describe_row(self, row: int) -> str:
        """Says where a user would look for this row, for an error message."""
        return f"{self}, row {row}"

    def error(self, row: int, cause: str) -> DatasetError:
        return DatasetError(f"{self.describe_row(row)}: {cause}")

    def check_values(self, good: Array, start: int, chunk: Array, cause: str) -> None:
        """Raises for the first value that is not `good`. `{}` in `cause` stands for it."""
        if not good.all():
            at = np.unravel_index(good.argmin(), good.shape)
            raise self.error(start + int(at[0]), cause.replace("{}", str(chunk[at])))

    def __str__(self) -> str:
        return str(self.path)


class LazyArray(FileRows, ABC):
    """An array that is read chunk by chunk, as often as needed."""

    @abstractmethod
    def chunks(self) -> Iterator[Array]:
        """Yields the rows in order. There is at least one chunk, even if it is empty."""

    def enumerate_chunks(self) -> Iterator[tuple[int, Array]]:
        """Yields each chunk with the number of its first row."""
        start = 0
        for chunk in self.chunks():
            yield start, chunk
            start += len(chunk)

    def read(self) -> Array:
        return np.concatenate(list(self.chunks()))

    def count_rows(self) -> int:
        return sum(map(len, self.chunks_with_progress("counting")))

    def chunks_with_progress(self, verb: str) -> Iterator[Array]:
        return progress(self.chunks(), f"{verb} {self.path.name}")

    def map(self, change: Callable[[int, Array], Array]) -> LazyArray:
        """Returns an array whose chunks are `change(first_row, chunk)` of this one's."""
        return ComputedArray(lambda: starmap(change, self.enumerate_chunks()), self)


class ComputedArray(LazyArray):
    """Rows that `make()` computes from `sources`. Errors point into the first source."""

    def __init__(self, make: Callable[[], Iterable[Array]], *sources: FileRows) -> None:
        self._make, self._sources = make, sources
        self.files = tuple(file for source in sources for file in source.files)

    def chunks(self) -> Iterator[Array]:
        return iter(self._make())

    def describe_row(self, row: int) -> str:
        return self._sources[0].describe_row(row)


class MemoryArray(LazyArray):
    """Rows that are in memory already. Errors name the file `origin`."""

    def __init__(self, rows: Array, origin: Path) -> None:
        self.files, self._rows = (origin,), rows

    def chunks(self) -> Iterator[Array]:
        yield self._rows


def chunk_ranges(rows: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Yields the start and stop of each chunk of an array with this many rows."""
    step = max(CHUNK_BYTES // max(row_bytes, 1), 1)
    return ((start, min(start + step, rows)) for start in range(0, max(rows, 1), step))


def node_ids(table: LazyArray, *num_nodes: int) -> LazyArray:
    """Checks that a table holds node ids. Give one count for all columns, or one for each."""
    dtype = index_dtype(max(num_nodes))

    def check(start: int, ids: Array) -> Array:
        if ids.dtype.kind not in "iuf":
            raise DatasetError(f"{table}: node ids must be integers, not {ids.dtype}")
        if ids.dtype.kind == "f":
            whole = (ids == np.floor(ids)) & (abs(ids) <= 2.0 ** (np.finfo(ids.dtype).nmant + 1))
            table.check_values(whole, start, ids, "the node id {} is not an exact whole number")
        if ids.size and (ids.min() < 0 or ids.max() >= min(num_nodes)):
            columns = ids.T if len(num_nodes) > 1 else [ids]
            for column, count in zip(columns, num_nodes, strict=True):
                cause = f"there is no node {{}}, as ids run from 0 to {count - 1}"
                table.check_values((column >= 0) & (column < count), start, column, cause)
        return ids.astype(dtype, copy=False)

    return table.map(check)


def cast(table: LazyArray, dtype: DTypeLike) -> LazyArray:
    """Converts a table to another float dtype. A value may be rounded, but may not overflow."""

    def convert(start: int, chunk: Array) -> Array:
        with np.errstate(over="ignore"):
            converted = chunk.astype(dtype, copy=False)
        if converted is not chunk and (overflowed := np.isinf(converted)).any():
            cause = f"{{}} is too large for {converted.dtype}"
            table.check_values(~overflowed | np.isinf(chunk), start, chunk, cause)
        return converted

    return table.map(convert)


def ahead(items: Iterable[T]) -> Iterator[T]:
    """Makes the next item on another thread while the caller works on this one."""
    boxed = ([item] for item in items)
    with ThreadPoolExecutor(1, thread_name_prefix="featstore-convert") as pool:
        coming = pool.submit(next, boxed, None)
        while box := coming.result():
            coming = pool.submit(next, boxed, None)
            yield box.pop()


def progress(
    chunks: Iterable[T], what: str, total: int | None = None, rows: Callable[[Any], int] = len
) -> Iterator[T]:
    """Passes chunks through, counting their rows on the terminal if that takes a while."""
    from tqdm import tqdm  # `import featstore` does not wait for it.

    with tqdm(desc=what, total=total, unit=" rows", unit_scale=True, delay=1, disable=None) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(rows(chunk))


def class_ids(labels: LazyArray) -> LazyArray:
    """Converts labels to int64, whatever they were stored as, and flattens a single column."""

    def convert(start: int, chunk: Array) -> Array:
        labels.check_values(chunk == np.floor(chunk), start, chunk, "its label, {}, is not a class")
        return (chunk[:, 0] if chunk.shape[1:] == (1,) else chunk).astype(np.int64)

    return labels.map(convert)
