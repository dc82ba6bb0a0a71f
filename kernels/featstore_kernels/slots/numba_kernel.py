"""The indexes of a cache's slots, on the host: the clock cache and the hot set."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from featstore_kernels.compiling import inlined, kernel
from featstore_kernels.intrinsics import address_of, count_bits, prefetch, scale
from featstore_kernels.random import GOLDEN_RATIO

Ids = NDArray[np.int64]
Slots = NDArray[np.int32]


@kernel
def locate(
    slots: Slots, rows: Ids, num_rows: int, gpu_slots: int, locations: Ids, missed: Ids
) -> tuple[int, int]:
    """Fills `locations` `[n]` with `num_rows + slot`, or with the row where its slot is negative.

    `missed` `[n]` gets the positions of the rows with no slot. Returns their number, and the number
    of rows in the first `gpu_slots` slots.
    """
    misses = gpu_hits = 0
    for i in range(len(rows)):
        slot: Any = np.int64(slots[i])
        absent = slot >> 63
        locations[i] = (rows[i] & absent) | ((num_rows + slot) & ~absent)
        missed[uint64(misses)] = i
        misses -= absent
        gpu_hits += (slot >= 0) & (slot < gpu_slots)
    return misses, gpu_hits


@kernel
def count_batch(rows: Ids, counts: NDArray[np.uint8]) -> None:
    """`counts[rows] += 1`, for every occurrence, stopping at 255."""
    for i in range(len(rows)):
        prefetch(address_of(counts, rows[uint64(min(i + 32, len(rows) - 1))]))
        counts[uint64(rows[i])] = min(counts[uint64(rows[i])] + 1, 255)


# The clock cache: slots that a clock hand reuses, found through a chained hash table. A link in the
# table is a slot plus one, so that memory of zeros is an empty cache. If there is a bucket for
# every row of the feature, rows are not hashed. A slot with a lease is never reused.

Index = tuple[NDArray[np.int32], NDArray[Any], int]
"""The hash table's buckets, an `ENTRY` for each slot, and the feature's rows before any append."""
ENTRY = np.dtype([("row", "i8"), ("next", "i4"), ("leases", "i4")])
CLOCK = np.dtype([("hand", "i8"), ("protected", "i8"), ("leased", "i8")])

# A slot's score. A row is protected from its second use, so a scan evicts only rows used less.
FREE, UNUSED, USED_ONCE, PROTECTED, TOP_SCORE = 0, 1, 2, 3, 5
_AHEAD = 32


@inlined
def _bucket(index: Index, row: int) -> Any:
    if len(index[0]) == index[2] and row < index[2]:
        return uint64(row)
    return uint64(scale(uint64(row) * GOLDEN_RATIO, len(index[0])))


@inlined
def _ahead(values: NDArray[Any], i: int, count: int) -> Any:
    return values[uint64(min(i + _AHEAD, count - 1))]


@kernel
def find(index: Index, rows: Ids, slots: Slots, pending: Ids) -> None:
    """Fills `slots` `[n]` with each row's slot, or -1. `pending` `[n]` is a work array.

    All chains advance by one link at a time, so that every link can be prefetched.
    """
    buckets, entries, _ = index
    count = 0
    for i in range(len(rows)):
        prefetch(address_of(buckets, _bucket(index, _ahead(rows, i, len(rows)))))
        slots[i], pending[uint64(count)] = buckets[_bucket(index, rows[i])] - 1, i
        count += slots[i] >= 0
    while count:
        unresolved = 0
        for j in range(count):
            prefetch(address_of(entries, slots[uint64(_ahead(pending, j, count))]))
            at = uint64(pending[j])
            entry = entries[uint64(slots[at])]
            wrong = entry.row != rows[at]
            slots[at] += wrong * (entry.next - 1 - slots[at])
            pending[uint64(unresolved)] = at
            unresolved += wrong & (entry.next != 0)
        count = unresolved


@kernel
def without_negatives(slots: Slots, kept: Slots) -> int:
    """Copies the slots that are not negative to `kept`, and returns how many they are.

    NumPy's masks branch on each entry, which is slow when hits and misses are unpredictable.
    """
    count = 0
    for slot in slots:
        kept[uint64(count)] = slot
        count += slot >= 0
    return count


@kernel
def add_leases(entries: NDArray[Any], clock: NDArray[Any], slots: Slots, amount: int) -> None:
    """Adds `amount` to the leases of each slot that is not negative."""
    change = 0
    for i in range(len(slots)):
        prefetch(address_of(entries, _ahead(slots, i, len(slots))))
        if slots[i] >= 0:
            entry = entries[uint64(slots[i])]
            change += int(entry.leases == 0) - int(entry.leases == -amount)
            entry.leases += amount
    clock[0].leased += change


@kernel
def record_use(scores: NDArray[np.uint8], clock: NDArray[Any], slots: Slots) -> int:
    """Raises each slot's score by one. Returns how many of the rows had never been used."""
    promoted = first_uses = 0
    for slot in slots:
        first_uses += scores[slot] == UNUSED
        promoted += scores[slot] == USED_ONCE
        scores[slot] = min(scores[slot] + 1, TOP_SCORE)
    clock[0].protected += promoted
    return first_uses


@kernel
def reserve(
    index: Index, scores: NDArray[np.uint8], clock: NDArray[Any], urgent: bool, slots: Slots
) -> int:
    """Empties and leases as many of `len(slots)` slots as it can, and returns how many.

    Protected rows lose score only if they fill seven eighths of the slots, or if `urgent`.
    """
    state, entries = clock[0], index[1]
    found, ageing = 0, urgent or 8 * state.protected > 7 * len(scores)
    for _ in range(min(len(scores) * (TOP_SCORE - 1 if urgent else 1), 64 * len(slots) + 4096)):
        if found == len(slots) or state.leased == len(scores):
            break
        slot = state.hand
        state.hand = slot + 1 if slot + 1 < len(scores) else 0
        if entries[slot].leases:
            continue
        if scores[slot] < PROTECTED:
            entries[slot].leases, slots[found] = 1, slot
            found += 1
            state.leased += 1
        elif ageing:
            state.protected -= scores[slot] == PROTECTED
            scores[slot] -= 1
    _evict(index, scores, slots[:found])
    return found


@inlined
def _evict(index: Index, scores: NDArray[np.uint8], slots: Slots) -> None:
    """Empties the slots. It prefetches in three steps, as each address comes from the last."""
    buckets, entries, _ = index
    for i in range(len(slots)):
        prefetch(address_of(entries, _ahead(slots, i + _AHEAD, len(slots))))
        prefetch(address_of(buckets, _bucket(index, entries[_ahead(slots, i, len(slots))].row)))
        soon = entries[_ahead(slots, i - _AHEAD // 2, len(slots))]
        prefetch(address_of(entries, buckets[_bucket(index, soon.row)] - 1))
        if scores[slots[i]] != FREE:
            _unlink(index, slots[i])
            scores[slots[i]] = FREE


@inlined
def _unlink(index: Index, slot: int) -> None:
    buckets, entries, _ = index
    bucket = _bucket(index, entries[slot].row)
    if buckets[bucket] == slot + 1:
        buckets[bucket] = entries[slot].next
    else:
        before = buckets[bucket] - 1
        while entries[before].next != slot + 1:
            before = entries[before].next - 1
        entries[before].next = entries[slot].next


@kernel
def link(index: Index, scores: NDArray[np.uint8], rows: Ids, slots: Slots, score: int) -> None:
    """Makes reserved slots findable as `rows`, which must be in no other slot."""
    buckets, entries, _ = index
    for i in range(len(rows)):
        prefetch(address_of(buckets, _bucket(index, _ahead(rows, i, len(rows)))))
        entry, bucket = entries[slots[i]], _bucket(index, rows[i])
        entry.row, entry.next, scores[slots[i]] = rows[i], buckets[bucket], score
        buckets[bucket] = slots[i] + 1


# The hot set: ranks within a fixed set of rows, from a bitmap that fits the CPU's caches. A word
# covers 32 rows. Its low half marks the members, and its high half counts all earlier members.

ROWS_PER_WORD = 32


@kernel
def mark(rows: Ids, words: Ids) -> None:
    """Enters sorted, distinct rows in an empty bitmap."""
    for rank in range(len(rows)):
        word = rows[rank] // ROWS_PER_WORD
        words[word] = (words[word] or rank << 32) | 1 << rows[rank] % ROWS_PER_WORD


@kernel
def rank_rows(words: Ids, rows: Ids, ranks: NDArray[np.int32], others: Ids) -> int:
    """Fills each member's rank, and -1 elsewhere. Lists those positions, and returns how many."""
    count = 0
    for i in range(len(rows)):
        prefetch(address_of(words, rows[uint64(min(i + _AHEAD, len(rows) - 1))] >> 5))
        word, bit = words[uint64(rows[i] >> 5)], rows[i] & 31
        outside: Any = ((word >> bit) & 1) - 1
        ranks[i] = ((word >> 32) + count_bits(word & ((1 << bit) - 1))) | outside
        others[uint64(count)] = i
        count -= outside
    return count


@kernel
def look_up(values: NDArray[np.int32], ranks: NDArray[np.int32]) -> None:
    """Replaces each rank by `values[rank + 1]`, so that -1 has a value too."""
    for i in range(len(ranks)):
        prefetch(address_of(values, ranks[uint64(min(i + _AHEAD, len(ranks) - 1))]))
        ranks[i] = values[uint64(ranks[i] + 1)]
