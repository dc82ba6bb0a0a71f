"""Moves rows in the order given, on the CPU: for repeated rows, and for too few to share out."""

from __future__ import annotations

from numpy import uint64

from featstore_kernels.bounds import all_below
from featstore_kernels.copying import copy_row
from featstore_kernels.gather.locating import locate, rows_ahead
from featstore_kernels.intrinsics import (
    fetch_add,
    inlined,
    int64_pointer,
    kernel,
    prefetch,
    scale,
    stack_int64,
)
from featstore_kernels.openmp import TeamKernel
from featstore_kernels.random import GOLDEN_RATIO

_BLOCK_ROWS = 1024
_STRIPE_BITS = 6  # So many narrow rows share a cache line, and so a lane.


@kernel
def move_alone(
    entries_at: int,
    num_segments: int,
    row_bytes: int,
    num_rows: int,
    rows_at: int,
    count: int,
    batch_at: int,
    into_table: bool,
) -> bool:
    """Returns False for a row outside the table, as a call to check would cost more than this."""
    if not all_below(int64_pointer(rows_at), count, num_rows):
        return False
    _move_lane(entries_at, num_segments, row_bytes, rows_at, count, batch_at, into_table, 0, 1)
    return True


@TeamKernel
def assign_lanes(arguments_at: int) -> None:
    given = int64_pointer(arguments_at)  # The first counts the lanes that have been claimed.
    lanes = given[8]
    while True:
        lane = fetch_add(arguments_at, 1)
        if lane >= lanes:
            break
        _move_lane(given[1], given[2], given[3], given[5], given[6], given[7], True, lane, lanes)


@inlined
def _move_lane(
    entries_at: int,
    num_segments: int,
    row_bytes: int,
    rows_at: int,
    count: int,
    batch_at: int,
    into_table: bool,
    lane: int,
    lanes: int,
) -> None:
    """Moves the rows that hash to `lane`. One thread thus sees all the repeats of a row."""
    entries, rows, ahead = int64_pointer(entries_at), int64_pointer(rows_at), rows_ahead(row_bytes)
    positions, in_table = stack_int64(_BLOCK_ROWS), stack_int64(_BLOCK_ROWS)
    position = 0
    while position < count:
        size = 0
        while position < count and size < _BLOCK_ROWS:
            positions[size] = position
            size += scale(uint64(rows[position] >> _STRIPE_BITS) * GOLDEN_RATIO, lanes) == lane
            position += 1
        for i in range(size):
            in_table[i] = locate(entries, num_segments, rows[positions[i]], row_bytes)
        for i in range(min(size, ahead)):
            prefetch(in_table[i] or batch_at)
        for i in range(size):
            here, in_batch = in_table[i], batch_at + positions[i] * row_bytes
            if here:
                target, source = (here, in_batch) if into_table else (in_batch, here)
                copy_row(target, source, row_bytes, in_table[min(i + ahead, size - 1)] or here)
