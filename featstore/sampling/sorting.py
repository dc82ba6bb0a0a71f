"""Sorts and copies a graph's arrays, on torch's number of threads where they are long."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from featstore.ids import index_dtype
from featstore.runtime import pages
from featstore_kernels import csc
from featstore_kernels.csc import Integers
from featstore_kernels.sample import load_neighbors
from featstore_kernels.threads import run_together

_CACHED = 1 << 20
"""So many edges or columns stay in the processor's cache, and do not repay a second thread."""
_EDGES_PER_BUCKET, _MOST_BUCKETS = 1 << 15, 1 << 10
_WIDEST_SHIFT = 16  # A column within its bucket is a uint16.


def new_array(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """Uninitialised, and on huge pages of its own if it fills one."""
    is_small = count * np.dtype(dtype).itemsize < pages.HUGE_PAGE
    return np.empty(count, dtype) if is_small else pages.zeros(count, dtype)


def copied(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    copy, parts = new_array(len(array), dtype), _parts(len(array))
    _each(len(parts), lambda i: np.copyto(copy[parts[i]], array[parts[i]], "unsafe"))
    return copy


def taken(array: NDArray[Any], positions: Integers) -> NDArray[Any]:
    """`array[positions]`, which must be valid."""
    picked, parts = new_array(len(positions), array.dtype), _parts(len(positions))
    _each(len(parts), lambda i: load_neighbors(array, positions[parts[i]], picked[parts[i]]))
    return picked


def sort_by_column(
    src: Integers, dst: Integers, num_sources: int, num_targets: int, both_ways: bool
) -> tuple[Integers, Integers, Integers]:
    """The `indptr`, `indices` and edge ids of valid edges. Each column keeps their order."""
    shift, parts = _shift(len(src), num_targets), _parts(len(src))
    buckets = -(-num_targets >> shift)
    cursors = np.zeros((len(parts), buckets), np.int64)

    def count(i: int) -> None:
        csc.count_buckets(src[parts[i]], dst[parts[i]], both_ways, shift, cursors[i])

    _each(len(parts), count)
    total = csc.start_buckets(cursors)
    indptr = new_array(num_targets + 1, index_dtype(total))
    indices = new_array(total, index_dtype(num_sources))
    edge_ids = new_array(total, index_dtype(len(src)))
    columns = new_array(total if shift else 0, np.uint16)

    def fill(i: int) -> None:
        part, own = parts[i], cursors[i].copy()  # Neighbouring rows would share a cache line.
        arrays = own, indices, edge_ids, columns
        csc.fill_buckets(src[part], dst[part], both_ways, shift, part.start, *arrays)
        cursors[i] = own

    def sort(i: int) -> None:
        own = slice(cursors[-1, i - 1] if i else 0, cursors[-1, i])
        bucket = columns[own], indices[own].copy(), edge_ids[own].copy(), own.start
        csc.sort_bucket(*bucket, indptr[1:][i << shift : (i + 1) << shift], indices, edge_ids)

    _each(len(parts), fill)
    indptr[0] = 0
    if shift:
        _each(buckets, sort)
    else:
        indptr[1:] = cursors[-1]
    return indptr, indices, edge_ids


def _shift(edges: int, columns: int) -> int:
    if max(edges, columns) <= _CACHED:
        return 0
    buckets = min(edges // _EDGES_PER_BUCKET + 1, _MOST_BUCKETS)
    return min((columns // buckets).bit_length(), _WIDEST_SHIFT)


def _parts(count: int) -> list[slice]:
    if count <= _CACHED:
        return [slice(0, count)]
    step = max(-(-count // torch.get_num_threads()), _CACHED)
    return [slice(start, start + step) for start in range(0, count, step)]


def _each(count: int, work: Callable[[int], object]) -> None:
    if count == 1:
        work(0)
    else:
        numbers = iter(range(count))
        run_together(lambda: [work(i) for i in numbers], min(count, torch.get_num_threads()))
