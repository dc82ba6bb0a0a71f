"""Sorts and copies a graph's arrays, on torch's number of threads where they are long."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from featstore.ids import index_dtype
from featstore.runtime import pages
from featstore_kernels import csc
from featstore_kernels.intrinsics import Integers
from featstore_kernels.sample.numba_kernel import load_neighbors
from featstore_kernels.threads import run_together

_CACHED = 1 << 20
"""Up to this many edges or columns fit the processor's cache, and are quicker on one thread."""
_EDGES_PER_BUCKET, _MOST_BUCKETS = 1 << 15, 1 << 10
_EDGES_PER_CHUNK = 10_000
_WIDEST_SHIFT = 16  # A column within its bucket is a uint16.


def new_array(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """An uninitialised array, which lies on huge pages if it is large enough to fill one."""
    is_small = count * np.dtype(dtype).itemsize < pages.HUGE_PAGE
    return np.empty(count, dtype) if is_small else pages.zeros(count, dtype)


def copied(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    copy, parts = new_array(len(array), dtype), _parts(len(array))
    _each(len(parts), lambda i: np.copyto(copy[parts[i]], array[parts[i]], "unsafe"))
    return copy


def taken(array: NDArray[Any], positions: Integers) -> NDArray[Any]:
    """`array[positions]`, for positions that have been checked."""
    picked, parts = new_array(len(positions), array.dtype), _parts(len(positions))
    _each(len(parts), lambda i: load_neighbors(array, positions[parts[i]], picked[parts[i]]))
    return picked


def sort_by_column(
    src: Integers, dst: Integers, num_sources: int, num_targets: int, both_ways: bool
) -> tuple[Integers, Integers, Integers]:
    """The `indptr`, `indices` and edge ids of valid edges. Each column keeps their order.

    With `both_ways`, every edge but a self-loop also enters its source's column, under the same id.
    Sorting a long list at once would miss the processor's cache at every edge. So it is first
    sorted into buckets of `2**shift` columns, and then each bucket is sorted by column.
    """
    shift, parts = _shift(len(src), num_targets), _parts(len(src))
    cursors = np.zeros((len(parts), -(-num_targets >> shift)), np.int64)

    def count(i: int) -> None:
        sources, targets = src[parts[i]], dst[parts[i]]
        csc.count_keys(targets, 0, shift, cursors[i])
        if both_ways:
            csc.count_keys(sources, 0, shift, cursors[i])
            np.subtract.at(cursors[i], sources[sources == targets].astype(np.int64) >> shift, 1)

    _each(len(parts), count)
    total = csc.start_buckets(cursors, 0)
    indptr = new_array(num_targets + 1, index_dtype(total))
    indices = new_array(total, index_dtype(num_sources))
    edge_ids = new_array(total, index_dtype(len(src)))
    columns = new_array(total if shift else 0, np.uint16)  # The low bits of each edge's column.

    def fill(i: int) -> None:
        own = cursors[i].copy()  # Threads would otherwise write to the same cache line.
        for sources, targets, ids in _chunks(src, dst, parts[i], both_ways):
            fields = (sources, indices), (ids, edge_ids), (targets, columns)
            csc.fill_buckets(targets, 0, shift, own, fields if shift else fields[:2])
        cursors[i] = own

    def sort_bucket(i: int) -> None:
        edges = slice(cursors[-1, i - 1] if i else 0, cursors[-1, i])
        first, ends = (i << shift) % 2**16, indptr[1:][i << shift : (i + 1) << shift]
        ends[:] = 0
        csc.count_keys(columns[edges], first, 0, ends)
        csc.start_buckets(ends[None], edges.start)
        fields = (indices[edges].copy(), indices), (edge_ids[edges].copy(), edge_ids)
        csc.fill_buckets(columns[edges], first, 0, ends, fields)

    _each(len(parts), fill)
    indptr[0] = 0
    if shift:
        _each(cursors.shape[1], sort_bucket)
    else:
        indptr[1:] = cursors[-1]
    return indptr, indices, edge_ids


def merged_columns(old: Integers, added: Integers) -> tuple[Integers, Integers]:
    """Joins two `indptr`s. Also returns the old edge that each added one is to be put before."""
    starts = np.pad(np.asarray(old, np.int64), (0, len(added) - len(old)), "edge")
    return starts + added, np.repeat(starts[1:], np.diff(added))


def _chunks(src: Integers, dst: Integers, part: slice, both_ways: bool) -> Iterator[Any]:
    """Yields the sources, destinations and ids of a part of the list, a few edges at a time."""
    stop = min(part.stop, len(src))
    room = 2 * min(len(src), _EDGES_PER_CHUNK) if both_ways else 0
    edges = np.empty((3, room), np.int64)
    for start in range(part.start, stop, _EDGES_PER_CHUNK):
        chunk = slice(start, min(start + _EDGES_PER_CHUNK, stop))
        if both_ways:
            yield edges[:, : csc.add_reverses(src[chunk], dst[chunk], start, edges)]
        else:
            yield src[chunk], dst[chunk], np.arange(start, chunk.stop, dtype=index_dtype(stop))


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
