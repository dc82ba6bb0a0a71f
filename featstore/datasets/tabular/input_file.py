"""Opens a file that a user names: text, Parquet, an array or a SciPy sparse matrix."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import tee
from pathlib import Path

import numpy as np

from featstore.datasets.array_files import ArrayFile, has_npy_header, npz_members
from featstore.datasets.lazy_array import (
    Array,
    ComputedArray,
    DatasetError,
    LazyArray,
    chunk_ranges,
)
from featstore.datasets.memory_limit import MemoryLimit
from featstore.datasets.tabular.tabular_file import ParquetFile, TabularFile
from featstore.datasets.tabular.text_file import TextFile

_USUAL_MEMBERS = {
    "edges": {"edge_index", "edges"},
    "features": {"x", "feat", "features", "node_feat"},
    "labels": {"y", "label", "labels", "node_label"},
}
_NOT_READ = {
    (".pt", ".pth", ".pkl", ".pickle"): "pickles are never loaded; use numpy.save",
    (".bin", ".raw", ".dat"): "say what a raw file holds, as in {}:int64 or {}:float32x128",
    (".xls", ".xlsx"): "save the sheet as CSV",
    (".zip", ".tar", ".tgz"): "unpack the archive first",
}


@dataclass(frozen=True)
class InputFile:
    """An argument of the form `FILE`, `FILE.npz:ARRAY`, or `FILE:DTYPE[xWIDTH]` for a raw file."""

    path: Path
    detail: str = ""

    @classmethod
    def parse(cls, text: str) -> InputFile:
        path, _, detail = text.rpartition(":")
        if Path(text).exists():
            return cls(Path(text))
        if path and Path(path).exists():
            return cls(Path(path), detail)
        raise FileNotFoundError(f"{text} does not exist")

    def open(self, role: str, header: bool | None, limit: MemoryLimit) -> TabularFile | LazyArray:
        """Opens the file for a `role`, which is "edges", "features", "labels" or "ids"."""
        path = self.path
        if path.is_dir():
            return ParquetFile(path)
        if not path.is_file():
            raise DatasetError(f"{path}: is read more than once, so it cannot be a pipe")
        with path.open("rb") as file:
            magic = file.read(6)
        if path.suffix == ".npz":
            return self._member(role, limit)
        if self.detail:
            return self._raw(role)
        if path.suffix == ".npy" or has_npy_header(path):
            return ArrayFile(path)
        if path.suffix == ".parquet" or magic.startswith(b"PAR1"):
            return ParquetFile(path)
        for suffixes, advice in _NOT_READ.items():
            if path.suffix in suffixes and not (path.suffix == ".dat" and b"\0" not in magic):
                raise DatasetError(f"{path}: {advice.replace('{}', path.name)}")
        return TextFile(path, header)

    def _member(self, role: str, limit: MemoryLimit) -> LazyArray:
        if self.detail:
            return ArrayFile(self.path, self.detail)
        if _is_sparse(self.path):
            is_graph = role == "edges"
            return _sparse_edges(self.path) if is_graph else _dense_rows(self.path, limit)
        names = npz_members(self.path)
        usual = names if len(names) == 1 else list(_USUAL_MEMBERS.get(role, set()) & set(names))
        if len(usual) != 1:
            raise DatasetError(f"{self.path}: name one of {names}, as in {self.path.name}:NAME")
        return ArrayFile(self.path, usual[0])

    def _raw(self, role: str) -> LazyArray:
        match = re.fullmatch(
            r"(u?int(?:8|16|32|64)|float(?:16|32|64))(?:x([1-9]\d*))?", self.detail
        )
        if not match or (role == "features" and not match[2]):
            raise DatasetError(f"{self.path}: {self.detail!r} is not a row, such as float32x128")
        if has_npy_header(self.path):
            raise DatasetError(f"{self.path}: has a .npy header; leave out :{self.detail}")
        width = int(match[2] or (2 if role == "edges" else 1))
        return ArrayFile(self.path, raw=(match[1], (width,)))


def _is_sparse(path: Path) -> bool:
    """Whether an .npz file holds a matrix as `scipy.sparse.save_npz` writes it."""
    names = set(npz_members(path))
    return {"indptr", "indices"} <= names or {"row", "col"} <= names


def _sparse_entries(path: Path) -> LazyArray:
    """Returns the (row, column) of each stored entry."""
    names = npz_members(path)
    if "row" in names:
        rows, columns = ArrayFile(path, "row"), ArrayFile(path, "col")
        if (rows.shape, rows.dtype) != (columns.shape, columns.dtype):
            raise DatasetError(f"{path}: row and col differ in length or dtype")
        return ComputedArray(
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


def _sparse_edges(path: Path) -> LazyArray:
    """Returns the stored entries, with their values as a third column unless all are 1."""
    places = _sparse_entries(path)
    data = ArrayFile(path, "data") if "data" in npz_members(path) else None
    if data is None or all((values == 1).all() for values in data.chunks()):
        return places
    if data.shape != ArrayFile(path, "col" if "col" in npz_members(path) else "indices").shape:
        raise DatasetError(f"{data}: needs one value for each entry, not the shape {data.shape}")

    def chunks() -> Iterator[Array]:
        numbered, again = tee(places.enumerate_chunks())
        runs = data.read_ranges((start, start + len(chunk)) for start, chunk in again)
        for (_, chunk), values in zip(numbered, runs, strict=True):
            yield np.column_stack([chunk, values])

    return ComputedArray(chunks, places)


def sparse_shape(path: Path) -> list[int]:
    """Returns the shape that a sparse matrix states, or an empty list for any other file."""
    if path.suffix != ".npz" or not _is_sparse(path) or "shape" not in npz_members(path):
        return []
    return [int(size) for size in ArrayFile(path, "shape").read()]


def _dense_rows(path: Path, limit: MemoryLimit) -> LazyArray:
    """Returns a sparse matrix as dense rows. Its entries are held in memory meanwhile."""
    shape, data = ArrayFile(path, "shape").read(), ArrayFile(path, "data")

    def chunks() -> Iterator[Array]:
        limit.check(48 * data.shape[0], f"{path}: reading {data.shape[0]:,} entries")
        places, values = _sparse_entries(path).read(), data.read()
        if len(places) != len(values) or ((places < 0) | (places >= shape)).any():
            raise DatasetError(f"{path}: its entries do not fit its data or its shape")
        order = np.argsort(places[:, 0], kind="stable")
        rows = places[order, 0]
        for start, stop in chunk_ranges(shape[0], shape[1] * values.itemsize):
            some = order[slice(*np.searchsorted(rows, [start, stop]))]
            dense = np.zeros((stop - start, shape[1]), values.dtype)
            np.add.at(dense, (places[some, 0] - start, places[some, 1]), values[some])
            yield dense

    return ComputedArray(chunks, data)
