"""Numbers the nodes of one type, by the first of the rules under "Ids" in docs/datasets.md."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from featstore.datasets.lazy_array import Array
from featstore.datasets.memory_limit import MemoryLimit
from featstore.datasets.tabular import cells
from featstore.datasets.tabular.column_roles import ColumnRoles
from featstore.datasets.tabular.id_map import IdMap
from featstore.datasets.tabular.options import Choices, UnclearError
from featstore.datasets.tabular.tabular_file import TabularFile
from featstore.ids import index_dtype

_MOST_COMPARED = 200_000


class NodeNumbering:
    """The nodes of one type: how many there are, and the row of each id.

    It starts open, so that every new id is a new node. `use_listing` or `use_count` fixes the
    nodes before the edges are read. Otherwise `close` does so afterwards.
    """

    first_new = 0
    """The number of nodes that were there before the files were read."""

    def __init__(self, kind: pa.DataType, limit: MemoryLimit) -> None:
        self.kind, self._limit = kind, limit
        self.ids: IdMap | None = IdMap(kind, limit)
        """This is None where an id is its row, plus `first_id`."""
        self.first_id = 0
        self.is_open = True
        self.renumbering: Array | None = None
        """After `close`, the final row of each row that was given out before."""
        self.table: ColumnRoles | None = None
        """The table whose rows are the nodes, if there is one."""
        self._count, self._origin = 0, "the nodes of the edges"
        self._may_start_at_one = False

    @property
    def count(self) -> int:
        return self.ids.count if self.ids else self._count

    @property
    def dtype(self) -> DTypeLike:
        return np.int64 if self.is_open else index_dtype(self.count)

    def use_listing(self, table: ColumnRoles) -> None:
        """Takes the nodes from the ids of a table, which are then given to `add_listed`."""
        self.is_open, self.table = False, table
        self._origin = f"the ids in {table.ids[0]} of {table.file.path}"

    def add_listed(self, values: pa.Array, start: int) -> None:
        assert self.ids and self.table  # noqa: PT018
        rows, file = self.ids.rows(values, add=True) - self.first_new, self.table.file
        if self.ids.count != self.first_new + start + len(rows):
            at = int(np.argmax(rows != start + np.arange(len(rows))))
            first = file.describe_row(int(rows[at])).rpartition(", ")[2]
            choices = {**self.table.id_choices(), **file.skipping(start + at)}
            raise file.unclear(
                f"repeats the id {values[at].as_py()!r} of {first}", choices, start + at
            )

    def use_count(self, count: int, origin: str, first_id: int | None) -> None:
        """Takes the ids to count the rows of `origin`. Without `first_id`, some id must be 0."""
        self.kind, self.ids, self.is_open, self._count = pa.int64(), None, False, count
        self.first_id, self._may_start_at_one = first_id or 0, first_id is None
        self._origin = f"the rows {self.first_id} to {self.first_id + count - 1} of {origin}"

    def rows(self, values: pa.Array) -> Array:
        """Returns the row of each id, or -1 for an id that is no node's."""
        if self.ids:
            return self.ids.rows(values, add=self.is_open)
        rows: Array = values.to_numpy() - self.first_id
        if len(rows):
            if (least := rows.min()) < 0 or rows.max() >= self._count:
                rows[(rows < 0) | (rows >= self._count)] = -1
            if self._may_start_at_one and least <= 0 and (rows == 0).any():
                self._may_start_at_one = False
        return rows

    def checked_rows(
        self, values: pa.Array, file: TabularFile, start: int, choices: Choices | None = None
    ) -> Array:
        """Does as `rows` for a batch that begins at row `start` of `file`, but raises for -1."""
        rows = self.rows(values)
        if len(rows) and rows.min() < 0:
            at = int(rows.argmin())
            value = values[at].as_py()
            error = file.unclear(f"{value!r} is not among {self._origin}", {}, start + at)
            if self._may_start_at_one and value == self._count:
                choices = {"if ids start at 1": ["--first-id", 1], **(choices or {})}
            raise self.with_advice(error, choices or {})
        return rows

    def with_advice(self, error: UnclearError, choices: Choices) -> UnclearError:
        """Adds the options for the table of nodes, which may be to blame, and then `choices`."""
        if self.table and (advice := self.table.id_choices()):
            error = self.table.file.options.unclear(str(error), advice, error.first_rows)
        return error.with_choices(choices)

    def close(self, edges: TabularFile) -> None:
        """Ends the search for nodes, and checks that the ids of `edges` can be read in one way."""
        if self._may_start_at_one:
            error = edges.unclear(f"no id is 0, so ids may not be {self._origin}", {})
            choices = {f"if ids start at {first}": ["--first-id", first] for first in (1, 0)}
            raise error.with_choices(choices)
        if self.is_open and self.ids:
            self.is_open = False
            self._limit.reserve(8 * self.count, f"sorting {self.count:,} ids")
            if not self._keep_dense_ids():
                # In their sorted order, the nodes do not depend on the order of the edges.
                self.renumbering = self.ids.sort()

    def _keep_dense_ids(self) -> bool:
        """Makes each id its own row, if they are numbers from 0 with few gaps."""
        assert self.ids
        numbers = self.ids.originals().to_numpy() if self.kind == pa.int64() else np.empty(0)
        if is_dense := bool(
            len(numbers) and numbers.min() == 0 and numbers.max() < 2 * len(numbers)
        ):
            self.ids, self._count, self.renumbering = None, int(numbers.max()) + 1, numbers
        return is_dense

    def notes(self) -> list[str]:
        """Points out names that may be one node. No table of nodes has vouched for them."""
        if not self.ids or self.table or self.kind != pa.string():
            return []
        alike = cells.lookalikes(self.ids.originals()[:_MOST_COMPARED])
        return [f"the ids {alike}"] if alike else []

    def final_rows(self, rows: Array) -> Array:
        return rows if self.renumbering is None else self.renumbering[rows]

    def originals(self) -> pa.Array | None:
        """Returns the id of each node, unless that is its row."""
        if self.ids:
            return self.ids.originals()
        return pa.array(np.arange(self.count) + self.first_id) if self.first_id else None

    def check_rivals(self, table: ColumnRoles) -> None:
        """Asks which column has a table's ids, if another one's values are all nodes too."""
        file, own = table.file, table.ids[0].sample if table.ids else None
        for rival in table.rivals:
            if len(rival.sample) < 3 or len(set(rival.sample)) < len(rival.sample):
                continue
            if list(rival.sample) == list(own or map(str, range(len(rival.sample)))):
                continue
            if self._holds_all(rival.sample):
                choices = {
                    f"if they are in {c}": ["--id-column", file.argument(c)] for c in table.ids
                }
                if not table.ids:
                    choices["if its rows are the nodes in order"] = ["--no-id-column"]
                choices[f"if they are in {rival}"] = ["--id-column", file.argument(rival)]
                raise file.unclear("it is unclear which column holds the ids", choices)

    def _holds_all(self, sample: Sequence[str]) -> bool:
        try:
            return bool(self.rows(pa.array(sample, pa.string()).cast(self.kind)).min() >= 0)
        except pa.ArrowInvalid:
            return False
