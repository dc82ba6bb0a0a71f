"""From an edge list to compressed columns, by a stable counting sort.

With `both_ways`, every edge but a self-loop also enters its source's column, under the same id.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from featstore_kernels.intrinsics import address_of, inlined, kernel, prefetch

Integers = NDArray[np.integer[Any]]
_AHEAD = 16


@kernel
def count_columns(src: Integers, dst: Integers, both_ways: bool, counts: Integers) -> None:
    for i in range(len(dst)):
        counts[dst[i]] += 1
        if both_ways and src[i] != dst[i]:
            counts[src[i]] += 1


@kernel
def place_edges(
    src: Integers,
    dst: Integers,
    both_ways: bool,
    cursors: Integers,
    indices: Integers,
    edge_ids: Integers,
) -> None:
    """Appends each edge to its column, which starts at `cursors[column]`."""
    for i in range(len(dst)):
        _place(src, dst, i, cursors, indices, edge_ids)
        if both_ways and src[i] != dst[i]:
            _place(dst, src, i, cursors, indices, edge_ids)


@inlined
def _place(
    rows: Integers, columns: Integers, i: int, cursors: Integers, indices: Integers, ids: Integers
) -> None:
    last = len(columns) - 1
    prefetch(address_of(cursors, columns[min(i + 2 * _AHEAD, last)]))
    soon = cursors[columns[min(i + _AHEAD, last)]]
    prefetch(address_of(indices, soon))
    prefetch(address_of(ids, soon))
    place = cursors[columns[i]]
    cursors[columns[i]] = place + 1
    indices[place], ids[place] = rows[i], i
