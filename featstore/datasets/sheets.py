"""Files of named columns, whose meaning has to be worked out from a sample of their rows."""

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
from numpy.typing import DTypeLike

from featstore.datasets.tables import Array, DatasetError, Table, cast

SAMPLE_ROWS = 1000
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "\\N")
_NUMBER = re.compile(
    r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)|true|false", re.I | re.A
)
_WHOLE = re.compile(r"[-+]?\d+(\.0*|\.\d+e\+\d+)?", re.I | re.A)


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def is_saved_index(name: str | None) -> bool:
    """What pandas calls its index in Parquet, and in text that it has read and saved again."""
    return re.fullmatch(r"__index_level_0__|Unnamed: 0(\.\d+)*", name or "") is not None


@dataclass(frozen=True)
class Column:
    index: int
    name: str | None
    sample: Sequence[str]
    is_typed_text: bool = False
    """The file says that it is text, even if it looks like numbers."""
    holds_lists: bool = False

    @cached_property
    def is_text(self) -> bool:
        """Mostly not numbers. A few words among numbers are mistakes, and are reported as such."""
        values = [value for value in self.sample if value not in MISSING]
        half = (len(values) + 1) // 2
        return len(list(islice(filter(_NUMBER.fullmatch, values), half))) < half

    @cached_property
    def is_whole(self) -> bool:
        numbers = [value for value in self.sample if is_number(value)]
        return bool(numbers) and all(_WHOLE.fullmatch(n) and float(n).is_integer() for n in numbers)

    @property
    def words(self) -> set[str]:
        """Those of its name: `srcNode_id` gives src, node and id."""
        return {
            word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", self.name or "")
        }

    def __str__(self) -> str:
        return f"column {self.name!r}" if self.name else f"column {self.index + 1}"


class Sheet(ABC):
    path: Path
    columns: list[Column]

    @abstractmethod
    def _batches(self, types: dict[int, pa.DataType]) -> Iterator[list[pa.Array]]:
        """Yields these columns, in these types where that is quick, and as stored otherwise."""

    def place(self, row: int) -> str:
        return f"{self.path}, row {row}"

    def batches(
        self,
        columns: Sequence[Column],
        *kinds: pa.DataType,
        complete: bool = True,
        hint: str = "",
    ) -> Iterator[tuple[int, list[pa.Array]]]:
        """Yields (first row, columns) at least once, in one type or a type for each column.

        Unless `complete`, values may be missing.
        """
        start = 0
        typed = list(zip(columns, cycle(kinds)))
        for arrays in self._batches({column.index: kind for column, kind in typed}):
            for i, (column, kind) in enumerate(typed):
                if arrays[i].type != kind:
                    arrays[i] = self._converted(arrays[i], kind, start, column, hint)
                if complete and arrays[i].null_count:
                    row = start + pc.index(arrays[i].is_null(), True).as_py()
                    raise DatasetError(f"{self.place(row)}: {column} has no value")
            yield start, arrays
            start += len(arrays[0]) if arrays else 0
        if not start:
            yield 0, [pa.array([], kind) for _, kind in typed]

    def numbers(
        self, columns: Sequence[Column], dtype: DTypeLike | None, missing_is_nan: bool = False
    ) -> Table:
        """Columns as a matrix. With no dtype: int64 if all are whole, else a float that suits."""
        if dtype is None and all(column.is_whole for column in columns):
            with suppress(DatasetError):
                for _ in self.batches(columns, pa.int64()):
                    pass
                dtype = np.int64
        if dtype == np.int64:
            return _Numbers(self, columns, pa.int64(), missing_is_nan)
        table = _Numbers(self, columns, pa.float64(), missing_is_nan)
        if dtype is None:
            # float32 would round a time in seconds to about two minutes.
            large = any((abs(chunk) > 2**24).any() for chunk in table.chunks())
            dtype = np.float64 if large else np.float32
        return cast(table, dtype)

    def _converted(
        self, array: pa.Array, kind: pa.DataType, start: int, column: Column, hint: str
    ) -> pa.Array:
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
        raise DatasetError(
            f"{self.place(start + good)}: {value!r} in {column} is not {wanted}{hint}"
        )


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


def as_ticks(array: pa.Array) -> pa.Array:
    """Dates and times as the integers that they are stored as. Other values stay as they are."""
    if not pa.types.is_temporal(array.type):
        return array
    return array.view(pa.int64() if array.type.bit_width == 64 else pa.int32())


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _convert(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if kind != pa.string():
        array = as_ticks(array)
    if is_list(array.type) and kind == pa.float64():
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


class _Numbers(Table):
    def __init__(
        self, sheet: Sheet, columns: Sequence[Column], kind: pa.DataType, missing_is_nan: bool
    ) -> None:
        self.files = (sheet.path,)
        self._sheet, self._columns, self._kind = sheet, columns, kind
        self._complete = not missing_is_nan

    def chunks(self) -> Iterator[Array]:
        widths: dict[int, int] = {}
        for start, arrays in self._sheet.batches(
            self._columns, self._kind, complete=self._complete
        ):
            for i, array in enumerate(arrays):
                if is_list(array.type):
                    lengths = pc.list_value_length(array).to_numpy()
                    width = widths.setdefault(i, int(lengths[0]))
                    cause = f"{self._columns[i]} has {{}} values, after rows of {width}"
                    self.require(lengths == width, start, lengths, cause)
                    values = array.flatten().to_numpy(zero_copy_only=False)
                    arrays[i] = values.reshape(len(array), width)
                else:
                    arrays[i] = array.to_numpy(zero_copy_only=False)
            yield np.column_stack(arrays) if arrays else np.empty((0, 0), np.int64)

    def place(self, row: int) -> str:
        return self._sheet.place(row)
