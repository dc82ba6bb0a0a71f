"""Hot rows that the ranks of a host hold once between them, and all gather in place."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from featstore.cache.hot_set import Bitmap
from featstore.cache.slots import Plan, SlotTable
from featstore.dtypes import Ids


class SharedRows:
    """The sorted, distinct `rows` of a table, whose values fill `segments` in that order."""

    def __init__(self, num_rows: int, rows: Ids, segments: Sequence[Tensor]) -> None:
        self.segments = list(segments)
        self.size = sum(segment.nbytes for segment in segments)
        self.bitmap = Bitmap(num_rows, rows)


class SlotsAndSharedRows(SlotTable):
    """The shared rows are located after the last slot. They never move, so they need no lease."""

    def __init__(
        self, num_rows: int, gpu_slots: int, cpu_slots: int, hot_rows: Ids, shared: SharedRows
    ) -> None:
        super().__init__(num_rows, gpu_slots, cpu_slots, hot_rows)
        self._shared, self._first = shared.bitmap, np.int64(num_rows + gpu_slots + cpu_slots)

    def plan(self, ids: Ids, used: bool = True) -> Plan:
        ranks, others = self._shared.rank(ids)
        if self._hot is not None:  # Those are the GPU's copies.
            others = np.flatnonzero((ranks < 0) | (self._hot.rank(ids)[0] >= 0))
        own = super().plan(ids[others], used)
        locations = np.add(ranks, self._first, dtype=np.int64)
        locations[others] = own.locations
        return own._replace(locations=locations, missed=others[own.missed])

    def cold(self, rows: Ids) -> Ids:
        return super().cold(rows[self._shared.rank(rows)[1]])
