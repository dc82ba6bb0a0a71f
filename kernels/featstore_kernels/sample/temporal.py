"""Temporal sampling on the CPU. It keeps each node's edges in order of time.

The edges that a seed may see are then a part of the node's span, which other passes draw from.
"""

from __future__ import annotations

from numpy import uint64

from featstore_kernels.compiling import inlined, kernel
from featstore_kernels.intrinsics import Integers, address_of, prefetch

EARLIEST = -(2**63)
_AHEAD = 16


@kernel
def sort_short_columns(indptr: Integers, longest: int, times: Integers, order: Integers) -> None:
    """Sorts `times` within each column of at most `longest` edges, and moves `order` along.

    Equal times keep their order.
    """
    for column in range(len(indptr) - 1):
        start, stop = indptr[column], indptr[column + 1]
        for edge in range(start + 1, stop if stop - start <= longest else start):
            time, position, place = times[edge], order[edge], edge
            while place > start and times[place - 1] > time:
                times[place], order[place] = times[place - 1], order[place - 1]
                place -= 1
            times[place], order[place] = time, position


@kernel
def narrow_spans(
    times: Integers, limits: Integers, with_ties: bool, window: int, spans: Integers
) -> None:
    """Cuts each of `spans` `[n, 2]` down to the edges before its limit, or `with_ties` up to it.

    Unless `window` is -1, their times must also be above the limit minus `window`.
    """
    for i in range(len(spans)):
        soon = uint64(min(i + _AHEAD, len(spans) - 1))
        for quarter in range(4):
            prefetch(address_of(times, spans[soon, 0] + spans[soon, 1] * quarter // 3))
        first, count, limit = spans[i, 0], spans[i, 1], limits[i]
        if with_ties:
            count = _count_up_to(times, first, count, limit)
        else:
            count = _count_up_to(times, first, count, limit - 1) if limit > EARLIEST else 0
        too_old = 0
        if window >= 0 and limit >= EARLIEST + window:
            too_old = _count_up_to(times, first, count, limit - window)
        spans[i, 0], spans[i, 1] = first + too_old, count - too_old


@inlined
def _count_up_to(times: Integers, first: int, count: int, limit: int) -> int:
    """A binary search whose only branch depends on `count`, and not on the times."""
    low = first
    while count > 1:
        half = count >> 1
        low += half * (times[uint64(low + half - 1)] <= limit)
        count -= half
    if count:
        low += times[uint64(low)] <= limit
    return low - first
