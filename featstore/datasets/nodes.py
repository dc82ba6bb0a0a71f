"""The nodes of one type in users' files: how many there are, and the row of each id."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from featstore.datasets.ids import IdMap, collect
from featstore.datasets.limit import MemoryLimit
from featstore.datasets.sheets import Column, Sheet
from featstore.datasets.tables import Array, DatasetError, progress

NAMES_HINT = "; if ids are names, say --string-ids"
Mention = tuple[Sheet, list[Column]]
"""Columns that hold ids of this node type."""


@dataclass(frozen=True)
class Nodes:
    count: int
    kind: pa.DataType
    ids: IdMap | None
    """None where an id is its row."""
    origin: str
    """What to tell a user who names another node."""
    listing: Column | None = None
    """The column whose order they have."""

    @classmethod
    def numbered(cls, count: int, origin: str, mentions: list[Mention]) -> Nodes:
        for sheet, columns in mentions:
            for column in filter(lambda column: column.is_text, columns):
                raise DatasetError(
                    f"{sheet.path}: {column} holds names, but {origin} has no ids; "
                    "list the id of each row in a file, and give it as --node-ids"
                )
        advice = "if it counts otherwise, give each row's id with --node-ids"
        return cls(count, pa.int64(), None, f"the rows 0 to {count - 1} of {origin}; {advice}")

    @classmethod
    def listed(cls, sheet: Sheet, column: Column, kind: pa.DataType, limit: MemoryLimit) -> Nodes:
        """In the order of a file that has a row for each."""
        ids = IdMap(kind, limit)
        for start, (values,) in _read(sheet, [column], kind):
            rows = ids.rows(values, add=True)
            if ids.count != start + len(rows):
                at = int(np.argmax(rows != start + np.arange(len(rows))))
                raise DatasetError(
                    f"{sheet.place(start + at)}: repeats the id {values[at].as_py()!r} of "
                    f"{sheet.place(int(rows[at])).rpartition(', ')[2]}; "
                    f"if {column} is not ids, say --no-id-column"
                )
        return cls(ids.count, kind, ids, f"the ids in {column} of {sheet.path}", column)

    @classmethod
    def mentioned(cls, mentions: list[Mention], kind: pa.DataType, limit: MemoryLimit) -> Nodes:
        """Numbers that start at 0 and leave few gaps stay as they are. Others are sorted."""
        columns = (
            array for sheet, some in mentions for _, arrays in _read(sheet, some, kind)
            for array in arrays
        )  # fmt: skip
        ids = collect(columns, kind, limit)
        if kind == pa.int64() and ids.count:
            numbers = ids.originals().to_numpy()
            if numbers[0] == 0 and numbers[-1] < 2 * ids.count:
                return cls(int(numbers[-1]) + 1, kind, None, "the nodes of the edges")
        return cls(ids.count, kind, ids, "the nodes of the edges")

    def rows(self, values: pa.Array, sheet: Sheet, start: int) -> Array:
        rows: Array = self.ids.rows(values) if self.ids else values.to_numpy()
        if len(rows) and (rows.min() < 0 or rows.max() >= self.count):
            at = int(np.argmax((rows < 0) | (rows >= self.count)))
            value = values[at].as_py()
            raise DatasetError(f"{sheet.place(start + at)}: {value!r} is not among {self.origin}")
        return rows

    def read(self, sheet: Sheet, column: Column) -> Array:
        """The rows of a column of ids, each of which may appear once."""
        if column is self.listing:
            return np.arange(self.count)
        batches = _read(sheet, [column], self.kind)
        rows = np.concatenate([self.rows(values, sheet, start) for start, (values,) in batches])
        order = np.argsort(rows, kind="stable")
        if len(repeats := np.flatnonzero(np.diff(rows[order]) == 0)):
            first, again = (sheet.place(int(order[repeats[0] + i])) for i in (0, 1))
            raise DatasetError(f"{again}: repeats the id of {first.rpartition(', ')[2]}")
        return rows


def _read(
    sheet: Sheet, columns: list[Column], kind: pa.DataType
) -> Iterator[tuple[int, list[pa.Array]]]:
    batches = sheet.batches(columns, kind, hint=NAMES_HINT)
    return progress(batches, f"reading the ids of {sheet.path.name}", rows=lambda b: len(b[1][0]))
