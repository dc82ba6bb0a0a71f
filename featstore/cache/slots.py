"""Which row is in which slot, and which slots are in use."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featstore.dtypes import Ids
from featstore.memory import pages
from featstore_kernels import slots as kernels
from featstore_kernels.slots import Slots

_BUCKETS_PER_SLOT = 2
INDEX_BYTES_PER_SLOT = kernels.ENTRY.itemsize + 1 + 4 * _BUCKETS_PER_SLOT
MOST_SLOTS = 2**31 - 2


class Plan(NamedTuple):
    locations: Ids
    """For each id, `num_rows + slot` if it is cached, and otherwise the id."""
    missed: Ids
    """The positions of the ids that are not cached."""
    leased: Slots
    gpu_hits: int


class SlotTable:
    """The GPU's slots, then the CPU's. The first `len(hot_rows)` are theirs for good.

    A leased slot is never recycled. A slot is reserved, filled and only then published, so no
    reader waits for another's disk and a failed read leaves nothing behind.
    """

    def __init__(self, num_rows: int, gpu_slots: int, cpu_slots: int, hot_rows: Ids) -> None:
        count = gpu_slots + cpu_slots
        self.gpu_slots = gpu_slots
        self.fixed = len(hot_rows)
        self.ring = self.never_used = count - self.fixed
        self.sweeps: set[object] = set()
        """Those that share the ring just now."""
        self._num_rows = num_rows
        self._lock = threading.Lock()
        self._entries = pages.zeros(count, kernels.ENTRY)
        self._scores = pages.zeros(count, np.uint8)
        buckets = pages.zeros(max(min(_BUCKETS_PER_SLOT * count, num_rows), 1), np.int32)
        self._index = (buckets, self._entries, num_rows)
        self._clock = np.array([(self.fixed, 0, 0)], kernels.CLOCK)
        if self.fixed:
            kernels.expect(self._index, hot_rows)

    def plan(self, ids: Ids) -> Plan:
        """Finds the cached ids, and leases their slots."""
        slots, leased = np.empty((2, len(ids)), np.int32)
        locations, missed = np.empty_like(ids), np.empty_like(ids)
        with self._lock:
            kernels.find(self._index, ids, False, slots)
            misses, leases, gpu_hits = kernels.plan(
                slots, ids, self._num_rows, self.gpu_slots, self.fixed, locations, missed, leased
            )
            kernels.add_leases(self._entries, leased[:leases], self.fixed, 1)
            kernels.record_use(self._scores, self._clock, leased[:leases])
        return Plan(locations, missed[:misses], leased[:leases], gpu_hits)

    def assign(self, rows: Ids, most_new: int, urgent: bool) -> tuple[Slots, Ids]:
        """Leases a slot for each of the distinct `rows`, or gives -1 where there is no room.

        Also returns the positions of the slots that the caller must fill and publish.
        """
        with self._lock:
            slots = self.find(rows, or_expected=True)
            kernels.add_leases(self._entries, slots, self.fixed, 1)
            unfilled = (slots >= 0) & (slots < self.fixed)
            unfilled[unfilled] = self._entries["key"][slots[unfilled]] < 0
            absent = np.flatnonzero(slots < 0)
            new = np.empty(min(len(absent), most_new, self.ring), np.int32)
            new = new[: kernels.reserve(self._index, self._scores, self._clock, urgent, new)]
            self.never_used = max(self.never_used - len(new), 0)
        slots[absent[: len(new)]], unfilled[absent[: len(new)]] = new, True
        return slots, np.flatnonzero(unfilled)

    def publish(self, rows: Ids, slots: Slots, used: bool) -> None:
        score = kernels.USED_ONCE if used else kernels.UNUSED
        with self._lock:
            kernels.publish(self._index, self._scores, self.fixed, rows, slots, score)

    def lease(self, slots: Slots) -> None:
        """Adds a lease to slots that the caller already holds."""
        with self._lock:
            kernels.add_leases(self._entries, slots, self.fixed, 1)

    def release(self, slots: Slots) -> None:
        with self._lock:
            kernels.add_leases(self._entries, slots, self.fixed, -1)

    def find(self, rows: Ids, or_expected: bool = False) -> Slots:
        """Each row's slot or -1, for a caller that has the table to itself."""
        slots = np.empty(len(rows), np.int32)
        kernels.find(self._index, rows, or_expected, slots)
        return slots

    def is_hot(self, rows: Ids) -> NDArray[np.bool_]:
        with self._lock:
            return self.find(rows, or_expected=True).view(np.uint32) < self.fixed

    def expected_rows(self, start: int, stop: int) -> NDArray[Any]:
        """The hot rows in `range(start, stop)` that have not arrived yet."""
        rows = ~self._entries["key"][: self.fixed]
        return rows[(rows >= start) & (rows < stop)]
