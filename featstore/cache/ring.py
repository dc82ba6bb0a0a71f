"""The slots that rows pass through."""

from __future__ import annotations

import threading

import numpy as np

from featstore.dtypes import Ids
from featstore.runtime import pages
from featstore_kernels.slots import Slots
from featstore_kernels.slots import clock as kernels

_BUCKETS_PER_SLOT = 2
INDEX_BYTES_PER_SLOT = kernels.ENTRY.itemsize + 1 + 4 * _BUCKETS_PER_SLOT


class Ring:
    """A leased slot is never recycled. Negative slots stand for none, and are passed over.

    A slot is reserved, filled and only then published, so no reader waits for another's disk, and
    a failed read leaves nothing behind.
    """

    def __init__(self, num_rows: int, size: int) -> None:
        self.size = self.never_used = size
        self._lock = threading.Lock()
        self._entries = pages.zeros(size, kernels.ENTRY)
        self._scores = pages.zeros(size, np.uint8)
        buckets = pages.zeros(max(min(_BUCKETS_PER_SLOT * size, num_rows), 1), np.int32)
        self._index = (buckets, self._entries, num_rows)
        self._clock = np.zeros(1, kernels.CLOCK)

    @property
    def leased(self) -> int:
        """How many slots have a lease."""
        return int(self._clock["leased"][0])

    def lease(self, rows: Ids, used: bool) -> tuple[Slots, Slots]:
        """Each row's slot, leased, or -1; and the same without the -1s."""
        with self._lock:
            found = _present(slots := self._find(rows))
            kernels.add_leases(self._entries, self._clock, found, 1)
            if used:
                kernels.record_use(self._scores, self._clock, found)
        return slots, found

    def find(self, rows: Ids, used: bool) -> Slots:
        """Each row's slot, or -1, for a caller that keeps others from reserving meanwhile."""
        with self._lock:
            slots = self._find(rows)
            if used:
                kernels.record_use(self._scores, self._clock, _present(slots))
        return slots

    def reserve(self, count: int, urgent: bool) -> Slots:
        """Up to `count` empty slots, leased."""
        slots = np.empty(min(count, self.size), np.int32)
        with self._lock:
            found = kernels.reserve(self._index, self._scores, self._clock, urgent, slots)
            self.never_used = max(self.never_used - found, 0)
        return slots[:found]

    def publish(self, rows: Ids, slots: Slots, used: bool) -> None:
        """A row that another thread has cached meanwhile leaves its slot here free."""
        score = kernels.USED_ONCE if used else kernels.UNUSED
        with self._lock:
            new = self._find(rows) < 0
            kernels.link(self._index, self._scores, rows[new], slots[new], score)

    def add_leases(self, slots: Slots, amount: int) -> None:
        with self._lock:
            kernels.add_leases(self._entries, self._clock, slots, amount)

    def end_all_leases(self) -> None:
        with self._lock:
            self._entries["leases"] = self._clock["leased"] = 0

    def _find(self, rows: Ids) -> Slots:
        slots = np.empty(len(rows), np.int32)
        kernels.find(self._index, rows, slots, np.empty_like(rows))
        return slots


def _present(slots: Slots) -> Slots:
    kept = np.empty_like(slots)
    return kept[: kernels.without_negatives(slots, kept)]
