"""Opens a file that a user names, as columns or as an array."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from featstore.datasets import sparse
from featstore.datasets.arrays import ArrayFile, members
from featstore.datasets.limit import MemoryLimit
from featstore.datasets.sheets import SAMPLE_ROWS, Column, Sheet, is_list, is_saved_index
from featstore.datasets.tables import CHUNK_BYTES, DatasetError, Table
from featstore.datasets.text import TextSheet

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
class Source:
    """`FILE`, `FILE.npz:ARRAY`, or `FILE:DTYPE[xWIDTH]` for a file with no header."""

    path: Path
    detail: str = ""

    @classmethod
    def parse(cls, text: str) -> Source:
        path, _, detail = text.rpartition(":")
        if Path(text).exists():
            return cls(Path(text))
        if path and Path(path).exists():
            return cls(Path(path), detail)
        raise FileNotFoundError(f"{text} does not exist")

    def open(self, role: str, header: bool | None, limit: MemoryLimit) -> Sheet | Table:
        path = self.path
        if path.is_dir():
            return ParquetSheet(path)
        if not path.is_file():
            raise DatasetError(f"{path}: is read more than once, so it cannot be a pipe")
        with path.open("rb") as file:
            magic = file.read(6)
        if path.suffix == ".npz":
            return self._member(role, limit)
        if self.detail:
            return self._raw(role)
        if path.suffix == ".npy" or magic == np.lib.format.MAGIC_PREFIX:
            return ArrayFile(path)
        if path.suffix == ".parquet" or magic.startswith(b"PAR1"):
            return ParquetSheet(path)
        for suffixes, advice in _NOT_READ.items():
            if path.suffix in suffixes and not (path.suffix == ".dat" and b"\0" not in magic):
                raise DatasetError(f"{path}: {advice.replace('{}', path.name)}")
        return TextSheet(path, header)

    def _member(self, role: str, limit: MemoryLimit) -> Table:
        if self.detail:
            return ArrayFile(self.path, self.detail)
        if sparse.is_sparse(self.path):
            is_graph = role == "edges"
            return sparse.edges(self.path) if is_graph else sparse.dense_rows(self.path, limit)
        names = members(self.path)
        usual = names if len(names) == 1 else list(_USUAL_MEMBERS.get(role, set()) & set(names))
        if len(usual) != 1:
            raise DatasetError(f"{self.path}: name one of {names}, as in {self.path.name}:NAME")
        return ArrayFile(self.path, usual[0])

    def _raw(self, role: str) -> Table:
        match = re.fullmatch(
            r"(u?int(?:8|16|32|64)|float(?:16|32|64))(?:x([1-9]\d*))?", self.detail
        )
        if not match or (role == "features" and not match[2]):
            raise DatasetError(f"{self.path}: {self.detail!r} is not a row, such as float32x128")
        with self.path.open("rb") as file:
            if file.read(6) == np.lib.format.MAGIC_PREFIX:
                raise DatasetError(f"{self.path}: has a .npy header; leave out :{self.detail}")
        width = int(match[2] or (2 if role == "edges" else 1))
        return ArrayFile(self.path, raw=(match[1], (width,)))


class ArraySheet(Sheet):
    """The columns of an array."""

    def __init__(self, table: Table) -> None:
        self.path, self._table = table.files[0], table
        first = next(table.chunks())[:SAMPLE_ROWS]
        if first.ndim > 2 or first.dtype.kind not in "biufUS":
            raise DatasetError(f"{table}: expected columns, not {first.ndim}-D {first.dtype}")
        self.columns = [
            Column(i, None, values.astype(str).tolist(), first.dtype.kind in "US")
            for i, values in enumerate(np.atleast_2d(first.T))
        ]

    def _batches(self, types: dict[int, pa.DataType]) -> Iterator[list[pa.Array]]:
        for chunk in self._table.chunks():
            columns = np.atleast_2d(chunk.astype(str).T if chunk.dtype.kind == "S" else chunk.T)
            yield [pa.array(columns[i]) for i in types]

    def place(self, row: int) -> str:
        return self._table.place(row)


class ParquetSheet(Sheet):
    """A file, or a folder of parts in the order of the numbers in their names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._parts = _parts_in(path) if path.is_dir() else [path]
        if not self._parts:
            raise DatasetError(f"{path}: is a folder with no .parquet files")
        first = next(self._read(None, 100), None)
        if first is None:
            raise DatasetError(f"{path}: has no rows")
        self._names = first.schema.names
        self._rows = max(CHUNK_BYTES * len(first) // max(first.nbytes, 1), 1)
        self.columns = []
        for i, (name, values) in enumerate(zip(self._names, first.columns, strict=True)):
            lists = is_list(values.type)
            if pa.types.is_temporal(values.type):
                values = values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())
            items = [] if lists else [value for value in values.to_pylist() if value is not None]
            text = any(isinstance(value, str) for value in items)
            name = "" if is_saved_index(name) else name
            self.columns.append(Column(i, name, list(map(str, items)), text, lists))
        self.columns.sort(key=lambda column: column.name != "")  # pandas puts its index last.

    def _read(self, names: list[str] | None, rows: int) -> Iterator[pa.RecordBatch]:
        from pyarrow.parquet import ParquetFile

        for part in self._parts:
            try:
                with ParquetFile(part, buffer_size=1 << 16, pre_buffer=False) as file:
                    if missing := set(names or ()) - set(file.schema_arrow.names):
                        raise DatasetError(f"{part}: lacks the column {min(missing)!r}")
                    yield from file.iter_batches(rows, columns=names)
            except (pa.ArrowException, OSError) as error:
                cause = str(error).splitlines()[0]
                raise DatasetError(f"{part}: not a whole Parquet file ({cause})") from None

    def _batches(self, types: dict[int, pa.DataType]) -> Iterator[list[pa.Array]]:
        names = [self._names[i] for i in types]
        for batch in self._read(names, self._rows):
            yield [batch.column(name) for name in names]


def _parts_in(folder: Path) -> list[Path]:
    """Dask writes part.2 and part.10, which as text would sort the other way round."""
    return sorted(
        folder.glob("[!._]*.parquet"),
        key=lambda part: (re.sub(r"\d+", lambda digits: digits[0].zfill(40), part.name), part),
    )
