"""Opens a file that a user names, as columns or as an array."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from featstore.datasets import sparse
from featstore.datasets.arrays import ArrayFile, has_npy_header, members
from featstore.datasets.limit import MemoryLimit
from featstore.datasets.parquet import ParquetSheet
from featstore.datasets.sheets import Sheet
from featstore.datasets.tables import DatasetError, Table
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
        if path.suffix == ".npy" or has_npy_header(path):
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
        if has_npy_header(self.path):
            raise DatasetError(f"{self.path}: has a .npy header; leave out :{self.detail}")
        width = int(match[2] or (2 if role == "edges" else 1))
        return ArrayFile(self.path, raw=(match[1], (width,)))
