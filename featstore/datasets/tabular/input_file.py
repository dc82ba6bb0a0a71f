"""Finds the files that a user names, and opens them by their format."""

from __future__ import annotations

import glob
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from featstore.datasets.array_files import ArrayFile, SafetensorsArray, has_npy_header, npz_members
from featstore.datasets.formats import sparse
from featstore.datasets.formats.sparse import SparseMatrix
from featstore.datasets.lazy_array import Array, ComputedArray, DatasetError, LazyArray
from featstore.datasets.memory_limit import MemoryLimit
from featstore.datasets.tabular.arrow_files import ArrowFile, JsonLinesFile, ParquetFile
from featstore.datasets.tabular.edge_arrays import edges_as_rows, two_lines_of_ids
from featstore.datasets.tabular.options import ReadOptions
from featstore.datasets.tabular.parts import Parts, in_natural_order, list_parts
from featstore.datasets.tabular.tabular_file import ArrayColumns, TabularFile
from featstore.datasets.tabular.text_blocks import read_blocks
from featstore.datasets.tabular.text_file import TextFile
from featstore.storage import safetensors

Role = Literal["edges", "features", "labels", "ids"]
Source = TabularFile | LazyArray | SparseMatrix
_USUAL_MEMBERS = {
    "edges": {"edge_index", "edges", "adj", "adj_matrix"},
    "features": {"x", "feat", "features", "node_feat", "node_features", "attr", "attr_matrix"},
    "labels": {"y", "label", "labels", "node_label", "node_labels"},
}
_NOT_READ = {
    ".pt .pth .pkl .pickle": "pickles are never loaded; use numpy.save or safetensors",
    ".bin .raw": "say what a raw file holds, as in {0}:int64 or {0}:float32x128",
    ".xls .xlsx .ods": "spreadsheets are not read; save the sheet as CSV",
    ".zip .tar .tgz .xz .7z .rar": "unpack the archive first",
    ".h5 .hdf5 .h5ad .mat": "HDF5 and MATLAB files are not read; save the arrays as .npz",
    ".graphml .gexf .gml .xml .dot .gv .net .graph": "graph files are not read; list the edges",
    ".orc .avro .db .sqlite .duckdb": "this format is not read; export the table as Parquet",
}


@dataclass(frozen=True)
class InputFile:
    """A table that the user names: a file, a folder, a pattern, or several of those.

    A `detail` follows a colon. It names an archive's array, or a raw file's `DTYPE[xWIDTH]`.
    """

    path: Path
    detail: str = ""
    others: tuple[InputFile, ...] = ()
    """Further files, whose rows follow."""

    @classmethod
    def parse(cls, text: str) -> InputFile:
        path, _, detail = text.rpartition(":")
        if names_files(text):
            return cls(Path(text))
        if path and names_files(path):
            return cls(Path(path), detail)
        raise FileNotFoundError(f"{text} does not exist")

    @property
    def paths(self) -> list[Path]:
        """The files, folders and patterns as they were named."""
        return [self.path, *(other.path for other in self.others)]

    def open(self, role: Role, options: ReadOptions, limit: MemoryLimit) -> Source:
        details = {path: each.detail for each in (self, *self.others) for path in each._files()}
        paths = [path for each in (self, *self.others) for path in each._files()]
        if len({path.resolve() for path in paths}) < len(paths):
            raise DatasetError(f"{self.path}: a file of this table is given twice")

        def open_part(path: Path, options: ReadOptions) -> Source:
            source = _open(path, details[path], role, options, limit)
            is_array = role == "edges" and isinstance(source, ArrayFile)
            return edges_as_rows(source, options) if is_array else source  # type: ignore[arg-type]

        if paths == [self.path]:
            return open_part(self.path, options)
        if not isinstance(open_part(paths[0], options), TabularFile):
            return _joined([open_part(path, options) for path in paths])
        return Parts(paths, self._root(paths), lambda *a: as_table(open_part(*a), a[1]), options)

    def _files(self) -> Iterator[Path]:
        found = [self.path] if self.path.exists() else map(Path, _matches(str(self.path)))
        for path in in_natural_order(found):
            yield from list_parts(path) if path.is_dir() else [path]

    def _root(self, files: Sequence[Path]) -> Path:
        """Returns the folder below which the names of folders are columns."""
        common = os.path.commonpath([path.absolute().parent for path in files])
        return self.path.absolute() if self.path.is_dir() and not self.others else Path(common)


def names_files(text: str) -> bool:
    return os.path.exists(text) or bool(_matches(text))


def _matches(pattern: str) -> list[str]:
    """Expands a pattern, but never to a marker such as Spark's _SUCCESS."""
    return [p for p in glob.glob(pattern, recursive=True) if not Path(p).name.startswith("_")]


def as_table(source: Source, options: ReadOptions) -> TabularFile:
    if isinstance(source, SparseMatrix):
        raise DatasetError(f"{source.places.path}: a sparse matrix serves as edges or features")
    return source if isinstance(source, TabularFile) else ArrayColumns(source, options)


def _open(path: Path, detail: str, role: Role, options: ReadOptions, limit: MemoryLimit) -> Source:
    if not path.is_file():
        raise DatasetError(f"{path}: is read more than once, so it cannot be a pipe")
    with path.open("rb") as file:
        magic = file.read(8)
    suffix = path.suffix.lower()
    if suffix == ".npz":
        matrices = sparse.matrices_in(path)
        name = "" if "" in matrices and not detail else None
        names = [*filter(None, matrices), *npz_members(path)]
        name = _member(path, detail, role, names) if name is None else name
        return sparse.read_npz(path, matrices[name]) if name in matrices else ArrayFile(path, name)
    if suffix == safetensors.SUFFIX:
        return SafetensorsArray(path, _member(path, detail, role, SafetensorsArray.names(path)))
    if detail:
        return _raw(path, detail, role)
    if suffix == ".npy" or has_npy_header(path):
        return ArrayFile(path)
    if suffix == ".parquet" or magic.startswith(b"PAR1"):
        return ParquetFile(path, options)
    if suffix in (".arrow", ".feather") or magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return ArrowFile(path, options)
    kind = ".bin" if suffix == ".dat" and b"\0" in magic else suffix
    for suffixes, advice in _NOT_READ.items():
        if kind in suffixes.split():
            raise DatasetError(f"{path}: {advice.format(shlex.quote(str(path)))}")
    return _open_text(path, role, options, limit)


def _open_text(path: Path, role: Role, options: ReadOptions, limit: MemoryLimit) -> Source:
    with closing(read_blocks(path, options)) as blocks:
        start = next(blocks, b"").lstrip()
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if re.match(rb"[^\n]{0,1000}\0|\x80|\x89HDF", start):
        raise DatasetError(f"{path}: holds binary data, in a format that is not read")
    if start[:14].lower() == b"%%matrixmarket" or ".mtx" in suffixes:
        return sparse.read_matrix_market(path, limit)
    if start.startswith((b"<?xml", b"<graphml", b"<!DOCTYPE", b"<html")):
        raise DatasetError(f"{path}: is XML or HTML, which is not read")
    is_record = re.match(rb'((#|//).*\n\s*)*\{\s*".*\}\s*(\n|$)', start)
    is_document = ".json" in suffixes and b"\n" not in start.rstrip()
    if (is_record and not is_document) or (suffixes & {".jsonl", ".ndjson"} and start[:1] != b"["):
        return JsonLinesFile(path, options)
    if ".json" in suffixes or re.match(rb'\{\s*"|\[\s*[\[{]', start):
        raise DatasetError(f"{path}: is a JSON document; save it as JSON Lines, a record a line")
    return (role == "edges" and two_lines_of_ids(path, options)) or TextFile(path, options)


def _member(path: Path, detail: str, role: Role, names: list[str]) -> str:
    """Returns the name of the array that is meant."""
    usual = names if len(names) == 1 else list(_USUAL_MEMBERS.get(role, set()) & set(names))
    if not detail and len(usual) != 1:
        example = shlex.quote(f"{path}:NAME")
        raise DatasetError(f"{path}: name one of {names[:20]}, as in {example}")
    return detail or usual[0]


def _raw(path: Path, detail: str, role: Role) -> LazyArray:
    match = re.fullmatch(r"(u?int(?:8|16|32|64)|float(?:16|32|64))(?:x([1-9]\d*))?", detail)
    if not match or (role == "features" and not match[2]):
        raise DatasetError(f"{path}: {detail!r} is not a row, such as float32x128")
    if has_npy_header(path):
        raise DatasetError(f"{path}: has a .npy header; leave out :{detail}")
    width = int(match[2] or (2 if role == "edges" else 1))
    return ArrayFile(path, raw=(match[1], (width,)))


def _joined(parts: list[Source]) -> LazyArray:
    """Returns the rows of several arrays in turn."""
    arrays = [part for part in parts if isinstance(part, LazyArray)]
    if len(arrays) < len(parts):
        raise DatasetError("the files of one table must be all arrays or all tables")

    def chunks() -> Iterator[Array]:
        first = next(arrays[0].chunks())
        for array in arrays:
            for chunk in array.chunks():
                if (chunk.dtype, chunk.shape[1:]) != (first.dtype, first.shape[1:]):
                    raise DatasetError(f"{array}: its rows are unlike those of {arrays[0]}")
                yield chunk

    return ComputedArray(chunks, *arrays)
