"""Finds the slots in which a cache keeps its rows.

`hot` indexes a fixed set of frequent rows, and `clock` the slots that are reused for other rows.
Both run on the host. `triton_kernel` lets a GPU find the rows in its own memory.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from featstore_kernels.intrinsics import address_of, kernel, prefetch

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
