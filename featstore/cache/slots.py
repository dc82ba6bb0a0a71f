"""Which row is in which slot: the hot set and the ring, as one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from featstore.cache.hot_set import HotSet
from featstore.cache.ring import Ring
from featstore.dtypes import Ids
from featstore_kernels.slots import Slots, locate

MOST_SLOTS = 2**31 - 3
_PROBED_ROWS = 64


class Plan(NamedTuple):
    locations: Ids
    """For each id, `num_rows + slot` if it is cached, and otherwise the id."""
    missed: Ids
    """The positions of the ids that are not cached."""
    leased: Slots
    gpu_hits: int


class SlotTable:
    """The GPU's slots, then the CPU's. The hot rows own the first, and the ring is the rest."""

    def __init__(self, num_rows: int, gpu_slots: int, cpu_slots: int, hot_rows: Ids) -> None:
        self.fixed = len(hot_rows)
        self.ring = Ring(num_rows, gpu_slots + cpu_slots - self.fixed)
        self.sweeps: set[object] = set()
        """Those that share the ring just now."""
        # In the file's order within a tier, so that loading them writes pages one after another.
        hot_rows = np.concatenate([np.sort(rows) for rows in np.split(hot_rows, [gpu_slots])])
        self._hot = HotSet(num_rows, hot_rows) if self.fixed else None
        self._num_rows, self._gpu_slots = num_rows, gpu_slots

    @property
    def awaits_hot_rows(self) -> bool:
        return self._hot is not None and not self._hot.is_complete()

    def plan(self, ids: Ids, used: bool = True) -> Plan:
        """Finds the cached ids, and leases their slots."""
        slots, leased = self._lease(ids, used)
        locations, missed = np.empty_like(ids), np.empty_like(ids)
        misses, gpu_hits = locate(slots, ids, self._num_rows, self._gpu_slots, locations, missed)
        return Plan(locations, missed[:misses], leased, gpu_hits)

    def peek(self, ids: Ids) -> Plan:
        """`plan`, with no use recorded and no lease kept."""
        plan = self.plan(ids, used=False)
        self.release(plan.leased)
        return plan._replace(leased=plan.leased[:0])

    def is_no_help_to(self, ids: Ids) -> bool:
        """Are `ids` a run of rows, few of them cached, with no room for the rest?

        Then it is quicker to read them all than to plan.
        """
        if ids[-1] - ids[0] != len(ids) - 1 or self.ring.never_used or self.awaits_hot_rows:
            return False
        probe = self.peek(ids[:: len(ids) // _PROBED_ROWS + 1].copy())
        few_are_cached = 4 * len(probe.missed) >= 3 * len(probe.locations)
        return few_are_cached and bool((ids[:-1] < ids[1:]).all())

    def assign(self, rows: Ids, most_new: int, urgent: bool) -> tuple[Slots, Ids]:
        """Leases a slot for each of the distinct `rows`, or gives -1 where there is no room.

        Also returns the positions of the slots that the caller must fill and publish.
        """
        slots, _ = self._lease(rows, used=False)
        absent, unfilled = np.flatnonzero(slots == -1), slots < -1
        slots[unfilled] = -2 - slots[unfilled]
        new = self.ring.reserve(min(len(absent), most_new), urgent)
        slots[absent[: len(new)]], unfilled[absent[: len(new)]] = new + self.fixed, True
        return slots, np.flatnonzero(unfilled)

    def publish(self, rows: Ids, slots: Slots, used: bool) -> None:
        if self._hot is not None:
            hot = slots < self.fixed
            self._hot.publish(rows[hot], slots[hot])
            rows, slots = rows[~hot], slots[~hot]
        self.ring.publish(rows, slots - self.fixed, used)

    def release(self, slots: Slots) -> None:
        if len(slots):
            self.ring.add_leases(slots - self.fixed if self.fixed else slots, -1)

    def cold(self, rows: Ids) -> Ids:
        """Those of `rows` that are not hot."""
        return rows if self._hot is None else rows[self._hot.rank(rows)[1]]

    def expected_rows(self, start: int, stop: int) -> Ids:
        return np.empty(0, np.int64) if self._hot is None else self._hot.expected(start, stop)

    def _lease(self, rows: Ids, used: bool) -> tuple[Slots, Slots]:
        """Each row's slot, as `HotSet.find` writes them; and those that need releasing."""
        if self._hot is None:
            return self.ring.lease(rows, used)
        slots, others = self._hot.find(rows)
        in_ring, leased = self.ring.lease(rows[others], used)
        slots[others] = in_ring + (in_ring >= 0) * np.int32(self.fixed)
        return slots, leased + self.fixed
