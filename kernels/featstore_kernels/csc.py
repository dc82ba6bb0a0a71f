"""Converts between lists of edges and compressed columns (CSC).

Lists are sorted by counting, which is stable: `count_keys`, then `start_buckets`, then
`fill_buckets`. A key's bucket is `(key - first_key) >> shift`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import literal_unroll
from numpy import uint64

from featstore_kernels.compiling import kernel
from featstore_kernels.copying import LINE
from featstore_kernels.intrinsics import Integers, address_of, prefetch

_RUN = 16


@kernel
def count_keys(keys: Integers, first_key: int, shift: int, counts: Integers) -> None:
    """Adds the number of keys in each bucket to `counts` `[buckets]`."""
    for i in range(len(keys)):
        counts[uint64(np.int64(keys[i]) - first_key) >> uint64(shift)] += 1


@kernel
def start_buckets(counts: Integers, start: int) -> int:
    """Turns `counts` `[parts of the list, buckets]` into cursors, the first of which is `start`.

    Returns the position after the last bucket.
    """
    for bucket in range(counts.shape[1]):
        for part in range(counts.shape[0]):
            counts[part, bucket], start = start, start + counts[part, bucket]
    return start


@kernel
def fill_buckets(
    keys: Integers, first_key: int, shift: int, cursors: Integers, fields: Any
) -> None:
    """Appends each item to its bucket, and advances that bucket's entry of `cursors`.

    `fields` is a tuple of `(values, out)`, where `values` has an entry for each key.
    """
    for i in range(len(keys)):
        bucket = uint64(np.int64(keys[i]) - first_key) >> uint64(shift)
        position = uint64(cursors[bucket])
        cursors[bucket] += 1
        for field in literal_unroll(fields):
            field[1][position] = field[0][i]
            if shift:
                prefetch(address_of(field[1], position) + LINE)


@kernel
def add_reverses(src: Integers, dst: Integers, first_id: int, edges: Integers) -> int:
    """Lists each edge and then its reverse, except for a self-loop. Returns the list's length.

    The rows of `edges` `[3, 2 * len(src)]` receive the sources, the destinations and the ids.
    """
    count = 0
    for i in range(len(src)):
        at, after = uint64(count), uint64(count + 1)
        edges[0, at], edges[1, at], edges[2, at] = src[i], dst[i], first_id + i
        edges[0, after], edges[1, after], edges[2, after] = dst[i], src[i], first_id + i
        count += 1 + (src[i] != dst[i])
    return count


@kernel
def first_fall(values: Integers) -> int:
    """The first position whose value is above the next, or -1."""
    for i in range(len(values) - 1):
        if values[i] > values[i + 1]:
            return i
    return -1


@kernel
def expand_columns(indptr: Integers, first: int, columns: Integers) -> None:
    """Gives each edge of column `i` the number `first + i`. `columns` has `indptr[-1]` entries."""
    for i in range(len(indptr) - 1):
        start, stop = np.int64(indptr[i]), np.int64(indptr[i + 1])
        if start + _RUN <= len(columns):  # A loop of fixed length is never mispredicted.
            for j in range(_RUN):
                columns[uint64(start + j)] = first + i
            start += _RUN
        for edge in range(start, stop):
            columns[uint64(edge)] = first + i
