"""Weighted and layer (LABOR) sampling on the CPU, as a race among each node's edges.

Each edge draws a random time and arrives at `abs(time) / weight`, and the earliest are picked. The
edges that race for node `i`, its *candidates*, are at `starts[i] : starts[i + 1]` of `times` and
`weights`. A node with no candidates takes all its edges.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from featstore_kernels.compiling import inlined, kernel
from featstore_kernels.intrinsics import Integers, address_of, prefetch, scale
from featstore_kernels.random import random_bits

Floats = NDArray[np.float32]
_NODES_AHEAD = 8
_MOST_ITEMS_AHEAD, _ITEMS_PER_LINE = 64, 16
_PLACE = 2**32 - 1
_CANDIDATES_AT_ONCE = 1 << 17  # Their times and weights stay in the processor's cache.


class Relation(NamedTuple):
    indices: Integers
    weights: Floats | None
    """A positive weight for each entry of `indices`. None stands for ones."""
    source_key: int | None
    """For LABOR, the key from which an edge's source draws the edge's time."""
    step: int = 0
    lifetime: int = 1
    """If above 1, `step` counts batches, and a source draws anew once in so many of them."""


def pick_edges(
    relations: Sequence[Relation],
    spans: Integers,
    joined: Integers,
    offsets: Integers,
    fanout: int,
    replace: bool,
    key: int,
    empty: Callable[[int], Integers],
    edges: Integers,
) -> None:
    """Fills `edges` `[offsets[-1]]` with the picks of `n` nodes, as `numba_kernel.pick_edges` does.

    Args:
        spans: `[len(relations), n, 2]`, the nodes' spans in each relation.
        joined: `[n, 2]`, their spans over all the relations.
        offsets: `[n + 1]`, from `count_picks`.
        empty: allocates an int64 work array of a given length.
    """
    degrees = joined[:, 1]
    candidates = degrees if replace else degrees * (degrees > fanout)
    starts = np.concatenate([[0], np.cumsum(candidates)])
    cuts = np.searchsorted(starts, np.arange(_CANDIDATES_AT_ONCE, starts[-1], _CANDIDATES_AT_ONCE))
    work = empty(int(candidates.max(initial=0)))
    winners = empty(2 * len(work) * replace)
    for low, high in pairwise(dict.fromkeys([0, *cuts.tolist(), len(degrees)])):
        own = starts[low : high + 1]
        times, weights = _draw_times(relations, spans[:, low:high], own, replace, key, empty)
        race = joined[low:high], offsets[low : high + 1], own - own[0], times, weights
        if replace:
            pick_arrivals(*race, work.view(np.float64), winners, edges)
        else:
            pick_earliest(*race, work, edges)


def _draw_times(
    relations: Sequence[Relation],
    spans: Integers,
    starts: Integers,
    replace: bool,
    key: int,
    empty: Callable[[int], Integers],
) -> tuple[Floats, Floats]:
    """The times and weights of some nodes' candidates. If none has a weight, those are empty."""
    count, by_source = int(starts[-1] - starts[0]), relations[0].source_key is not None
    times, weights = empty(count).view(np.float32).reshape(2, count)
    if not (weighted := sum(relation.weights is not None for relation in relations)):
        weights = weights[:0]
    elif weighted < len(relations):
        weights[:] = 1
    cursors, takes_all = starts[:-1] - starts[0], starts[:-1] == starts[1:]
    for relation, span in zip(relations, spans, strict=True):
        cursors[takes_all] = -1
        if relation.source_key is not None:
            timing = relation.source_key, relation.step, relation.lifetime
            draw_by_source(relation.indices, span, cursors, *timing, times)
        if relation.weights is not None:
            load_weights(relation.weights, span, cursors, weights)
        cursors += span[:, 1]
    if not by_source:
        draw_by_edge(key, int(starts[0]), times)
    if replace or not by_source:  # LABOR races on uniform times, and the rest on exponential ones.
        np.log(times, out=times)
    return times, weights


@kernel
def draw_by_edge(key: int, first: int, times: Floats) -> None:
    """Draws an independent uniform time for each candidate."""
    for j in range(len(times)):
        times[j] = _uniform(random_bits(key, first + j))


@kernel
def draw_by_source(
    indices: Integers,
    spans: Integers,
    cursors: Integers,
    key: int,
    step: int,
    lifetime: int,
    times: Floats,
) -> None:
    """Draws one uniform time for each source. Node `i`'s go to `cursors[i]`, unless that is -1.

    Each source has a phase of its own within a `lifetime`, so every step renews as many of them.
    """
    period, phase = divmod(step, max(lifetime, 1))
    for i in range(len(spans)):
        sources = _candidates(indices, spans, cursors, i)
        own = times[uint64(max(cursors[i], 0)) :]
        for j in range(len(sources)):
            bits = random_bits(key, sources[j])
            if lifetime > 1:
                bits = random_bits(bits, period + (scale(bits, lifetime) < phase))
            own[j] = _uniform(bits)


@kernel
def load_weights(by_edge: Floats, spans: Integers, cursors: Integers, weights: Floats) -> None:
    for i in range(len(spans)):
        given = _candidates(by_edge, spans, cursors, i)
        own = weights[uint64(max(cursors[i], 0)) :]
        for j in range(len(given)):
            own[j] = given[j]


@kernel
def pick_earliest(
    spans: Integers,
    offsets: Integers,
    starts: Integers,
    times: Floats,
    weights: Floats,
    ranks: Integers,
    edges: Integers,
) -> None:
    """Fills `edges` with each node's earliest candidates. Empty `weights` stand for ones."""
    for i in range(len(spans)):
        picks = edges[uint64(offsets[i]) : uint64(offsets[i + 1])]
        start, stop = uint64(starts[i]), uint64(starts[i + 1])
        if start == stop:
            for j in range(len(picks)):
                picks[j] = spans[i, 0] + j
            continue
        own_times, own_weights = times[start:stop], weights[start:stop]
        # Positive floats order as their bits do, which leaves room to carry the place along.
        for j in range(len(own_times)):
            arrival: Any = np.float64(abs(own_times[j]))
            if len(own_weights):
                arrival /= own_weights[j]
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
    weights: Floats,
    arrivals: NDArray[np.float64],
    winners: Integers,
    edges: Integers,
) -> None:
    """Picks with replacement: an edge that wins draws a further time, as in a Poisson process.

    `winners`, twice as long as `arrivals`, is a tournament tree whose root is at index 1.
    """
    for i in range(len(spans)):
        start, count = starts[i], starts[i + 1] - starts[i]
        for j in range(count):
            arrivals[j] = abs(np.float64(times[start + j])) / _weight(weights, start + j)
            winners[count + j] = j
        for match in range(count - 1, 0, -1):
            _play(arrivals, winners, match)
        for pick in range(offsets[i], offsets[i + 1]):
            winner = winners[1]
            earliest = arrivals[winner]
            edges[pick] = spans[i, 0] + winner
            chance = _uniform(random_bits(np.float64(earliest).view(np.int64), pick - offsets[i]))
            arrivals[winner] -= np.log(chance) / _weight(weights, start + winner)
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
    """Maps random bits to a number in (0, 1]."""
    return (np.float32(np.int32(bits >> uint64(33))) + np.float32(1)) * np.float32(2.0**-31)


@inlined
def _weight(weights: Floats, candidate: int) -> Any:
    return np.float64(weights[candidate]) if len(weights) else 1.0


@inlined
def _candidates(values: Any, spans: Integers, cursors: Integers, i: int) -> Any:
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
