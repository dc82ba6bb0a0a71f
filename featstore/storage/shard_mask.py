"""A choice of a table's shards, applied to rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featstore.dtypes import Ids
from featstore_kernels.bounds import first_outside


class ShardMask(NamedTuple):
    bounds: Ids
    chosen: NDArray[np.bool_]

    @property
    def num_rows(self) -> int:
        return int(self.bounds[-1])

    def covers(self, rows: Ids) -> NDArray[np.bool_]:
        """Which of the valid `rows` lie in a chosen shard."""
        if self.chosen.all() or not self.chosen.any():
            return np.full(len(rows), self.chosen.all())
        return self.chosen[np.searchsorted(self.bounds, rows, side="right") - 1]

    def select_with(self, rows: Ids, positions: Ids) -> tuple[Ids, Ids]:
        """Those of the valid `rows` that lie in a chosen shard, and their `positions`."""
        if self.chosen.all():
            return rows, positions
        covered = self.covers(rows)
        return rows[covered], positions[covered]

    def select(self, ids: Ids) -> Ids:
        """Those of any `ids` that are rows of a chosen shard."""
        if first_outside(ids, self.num_rows) >= 0:
            ids = ids[(ids >= 0) & (ids < self.num_rows)]
        return ids if self.chosen.all() else ids[self.covers(ids)]
