"""Sparse matrices: SciPy's arrays in an .npz archive, and Matrix Market files."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import tee
from pathlib import Path

import numpy as np

from featstore.datasets.array_files import ArrayFile, npz_members
from featstore.datasets.lazy_array import (
    Array,
    ComputedArray,
    DatasetError,
    LazyArray,
    MemoryArray,
    chunk_ranges,
)
from featstore.datasets.memory_limit import MemoryLimit

_BYTES_PER_ENTRY = 48


@dataclass(frozen=True)
class SparseMatrix:
    shape: tuple[int, ...]
    """This is empty if the file does not state it."""
    places: LazyArray
    """The (row, column) of each stored entry."""
    values: ArrayFile | MemoryArray | None

    def edges(self) -> LazyArray:
        """Returns the stored entries, with their values as a third column unless all are 1."""
        places, data = self.places, self.values
        if data is None or all((values == 1).all() for values in data.chunks()):
            return places
        if isinstance(data, MemoryArray):
            return MemoryArray(np.column_stack([places.read(), data.read()]), data.path)

        def chunks() -> Iterator[Array]:
            numbered, again = tee(places.enumerate_chunks())
            runs = data.read_ranges((start, start + len(chunk)) for start, chunk in again)
            for (_, chunk), values in zip(numbered, runs, strict=True):
                yield np.column_stack([chunk, values])

        return ComputedArray(chunks, places)

    def dense_rows(self, limit: MemoryLimit) -> LazyArray:
        """Returns the matrix as dense rows. Its entries are held in memory meanwhile."""
        shape, data, path = self.shape, self.values, self.places.path
        if data is None or len(shape) != 2:
            raise DatasetError(f"{path}: a matrix of features needs its data and its shape")

        def chunks() -> Iterator[Array]:
            count = data.count_rows()
            limit.check(_BYTES_PER_ENTRY * count, f"{path}: reading {count:,} entries")
            places, values = self.places.read(), data.read()
            if ((places < 0) | (places >= shape)).any():
                raise DatasetError(f"{path}: its entries do not fit its shape")
            order = np.argsort(places[:, 0], kind="stable")
            rows = places[order, 0]
            for start, stop in chunk_ranges(shape[0], shape[1] * values.itemsize):
                some = order[slice(*np.searchsorted(rows, [start, stop]))]
                dense = np.zeros((stop - start, shape[1]), values.dtype)
                np.add.at(dense, (places[some, 0] - start, places[some, 1]), values[some])
                yield dense

        return ComputedArray(chunks, data)


def matrices_in(path: Path) -> dict[str, str]:
    """Returns the name of each matrix in an archive, with the prefix of its arrays.

    `scipy.sparse.save_npz` writes no prefix. Published graphs have adj_indptr or adj.indptr.
    """
    members = npz_members(path)
    prefixes = [
        member.removesuffix(first)
        for member in members
        for first, second in (("indptr", "indices"), ("row", "col"))
        if member.endswith(first) and member.removesuffix(first) + second in members
    ]
    return {prefix.rstrip("._"): prefix for prefix in prefixes}


def read_npz(path: Path, prefix: str) -> SparseMatrix:
    names = [name.removeprefix(prefix) for name in npz_members(path) if name.startswith(prefix)]

    def array(name: str) -> ArrayFile:
        return ArrayFile(path, prefix + name)

    shape = tuple(map(int, array("shape").read())) if "shape" in names else ()
    inner = array("col" if "row" in names else "indices")
    values = array("data") if "data" in names else None
    if values and values.shape != inner.shape:
        raise DatasetError(f"{values}: needs one value for each entry, not {values.shape}")
    if "row" in names:
        rows = array("row")
        if (rows.shape, rows.dtype) != (inner.shape, inner.dtype):
            raise DatasetError(f"{path}: row and col differ in length or dtype")
        pairs = ComputedArray(
            lambda: map(np.column_stack, zip(rows.chunks(), inner.chunks(), strict=True)), rows
        )
        return SparseMatrix(shape, pairs, values)
    with np.load(path) as archive:
        order = archive[f"{prefix}format"].astype(str).item() if "format" in names else "csr"
    if order not in ("csr", "csc"):
        raise DatasetError(f"{path}: {order} matrices are not read; save `matrix.tocsr()`")
    indptr = array("indptr").read()
    if indptr[0] != 0 or indptr[-1] != inner.shape[0] or (np.diff(indptr) < 0).any():
        raise DatasetError(f"{path}: indptr must rise from 0 to the number of indices")

    def expand(start: int, indices: Array) -> Array:
        outer = np.searchsorted(indptr, np.arange(start, start + len(indices)), "right") - 1
        return np.column_stack([outer, indices] if order == "csr" else [indices, outer])

    return SparseMatrix(shape, inner.map(expand), values)


def read_matrix_market(path: Path, limit: MemoryLimit) -> SparseMatrix:
    """Reads the whole matrix. SciPy counts its rows from 0, and mirrors a symmetric one."""
    try:
        import scipy.io
        import scipy.sparse
    except ImportError:
        raise DatasetError(f"{path}: Matrix Market files need SciPy: pip install scipy") from None
    try:
        *_, count, _, field, symmetry = scipy.io.mminfo(path)
        count *= 1 if symmetry == "general" else 2
        limit.reserve(_BYTES_PER_ENTRY * count, f"{path}: reading {count:,} entries")
        matrix = scipy.sparse.coo_matrix(scipy.io.mmread(path))
    except DatasetError:
        raise
    except (ValueError, OverflowError, MemoryError, EOFError) as error:
        raise DatasetError(f"{path}: not a whole Matrix Market file ({error})") from None
    values = matrix.data.astype(np.float32) if field == "pattern" else matrix.data
    places = MemoryArray(np.column_stack([matrix.row, matrix.col]), path)
    return SparseMatrix(matrix.shape, places, MemoryArray(values, path))
