"""Turns columns into features, which are saved as a file is read so that it is parsed once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featstore.datasets.array_files import NpyWriter, ScratchArray
from featstore.datasets.lazy_array import Array, progress
from featstore.datasets.spec import TIME_UNIT, FeatureSpec, TypeName
from featstore.datasets.tabular import cells
from featstore.datasets.tabular.column import Column
from featstore.datasets.tabular.column_roles import ColumnRoles
from featstore.datasets.tabular.tabular_file import (
    Read,
    TabularFile,
    float_dtype,
    is_large,
    loses_whole_digits,
)

MOST_CATEGORIES = 10_000
RowPicker = Callable[[int, list[pa.Array]], Array | None]
"""Takes a batch's first row and columns. Returns the rows to keep in order, or None for all."""


class Vocabulary:
    """Numbers a column's values in the order in which they come. A missing value is None."""

    def __init__(self, missing: Collection[str] = ()) -> None:
        self._missing = missing
        self.codes: dict[str | None, int] = {}

    def encode(self, text: pa.Array) -> Array:
        coded = text.dictionary_encode(null_encoding="encode")
        words = [None if word in self._missing else word for word in coded.dictionary.to_pylist()]
        codes = [self.codes.setdefault(word, len(self.codes)) for word in words]
        return np.array(codes, np.int64).take(np.asarray(coded.indices))

    def notes(self, file: TabularFile) -> list[str]:
        alike = cells.lookalikes(pa.array(list(filter(None, self.codes)), pa.string()))
        return [f"{file.path}: {alike}"] if alike else []

    def sorted(self) -> tuple[list[Any], Array]:
        """Returns the values in order with None last, and the place among them of each code."""
        words = sorted(self.codes, key=lambda word: (word is None, word))
        return words, np.argsort([self.codes[word] for word in words]).astype(np.int64)


class ColumnFeature(ABC):
    """A feature that is made of some columns of a file."""

    def __init__(self, file: TabularFile, name: str, reads: list[Read]) -> None:
        self.file, self.name, self.reads = file, name, reads
        self.metadata: dict[str, Any] = {}
        self.is_time = False
        """Whether samplers should see this as the time of each row."""
        self.table: ScratchArray | None = None
        """The rows, once the file has been read, unless the feature is left out."""
        self._gaps = 0
        """The number of values that were missing or NaN."""

    @abstractmethod
    def encode(self, start: int, arrays: list[pa.Array], saved: int) -> Array:
        """Returns a batch as rows to save, which follow `saved` others."""

    def finish(self, saved: ScratchArray) -> None:
        self.table = saved

    def notes(self) -> list[str]:
        fill, gaps = self.file.options.fill, f"{self._gaps:,} cells of {self.name!r}"
        note = f"{gaps} are NaN; see --fill" if fill is None else f"filled {gaps} with {fill:g}"
        return [f"{self.file.path}: {note}"] if self._gaps else []

    def specs(
        self, domain: str, type_name: TypeName, ranges: Sequence[tuple[int, int]] | None = None
    ) -> Iterator[FeatureSpec]:
        """Yields the feature of all rows or of some `ranges`. A time is on the graph too."""
        if self.table:
            table = self.table if ranges is None else self.table.only(ranges)
            yield FeatureSpec(domain, type_name, self.name, table, self.metadata)
            if self.is_time:
                flat = table.map(lambda _, rows: rows[:, 0])
                yield FeatureSpec(domain, type_name, self.name, flat, self.metadata, in_graph=True)

    def _fill(self, array: pa.Array) -> Array:
        if array.null_count:
            self._gaps += array.null_count
            fill = self.file.options.fill or 0.0
            kind = array.type if fill.is_integer() and abs(fill) < 2**53 else pa.float64()
            array = array.cast(kind).fill_null(pa.scalar(fill).cast(kind, safe=False))
        values: Array = array.to_numpy(zero_copy_only=False)
        return self._without_nan(values) if values.dtype.kind == "f" else values

    def _without_nan(self, values: Array) -> Array:
        is_nan, fill = np.isnan(values), self.file.options.fill
        self._gaps += int(np.count_nonzero(is_nan))
        return values if fill is None else np.where(is_nan, values.dtype.type(fill), values)


def _name(column: Column) -> str:
    return column.name or f"column{column.index + 1}"


class _Matrix(ColumnFeature):
    """Columns of numbers and of lists, side by side as floats."""

    def __init__(self, roles: ColumnRoles, name: str, columns: list[Column], dtype: str | None):
        self._roles, file = roles, roles.file
        has_fill = file.options.fill is not None
        reads = [Read(column, _float_type(column), allows_missing=has_fill) for column in columns]
        super().__init__(file, name, reads)
        self._widths = [getattr(read.type, "list_size", 1) for read in reads]
        self._may_round = dtype is not None
        # The writer rounds to the dtype that the user chose, and measures the error.
        self._dtype = np.float64 if self._may_round else np.float32

    def encode(self, start: int, arrays: list[pa.Array], saved: int) -> Array:
        rows = np.empty((len(arrays[0]), sum(self._widths)), self._dtype)
        parts, at = [], 0
        with np.errstate(over="ignore"):
            for array, width in zip(arrays, self._widths, strict=True):
                parts.append(self._values(array, width, start))
                rows[:, at : at + width] = parts[-1]
                at += width
        # One pass finds NaN, overflow, and the whole numbers that may have been rounded.
        if rows.size and not -(2**24) < rows.min() <= rows.max() < 2**24:
            for read, values in zip(self.reads, parts, strict=True):
                self._check(read.column, values, start)
            rows = self._without_nan(rows)
        return rows

    def _values(self, array: pa.Array, width: int, start: int) -> Array:
        """Returns a column as rows of `width`, with NaN for the cells that are to be filled."""
        if not cells.is_list(array.type):
            return np.asarray(array.to_numpy(zero_copy_only=False))[:, None]
        items = array.flatten()
        if items.null_count and self.file.options.fill is None:
            row = np.flatnonzero(array.is_valid())[pc.index(items.is_null(), True).as_py() // width]
            choices = {"to fill such cells": ["--fill", 0]}
            raise self.file.unclear("a list lacks a value", choices, start + int(row))
        return cells.as_rows(array, width)

    def _check(self, column: Column, values: Array, start: int) -> None:
        if self._may_round:
            return
        with np.errstate(over="ignore"):
            fits = ~np.isinf(values.astype(np.float32)) | np.isinf(values)
        self.file.check_values(fits, start, values, "{} is too large for float32")
        rounded = loses_whole_digits(values)
        if column.kind != "whole" and values.dtype.kind == "f":
            rounded &= abs(values) < 2**53  # Beyond this every float is whole, even a measurement.
        if rounded.any() and not self.file.options.allow_rounding:
            row, at = np.argwhere(rounded)[0]
            name = self.file.argument(column)
            choices = (
                {"if it holds the ids": ["--id-column", name]}
                if column in self._roles.rivals
                else {}
            )
            choices["to round it"] = ["--allow-rounding"]
            choices["to leave it out"] = ["--ignore-columns", name]
            cause = f"float32 would round {int(values[row, at])} in {column}"
            error = self.file.unclear(cause, choices, start + int(row))
            dtype = {"for 15 digits": ["--dtype", "float64"]} if len(self._roles.ids) < 2 else {}
            raise error.with_choices(dtype)


def _float_type(column: Column) -> pa.DataType:
    if column.kind != "list":
        return pa.float32() if column.stored == pa.float32() else pa.float64()
    return pa.list_(pa.float64(), column.list_length)


class _Numbers(ColumnFeature):
    """One column, as int64 if all of it is whole, and otherwise as floats."""

    def __init__(self, file: TabularFile, column: Column) -> None:
        kind = pa.int64() if column.kind == "whole" else pa.float64()
        has_fill = file.options.fill is not None
        read = Read(column, kind, allows_missing=has_fill, allows_fractions=True)
        super().__init__(file, _name(column), [read])
        self._first_float: int | None = None
        """The saved rows are int64 before this one, and the bits of float64 from it on."""
        self._is_large = self._is_huge = False

    def encode(self, start: int, arrays: list[pa.Array], saved: int) -> Array:
        values = self._fill(arrays[0])[:, None]
        self._is_large = self._is_large or is_large(values)
        if values.dtype.kind == "f" and self._first_float is None:
            self._first_float = saved
        if self.reads[0].type == pa.int64() and not self.file.options.allow_rounding:
            self._is_huge = self._is_huge or bool((abs(values) >= 2**53).any())
            if self._is_huge and self._first_float is not None:
                column = self.reads[0].column
                cause = f"{column} does not fit int64, and float64 would round its whole numbers"
                choices = {"to round them": ["--allow-rounding"]}
                choices["to leave it out"] = ["--ignore-columns", self.file.argument(column)]
                raise self.file.unclear(cause, choices)
        return values if self._first_float is None else values.astype(np.float64).view(np.int64)

    def finish(self, saved: ScratchArray) -> None:
        first, dtype = self._first_float, float_dtype(self._is_large)

        def as_floats(start: int, rows: Array) -> Array:
            whole, bits = np.split(rows, [max((first or 0) - start, 0)])
            return np.concatenate([whole.astype(dtype), bits.view(np.float64).astype(dtype)])

        self.table = saved if first is None else saved.decoded(as_floats)
        self.is_time = self.is_time and first is None


class _Times(ColumnFeature):
    """Dates and times as nanoseconds since 1970 in UTC, or whole numbers as they are."""

    def __init__(self, file: TabularFile, column: Column) -> None:
        is_number = column.kind in ("whole", "real")
        kind = pa.int64() if is_number else cells.TIME
        read = Read(column, kind, allows_missing=file.options.fill is not None)
        super().__init__(file, _name(column), [read])

    def encode(self, start: int, arrays: list[pa.Array], saved: int) -> Array:
        values = self._fill(arrays[0].cast(pa.int64()))
        if values.dtype.kind == "f":
            cause = f"{self.reads[0].column} lacks times, which only a whole number can fill"
            raise self.file.unclear(cause, {"for the start of time": ["--fill", 0]})
        return values[:, None]


class _Categories(ColumnFeature):
    """A column as each value's place in a sorted vocabulary."""

    def __init__(self, file: TabularFile, column: Column, was_asked_for: bool) -> None:
        super().__init__(file, _name(column), [Read(column, pa.string(), allows_missing=True)])
        self._vocabulary, self._was_asked_for = Vocabulary(column.missing), was_asked_for
        self._excess = f"{column} has more than {MOST_CATEGORIES:,} values"

    def encode(self, start: int, arrays: list[pa.Array], saved: int) -> Array:
        if len(self._vocabulary.codes) > MOST_CATEGORIES:
            return np.zeros((len(arrays[0]), 0), np.int64)
        codes = self._vocabulary.encode(arrays[0])
        if self._was_asked_for and len(self._vocabulary.codes) > MOST_CATEGORIES:
            raise self.file.unclear(f"{self._excess}, which is too many for categories", {})
        return codes[:, None]

    def finish(self, saved: ScratchArray) -> None:
        if len(self._vocabulary.codes) <= MOST_CATEGORIES:
            self.metadata["vocabulary"], places = self._vocabulary.sorted()
            self.table = saved.decoded(lambda _, codes: places[codes])

    def notes(self) -> list[str]:
        if not self.table:
            return [f"{self.file.path}: left out, as {self._excess}"]
        return self._vocabulary.notes(self.file)


def features_of(roles: ColumnRoles, dtype: str | None = None) -> list[ColumnFeature]:
    """Returns a file's features. A node's numbers make one, and an edge's one for each column."""
    file, features = roles.file, list[ColumnFeature]()
    if len(roles.ids) == 2:
        features += [
            _Matrix(roles, _name(c), [c], None) if c.kind == "list" else _Numbers(file, c)
            for c in roles.numbers
        ]
    elif roles.numbers:
        features.append(_Matrix(roles, "feat", roles.numbers, dtype))
    for column in roles.times:
        # A column that is merely named like a time may turn out to have fractions.
        is_guess = column.kind == "whole" and not roles.named([file.options.time_column])
        features.append(time := _Numbers(file, column) if is_guess else _Times(file, column))
        time.is_time = roles.is_timed and column is roles.times[0]
        time.metadata[TIME_UNIT] = "ns" if time.reads[0].type == cells.TIME else "as given"
    asked = roles.named([*file.options.categorical, *file.options.feature_columns])
    features += [_Categories(file, column, column in asked) for column in roles.categories]
    names = [feature.name for feature in features]
    if len(set(names)) < len(names):
        name = max(names, key=names.count)
        raise file.unclear(f"two of its features would be named {name!r}; rename a column", {})
    return features


def scratch_writer(scratch: Path) -> NpyWriter:
    return NpyWriter(scratch / f"{uuid4().hex}.npy")


def read_once(
    file: TabularFile,
    reads: list[Read],
    pick_rows: RowPicker,
    features: list[ColumnFeature],
    scratch: Path,
) -> int:
    """Saves the features, shows `pick_rows` the columns `reads`, and returns the number of rows."""
    batches = file.batches([*reads, *(read for feature in features for read in feature.reads)])
    with ExitStack() as stack:
        writers = [stack.enter_context(scratch_writer(scratch)) for _ in features]
        for start, arrays in progress(batches, f"reading {file.path.name}", rows=_count_rows):
            columns = iter(arrays)
            kept = pick_rows(start, list(islice(columns, len(reads))))
            for feature, writer in zip(features, writers, strict=True):
                rows = feature.encode(start, list(islice(columns, len(feature.reads))), writer.rows)
                writer.append(rows if kept is None else rows[kept])
    for feature, writer in zip(features, writers, strict=True):
        feature.finish(ScratchArray(writer.path, file))
    return start + len(arrays[0])


def _count_rows(batch: tuple[int, list[pa.Array]]) -> int:
    return len(batch[1][0])
