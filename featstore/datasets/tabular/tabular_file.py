"""Files of columns, whose meaning has to be guessed from a sample of their rows."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import DTypeLike

from featstore.datasets.lazy_array import (
    CHUNK_BYTES,
    Array,
    ComputedArray,
    DatasetError,
    FileRows,
    LazyArray,
    ahead,
    cast,
)

SAMPLE_ROWS = 1000
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "\\N")
_NUMBER = re.compile(
    r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)|true|false", re.I | re.A
)
_WHOLE = re.compile(r"[-+]?\d+(\.0*|\.\d+e\+\d+)?", re.I | re.A)


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def is_saved_index(name: str | None) -> bool:
    """Whether pandas gives this name to its index, in Parquet or in text that it saves again."""
    return re.fullmatch(r"__index_level_0__|Unnamed: 0(\.\d+)*", name or "") is not None


@dataclass(frozen=True)
class Column:
    """A column's position in its file, its name if it has one, and its first values as text."""

    index: int
    name: str | None
    """This is None without a header, and "" for the index that pandas saves."""
    sample: Sequence[str]
    is_typed_text: bool = False
    """Whether the file says that the column is text, even if it looks like numbers."""
    holds_lists: bool = False

    @cached_property
    def is_text(self) -> bool:
        """Whether most values are not numbers. A few words among numbers count as mistakes."""
        values = [value for value in self.sample if value not in MISSING]
        half = (len(values) + 1) // 2
        return len(list(islice(filter(_NUMBER.fullmatch, values), half))) < half

    @cached_property
    def is_whole(self) -> bool:
        numbers = [value for value in self.sample if is_number(value)]
        return bool(numbers) and all(_WHOLE.fullmatch(n) and float(n).is_integer() for n in numbers)

    @property
    def words(self) -> set[str]:
        """The words of the column's name: `srcNode_id` gives src, node and id."""
        return {
            word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", self.name or "")
        }

    def __str__(self) -> str:
        return f"column {self.name!r}" if self.name else f"column {self.index + 1}"


class TabularFile(FileRows, ABC):
    """Text, Parquet or an array, read as batches of Arrow columns."""

    columns: list[Column]

    @abstractmethod
    def _batches(self, types: dict[int, pa.DataType]) -> Iterator[list[pa.Array]]:
        """Yields these columns, in these types where that is quick, and as stored otherwise."""

    def batches(
        self,
        columns: Sequence[Column],
        *kinds: pa.DataType,
        complete: bool = True,
        hint: str = "",
    ) -> Iterator[tuple[int, list[pa.Array]]]:
        """Yields the number of a batch's first row and its columns, at least once.

        Args:
            columns: The columns to read.
            kinds: One Arrow type for all of them, or a type for each.
            complete: Whether a missing value is an error.
            hint: Advice to add to the error for a value of the wrong type.
        """
        start = 0
        typed = list(zip(columns, cycle(kinds)))
        for arrays in self._batches({column.index: kind for column, kind in typed}):
            for i, (column, kind) in enumerate(typed):
                if arrays[i].type != kind:
                    arrays[i] = self._converted(arrays[i], kind, start, column, hint)
                if complete and arrays[i].null_count:
                    row = start + pc.index(arrays[i].is_null(), True).as_py()
                    raise self.error(row, f"{column} has no value")
            yield start, arrays
            start += len(arrays[0]) if arrays else 0
        if not start:
            yield 0, [pa.array([], kind) for _, kind in typed]

    def numbers(
        self, columns: Sequence[Column], dtype: DTypeLike | None, missing_is_nan: bool = False
    ) -> LazyArray:
        """Returns columns as a matrix. The default dtype is int64 if all are whole, or a float."""
        if dtype is None and all(column.is_whole for column in columns):
            with suppress(DatasetError):
                for _ in self.batches(columns, pa.int64()):
                    pass
                dtype = np.int64
        kind = pa.int64() if dtype == np.int64 else pa.float64()
        table = ComputedArray(lambda: self._matrices(columns, kind, missing_is_nan), self)
        if dtype is None:
            # float32 would round a time in seconds to about two minutes.
            large = any((abs(chunk) > 2**24).any() for chunk in table.chunks())
            dtype = np.float64 if large else np.float32
        return table if dtype == np.int64 else cast(table, dtype)

    def _matrices(
        self, columns: Sequence[Column], kind: pa.DataType, missing_is_nan: bool
    ) -> Iterator[Array]:
        """Yields each batch as one matrix, in which a column of lists becomes several."""
        widths: dict[int, int] = {}
        for start, arrays in self.batches(columns, kind, complete=not missing_is_nan):
            for i, array in enumerate(arrays):
                if _is_list(array.type):
                    lengths = pc.list_value_length(array).to_numpy()
                    width = widths.setdefault(i, int(lengths[0]))
                    cause = f"{columns[i]} has {{}} values, after rows of {width}"
                    self.check_values(lengths == width, start, lengths, cause)
                    values = array.flatten().to_numpy(zero_copy_only=False)
                    arrays[i] = values.reshape(len(array), width)
                else:
                    arrays[i] = array.to_numpy(zero_copy_only=False)
            yield np.column_stack(arrays) if arrays else np.empty((0, 0), np.int64)

    def _converted(
        self, array: pa.Array, kind: pa.DataType, start: int, column: Column, hint: str
    ) -> pa.Array:
        """Converts a batch of one column, or finds by bisection the value to blame."""
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return _convert(array, kind)
        good, bad = 0, len(array)
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                _convert(array[good:middle], kind)
                good = middle
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                bad = middle
        value = str(array[good].as_py())[:40]
        wanted = {pa.int64(): "a whole number", pa.float64(): "a number"}.get(kind, "text")
        raise self.error(start + good, f"{value!r} in {column} is not {wanted}{hint}")


class ArrayColumns(TabularFile):
    """The columns of an array."""

    def __init__(self, table: LazyArray) -> None:
        self.files, self._table = (table.path,), table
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

    def describe_row(self, row: int) -> str:
        return self._table.describe_row(row)


def _times_as_integers(array: pa.Array) -> pa.Array:
    """Returns dates and times as the integers that they are stored as, and others as they are."""
    if not pa.types.is_temporal(array.type):
        return array
    return array.view(pa.int64() if array.type.bit_width == 64 else pa.int32())


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _convert(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if kind != pa.string():
        array = _times_as_integers(array)
    if _is_list(array.type) and kind == pa.float64():
        return array.cast(pa.large_list(kind))
    if kind == pa.string() or array.type not in (pa.string(), pa.large_string()):
        return array.cast(kind)
    array = pa.concat_arrays([array])  # Arrow 15's if_else garbles a slice of strings.
    text = pc.if_else(pc.is_in(array, pa.array(MISSING, array.type)), None, array)
    if kind == pa.int64():
        with suppress(pa.ArrowInvalid):
            return text.cast(kind)
    for word, digit in (("true", "1"), ("false", "0")):
        text = pc.replace_substring_regex(text, f"(?i)^{word}$", digit)
    numbers = text.cast(pa.float64())
    if kind == pa.int64() and pc.any(pc.greater_equal(pc.abs(numbers), 2.0**53)).as_py():
        raise pa.ArrowInvalid("digits were lost")
    return numbers.cast(kind)


class ParquetFile(TabularFile):
    """A Parquet file, or a folder of parts in the order of the numbers in their names."""

    def __init__(self, path: Path) -> None:
        self.files = (path,)
        self._parts = _parquet_parts(path) if path.is_dir() else [path]
        if not self._parts:
            raise DatasetError(f"{path}: is a folder with no .parquet files")
        first = next(self._read(None, 100), None)
        if first is None:
            raise DatasetError(f"{path}: has no rows")
        self._names = first.schema.names
        self._rows = max(CHUNK_BYTES * len(first) // max(first.nbytes, 1), 1)
        self.columns = []
        for i, (name, values) in enumerate(zip(self._names, first.columns, strict=True)):
            lists = _is_list(values.type)
            items = [] if lists else _times_as_integers(values).to_pylist()
            items = [value for value in items if value is not None]
            text = any(isinstance(value, str) for value in items)
            name = "" if is_saved_index(name) else name
            self.columns.append(Column(i, name, list(map(str, items)), text, lists))
        self.columns.sort(key=lambda column: column.name != "")  # pandas puts its index last.

    def _read(self, names: list[str] | None, rows: int) -> Iterator[pa.RecordBatch]:
        for part in self._parts:
            try:
                with pq.ParquetFile(part, buffer_size=1 << 16, pre_buffer=False) as file:
                    if missing := set(names or ()) - set(file.schema_arrow.names):
                        raise DatasetError(f"{part}: lacks the column {min(missing)!r}")
                    yield from file.iter_batches(rows, columns=names)
            except (pa.ArrowException, OSError) as error:
                cause = str(error).splitlines()[0]
                raise DatasetError(f"{part}: not a whole Parquet file ({cause})") from None

    def _batches(self, types: dict[int, pa.DataType]) -> Iterator[list[pa.Array]]:
        names = [self._names[i] for i in types]
        for batch in ahead(self._read(names, self._rows)):
            yield [batch.column(name) for name in names]


def _parquet_parts(folder: Path) -> list[Path]:
    """Lists a folder's parts. Dask writes part.2 and part.10, which sort wrongly as text."""
    return sorted(
        folder.glob("[!._]*.parquet"),
        key=lambda part: (re.sub(r"\d+", lambda digits: digits[0].zfill(40), part.name), part),
    )
