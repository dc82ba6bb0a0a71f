"""Which row is in which slot of a cache: hot rows stay for good, and the others come and go."""

from __future__ import annotations

import copy
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from featstore.dtypes import Ids
from featstore.ids import index_dtype
from featstore.runtime import pages
from featstore.stats import Counters
from featstore_kernels.slots import numba_kernel as kernels
from featstore_kernels.slots.numba_kernel import Slots

MOST_SLOTS = 2**31 - 3
_BUCKETS_PER_SLOT = 2
INDEX_BYTES_PER_SLOT = kernels.ENTRY.itemsize + 1 + 4 * _BUCKETS_PER_SLOT


class Found(NamedTuple):
    """Where the rows of one read are."""

    locations: Ids
    """For each id, `num_rows + slot` if its row is cached, and otherwise the id."""
    missed: Ids
    """The positions of the ids that are not cached."""
    gpu_hits: int
    leased: Slots
    """The slots to `release` once the rows have been read."""


class SharedRows(NamedTuple):
    """Hot rows in memory that the ranks of a host share. They fill `segments` in their order."""

    hot_set: HotSet
    segments: Sequence[Tensor]


class SlotIndex:
    """Numbers the GPU's slots, then the CPU's, then any shared rows.

    The `hot_rows` own the first slots. The rest of the GPU's and the CPU's belong to `clock`.
    """

    def __init__(
        self,
        num_rows: int,
        gpu_slots: int,
        cpu_slots: int,
        hot_rows: Ids,
        shared: SharedRows | None,
        counters: Counters,
    ) -> None:
        self._num_rows, self._gpu_slots, self._size = num_rows, gpu_slots, gpu_slots + cpu_slots
        self.num_hot = len(hot_rows)
        self.clock = ClockCache(num_rows, self._size - self.num_hot, counters)
        self.prefetchers: set[object] = set()
        """The prefetchers that divide the clock's slots among them just now."""
        # In the file's order within a tier, so that loading them writes pages one after another.
        hot_rows = np.concatenate([np.sort(rows) for rows in np.split(hot_rows, [gpu_slots])])
        self._hot = HotSet(num_rows, hot_rows) if self.num_hot else None
        own = [(self._hot, 0)] if self._hot else []
        self._hot_sets = own + ([(shared.hot_set, self._size)] if shared else [])
        """The cache's own hot set and the shared one, each with the number of its first slot."""

    @property
    def awaits_hot_rows(self) -> bool:
        return self._hot is not None and not self._hot.is_complete()

    def grown(self, num_rows: int) -> SlotIndex:
        """The same slots for a longer table. It is a new object, so that sweeps start again."""
        other = copy.copy(self)
        other._num_rows = num_rows
        if self._hot:
            self._hot.cover(num_rows)
        return other

    def find(self, ids: Ids, used: bool = True) -> Found:
        """Locates the ids, and leases the slots of those that are cached."""
        slots, leased = self._lease(ids, used, self._hot_sets)
        locations, missed = np.empty_like(ids), np.empty_like(ids)
        misses, gpu_hits = kernels.locate(
            slots, ids, self._num_rows, self._gpu_slots, locations, missed
        )
        return Found(locations, missed[:misses], gpu_hits, leased)

    def assign(self, rows: Ids, most_new: int, urgent: bool) -> tuple[Slots, Ids]:
        """Leases a slot for each of the distinct `rows`, or gives -1 where there is no room.

        Also returns the positions of the slots that the caller must fill and publish.
        """
        slots, _ = self._lease(rows, False, self._hot_sets)
        absent, unfilled = (slots == -1).nonzero()[0], slots < -1
        slots[unfilled] = -2 - slots[unfilled]
        slots[slots >= self._size] = -1  # A shared row needs no slot here.
        new = self.clock.reserve(min(len(absent), most_new), urgent)
        slots[absent[: len(new)]], unfilled[absent[: len(new)]] = new + self.num_hot, True
        return slots, unfilled.nonzero()[0]

    def publish(self, rows: Ids, slots: Slots, used: bool) -> None:
        if self._hot is not None:
            is_hot = slots < self.num_hot
            self._hot.publish(rows[is_hot], slots[is_hot])
            rows, slots = rows[~is_hot], slots[~is_hot]
        self.clock.publish(rows, slots - self.num_hot, used)

    def release(self, slots: Slots) -> None:
        if len(slots):
            self.clock.add_leases(slots - self.num_hot if self.num_hot else slots, -1)

    def not_hot(self, rows: Ids) -> Ids:
        for hot_set, _ in self._hot_sets:
            rows = rows[hot_set.rank(rows)[1]]
        return rows

    def awaited_hot_rows(self, start: int, stop: int) -> Ids:
        """The hot rows in `range(start, stop)` whose slots are still empty."""
        return self._hot.awaited(start, stop) if self._hot else np.empty(0, np.int64)

    def _lease(
        self, rows: Ids, used: bool, hot_sets: Sequence[tuple[HotSet, int]]
    ) -> tuple[Slots, Slots]:
        """Each row's slot, in the form of `HotSet.find`; and the slots that need releasing."""
        if not hot_sets:
            slots, leased = self.clock.lease(rows, used)
            return _moved_up(slots, self.num_hot), _moved_up(leased, self.num_hot)
        hot_set, first_slot = hot_sets[0]
        slots, others = hot_set.find(rows)
        slots = _moved_up(slots, first_slot)
        slots[others], leased = self._lease(rows[others], used, hot_sets[1:])
        return slots, leased


class HotSet:
    """Rows that keep their slots for good, and so need neither a lease nor a lock.

    A bitmap gives a row's rank among them.

    Args:
        rows: Distinct. `rows[i]` owns slot `i`, and is found there once it has been published.
        is_filled: Whether the slots have their rows already. Those must then be sorted.
    """

    def __init__(self, num_rows: int, rows: Ids, is_filled: bool = False) -> None:
        self._slots: Slots | None = None
        """Entry `rank + 1` is that row's slot, or `-2 - slot` until it is filled. Entry 0 is -1."""
        self._is_complete = is_filled
        if not is_filled:
            order = np.argsort(rows, kind="stable")
            rows = rows[order]
            self._rows = rows.astype(index_dtype(num_rows))
            self._slots = np.concatenate([[-1], -2 - order]).astype(np.int32)
        self._bitmap = pages.zeros(bitmap_bytes(num_rows) // 8, np.int64)
        kernels.mark(rows, self._bitmap)

    def cover(self, num_rows: int) -> None:
        """Makes room for a longer table, and for some more, as its new rows are not hot."""
        if (words := bitmap_bytes(num_rows) // 8) > len(self._bitmap):
            longer = pages.zeros(words + words // 16, np.int64)
            longer[: len(self._bitmap)] = self._bitmap
            self._bitmap = longer

    def rank(self, rows: Ids) -> tuple[Slots, Ids]:
        """Each row's rank, or -1 if it is not hot; and the positions of those that are not."""
        ranks, others = np.empty(len(rows), np.int32), np.empty_like(rows)
        return ranks, others[: kernels.rank_rows(self._bitmap, rows, ranks, others)]

    def find(self, rows: Ids) -> tuple[Slots, Ids]:
        """As `rank`, with slots in place of ranks. An empty slot is given as `-2 - slot`."""
        slots, others = self.rank(rows)
        if self._slots is not None:
            kernels.look_up(self._slots, slots)
        return slots, others

    def publish(self, rows: Ids, slots: Slots) -> None:
        assert self._slots is not None
        self._slots[self.rank(rows)[0] + 1] = slots

    def is_complete(self) -> bool:
        if not self._is_complete and self._slots is not None:
            self._is_complete = bool(self._slots[1:].min() >= 0)
        return self._is_complete

    def awaited(self, start: int, stop: int) -> Ids:
        assert self._slots is not None
        low, high = self._rows.searchsorted(np.array([start, stop], self._rows.dtype))
        return self._rows[low:high][self._slots[low + 1 : high + 1] < 0].astype(np.int64)


def bitmap_bytes(num_rows: int) -> int:
    return (num_rows // kernels.ROWS_PER_WORD + 1) * 8


class ClockCache:
    """The index of slots that rows pass through. The clock algorithm picks the row to evict.

    A leased slot is never given to another row. A slot is reserved, filled and only then published,
    so no reader waits for another's disk, and a failed read leaves nothing behind. In every list of
    slots, a negative one stands for none.
    """

    def __init__(self, num_rows: int, size: int, counters: Counters) -> None:
        self.size = self.never_used = size
        self._counters = counters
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
                self._record_use(found)
        return slots, found

    def find(self, rows: Ids, used: bool) -> Slots:
        """Each row's slot, or -1. It takes no lease, so the caller must prevent evictions."""
        with self._lock:
            slots = self._find(rows)
            if used:
                self._record_use(_present(slots))
        return slots

    def reserve(self, count: int, urgent: bool) -> Slots:
        """Empties and leases up to `count` slots. It evicts protected rows readily if `urgent`."""
        slots = np.empty(min(count, self.size), np.int32)
        with self._lock:
            found = kernels.reserve(self._index, self._scores, self._clock, urgent, slots)
            self.never_used = max(self.never_used - found, 0)
        return slots[:found]

    def publish(self, rows: Ids, slots: Slots, used: bool) -> None:
        """Makes filled slots findable. One whose row was cached meanwhile stays free."""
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

    def _record_use(self, slots: Slots) -> None:
        # A row that is cached before its first use was read ahead.
        self._counters.prefetch_hits += kernels.record_use(self._scores, self._clock, slots)

    def _find(self, rows: Ids) -> Slots:
        slots = np.empty(len(rows), np.int32)
        kernels.find(self._index, rows, slots, np.empty_like(rows))
        return slots


def _present(slots: Slots) -> Slots:
    kept = np.empty_like(slots)
    return kept[: kernels.without_negatives(slots, kept)]


def _moved_up(slots: Slots, offset: int) -> Slots:
    return slots + (slots >= 0) * np.int32(offset) if offset else slots
