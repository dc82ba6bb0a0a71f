"""Between edge lists and compressed columns.

A list is sorted by counting, which is stable. A long one would miss the processor's cache at every
edge, so it is first sorted into buckets of `2**shift` columns, and then bucket by bucket.

With `both_ways`, every edge but a self-loop also enters its source's column, under the same id.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from featstore_kernels.copying import LINE
from featstore_kernels.intrinsics import address_of, inlined, kernel, prefetch

Integers = NDArray[np.integer[Any]]
_RUN = 16


@kernel
def count_buckets(
    src: Integers, dst: Integers, both_ways: bool, shift: int, counts: Integers
) -> None:
    for i in range(len(dst)):
        counts[uint64(dst[i]) >> uint64(shift)] += 1
        if both_ways and src[i] != dst[i]:
            counts[uint64(src[i]) >> uint64(shift)] += 1


@kernel
def start_buckets(counts: Integers) -> int:
    """Turns `counts` `[parts of the list, buckets]` into places. Returns the number of edges."""
    total = 0
    for bucket in range(counts.shape[1]):
        for part in range(counts.shape[0]):
            counts[part, bucket], total = total, total + counts[part, bucket]
    return total


@kernel
def fill_buckets(
    src: Integers,
    dst: Integers,
    both_ways: bool,
    shift: int,
    first_id: int,
    cursors: Integers,
    indices: Integers,
    edge_ids: Integers,
    columns: Integers,
) -> None:
    """Appends each edge to its bucket. With a shift, `columns` gets its column within that."""
    for i in range(len(dst)):
        _append(src[i], dst[i], first_id + i, shift, cursors, indices, edge_ids, columns)
        if both_ways and src[i] != dst[i]:
            _append(dst[i], src[i], first_id + i, shift, cursors, indices, edge_ids, columns)


@inlined
def _append(
    row: int,
    column: int,
    edge_id: int,
    shift: int,
    cursors: Integers,
    indices: Integers,
    edge_ids: Integers,
    columns: Integers,
) -> None:
    bucket = uint64(column) >> uint64(shift)
    place = uint64(cursors[bucket])
    cursors[bucket] += 1
    indices[place], edge_ids[place] = row, edge_id
    if shift:
        columns[place] = uint64(column) - (bucket << uint64(shift))
        prefetch(address_of(indices, place) + LINE)
        prefetch(address_of(edge_ids, place) + LINE)
        prefetch(address_of(columns, place) + LINE)


@kernel
def sort_bucket(
    columns: Integers,
    rows: Integers,
    ids: Integers,
    start: int,
    ends: Integers,
    indices: Integers,
    edge_ids: Integers,
) -> None:
    """Sorts a copy of a bucket back to its place from `start`, and fills its columns' `ends`."""
    ends[:] = 0
    for i in range(len(columns)):
        ends[columns[i]] += 1
    for column in range(len(ends)):
        ends[column], start = start, start + ends[column]
    for i in range(len(columns)):
        place = uint64(ends[columns[i]])
        ends[columns[i]] += 1
        indices[place], edge_ids[place] = rows[i], ids[i]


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
        if start + _RUN <= len(columns):  # A fixed run has no end to mispredict.
            for j in range(_RUN):
                columns[uint64(start + j)] = first + i
            start += _RUN
        for edge in range(start, stop):
            columns[uint64(edge)] = first + i
