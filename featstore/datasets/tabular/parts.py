"""One table in several files, such as Spark, Dask and Hugging Face write."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from featstore.datasets.lazy_array import DatasetError
from featstore.datasets.tabular.column import Column, is_number
from featstore.datasets.tabular.options import ReadOptions
from featstore.datasets.tabular.tabular_file import Read, TabularFile
from featstore.datasets.tabular.text_file import TextFile


def list_parts(folder: Path) -> list[Path]:
    """Lists the files of the table that a folder holds."""
    if (folder / "_delta_log").exists():
        raise DatasetError(f"{folder}: a Delta table keeps deleted rows; export it as Parquet")
    if (folder / "dataset_dict.json").exists():
        raise DatasetError(f"{folder}: holds several Hugging Face datasets; name a folder in it")
    if (state := folder / "state.json").exists():
        try:
            return [folder / f["filename"] for f in json.loads(state.read_bytes())["_data_files"]]
        except (ValueError, KeyError, TypeError):
            raise DatasetError(f"{state}: does not list a Hugging Face dataset's files") from None
    files = [
        path
        for path in folder.rglob("*")
        if path.is_file() and not any(p[0] in "._" for p in path.relative_to(folder).parts)
    ]
    files = [path for path in files if path.suffix == ".parquet"] or files
    if len({path.suffix for path in files}) != 1:
        raise DatasetError(f"{folder}: needs files of one kind; name them, or give a pattern")
    return in_natural_order(files)


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sorts by the numbers in names. Dask writes part.2 and part.10, which sort wrongly as text."""
    return sorted(paths, key=lambda p: (re.sub(r"\d+", lambda n: n[0].zfill(40), str(p)), p))


def partition_values(path: Path) -> dict[str, str | None]:
    """Returns the columns that Hive's layout keeps in the names of folders, as in year=2024/."""
    pairs = (unquote(folder).partition("=") for folder in path.parent.parts if "=" in folder)
    return {
        key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, _, value in pairs
    }


class Parts(TabularFile):
    """The rows of several files in turn. Columns are matched by name, or else by position."""

    def __init__(
        self,
        paths: Sequence[Path],
        root: Path,
        open_part: Callable[[Path, ReadOptions], TabularFile],
        options: ReadOptions,
    ) -> None:
        self.files, self.options, self._open_part = tuple(paths), options, open_part
        self._folders = [partition_values(path.absolute().relative_to(root)) for path in paths]
        self._opened: list[tuple[int, TabularFile]] = []
        """The first row of each part that has been read."""
        parts = (open_part(path, options.for_part(path)) for path in paths)
        self._first = next((part for part in parts if part.columns), None)
        self.columns = list(self._first.columns) if self._first else []
        self._width = max((column.index + 1 for column in self.columns), default=0)
        own = {column.name for column in self.columns}
        rows = len(self.columns[0].sample) if self.columns else 0
        for i, key in enumerate(key for key in self._folders[0] if rows and key not in own):
            values = [folder.get(key) or "" for folder in self._folders]
            stored = None if any(map(is_number, values)) else pa.dictionary(pa.int32(), pa.string())
            sample = values[:1] * rows + values
            self.columns.append(Column(self._width + i, key, sample, ("",), stored))

    def stored_batches(self, reads: Sequence[Read]) -> Iterator[list[pa.Array]]:
        start, self._opened = 0, []
        for path, folder in zip(self.files, self._folders, strict=True):
            if not (part := self._open(path)).columns:
                continue
            self._opened.append((start, part))
            own = [self._in_part(read, part) for read in reads if read.column.index < self._width]
            for arrays in part.stored_batches(own or [Read(part.columns[0], pa.string())]):
                found, rows = iter(arrays), len(arrays[0])
                yield [
                    next(found)
                    if read.column.index < self._width
                    else pa.repeat(pa.scalar(folder.get(read.column.name or ""), pa.string()), rows)
                    for read in reads
                ]
                start += rows

    def notes(self) -> list[str]:
        known = {column.name for column in self.columns} | {None}
        return [note for _, part in self._opened for note in part.notes()] + [
            f"{part.path}: left out {column}, which {self.path.name} lacks"
            for _, part in self._opened
            for column in part.columns
            if column.name not in known
        ]

    def describe_row(self, row: int) -> str:
        start, part = self._opened[bisect_right(self._opened, row, key=lambda p: p[0]) - 1]
        return part.describe_row(row - start)

    def _open(self, path: Path) -> TabularFile:
        """Opens a part. What is known of the first part's header helps to judge its own."""
        options, first = self.options.for_part(path), self._first
        if isinstance(first, TextFile) and options.header is None:
            part = self._open_part(path, replace(options, header=first.has_header))
            names = [{column.name for column in each.columns} for each in (first, part)]
            if not first.has_header or names[0] == names[1]:
                return part
        return self._open_part(path, options)

    def _in_part(self, read: Read, part: TabularFile) -> Read:
        wanted = read.column
        by_name = wanted.name is not None and any(column.name for column in part.columns)
        for column in part.columns:
            if column.name == wanted.name if by_name else column.index == wanted.index:
                if by_name or len(part.columns) <= self._width:
                    return replace(read, column=replace(column, comma=wanted.comma))
                raise DatasetError(f"{part.path}: has more columns than {self.path.name}")
        raise DatasetError(f"{part.path}: lacks {wanted}, which {self.path.name} has")
