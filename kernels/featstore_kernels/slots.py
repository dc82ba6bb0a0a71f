"""The cache's index and eviction clock. They run on the host for both tiers.

Slots below `fixed` hold the hot rows for good. The others form a ring that a clock hand recycles.
The index is a chained hash table through `entries`; links are slot + 1, so that zero pages are an
empty cache. With a bucket per row of the table it is a direct one.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from featstore_kernels.intrinsics import address_of, inlined, kernel, prefetch, scale
from featstore_kernels.random import GOLDEN_RATIO

Ids = NDArray[np.int64]
Slots = NDArray[np.int32]
Index = tuple[NDArray[np.int32], NDArray[Any], int]
"""Buckets, entries, and the table's number of rows."""

# A fixed slot whose row has not arrived yet has `~row` as its key, which no lookup matches.
ENTRY = np.dtype([("key", "i8"), ("next", "i4"), ("leases", "i4")])
CLOCK = np.dtype([("fixed", "i8"), ("hand", "i8"), ("protected", "i8")])

# Scores. A row must be used twice to be protected, so a scan displaces only unproven rows.
FREE, UNUSED, USED_ONCE, PROTECTED, TOP_SCORE = 0, 1, 2, 3, 5
_AHEAD = 32


@inlined
def _bucket(index: Index, row: int) -> Any:
    if len(index[0]) == index[2]:
        return uint64(row)
    return uint64(scale(uint64(row) * GOLDEN_RATIO, len(index[0])))


@inlined
def _prefetch_chain(index: Index, rows: Ids, i: int) -> None:
    far, near = rows[uint64(min(i + _AHEAD, len(rows) - 1))], min(i + _AHEAD // 2, len(rows) - 1)
    prefetch(address_of(index[0], _bucket(index, far)))
    prefetch(address_of(index[1], index[0][_bucket(index, rows[uint64(near)])] - 1))


@inlined
def _find(index: Index, row: int, key: int) -> Any:
    slot = np.int64(index[0][_bucket(index, row)]) - 1
    while slot >= 0 and index[1][uint64(slot)].key != key:
        slot = np.int64(index[1][uint64(slot)].next) - 1
    return slot


@inlined
def _link(index: Index, slot: int, row: int, key: int) -> None:
    entry, bucket = index[1][slot], _bucket(index, row)
    entry.key, entry.next = key, index[0][bucket]
    index[0][bucket] = slot + 1


@inlined
def _unlink(index: Index, slot: int) -> None:
    buckets, entries, _ = index
    bucket = _bucket(index, entries[slot].key)
    if buckets[bucket] == slot + 1:
        buckets[bucket] = entries[slot].next
    else:
        before = buckets[bucket] - 1
        while entries[before].next != slot + 1:
            before = entries[before].next - 1
        entries[before].next = entries[slot].next


@kernel
def find(index: Index, rows: Ids, or_expected: bool, slots: Slots) -> None:
    """Each row's slot, or -1. `or_expected` also finds fixed slots that are still to be filled."""
    for i in range(len(rows)):
        _prefetch_chain(index, rows, i)
        slot = _find(index, rows[i], rows[i])
        if or_expected and slot < 0:
            slot = _find(index, rows[i], ~rows[i])
        slots[i] = slot


@kernel
def plan(
    slots: Slots,
    rows: Ids,
    num_rows: int,
    gpu_slots: int,
    fixed: int,
    locations: Ids,
    missed: Ids,
    rotating: Slots,
) -> tuple[int, int, int]:
    """Sorts out what `find` found. Returns the counts of `missed`, `rotating` and GPU hits.

    A cached row's location is `num_rows + slot`, and any other's is the row itself.
    """
    misses = leases = gpu_hits = 0
    for i in range(len(rows)):
        slot: Any = np.int64(slots[i])
        absent = slot >> 63
        locations[i] = (rows[i] & absent) | ((num_rows + slot) & ~absent)
        missed[uint64(misses)], rotating[uint64(leases)] = i, slot
        misses -= absent
        leases += slot >= fixed
        gpu_hits += (slot >= 0) & (slot < gpu_slots)
    return misses, leases, gpu_hits


@kernel
def add_leases(entries: NDArray[Any], slots: Slots, fixed: int, amount: int) -> None:
    for slot in slots:
        if slot >= fixed:
            entries[slot].leases += amount


@kernel
def record_use(scores: NDArray[np.uint8], clock: NDArray[Any], slots: Slots) -> None:
    for slot in slots:
        clock[0].protected += scores[slot] == USED_ONCE
        scores[slot] = min(scores[slot] + 1, TOP_SCORE)


@kernel
def reserve(
    index: Index, scores: NDArray[np.uint8], clock: NDArray[Any], urgent: bool, slots: Slots
) -> int:
    """Empties and leases as many of `len(slots)` ring slots as it can, and returns how many.

    Protected rows age only if they fill seven eighths of the ring, or for an `urgent` caller.
    """
    state, entries = clock[0], index[1]
    ring = len(scores) - state.fixed
    found, ageing = 0, urgent or 8 * state.protected > 7 * ring
    for _ in range(min(ring * (TOP_SCORE - 1 if urgent else 1), 64 * len(slots) + 4096)):
        if found == len(slots):
            break
        slot = state.fixed + state.hand
        state.hand = state.hand + 1 if state.hand + 1 < ring else 0
        if slot + _AHEAD < len(scores):
            prefetch(address_of(index[0], _bucket(index, entries[slot + _AHEAD].key)))
        if entries[slot].leases:
            continue
        if scores[slot] < PROTECTED:
            if scores[slot] != FREE:
                _unlink(index, slot)
            scores[slot], entries[slot].leases, slots[found] = FREE, 1, slot
            found += 1
        elif ageing:
            state.protected -= scores[slot] == PROTECTED
            scores[slot] -= 1
    return found


@kernel
def publish(
    index: Index, scores: NDArray[np.uint8], fixed: int, rows: Ids, slots: Slots, score: int
) -> None:
    """Makes filled slots findable. A row that has or awaits another slot leaves this one free."""
    for i in range(len(rows)):
        _prefetch_chain(index, rows, i)
        row, slot = rows[i], slots[i]
        if slot < fixed:
            index[1][slot].key = row
        elif _find(index, row, row) < 0 and _find(index, row, ~row) < 0:
            _link(index, slot, row, row)
            scores[slot] = score


@kernel
def expect(index: Index, rows: Ids) -> None:
    """Gives the first slots of an empty cache to `rows`, the hottest at the heads of chains."""
    for slot in range(len(rows) - 1, -1, -1):
        _link(index, slot, rows[slot], ~rows[slot])
