"""The rules that guess which columns of a user's file are ids, features and labels.

`read_labels` then turns labels as users write them into what a loss function takes.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featstore.datasets.array_files import ArrayFile, edge_array
from featstore.datasets.lazy_array import Array, DatasetError, LazyArray, MemoryArray
from featstore.datasets.memory_limit import MemoryLimit
from featstore.datasets.tabular.tabular_file import MISSING, ArrayColumns, Column, TabularFile
from featstore.datasets.tabular.text_file import TextFile

_SOURCE = {"source", "src", "from", "head"}
_DESTINATION = {"target", "destination", "dst", "dest", "to", "tail"}
_ID = {"id", "nid", "node", "vertex", "index", "idx"}
_OF_AN_EDGE = {"edge", "row", "id", "eid", "index", "weight", "time", "timestamp", "ts", "date"}
_MOST_UNNAMED = 8
_LABEL = {"label", "labels", "class", "target", "category"}


@dataclass(frozen=True)
class ColumnRoles:
    """The columns of one file that name nodes, and those that describe them."""

    file: TabularFile
    ids: list[Column]
    values: list[Column]


def as_tabular(source: TabularFile | LazyArray) -> TabularFile:
    file = source if isinstance(source, TabularFile) else ArrayColumns(source)
    if not file.columns:
        raise DatasetError(f"{file.path}: holds no data")
    return file


def _find_column(file: TabularFile, name: str) -> Column:
    """Finds a column by its name, or by its position counted from 1, or from -1 at the end."""
    for position, column in enumerate(file.columns):
        if name in (column.name, str(position - len(file.columns))):
            return column
    for column in file.columns:
        if name == str(column.index + 1):
            return column
    raise DatasetError(f"{file.path}: has no column {name!r}")


def edge_columns(source: TabularFile | LazyArray, chosen: tuple[str, str] | None) -> ColumnRoles:
    """Picks the source and destination as `ids`, unless they are `chosen` by name or position."""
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
    file = as_tabular(source)
    if isinstance(file, TextFile) and chosen is None:
        file = _transposed_if_two_rows(file)
    columns = [column for column in file.columns if column.name != ""]
    if len(columns) < 2:
        raise DatasetError(f"{file.path}: edges need two columns, a source and a destination")
    ids = [_find_column(file, name) for name in chosen] if chosen else _guess_ends(file, columns)
    if ids[0] is ids[1]:
        raise DatasetError(f"{file.path}: {ids[0]} cannot be both source and destination")
    return ColumnRoles(file, ids, [column for column in columns if column not in ids])


def _transposed_if_two_rows(file: TextFile) -> TabularFile:
    """Transposes a file that is a row of sources above a row of destinations."""
    first = file.columns[0]
    if len(file.columns) < 3 or len(first.sample) != 2 or first.name is not None:
        return file
    if not all(column.is_whole for column in file.columns):
        return file
    if len(file.columns) == 3:
        raise DatasetError(f"{file.path}: is 2 by 3; if rows are edges, say --edge-columns 1 2")
    return ArrayColumns(MemoryArray(file.numbers(file.columns, np.int64).read().T, file.path))


def _guess_ends(file: TabularFile, columns: list[Column]) -> list[Column]:
    """Returns the source and destination columns, by their names or else the first two."""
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
                f"{file.path}: with {len(columns)} columns it may be a matrix, which is read only "
                "from scipy.sparse.save_npz; if rows are edges, say --edge-columns 1 2"
            )
        # `words` drops digits, so id1 and id2 have the same words and pass as the two ends.
        describes_edges = first.words != second.words and any(
            column.words and column.words <= _OF_AN_EDGE for column in (first, second)
        )
        is_triple = second.is_text and first.is_text == third.is_text and not third.name
        if describes_edges or is_triple:
            raise DatasetError(
                f"{file.path}: which two of its {len(columns)} columns are the source and "
                "the destination? Say, for example, --edge-columns 1 3"
            )
    return columns[:2]


def _is_adjacency(columns: list[Column]) -> bool:
    return len(columns[0].sample) == len(columns) and all(map(_holds_bits, columns))


def _holds_bits(column: Column) -> bool:
    return all(re.fullmatch(r"(?i)[01](\.0*(e\+0+)?)?|true|false", v) for v in column.sample)


def is_mask(column: Column) -> bool:
    """Whether a column is a mask. More than two zeros and ones cannot be ids, as they repeat."""
    words = {value.lower() for value in column.sample} & {"true", "false"}
    return _holds_bits(column) and (len(column.sample) > 2 or bool(words))


def listed_ids(file: TabularFile) -> ColumnRoles:
    """Picks the column to read from a file that only lists nodes, or masks them."""
    ids = _id_column(file, True) or file.columns[:1]
    others = [column for column in file.columns if column.name != ""]
    # pandas saves a series behind an index that counts its rows.
    counts_rows = list(ids[0].sample) == list(map(str, range(len(ids[0].sample))))
    if ids[0].name == "" and counts_rows and len(others) == 1 and not _named_labels(others):
        ids = others
    return ColumnRoles(file, ids, [])


def _id_column(file: TabularFile, has_one: bool | None) -> list[Column]:
    """Returns the column that says which node a row is about, in a list that may be empty."""
    first = file.columns[0]
    if has_one is False or len(file.columns) < 2:
        return []
    named = [column for column in file.columns if column.words and column.words <= _ID]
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
    file: TabularFile, has_ids: bool | None, label: str | None
) -> tuple[ColumnRoles, ColumnRoles | None]:
    """Picks the columns of features, and those of labels if the same file has any."""
    ids = _id_column(file, has_ids)
    values = [column for column in file.columns if column not in ids and column.name != ""]
    labels = [_find_column(file, label)] if label else _named_labels(values)
    if not labels and len(values) > 1 and values[-1].is_text:
        labels = values[-1:]
    values = [column for column in values if column not in labels]
    return ColumnRoles(file, ids, values), ColumnRoles(file, ids, labels) if labels else None


def label_columns(file: TabularFile, label: str | None) -> ColumnRoles:
    is_pair = len(file.columns) == 2 and not isinstance(file, ArrayColumns)
    ids = _id_column(file, True if is_pair else None)
    if is_pair and _named_labels(ids):
        ids = file.columns[1:]
    values = [column for column in file.columns if column not in ids and column.name != ""]
    labels = [_find_column(file, label)] if label else _named_labels(values) or values
    return ColumnRoles(file, ids, labels)


def _named_labels(columns: list[Column]) -> list[Column]:
    """Returns the columns whose names say that they are labels."""
    named = [c for c in columns if c.words & _LABEL and c.words <= _LABEL | {"id", "name", "node"}]
    # After x, y is a coordinate.
    if not named and columns and columns[-1].name == "y":
        return [] if any(c.name == "x" and not c.holds_lists for c in columns) else columns[-1:]
    return named


def id_type(columns: list[Column], force_text: bool) -> pa.DataType:
    """Returns int64, or string if some file has names, or zeros that a number would drop."""
    is_text = force_text or any(
        column.is_text
        or column.is_typed_text
        or any(re.fullmatch("0[0-9]+", value) for value in column.sample)
        for column in columns
    )
    return pa.string() if is_text else pa.int64()


@dataclass(frozen=True)
class Labels:
    values: Array
    """These have a row for each row of the file."""
    known: Array
    """Whether each row has a label."""
    metadata: dict[str, Any]


def read_labels(roles: ColumnRoles, regression: bool, limit: MemoryLimit) -> Labels:
    """Reads the labels, and decides whether they are classes or quantities."""
    file, columns = roles.file, roles.values
    if len(columns) == 1 and columns[0].is_text and not regression:
        return _text_labels(roles)
    chunks, size = [], 0
    table = file.numbers(columns, np.float64, missing_is_nan=True)
    for start, chunk in table.enumerate_chunks():
        is_huge = np.abs(chunk) > np.finfo(np.float32).max
        table.check_values(~is_huge, start, chunk, "the label is {}, which is too large")
        size += chunk.nbytes + 8 * len(chunk)
        limit.check(3 * size, f"{file.path}: splitting its labels")
        chunks.append(chunk)
    values = np.concatenate(chunks)
    del chunks
    known = ~np.isnan(values).all(axis=1)
    if not known.any():
        raise DatasetError(f"{file.path}: holds no labels")
    values = values[:, 0] if values.shape[1] == 1 else values
    present = values[known]
    if regression or not (present == np.floor(present)).all():
        return Labels(values.astype(np.float32), known, {"name": "node_regression"})
    classes = np.unique(present).astype(np.int64)
    whole = np.nan_to_num(values).astype(np.int64)
    if whole.ndim == 2:
        return Labels(whole, known, _classification(whole.shape[1]))
    if classes[0] == -1 and classes.tolist() not in ([-1], [-1, 1]):
        known, classes = known & (whole != -1), classes[1:]
    if classes[0] >= 0 and classes[-1] < 2 * len(classes) + 100:
        return Labels(whole, known, _classification(int(classes[-1]) + 1))
    # Codes such as years would make a classifier with thousands of unused outputs.
    return Labels(np.searchsorted(classes, whole), known, _classification(classes.tolist()))


def _text_labels(roles: ColumnRoles) -> Labels:
    batches = roles.file.batches(roles.values, pa.string(), complete=False)
    coded = pa.chunked_array([values.dictionary_encode() for _, (values,) in batches])
    coded = coded.unify_dictionaries().combine_chunks()
    names = sorted(set(coded.dictionary.to_pylist()) - {*MISSING, "nan", "NaN"})
    classes = pc.index_in(coded.dictionary, pa.array(names, pa.string())).take(coded.indices)
    values = classes.fill_null(-1).to_numpy().astype(np.int64)
    return Labels(values, values >= 0, _classification(names))


def _classification(classes: int | list[Any]) -> dict[str, Any]:
    if isinstance(classes, int):
        return {"name": "node_classification", "num_classes": classes}
    return {**_classification(len(classes)), "class_names": classes}
