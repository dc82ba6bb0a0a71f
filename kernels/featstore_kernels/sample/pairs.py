"""Kernels for link prediction: drawing negative pairs, and dropping pairs from a layer."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from featstore_kernels.compiling import inlined, kernel
from featstore_kernels.intrinsics import Integers
from featstore_kernels.random import random_below, random_bits


@kernel
def draw_negatives(
    given: Integers,
    num_targets: int,
    key: int,
    relation: int,
    pairs: Integers,
    labels: NDArray[np.float32],
    origins: Integers,
) -> None:
    """Fills `pairs` `[n * (1 + ratio), 2]` with `given` `[n, 2]`, and then `ratio` negatives each.

    A negative keeps its pair's source, and has a uniform destination. For each row of `pairs`,
    `labels` gets 1 or 0, and `origins` the row of `given` that it came from.
    """
    stream, place = random_bits(key, relation), len(given)
    ratio = len(pairs) // max(len(given), 1) - 1
    for i in range(len(given)):
        pairs[i, 0], pairs[i, 1], labels[i], origins[i] = given[i, 0], given[i, 1], 1, i
        for _ in range(ratio):
            pairs[place, 0], pairs[place, 1] = given[i, 0], random_below(stream, place, num_targets)
            labels[place], origins[place] = 0, i
            place += 1


@kernel
def drop_pairs(
    indptr: Integers,
    indices: Integers,
    sources: Integers,
    targets: Integers,
    pairs: Integers,
    suspects: NDArray[np.bool_],
    keep: NDArray[np.bool_],
    new_indptr: Integers,
) -> None:
    """Clears `keep` for a layer's edges that are among `pairs`, and fills `new_indptr`.

    `pairs` `[n, 2]` is sorted by destination, then source. `suspects`, whose length is a power of
    two, is set at the low bits of every destination in it.
    """
    dropped = new_indptr[0] = 0
    for column in range(len(indptr) - 1):
        target = targets[column]
        if suspects[target & (len(suspects) - 1)]:
            low = _first_at_least(pairs, 1, target, 0, len(pairs))
            high = _first_at_least(pairs, 1, target + 1, low, len(pairs))
            for edge in range(indptr[column], indptr[column + 1] if low < high else 0):
                source = sources[indices[edge]]
                found = _first_at_least(pairs, 0, source, low, high)
                if found < high and pairs[found, 0] == source:
                    keep[edge] = False
                    dropped += 1
        new_indptr[column + 1] = indptr[column + 1] - dropped


@inlined
def _first_at_least(pairs: Integers, end: int, value: int, low: int, high: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        if pairs[middle, end] < value:
            low = middle + 1
        else:
            high = middle
    return low
