"""Finds which gradients belong to the same row, on the host and without sorting."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from featstore_kernels.compiling import inlined, kernel
from featstore_kernels.intrinsics import address_of, prefetch, scale
from featstore_kernels.random import GOLDEN_RATIO

Ids = NDArray[np.int64]
_AHEAD = 16
_SLOTS_PER_ID = 4


def group(ids: Ids) -> tuple[Ids, Ids, Ids]:
    """`optimize`'s `rows`, `starts` and `order`. All follow the order of `ids`."""
    count = len(ids)
    memory = np.empty(4 * count + 1, np.int64)
    # A table that is mostly empty spares the loop its collisions, which the CPU mispredicts.
    table = np.empty(_SLOTS_PER_ID * count, np.int32 if count < 2**31 else np.int64)
    distinct = _group(ids, memory, table)
    return (
        memory[:distinct],
        memory[2 * count : 2 * count + distinct + 1],
        memory[count : 2 * count],
    )


@kernel
def _group(ids: Ids, memory: Ids, table: NDArray[Any]) -> int:
    count, distinct = len(ids), 0
    rows, order = memory[:count], memory[count : 2 * count]
    starts, numbers = memory[2 * count : 3 * count + 1], memory[3 * count + 1 : 4 * count + 1]
    table[:] = -1
    for i in range(count):
        prefetch(address_of(table, _place(table, ids[min(i + _AHEAD, count - 1)])))
        place = _place(table, ids[i])
        while table[place] >= 0 and rows[table[place]] != ids[i]:
            place = place + 1 if place + 1 < len(table) else 0
        if table[place] < 0:
            table[place], rows[distinct], starts[distinct] = distinct, ids[i], 0
            distinct += 1
        numbers[i] = table[place]
        starts[numbers[i]] += 1
    for number in range(1, distinct):
        starts[number] += starts[number - 1]
    starts[distinct] = count
    for i in range(count - 1, -1, -1):  # Each run fills from its end.
        starts[numbers[i]] -= 1
        order[starts[numbers[i]]] = i
    return distinct


@inlined
def _place(table: NDArray[Any], row: int) -> int:
    return int(scale(uint64(row) * GOLDEN_RATIO, len(table)))
