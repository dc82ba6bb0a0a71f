"""The rows that keep their slots for good. They need neither leases nor a lock."""

from __future__ import annotations

import numpy as np

from featstore.dtypes import Ids
from featstore.ids import index_dtype
from featstore.runtime import pages
from featstore_kernels.slots import Slots, hot


def bitmap_bytes(num_rows: int) -> int:
    return (num_rows // hot.ROWS_PER_WORD + 1) * 8


class Bitmap:
    """Finds the ranks of sorted, distinct rows."""

    def __init__(self, num_rows: int, rows: Ids) -> None:
        self._words = pages.zeros(bitmap_bytes(num_rows) // 8, np.int64)
        hot.mark(rows, self._words)

    def rank(self, rows: Ids) -> tuple[Slots, Ids]:
        """Each row's rank or -1, and the positions of the latter."""
        ranks, others = np.empty(len(rows), np.int32), np.empty_like(rows)
        return ranks, others[: hot.rank_rows(self._words, rows, ranks, others)]


class HotSet(Bitmap):
    """`owners[i]` owns slot `i`, and is found there once it has arrived."""

    def __init__(self, num_rows: int, owners: Ids) -> None:
        order = np.argsort(owners, kind="stable")
        super().__init__(num_rows, owners[order])
        self._rows = owners[order].astype(index_dtype(num_rows))
        self._complete = False
        # By rank + 1. A slot whose row has yet to arrive is written -2 - slot.
        self._slots = np.concatenate([[-1], -2 - order]).astype(np.int32)

    def find(self, rows: Ids) -> tuple[Slots, Ids]:
        """Each row's slot, below -1 if it is still empty; and the positions of the other rows."""
        slots, others = self.rank(rows)
        hot.look_up(self._slots, slots)
        return slots, others

    def publish(self, rows: Ids, slots: Slots) -> None:
        self._slots[self.rank(rows)[0] + 1] = slots

    def is_complete(self) -> bool:
        self._complete = self._complete or bool(self._slots[1:].min() >= 0)
        return self._complete

    def expected(self, start: int, stop: int) -> Ids:
        """The rows in `range(start, stop)` that have not arrived yet."""
        low, high = self._rows.searchsorted(np.array([start, stop], self._rows.dtype))
        return self._rows[low:high][self._slots[low + 1 : high + 1] < 0].astype(np.int64)
