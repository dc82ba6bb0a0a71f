"""Gather and scatter on the CPU."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from featstore_kernels.copying import LINE, copy_row, stream_row
from featstore_kernels.gather.in_order import assign_lanes, move_alone
from featstore_kernels.gather.locating import MOST_ROWS_AHEAD, locate, rows_ahead, threads_for
from featstore_kernels.gather.segments import SegmentTable
from featstore_kernels.intrinsics import (
    address,
    address_of,
    fence,
    fetch_add,
    int64_pointer,
    kernel,
    prefetch,
    stack_int64,
)
from featstore_kernels.openmp import TeamKernel, team_size, thread_number, thread_numberer

_BLOCK_ROWS = 512
_FEWEST_BLOCKS = 4
_LOCATED_ROWS = _BLOCK_ROWS + MOST_ROWS_AHEAD
_BLOCK_BYTES = 128 << 10
_STREAMING_BYTES = 8 << 20  # A larger batch would only push the table out of the CPU's caches.


def launch(
    table: SegmentTable, rows: Tensor, batch: Tensor, positions: Tensor | None, into_table: bool
) -> None:
    count, row_bytes, batch_at = rows.numel(), table.row_bytes, batch.data_ptr()
    job = *table.layout, rows.data_ptr(), count, batch_at
    threads = threads_for(count, row_bytes)
    if threads <= 1 and positions is None:
        move_alone(*job, into_table)
        return
    streaming = (
        count * row_bytes >= _STREAMING_BYTES
        and not (into_table or batch_at % 16 or row_bytes % 16)
        and (row_bytes >= LINE and (positions is None or row_bytes % LINE == 0))
    )
    positions_at = 0 if positions is None else positions.data_ptr()
    lanes = min(threads, team_size()) or 1
    team = thread_numberer(), lanes, *[0] * lanes
    _move_rows(threads, *job, positions_at, into_table, streaming, *team)


def can_assign(table: SegmentTable, rows: NDArray[np.int64], values: Tensor) -> bool:
    """Do the rows and the values have memory of their own, which writing the table leaves alone?"""
    values_at = values.data_ptr()
    # Wrapper subclasses and autograd's lazy zeros have none, so they count from address 0.
    has_memory = values_at != values.storage_offset() * values.itemsize
    return has_memory and not _overlaps(*table.layout, rows, values_at)


def assign(table: SegmentTable, rows: NDArray[np.int64], values: Tensor) -> None:
    """`scatter` on the CPU for rows that may repeat, of which the last wins. See `can_assign`."""
    job = *table.layout, address(rows), len(rows), values.data_ptr()
    if (threads := threads_for(len(rows), table.row_bytes)) > 1:
        assign_lanes(threads, 0, *job, min(threads, team_size()))
    else:
        move_alone(*job, True)


@kernel
def _overlaps(
    entries_at: int,
    num_segments: int,
    row_bytes: int,
    num_rows: int,
    rows: NDArray[np.int64],
    values_at: int,
) -> bool:
    entries, rows_at, stop = int64_pointer(entries_at), address_of(rows, 0), num_rows
    rows_end, values_end = address_of(rows, len(rows)), values_at + len(rows) * row_bytes
    for segment in range(num_segments - 1, -1, -1):
        low = entries[num_segments + segment]
        high, stop = low + (stop - entries[segment]) * row_bytes, entries[segment]
        if (low < rows_end and rows_at < high) or (low < values_end and values_at < high):
            return True
    return False


@TeamKernel
def _move_rows(arguments_at: int) -> None:
    """Each thread starts on the lane that torch would give it, whose lines its core may have."""
    arguments = int64_pointer(arguments_at)
    entries, num_segments, row_bytes = int64_pointer(arguments[0]), arguments[1], arguments[2]
    rows, count, batch_at = int64_pointer(arguments[4]), arguments[5], arguments[6]
    positions, has_positions = int64_pointer(arguments[7]), arguments[7] != 0
    into_table, streaming = arguments[8] != 0, arguments[9] != 0
    home, lanes = thread_number(arguments[10]), arguments[11]
    claimed_at = arguments_at + 12 * 8  # For each lane, the rows that have been claimed.
    ahead = rows_ahead(row_bytes)
    block = min(_BLOCK_BYTES // row_bytes + 1, _BLOCK_ROWS, count // _FEWEST_BLOCKS + 1)
    in_table = stack_int64(_LOCATED_ROWS)

    turn = 0
    while turn < lanes:
        lane = (home + turn) % lanes
        first = lane * count // lanes + fetch_add(claimed_at + 8 * lane, block)
        size = min(block, (lane + 1) * count // lanes - first)
        if size <= 0:
            turn += 1
            continue
        for i in range(size + ahead):
            row = rows[min(first + i, count - 1)]
            in_table[i] = locate(entries, num_segments, row, row_bytes)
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
