"""Files of columns, which are read as batches of Arrow arrays."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from featstore.datasets.lazy_array import (
    Array,
    ComputedArray,
    DatasetError,
    FileRows,
    LazyArray,
    cast,
)
from featstore.datasets.tabular import cells
from featstore.datasets.tabular.column import Column, sample_rows
from featstore.datasets.tabular.options import Choices, ReadOptions, UnclearError

SHOWN_ROWS = 4
SHOWN_COLUMNS = 8


@dataclass(frozen=True)
class Read:
    """A request for a column's cells as one type."""

    column: Column
    type: pa.DataType
    is_id: bool = False
    allows_missing: bool = False
    allows_fractions: bool = False
    """Whether a batch may come as float64 where int64 cannot hold it."""


class TabularFile(FileRows, ABC):
    """Text, Parquet, Arrow, JSON Lines or an array."""

    columns: list[Column]
    options: ReadOptions

    @abstractmethod
    def stored_batches(self, reads: Sequence[Read]) -> Iterator[list[pa.Array]]:
        """Yields these columns, in the types asked for where that is quick, or else as stored."""

    @property
    def is_short(self) -> bool:
        """Whether the sample is surely all of the file. A full one may lack a header's lines."""
        return 2 * len(self.columns[0].sample) < sample_rows(len(self.columns))

    def notes(self) -> list[str]:
        """Says what was not taken as data, once the file has been read."""
        return []

    def skipping(self, row: int) -> Choices:
        """Returns the option that leaves out a row, if there is one."""
        return {}

    def batches(self, reads: Sequence[Read]) -> Iterator[tuple[int, list[pa.Array]]]:
        """Yields the number of a batch's first row and its columns, at least once."""
        start = 0
        for arrays in self.stored_batches(reads):
            if arrays and len(arrays[0]):
                pairs = zip(arrays, reads, strict=True)
                yield start, [self._checked(array, read, start) for array, read in pairs]
                start += len(arrays[0])
        if not start:
            yield 0, [pa.array([], read.type) for read in reads]

    def numbers(self, dtype: DTypeLike | None, missing_is_nan: bool) -> LazyArray:
        """Returns all columns as a matrix. The default dtype is int64 if it fits, or a float."""

        def matrix(kind: pa.DataType) -> LazyArray:
            def chunks() -> Iterator[Array]:
                reads = [Read(c, kind, allows_missing=missing_is_nan) for c in self.columns]
                for _, arrays in self.batches(reads):
                    columns = [array.to_numpy(zero_copy_only=False) for array in arrays]
                    yield np.column_stack(columns) if arrays else np.empty((0, 0), np.int64)

            return ComputedArray(chunks, self)

        if dtype is None and all(column.kind == "whole" for column in self.columns):
            with suppress(DatasetError):
                matrix(pa.int64()).count_rows()
                dtype = np.int64
        if dtype == np.int64:
            return matrix(pa.int64())
        table = matrix(pa.float64())
        return cast(table, dtype or float_dtype(any(map(is_large, table.chunks()))))

    def find(self, name: str) -> Column | None:
        """Finds a column by its name, or by its position counted from 1, or from -1 at the end."""
        if column := self._by_name.get(name):
            return column
        if re.fullmatch(r"-[1-9]\d*", name) and -int(name) <= len(self.columns):
            return self.columns[int(name)]
        return next((column for column in self.columns if name == str(column.index + 1)), None)

    def argument(self, column: Column) -> str:
        """Returns what to call a column on the command line."""
        name = column.name or ""
        is_usable = name.isprintable() and not name.startswith("-") and self.find(name) == column
        return name if is_usable else str(column.index + 1)

    def first_rows(self) -> list[Sequence[str]]:
        """Returns the columns' names or positions, and a few rows."""
        shown = self.columns[:SHOWN_COLUMNS]
        names = [column.name or f"({column.index + 1})" for column in shown]
        return [names, *zip(*(column.sample[:SHOWN_ROWS] for column in shown), strict=False)]

    def unclear(self, cause: str, choices: Choices, row: int | None = None) -> UnclearError:
        """Returns an error that shows the first rows, and the options that would settle it."""
        place = self.path if row is None else self.describe_row(row)
        return self.options.unclear(f"{place}: {cause}", choices, self.first_rows())

    def with_commas_settled(self, column: Column) -> Column:
        """Returns a column of values with the meaning of its commas, or asks for that."""
        with_comma = [value for value in column.values if "," in value]
        if column.kind not in ("whole", "real"):
            return column
        if not with_comma or self.options.comma:
            meaning = self.options.comma or self._file_comma
            return replace(column, comma=meaning if with_comma or meaning != "list" else None)
        meanings = self._comma_meanings(column)
        if self._file_comma in meanings:
            meanings = [self._file_comma]
        if len(meanings) > 1:
            conditions = {
                "decimal": "if it is a decimal point",
                "thousands": "if it groups thousands",
                "list": "if it separates values",
            }
            raise self.unclear(
                f"the comma of {with_comma[0][:40]!r} in {column} can be read in several ways",
                {conditions[meaning]: ["--comma", meaning] for meaning in meanings},
            )
        # With no meaning that fits, reading the column as lists finds a cell to blame.
        is_lists = 2 * len(with_comma) > len(column.values)
        return replace(column, comma=meanings[0] if meanings else "list" if is_lists else None)

    def _comma_meanings(self, column: Column) -> list[str]:
        return cells.comma_meanings([value for value in column.values if not value.isalpha()])

    @cached_property
    def _file_comma(self) -> str | None:
        """The meaning that some column proves, and that other columns may then take too."""
        valued = [column for column in self.columns if column.kind in ("whole", "real")]
        commas = [column for column in valued if any("," in value for value in column.values)]
        proven = {found[0] for c in commas if len(found := self._comma_meanings(c)) == 1} - {"list"}
        has_points = any("." in v for c in valued if c not in commas for v in c.values)
        if len(proven) != 1 or (proven == {"decimal"} and has_points):
            return None
        return proven.pop()

    @cached_property
    def _by_name(self) -> dict[str, Column]:
        return {column.name: column for column in reversed(self.columns) if column.name}

    def _checked(self, array: pa.Array, read: Read, start: int) -> pa.Array:
        if array.type != read.type:
            array = self._converted(array, read, start)
        if self.options.missing and not read.is_id and pa.types.is_primitive(array.type):
            # A file of typed numbers may still mark the missing ones, with a code such as -999.
            for code in filter(re.compile(r"-?\d+(\.\d+)?").fullmatch, self.options.missing):
                with suppress(*cells.BAD_CELL):
                    array = pc.if_else(pc.equal(array, float(code)), None, array)
        if array.null_count and not read.allows_missing:
            row = start + pc.index(array.is_null(), True).as_py()
            fill = {} if read.is_id else {"to fill such cells": ["--fill", 0]}
            raise self.unclear(f"{read.column} has no value", {**self.skipping(row), **fill}, row)
        return array

    def _converted(self, array: pa.Array, read: Read, start: int) -> pa.Array:
        """Converts a batch of one column, or finds by bisection the cell to blame."""
        column = read.column
        for kind in (read.type, pa.float64())[: 1 + read.allows_fractions]:
            with suppress(*cells.BAD_CELL):
                return cells.convert(array, kind, column.missing, column.comma)
        good, bad = 0, len(array)
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                cells.convert(array[good:middle], kind, column.missing, column.comma)
                good = middle
            except cells.BAD_CELL:
                bad = middle
        cell, row = str(array[good].as_py()), start + good
        choices = dict(self.skipping(row))
        if read.is_id:
            choices["if ids are names"] = ["--string-ids"]
        else:
            if len(cell) < 20 and cell.isprintable() and not re.search(r"\d|^-.", cell):
                choices["if it means no value"] = ["--missing", cell]
            choices["if the column holds categories"] = ["--categorical", self.argument(column)]
            choices["to leave the column out"] = ["--ignore-columns", self.argument(column)]
        raise self.unclear(f"{cell[:40]!r} in {column} is not {_described(kind)}", choices, row)


def _described(kind: pa.DataType) -> str:
    if cells.is_list(kind):
        return f"a list of {kind.list_size} numbers, as the first is"
    return {
        pa.int64(): "a whole number",
        pa.string(): "text",
        cells.TIME: "an ISO 8601 time of the years 1678 to 2261, written like the others",
    }.get(kind, "a number")


def is_large(values: Array) -> bool:
    """Whether float32 would lose whole digits. It rounds a time in seconds to two minutes."""
    return bool((abs(values) > 2**24).any())


def loses_whole_digits(values: Array) -> Array:
    """Marks the whole numbers that float32 would turn into others."""
    kept = values.astype(np.float32).astype(np.float64)
    return np.asarray((kept != values) & (values == np.floor(values)))


def float_dtype(has_large_values: bool) -> DTypeLike:
    return np.float64 if has_large_values else np.float32


class ArrayColumns(TabularFile):
    """The columns of an array."""

    def __init__(self, table: LazyArray, options: ReadOptions) -> None:
        self.files, self.table, self.options = table.files, table, options
        first = next(table.chunks())
        if first.ndim > 2 or first.dtype.kind not in "biufUS":
            raise DatasetError(f"{table}: expected columns, not {first.ndim}-D {first.dtype}")
        stored = pa.string() if first.dtype.kind in "US" else pa.from_numpy_dtype(first.dtype)
        sample = np.atleast_2d(first[: sample_rows(first[:1].size)].T).astype(str).tolist()
        missing = (*options.missing_words, "nan")
        self.columns = [Column(i, None, some, missing, stored) for i, some in enumerate(sample)]

    def stored_batches(self, reads: Sequence[Read]) -> Iterator[list[pa.Array]]:
        for chunk in self.table.chunks():
            if chunk.dtype.kind == "S" or chunk.dtype == np.float16:  # Arrow 15 casts no float16.
                chunk = chunk.astype(str if chunk.dtype.kind == "S" else np.float32)
            columns = np.atleast_2d(chunk.T)
            yield [pa.array(columns[read.column.index]) for read in reads]

    def describe_row(self, row: int) -> str:
        return self.table.describe_row(row)
