"""Which columns of a user's file are ids, features and labels."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from featstore.datasets.arrays import ArrayFile, edge_array
from featstore.datasets.sheets import ArraySheet, Column, Sheet
from featstore.datasets.tables import DatasetError, InMemory, Table
from featstore.datasets.text import TextSheet

_SOURCE = {"source", "src", "from", "head"}
_DESTINATION = {"target", "destination", "dst", "dest", "to", "tail"}
_ID = {"id", "nid", "node", "vertex", "index", "idx"}
_OF_AN_EDGE = {"edge", "row", "id", "eid", "index", "weight", "time", "timestamp", "ts", "date"}
_MOST_UNNAMED = 8
_LABEL = {"label", "labels", "class", "target", "category"}


@dataclass(frozen=True)
class Selection:
    """The columns of one file that name nodes, and those that describe them."""

    sheet: Sheet
    ids: list[Column]
    values: list[Column]


def as_sheet(source: Sheet | Table) -> Sheet:
    sheet = source if isinstance(source, Sheet) else ArraySheet(source)
    if not sheet.columns:
        raise DatasetError(f"{sheet.path}: holds no data")
    return sheet


def find(sheet: Sheet, name: str) -> Column:
    """A column by its name, or by its position counted from 1, or from -1 at the end."""
    for position, column in enumerate(sheet.columns):
        if name in (column.name, str(position - len(sheet.columns))):
            return column
    for column in sheet.columns:
        if name == str(column.index + 1):
            return column
    raise DatasetError(f"{sheet.path}: has no column {name!r}")


def edge_columns(source: Sheet | Table, chosen: tuple[str, str] | None) -> Selection:
    if isinstance(source, ArrayFile) and source.shape[0] == 2 and chosen is None:
        if (
            source.shape == (2, 2)
            and not source.is_raw
            and (pair := source.read())[0, 1] != pair[1, 0]
        ):
            raise DatasetError(f"{source}: is 2 by 2; if rows are edges, say --edge-columns 1 2")
        source = source if source.is_raw else edge_array(source, rows_are_edges=True)
    if isinstance(source, ArrayFile) and source.shape[0] < source.shape[-1] > _MOST_UNNAMED:
        raise DatasetError(f"{source}: edges need the shape (2, E) or (E, 2), not {source.shape}")
    sheet = as_sheet(source)
    if isinstance(sheet, TextSheet) and chosen is None:
        sheet = _turned_if_two_rows(sheet)
    columns = [column for column in sheet.columns if column.name != ""]
    if len(columns) < 2:
        raise DatasetError(f"{sheet.path}: edges need two columns, a source and a destination")
    ids = [find(sheet, name) for name in chosen] if chosen else _guess_ends(sheet, columns)
    if ids[0] is ids[1]:
        raise DatasetError(f"{sheet.path}: {ids[0]} cannot be both source and destination")
    return Selection(sheet, ids, [column for column in columns if column not in ids])


def _turned_if_two_rows(sheet: TextSheet) -> Sheet:
    """A row of sources above a row of destinations."""
    first = sheet.columns[0]
    if len(sheet.columns) < 3 or len(first.sample) != 2 or first.name is not None:
        return sheet
    if not all(column.is_whole for column in sheet.columns):
        return sheet
    if len(sheet.columns) == 3:
        raise DatasetError(f"{sheet.path}: is 2 by 3; if rows are edges, say --edge-columns 1 2")
    return ArraySheet(InMemory(sheet.numbers(sheet.columns, np.int64).read().T, sheet.path))


def _guess_ends(sheet: Sheet, columns: list[Column]) -> list[Column]:
    named = [
        min(found, key=lambda column: len(column.words - _ID))
        for words in (_SOURCE, _DESTINATION)
        if (found := [column for column in columns if column.words & words])
    ]
    if len(named) == 2 and named[0] is not named[1]:
        return named
    if len(columns) > 2:
        first, second, third = columns[:3]
        if not first.words and (len(columns) > _MOST_UNNAMED or _is_adjacency(columns)):
            raise DatasetError(
                f"{sheet.path}: with {len(columns)} columns it may be a matrix, which is read only "
                "from scipy.sparse.save_npz; if rows are edges, say --edge-columns 1 2"
            )
        # Words drop digits, so id1 beside id2 names two ends.
        describes_edges = first.words != second.words and any(
            column.words and column.words <= _OF_AN_EDGE for column in (first, second)
        )
        is_triple = second.is_text and first.is_text == third.is_text and not third.name
        if describes_edges or is_triple:
            raise DatasetError(
                f"{sheet.path}: which two of its {len(columns)} columns are the source and "
                "the destination? Say, for example, --edge-columns 1 3"
            )
    return columns[:2]


def _is_adjacency(columns: list[Column]) -> bool:
    return len(columns[0].sample) == len(columns) and all(map(_holds_bits, columns))


def _holds_bits(column: Column) -> bool:
    return all(re.fullmatch(r"(?i)[01](\.0*(e\+0+)?)?|true|false", v) for v in column.sample)


def is_mask(column: Column) -> bool:
    """Ids do not repeat, so more than two zeros and ones are a mask."""
    words = {value.lower() for value in column.sample} & {"true", "false"}
    return _holds_bits(column) and (len(column.sample) > 2 or bool(words))


def listed_ids(sheet: Sheet) -> Selection:
    """The column of a file that only lists nodes, or masks them."""
    ids = id_column(sheet, True) or sheet.columns[:1]
    others = [column for column in sheet.columns if column.name != ""]
    # pandas saves a series behind an index that counts its rows.
    counts_rows = list(ids[0].sample) == list(map(str, range(len(ids[0].sample))))
    if ids[0].name == "" and counts_rows and len(others) == 1 and not _named_labels(others):
        ids = others
    return Selection(sheet, ids, [])


def id_column(sheet: Sheet, has_one: bool | None) -> list[Column]:
    """The column that says which node a row is about, if there is one."""
    first = sheet.columns[0]
    if has_one is False or len(sheet.columns) < 2:
        return []
    named = [column for column in sheet.columns if column.words and column.words <= _ID]
    named = [c for c in named if c is first or not any(map(str.isdigit, c.name or ""))]
    if named and not (len(named) > 2 or named[0].holds_lists):
        return named[:1]
    # A repeated id should be reported, and must not turn the column into a feature.
    distinct = len(set(first.sample)) >= 0.9 * len(first.sample) - (len(first.sample) > 4)
    is_id = (
        first.is_text or first.name == "" or "id" in first.words or (first.is_whole and distinct)
    )
    return [first] if has_one or is_id else []


def feature_columns(
    sheet: Sheet, has_ids: bool | None, label: str | None
) -> tuple[Selection, Selection | None]:
    """The features, and the labels if they are in the same file."""
    ids = id_column(sheet, has_ids)
    values = [column for column in sheet.columns if column not in ids and column.name != ""]
    labels = [find(sheet, label)] if label else _named_labels(values)
    if not labels and len(values) > 1 and values[-1].is_text:
        labels = values[-1:]
    values = [column for column in values if column not in labels]
    return Selection(sheet, ids, values), Selection(sheet, ids, labels) if labels else None


def label_columns(sheet: Sheet, label: str | None) -> Selection:
    is_pair = len(sheet.columns) == 2 and not isinstance(sheet, ArraySheet)
    ids = id_column(sheet, True if is_pair else None)
    if is_pair and _named_labels(ids):
        ids = sheet.columns[1:]
    values = [column for column in sheet.columns if column not in ids and column.name != ""]
    return Selection(sheet, ids, [find(sheet, label)] if label else _named_labels(values) or values)


def _named_labels(columns: list[Column]) -> list[Column]:
    named = [c for c in columns if c.words & _LABEL and c.words <= _LABEL | {"id", "name", "node"}]
    # After x, y is a coordinate.
    if not named and columns and columns[-1].name == "y":
        return [] if any(c.name == "x" and not c.holds_lists for c in columns) else columns[-1:]
    return named


def id_kind(columns: list[Column], force_text: bool) -> pa.DataType:
    """Ids are numbers unless some file has names, or zeros that a number would drop."""
    is_text = force_text or any(
        column.is_text
        or column.is_typed_text
        or any(re.fullmatch("0[0-9]+", value) for value in column.sample)
        for column in columns
    )
    return pa.string() if is_text else pa.int64()
