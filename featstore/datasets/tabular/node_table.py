"""Reads a table with a row for each node: its ids, features, labels and sets."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from featstore.datasets.lazy_array import Array
from featstore.datasets.memory_limit import MemoryLimit
from featstore.datasets.tabular import cells
from featstore.datasets.tabular.column import Column, is_number
from featstore.datasets.tabular.column_features import Vocabulary, features_of, read_once
from featstore.datasets.tabular.column_roles import SETS_BY_WORD, ColumnRoles, set_of_mask
from featstore.datasets.tabular.node_ids import NodeNumbering
from featstore.datasets.tabular.tabular_file import Read, float_dtype, loses_whole_digits
from featstore.datasets.tabular.text_file import TextFile


@dataclass(frozen=True)
class Labels:
    values: Array
    """These have a row for each row of the file."""
    known: Array
    """Whether each row has a label."""
    metadata: dict[str, Any]


class NodeTable:
    """A table of nodes. `read` saves its features, and keeps its labels and sets in memory."""

    def __init__(self, roles: ColumnRoles, dtype: str | None, regression: bool) -> None:
        self.roles, self.file, self._regression = roles, roles.file, regression
        self.features = features_of(roles, dtype)
        self.num_rows = 0
        self.nodes: Array | None = None
        """The node of each row, as it was numbered when read. None if row i is node i."""
        self._columns: dict[Column, list[Array]] = {c: [] for c in (*roles.labels, *roles.sets)}
        self._vocabularies = {c: Vocabulary(c.missing) for c in self._columns if self._is_text(c)}
        if not roles.ids and isinstance(self.file, TextFile):
            self.file.keep_empty_rows()

    def read(
        self, nodes: NodeNumbering, lists_nodes: bool, scratch: Path, limit: MemoryLimit
    ) -> None:
        """Reads the file. With `lists_nodes`, its ids become the nodes, in its order."""
        ids = [Read(column, nodes.kind, is_id=True) for column in self.roles.ids]
        reads = [Read(c, self._type(c), allows_missing=True) for c in self._columns]
        rows, held = [], 0

        def take(start: int, arrays: list[pa.Array]) -> None:
            nonlocal held
            if lists_nodes:
                nodes.add_listed(arrays[0], start)
            elif ids:
                rows.append(nodes.checked_rows(arrays[0], self.file, start))
            for (column, parts), array in zip(
                self._columns.items(), arrays[len(ids) :], strict=True
            ):
                parts.append(self._values(column, array))
                held += parts[-1].nbytes + 8 * len(array)
            limit.check(3 * held, f"{self.file.path}: splitting its labels")

        self.num_rows = read_once(self.file, ids + reads, take, self.features, scratch)
        if rows:
            self.nodes = np.concatenate(rows)
            check_distinct(self.nodes, self.roles)

    @cached_property
    def labels(self) -> Labels:
        """The labels, as classes or as quantities."""
        first, *others = self.roles.labels
        if first in self._vocabularies:
            words, places = self._vocabularies[first].sorted()
            codes = places[np.concatenate(self._columns[first])]
            names = [word for word in words if word not in (None, "nan", "NaN")]
            if self._are_class_names(first, names):
                place = {name: i for i, name in enumerate(names)}
                classes = np.array([place.get(word, -1) for word in words], np.int64)[codes]
                return Labels(classes, classes >= 0, _classification(names))
            numbers = cells.convert(pa.array(words, pa.string()), pa.float64(), (), None)
            values = numbers.to_numpy(zero_copy_only=False)[codes, None]
        else:
            values = np.column_stack([np.concatenate(self._columns[c]) for c in (first, *others)])
        fits = ~(np.abs(values) > np.finfo(np.float32).max)
        self.file.check_values(fits, 0, values, "the label is {}, which is too large")
        if np.isnan(values).all():
            choices = {"to go without": ["--ignore-columns", self.file.argument(first)]}
            raise self.file.unclear(f"{first} holds no labels", choices)
        if not self._regression:
            is_exact = ~(np.abs(values) >= 2**53)
            self.file.check_values(
                is_exact, 0, values, "{} is too large for a class; see --categorical"
            )
        return _numeric_labels(values, self._regression, self.file.options.allow_rounding)

    def notes(self) -> list[str]:
        own = (vocabulary.notes(self.file) for vocabulary in self._vocabularies.values())
        return list(chain(self.file.notes(), *own, *(each.notes() for each in self.features)))

    def splits(self) -> dict[str, list[Array]]:
        """Returns the rows of each set, once for each split that the columns give."""
        sets: dict[str, list[Array]] = {}
        for column in self.roles.sets:
            values = np.concatenate(self._columns[column])
            if column in self._vocabularies:
                codes = self._vocabularies[column].codes
                for word in codes.keys() - {None}:
                    if str(word).lower() not in SETS_BY_WORD:
                        row = int((values == codes[word]).argmax())
                        choices = {"if it means no set": ["--missing", word]}
                        raise self.file.unclear(f"{word!r} in {column} is no set", choices, row)
                for name in dict.fromkeys(SETS_BY_WORD.values()):
                    own = [c for w, c in codes.items() if SETS_BY_WORD.get(str(w).lower()) == name]
                    sets.setdefault(name, []).append(np.flatnonzero(np.isin(values, own)))
            else:
                is_bit = np.isin(values, (0, 1)) | np.isnan(values)
                self.file.check_values(is_bit, 0, values, "a mask holds 0 and 1, not {}")
                sets.setdefault(str(set_of_mask(column)), []).append(np.flatnonzero(values == 1))
        return {name: rows for name, rows in sets.items() if any(map(len, rows))}

    def _is_text(self, column: Column) -> bool:
        if column in self.roles.sets:
            return not column.holds_bits
        if self._regression or len(self.roles.labels) > 1 or column.kind == "list" or column.comma:
            return False
        is_said = column in self.roles.named(self.file.options.categorical)
        return is_said or not (column.values and all(map(is_number, column.values)))

    def _type(self, column: Column) -> pa.DataType:
        if column.kind == "list":
            return pa.list_(pa.float64(), column.list_length)
        return pa.string() if column in self._vocabularies else pa.float64()

    def _values(self, column: Column, array: pa.Array) -> Array:
        if column in self._vocabularies:
            return self._vocabularies[column].encode(array)
        if column.kind == "list":
            return cells.as_rows(array, column.list_length).astype(np.float64)
        return np.array(array.to_numpy(zero_copy_only=False))

    def _are_class_names(self, column: Column, names: list[str]) -> bool:
        """Whether labels are text. Among numbers, a word such as unknown may be no class."""
        words = [name for name in names if not is_number(name)]
        is_said = column in self.roles.named(self.file.options.categorical)
        if not is_said and 0 < len(words) <= len(names) - len(words):
            choices = {
                "if it means no label": ["--missing", *words[:5]],
                "if it is a class": ["--categorical", self.file.argument(column)],
            }
            codes = np.concatenate(self._columns[column])
            row = int((codes == self._vocabularies[column].codes[words[0]]).argmax())
            cause = f"{words[0][:40]!r} in {column} is a word among numbers"
            raise self.file.unclear(cause, {**choices, **self.file.skipping(row)}, row)
        return bool(names) and (is_said or bool(words))


def check_distinct(nodes: Array, roles: ColumnRoles) -> None:
    """Raises if two rows of a file are about one node."""
    order = np.argsort(nodes, kind="stable")
    if len(repeats := np.flatnonzero(np.diff(nodes[order]) == 0)):
        first, again = (int(row) for row in order[repeats[0] :][:2])
        cause = f"repeats the id of {roles.file.describe_row(first).rpartition(', ')[2]}"
        raise roles.file.unclear(cause, {**roles.id_choices(), **roles.file.skipping(again)}, again)


def _numeric_labels(values: Array, regression: bool, may_round: bool) -> Labels:
    known = np.asarray(~np.isnan(values).all(axis=1))
    values = values[:, 0] if values.shape[1] == 1 else values
    present = values[known]
    dtype = float_dtype(not may_round and bool(loses_whole_digits(present).any()))
    if regression or not np.array_equal(present, np.floor(present), equal_nan=True):
        return Labels(values.astype(dtype), known, {"name": "node_regression"})
    if np.isnan(present).any():  # A loss has to know which of a row's labels are missing.
        return Labels(values.astype(dtype), known, _classification(values.shape[1]))
    whole = np.nan_to_num(values).astype(np.int64)
    if whole.ndim == 2:
        return Labels(whole, known, _classification(whole.shape[1]))
    classes = np.unique(present).astype(np.int64)
    if classes[0] == -1 and classes.tolist() not in ([-1], [-1, 1]):
        known, classes = known & (whole != -1), classes[1:]
    if classes[0] >= 0 and classes[-1] < 2 * len(classes) + 100:
        return Labels(whole, known, _classification(int(classes[-1]) + 1))
    # Codes such as years would make a classifier with thousands of unused outputs.
    return Labels(np.searchsorted(classes, whole), known, _classification(classes.tolist()))


def _classification(classes: int | list[Any]) -> dict[str, Any]:
    if isinstance(classes, int):
        return {"name": "node_classification", "num_classes": classes}
    return {**_classification(len(classes)), "class_names": classes}
