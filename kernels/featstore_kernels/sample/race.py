"""Weighted and layer sampling as a race: each edge gets a random time, and the earliest win.

Node `i`'s entrants are at `starts[i] : starts[i + 1]` of `times` and `rates`. A node with none
takes all its edges. An edge arrives at `abs(time) / rate`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from featstore_kernels.intrinsics import address_of, inlined, kernel, prefetch
from featstore_kernels.random import random_bits

Integers = NDArray[np.integer[Any]]
Floats = NDArray[np.float32]
_NODES_AHEAD = 8
_MOST_ITEMS_AHEAD, _ITEMS_PER_LINE = 64, 16
_PLACE = 2**32 - 1


@kernel
def draw_by_edge(key: int, first: int, times: Floats) -> None:
    """Uniform times, independent of each other."""
    for j in range(len(times)):
        times[j] = _uniform(random_bits(key, first + j))


@kernel
def draw_by_source(
    indices: Integers, spans: Integers, cursors: Integers, key: int, times: Floats
) -> None:
    """Uniform times at `cursors`, the same for all edges from one source. -1 skips a node."""
    for i in range(len(spans)):
        sources = _entrants(indices, spans, cursors, i)
        own = times[uint64(max(cursors[i], 0)) :]
        for j in range(len(sources)):
            own[j] = _uniform(random_bits(key, sources[j]))


@kernel
def load_rates(weights: Floats, spans: Integers, cursors: Integers, rates: Floats) -> None:
    for i in range(len(spans)):
        given = _entrants(weights, spans, cursors, i)
        own = rates[uint64(max(cursors[i], 0)) :]
        for j in range(len(given)):
            own[j] = given[j]


@kernel
def pick_earliest(
    spans: Integers,
    offsets: Integers,
    starts: Integers,
    times: Floats,
    rates: Floats,
    ranks: Integers,
    edges: Integers,
) -> None:
    """Fills `edges` with each node's earliest entrants. Empty `rates` stand for ones."""
    for i in range(len(spans)):
        picks = edges[uint64(offsets[i]) : uint64(offsets[i + 1])]
        start, stop = uint64(starts[i]), uint64(starts[i + 1])
        if start == stop:
            for j in range(len(picks)):
                picks[j] = spans[i, 0] + j
            continue
        own_times, own_rates = times[start:stop], rates[start:stop]
        # Positive floats order as their bits do, which leaves room to carry the place along.
        for j in range(len(own_times)):
            arrival: Any = np.float64(abs(own_times[j]))
            if len(own_rates):
                arrival /= own_rates[j]
            ranks[j] = np.float64(arrival).view(np.int64) & ~_PLACE | j
        _move_smallest_first(ranks, len(own_times), len(picks))
        for j in range(len(picks)):
            picks[j] = spans[i, 0] + (ranks[j] & _PLACE)


@kernel
def pick_arrivals(
    spans: Integers,
    offsets: Integers,
    starts: Integers,
    times: Floats,
    rates: Floats,
    arrivals: NDArray[np.float64],
    winners: Integers,
    edges: Integers,
) -> None:
    """With replacement: each winner runs again, as a Poisson process. Times are exponential.

    `winners`, twice as long as `arrivals`, is a tournament whose final is at 1.
    """
    for i in range(len(spans)):
        start, count = starts[i], starts[i + 1] - starts[i]
        for j in range(count):
            arrivals[j] = abs(np.float64(times[start + j])) / _rate(rates, start + j)
            winners[count + j] = j
        for match in range(count - 1, 0, -1):
            _play(arrivals, winners, match)
        for pick in range(offsets[i], offsets[i + 1]):
            winner = winners[1]
            earliest = arrivals[winner]
            edges[pick] = spans[i, 0] + winner
            chance = _uniform(random_bits(np.float64(earliest).view(np.int64), pick - offsets[i]))
            arrivals[winner] -= np.log(chance) / _rate(rates, start + winner)
            match = count + winner
            while match > 1:
                match >>= 1
                _play(arrivals, winners, match)


@inlined
def _play(arrivals: NDArray[np.float64], winners: Integers, match: int) -> None:
    left, right = winners[uint64(2 * match)], winners[uint64(2 * match + 1)]
    first, second = min(left, right), max(left, right)  # A tie goes to the first.
    winners[uint64(match)] = second if arrivals[uint64(second)] < arrivals[uint64(first)] else first


@inlined
def _uniform(bits: Any) -> Any:
    """In (0, 1]."""
    return (np.float32(np.int32(bits >> uint64(33))) + np.float32(1)) * np.float32(2.0**-31)


@inlined
def _rate(rates: Floats, entrant: int) -> Any:
    return np.float64(rates[entrant]) if len(rates) else 1.0


@inlined
def _entrants(values: Any, spans: Integers, cursors: Integers, i: int) -> Any:
    """Node `i`'s part of an array with an entry per edge."""
    soon = min(i + _NODES_AHEAD, len(spans) - 1)
    if cursors[soon] >= 0:
        for item in range(0, min(spans[soon, 1], _MOST_ITEMS_AHEAD) + 1, _ITEMS_PER_LINE):
            prefetch(address_of(values, spans[soon, 0] + item))
    count = spans[i, 1] if cursors[i] >= 0 else 0
    return values[uint64(spans[i, 0]) : uint64(spans[i, 0] + count)]


@inlined
def _move_smallest_first(values: Integers, count: int, wanted: int) -> None:
    """Quickselect on distinct values. Its inner loop has no branch to mispredict."""
    low, high = 0, count
    while low < wanted < high:
        middle, last = uint64((low + high) >> 1), uint64(high - 1)
        pivot, values[middle] = values[middle], values[last]
        below = low
        for j in range(low, high - 1):
            value = values[uint64(j)]
            values[uint64(j)] = values[uint64(below)]
            values[uint64(below)] = value
            below += value < pivot
        values[last] = values[uint64(below)]
        values[uint64(below)] = pivot
        if below < wanted:
            low = below + 1
        else:
            high = below
