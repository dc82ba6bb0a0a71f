"""Finds which gradients belong to the same row, on the host and without sorting."""

from __future__ import annotations

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from featstore_kernels.intrinsics import address_of, inlined, kernel, prefetch, scale
from featstore_kernels.random import GOLDEN_RATIO

Ids = NDArray[np.int64]
_AHEAD = 16


def group(ids: Ids) -> tuple[Ids, Ids, Ids]:
    """`optimize`'s `rows`, `starts` and `order`. All follow the order of `ids`."""
    count = len(ids)
    memory = np.empty(6 * count + 1, np.int64)
    distinct = _group(ids, memory)
    return (
        memory[:distinct],
        memory[2 * count : 2 * count + distinct + 1],
        memory[count : 2 * count],
    )


@kernel
def _group(ids: Ids, memory: Ids) -> int:
    count, distinct = len(ids), 0
    rows, order = memory[:count], memory[count : 2 * count]
    starts, numbers = memory[2 * count : 3 * count + 1], memory[3 * count + 1 : 4 * count + 1]
    table = memory[4 * count + 1 :]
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
def _place(table: Ids, row: int) -> int:
    return int(scale(uint64(row) * GOLDEN_RATIO, len(table)))
