"""Gather and scatter on the CPU. Names that end in `_at` are addresses."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from featstore_kernels.compiling import inlined, kernel
from featstore_kernels.copying import LINE, copy_row, stream_row
from featstore_kernels.intrinsics import (
    Integers,
    address_of,
    fence,
    int64_pointer,
    opaque,
    pointer_address,
    prefetch,
    scale,
    stack_int64,
)
from featstore_kernels.random import GOLDEN_RATIO
from featstore_kernels.threads import (
    Int64Pointer,
    Team,
    TeamKernel,
    claim_next,
    thread_count,
    thread_number,
)

_PREFETCH_BYTES = 8192
_MOST_ROWS_AHEAD = 48
_BLOCK_ROWS = 512
_BLOCK_BYTES = 128 << 10
_FEWEST_BLOCKS = 4
_LOCATED_ROWS = _BLOCK_ROWS + _MOST_ROWS_AHEAD
_STREAMING_BYTES = 8 << 20  # A larger batch would only push the table out of the CPU's caches.
_ASSIGNED_ROWS = 1024
_NEIGHBOR_BITS = 6  # Up to 64 narrow rows share a cache line, so one thread writes them all.


@inlined
def rows_ahead(row_bytes: int) -> int:
    """How many rows ahead of the one being copied to prefetch."""
    return min(_PREFETCH_BYTES // row_bytes + 1, _MOST_ROWS_AHEAD)


@inlined
def locate(entries: Int64Pointer, num_segments: int, row: int, row_bytes: int) -> Any:
    """The row's address, or 0 in an absent segment. The search has no branch to mispredict."""
    segment, span = 0, num_segments
    while span > 1:
        half = span >> 1
        segment += half & opaque((entries[segment + half] - 1 - row) >> 63)
        span -= half
    base = entries[num_segments + segment]
    return (base + (row - entries[segment]) * row_bytes) * (base != 0)


@TeamKernel
def move_rows(
    team: Team,
    entries: Int64Pointer,
    num_segments: int,
    row_bytes: int,
    rows: Int64Pointer,
    count: int,
    batch_at: int,
    positions: Int64Pointer,
    into_table: bool,
) -> None:
    """Copies rows to or from the batch. `positions` may be null.

    The batch is divided into a part for each thread. A thread starts on the part that torch would
    give it, whose memory may be in its core's cache, and then helps with the other parts.
    """
    has_positions = pointer_address(positions) != 0
    streaming = (
        count * row_bytes >= _STREAMING_BYTES
        and row_bytes >= LINE
        and (into_table | batch_at % 16 | row_bytes % (LINE if has_positions else 16)) == 0
    )
    own_part, parts, ahead = thread_number(team), thread_count(team), rows_ahead(row_bytes)
    block = min(_BLOCK_BYTES // row_bytes + 1, _BLOCK_ROWS)
    if parts > 1:
        block = min(block, count // _FEWEST_BLOCKS + 1)
    in_table = stack_int64(_LOCATED_ROWS)

    parts_done = 0
    while parts_done < parts:
        part = (own_part + parts_done) % parts
        first = part * count // parts + claim_next(team, block, part)
        size = min(block, (part + 1) * count // parts - first)
        if size <= 0:
            parts_done += 1
            continue
        located = min(size + ahead, count - first)
        for i in range(located):
            in_table[i] = locate(entries, num_segments, rows[first + i], row_bytes)
        for i in range(located, size + ahead):
            in_table[i] = 0
        for i in range(min(size, ahead)):  # Another thread may have had the block before.
            prefetch(in_table[i] or batch_at)
        for i in range(size):
            here = in_table[i]
            if here == 0:
                continue
            upcoming = in_table[i + ahead] or here
            position = positions[first + i] if has_positions else first + i
            in_batch = batch_at + position * row_bytes
            if streaming:
                stream_row(in_batch, here, row_bytes, upcoming)
            elif into_table:
                copy_row(here, in_batch, row_bytes, upcoming)
            else:
                copy_row(in_batch, here, row_bytes, upcoming)
    fence()


@TeamKernel
def assign_rows(
    team: Team,
    entries: Int64Pointer,
    num_segments: int,
    row_bytes: int,
    rows: Int64Pointer,
    count: int,
    values_at: int,
) -> None:
    """Rows are hashed to threads, so that one thread writes all repeats of a row, in order."""
    parts, ahead = thread_count(team), rows_ahead(row_bytes)
    positions, in_table = stack_int64(_ASSIGNED_ROWS), stack_int64(_ASSIGNED_ROWS)
    part = claim_next(team, 1)
    while part < parts:
        position = 0
        while position < count:
            size = 0
            while position < count and size < _ASSIGNED_ROWS:
                positions[size] = position
                hashed = uint64(rows[position] >> _NEIGHBOR_BITS) * GOLDEN_RATIO
                size += scale(hashed, parts) == part
                position += 1
            for i in range(size):
                in_table[i] = locate(entries, num_segments, rows[positions[i]], row_bytes)
            for i in range(min(size, ahead)):
                prefetch(in_table[i] or values_at)
            for i in range(size):
                if in_table[i]:
                    upcoming = in_table[min(i + ahead, size - 1)] or in_table[i]
                    copy_row(in_table[i], values_at + positions[i] * row_bytes, row_bytes, upcoming)
        part = claim_next(team, 1)


@kernel
def overlaps(
    entries_at: int,
    num_segments: int,
    row_bytes: int,
    num_rows: int,
    rows: NDArray[np.int64],
    values_at: int,
) -> bool:
    """Whether `rows` or their values share memory with a segment."""
    entries, rows_at, stop = int64_pointer(entries_at), address_of(rows, 0), num_rows
    rows_end, values_end = address_of(rows, len(rows)), values_at + len(rows) * row_bytes
    for segment in range(num_segments - 1, -1, -1):
        low = entries[num_segments + segment]
        high, stop = low + (stop - entries[segment]) * row_bytes, entries[segment]
        if (low < rows_end and rows_at < high) or (low < values_end and values_at < high):
            return True
    return False


@kernel
def sort_into_buckets(
    rows: Integers, shift: int, starts: Integers, ordered: Integers, positions: Integers
) -> None:
    """A counting sort by `row >> shift`. `starts` has a zero for each bucket, and one more."""
    for row in rows:
        starts[uint64((row >> shift) + 1)] += 1
    for bucket in range(1, len(starts)):
        starts[bucket] += starts[bucket - 1]
    for i in range(len(rows)):
        own = uint64(rows[i] >> shift)
        place = uint64(starts[own])
        ordered[place], positions[place] = rows[i], i
        starts[own] += 1
