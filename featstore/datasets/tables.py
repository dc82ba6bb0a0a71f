"""Arrays that may not fit in memory, as a stream of chunks that know where they came from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from featstore.ids import index_dtype

Array = NDArray[Any]
T = TypeVar("T")
CHUNK_BYTES = 4 << 20


class DatasetError(ValueError):
    """The files are wrong or ambiguous. The message is one line: file, place and cause."""


class Table(ABC):
    files: tuple[Path, ...]
    """Every file that the rows depend on, the main one first."""

    @abstractmethod
    def chunks(self) -> Iterator[Array]:
        """Yields consecutive runs of rows: at least one, even if it is empty."""

    def place(self, row: int) -> str:
        """Where a user would look for this row."""
        return f"{self}, row {row}"

    def numbered(self) -> Iterator[tuple[int, Array]]:
        """Yields each chunk with the number of its first row."""
        start = 0
        for chunk in self.chunks():
            yield start, chunk
            start += len(chunk)

    def read(self) -> Array:
        return np.concatenate(list(self.chunks()))

    def require(self, good: Array, start: int, chunk: Array, cause: str) -> None:
        """Refuses the first value of a chunk that is not good. `{}` in `cause` stands for it."""
        if not good.all():
            at = np.unravel_index(good.argmin(), good.shape)
            cause = cause.replace("{}", str(chunk[at]))
            raise DatasetError(f"{self.place(start + int(at[0]))}: {cause}")

    def map(self, change: Callable[[int, Array], Array]) -> Table:
        """These rows, each chunk passed through `change(start, chunk)`."""
        return Computed(lambda: (change(*numbered) for numbered in self.numbered()), self)

    def __str__(self) -> str:
        return str(self.files[0])


class Computed(Table):
    """Rows made from other tables. Errors point into the first of those."""

    def __init__(self, make: Callable[[], Iterable[Array]], *sources: Table) -> None:
        self._make, self._sources = make, sources
        self.files = tuple(file for source in sources for file in source.files)

    def chunks(self) -> Iterator[Array]:
        return iter(self._make())

    def place(self, row: int) -> str:
        return self._sources[0].place(row)


class InMemory(Table):
    def __init__(self, rows: Array, origin: Path) -> None:
        self.files, self._rows = (origin,), rows

    def chunks(self) -> Iterator[Array]:
        yield self._rows


def spans(rows: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Cuts `range(rows)` into chunks."""
    step = max(CHUNK_BYTES // max(row_bytes, 1), 1)
    return ((start, min(start + step, rows)) for start in range(0, max(rows, 1), step))


def node_ids(table: Table, *num_nodes: int) -> Table:
    """The table, checked to hold node ids. One count covers all columns, or each has its own."""
    dtype = index_dtype(max(num_nodes))

    def check(start: int, ids: Array) -> Array:
        if ids.dtype.kind not in "iuf":
            raise DatasetError(f"{table}: node ids must be integers, not {ids.dtype}")
        if ids.dtype.kind == "f":
            whole = (ids == np.floor(ids)) & (abs(ids) <= 2.0 ** (np.finfo(ids.dtype).nmant + 1))
            table.require(whole, start, ids, "the node id {} is not an exact whole number")
        if ids.size and (ids.min() < 0 or ids.max() >= min(num_nodes)):
            columns = ids.T if len(num_nodes) > 1 else [ids]
            for column, count in zip(columns, num_nodes, strict=True):
                cause = f"there is no node {{}}, as ids run from 0 to {count - 1}"
                table.require((column >= 0) & (column < count), start, column, cause)
        return ids.astype(dtype, copy=False)

    return table.map(check)


def cast(table: Table, dtype: DTypeLike) -> Table:
    """The table in another float dtype. A value may be rounded, but not overflow."""

    def convert(start: int, chunk: Array) -> Array:
        with np.errstate(over="ignore"):
            converted = chunk.astype(dtype, copy=False)
        if converted is not chunk and (overflowed := np.isinf(converted)).any():
            cause = f"{{}} is too large for {converted.dtype}"
            table.require(~overflowed | np.isinf(chunk), start, chunk, cause)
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
    from tqdm import tqdm

    with tqdm(desc=what, total=total, unit=" rows", unit_scale=True, delay=1, disable=None) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(rows(chunk))
