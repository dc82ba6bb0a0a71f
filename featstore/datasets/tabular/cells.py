"""Converts Arrow arrays of cells to numbers, times and lists. Nothing is rounded to fit."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featstore.datasets.lazy_array import Array

TIME = pa.timestamp("ns", "UTC")
BAD_CELL = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)
"""What `convert` raises."""
_GROUPING_SPACE = "[\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
_SPELLINGS = {"(?i)^true$": "1", "(?i)^false$": "0", "\N{MINUS SIGN}": "-", _GROUPING_SPACE: ""}
_COMMA_FORMS = {
    "decimal": r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?([eE][-+]?\d+)?",
    "thousands": r"[-+]?(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?",
    "list": r"[-+]?(0|[1-9]\d*|\d*\.\d*)([eE][-+]?\d+)?",
}


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_string(kind: pa.DataType) -> bool:
    return str(kind) in ("string", "large_string", "string_view")


def comma_meanings(cells: Sequence[str]) -> list[str]:
    """Returns each meaning of a comma under which all of these cells make sense."""
    cells = [re.sub(_GROUPING_SPACE, "", cell) for cell in cells]
    meanings = [
        meaning
        for meaning in ("decimal", "thousands")
        if all(re.fullmatch(_COMMA_FORMS[meaning], cell) for cell in cells)
    ]
    items = (item.strip() for cell in cells for item in cell.split(","))
    is_even = len({cell.count(",") for cell in cells}) == 1
    if is_even and all(re.fullmatch(_COMMA_FORMS["list"], item) for item in items):
        meanings.append("list")
    return meanings


def without_commas(text: pa.Array, comma: str) -> pa.Array:
    """Rewrites the numbers that are well formed for this meaning of a comma, and no others."""
    if comma == "list":
        return text
    text = pc.replace_substring_regex(text, _GROUPING_SPACE, "")
    plain = pc.replace_substring(text, "." if comma == "decimal" else ",", "")
    fits = pc.match_substring_regex(text, f"^{_COMMA_FORMS[comma]}$")
    return pc.if_else(fits, pc.replace_substring(plain, ",", "."), text)


def split_lists(text: pa.Array) -> pa.Array:
    return pc.split_pattern_regex(pc.utf8_trim(text, "[] \n"), r"\s*,\s*|\s+")


def lookalikes(names: pa.Array) -> str | None:
    """Describes two distinct names that differ only in case, a full stop or their Unicode form."""
    plain = pc.utf8_rtrim(pc.utf8_lower(pc.utf8_normalize(names, "NFKD")), ".")
    counts = plain.value_counts()
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if not len(repeated):
        return None
    first, second = names.filter(pc.equal(plain, repeated[0]))[:2].to_pylist()
    return f"{first!a} and {second!a} look alike, and are kept apart ({len(repeated):,} such cases)"


def as_rows(lists: pa.Array, width: int) -> Array:
    """Returns lists of one length as a matrix, with NaN for what is missing."""
    items = lists.flatten()
    if not (pa.types.is_integer(items.type) or pa.types.is_floating(items.type)):
        items = items.cast(pa.float64())
    rows: Array = items.to_numpy(zero_copy_only=False).reshape(-1, width)
    if lists.null_count:
        rows, present = np.full((len(lists), width), np.nan), rows
        rows[np.flatnonzero(lists.is_valid())] = present
    return rows


def _cast_or_fail_fast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Tries a few cells first, as Arrow writes a message for every bad cell before it raises."""
    array.drop_null()[:16].cast(kind)
    return array.cast(kind)


def convert(
    array: pa.Array, kind: pa.DataType, missing: Collection[str], comma: str | None
) -> pa.Array:
    """Returns the cells as `kind`. For a list of fixed size, it returns any list of that length."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if kind == pa.string() or pa.types.is_null(array.type):
        return array.cast(kind) if kind == pa.string() else pa.nulls(len(array), kind)
    if is_string(array.type):
        # Arrow 15's if_else garbles a slice of strings, so they are copied first.
        array = pa.concat_arrays([array.cast(pa.string())])
        array = pc.if_else(pc.is_in(array, pa.array(missing, pa.string())), None, array)
    if is_list(kind):
        lists = split_lists(array) if is_string(array.type) else array
        if pc.any(pc.not_equal(pc.list_value_length(lists), kind.list_size)).as_py():
            raise pa.ArrowInvalid("a list has another length")
        return lists.cast(pa.list_(kind.value_type)) if is_string(array.type) else lists
    if kind == TIME:
        array = pc.replace_substring(array, "/", "-") if is_string(array.type) else array
        with suppress(*BAD_CELL):
            return _cast_or_fail_fast(array, TIME)
        return array.cast(pa.timestamp("ns")).cast(TIME)  # A time with no zone is taken as UTC.
    if pa.types.is_temporal(array.type):  # A duration or a time of day is a count of its unit.
        array = array.view(pa.int64() if array.type.bit_width == 64 else pa.int32())
    if is_string(array.type):
        array = without_commas(array, comma) if comma else array
        with suppress(*BAD_CELL):
            return _cast_or_fail_fast(array, kind)
        for pattern, plain in _SPELLINGS.items():
            array = pc.replace_substring_regex(array, pattern, plain)
        array = array.cast(pa.float64())
    if kind == pa.int64() and pa.types.is_floating(array.type):
        digits = {16: 11, 32: 24, 64: 53}[array.type.bit_width]
        if pc.any(pc.greater_equal(pc.abs(array.cast(pa.float64())), 2.0**digits)).as_py():
            raise pa.ArrowInvalid("a float this large may have lost digits")
    # Whoever asks for floats checks what their own dtype would round.
    return array.cast(kind, safe=not pa.types.is_floating(kind))
