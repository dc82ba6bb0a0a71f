"""Sparse matrices in .npz files, as `scipy.sparse.save_npz` writes them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import tee
from pathlib import Path

import numpy as np

from featstore.datasets.arrays import ArrayFile, members
from featstore.datasets.limit import MemoryLimit
from featstore.datasets.tables import Array, Computed, DatasetError, Table, spans


def is_sparse(path: Path) -> bool:
    names = set(members(path))
    return {"indptr", "indices"} <= names or {"row", "col"} <= names


def entries(path: Path) -> Table:
    """The (row, column) of each entry."""
    names = members(path)
    if "row" in names:
        rows, columns = ArrayFile(path, "row"), ArrayFile(path, "col")
        if (rows.shape, rows.dtype) != (columns.shape, columns.dtype):
            raise DatasetError(f"{path}: row and col differ in length or dtype")
        return Computed(
            lambda: map(np.column_stack, zip(rows.chunks(), columns.chunks(), strict=True)), rows
        )
    with np.load(path) as archive:
        order = archive["format"].astype(str).item() if "format" in names else "csr"
    if order not in ("csr", "csc"):
        raise DatasetError(f"{path}: {order} matrices are not read; save `matrix.tocsr()`")
    indptr, indices = ArrayFile(path, "indptr").read(), ArrayFile(path, "indices")
    if indptr[0] != 0 or indptr[-1] != indices.shape[0] or (np.diff(indptr) < 0).any():
        raise DatasetError(f"{path}: indptr must rise from 0 to the number of indices")

    def expand(start: int, inner: Array) -> Array:
        outer = np.searchsorted(indptr, np.arange(start, start + len(inner)), "right") - 1
        return np.column_stack([outer, inner] if order == "csr" else [inner, outer])

    return indices.map(expand)


def edges(path: Path) -> Table:
    """The stored entries, with their values as a third column unless all are 1."""
    places = entries(path)
    data = ArrayFile(path, "data") if "data" in members(path) else None
    if data is None or all((values == 1).all() for values in data.chunks()):
        return places
    if data.shape != ArrayFile(path, "col" if "col" in members(path) else "indices").shape:
        raise DatasetError(f"{data}: needs one value for each entry, not the shape {data.shape}")

    def chunks() -> Iterator[Array]:
        numbered, again = tee(places.numbered())
        runs = data.runs((start, start + len(chunk)) for start, chunk in again)
        for (_, chunk), values in zip(numbered, runs, strict=True):
            yield np.column_stack([chunk, values])

    return Computed(chunks, places)


def stated_shape(path: Path) -> list[int]:
    """Empty unless this is a sparse matrix that states its shape."""
    if path.suffix != ".npz" or not is_sparse(path) or "shape" not in members(path):
        return []
    return [int(size) for size in ArrayFile(path, "shape").read()]


def dense_rows(path: Path, limit: MemoryLimit) -> Table:
    """The entries are held in memory, and the dense rows are streamed."""
    shape, data = ArrayFile(path, "shape").read(), ArrayFile(path, "data")

    def chunks() -> Iterator[Array]:
        limit.check(48 * data.shape[0], f"{path}: reading {data.shape[0]:,} entries")
        places, values = entries(path).read(), data.read()
        if len(places) != len(values) or ((places < 0) | (places >= shape)).any():
            raise DatasetError(f"{path}: its entries do not fit its data or its shape")
        order = np.argsort(places[:, 0], kind="stable")
        rows = places[order, 0]
        for start, stop in spans(shape[0], shape[1] * values.itemsize):
            some = order[slice(*np.searchsorted(rows, [start, stop]))]
            dense = np.zeros((stop - start, shape[1]), values.dtype)
            np.add.at(dense, (places[some, 0] - start, places[some, 1]), values[some])
            yield dense

    return Computed(chunks, data)
