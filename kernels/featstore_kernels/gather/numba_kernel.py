"""Gather and scatter on the CPU."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from featstore_kernels.copying import LINE, copy_row, stream_row
from featstore_kernels.gather.segments import SegmentTable
from featstore_kernels.intrinsics import (
    fence,
    fetch_add,
    inlined,
    int64_pointer,
    opaque,
    prefetch,
    stack_int64,
)
from featstore_kernels.openmp import TeamKernel

_PREFETCH_BYTES = 8192
_MOST_ROWS_AHEAD = 48
_BLOCK_ROWS = 512
_FEWEST_BLOCKS = 4
_LOCATED_ROWS = _BLOCK_ROWS + _MOST_ROWS_AHEAD
_BLOCK_BYTES = 128 << 10
_BYTES_PER_THREAD = 24 << 10
_STREAMING_BYTES = 8 << 20  # A larger batch would only push the table out of the CPU's caches.


def launch(
    table: SegmentTable, rows: Tensor, batch: Tensor, positions: Tensor | None, into_table: bool
) -> None:
    count, row_bytes, address = rows.numel(), table.row_bytes, batch.data_ptr()
    streaming = (
        count * row_bytes >= _STREAMING_BYTES
        and not (into_table or address % 16 or row_bytes % 16)
        and (row_bytes >= LINE and (positions is None or row_bytes % LINE == 0))
    )
    _move_rows(
        threads_for(count, row_bytes),
        0,
        table.entries.data_ptr(),
        table.num_segments,
        rows.data_ptr(),
        0 if positions is None else positions.data_ptr(),
        count,
        address,
        row_bytes,
        into_table,
        streaming,
    )


def threads_for(count: int, row_bytes: int) -> int:
    """The most threads that reading so many rows keeps busy."""
    return count * max(row_bytes, LINE) // _BYTES_PER_THREAD


@TeamKernel
def _move_rows(arguments_at: int) -> None:
    arguments = int64_pointer(arguments_at)  # The first counts the rows that have been claimed.
    entries, num_segments = int64_pointer(arguments[1]), arguments[2]
    rows, positions, count = int64_pointer(arguments[3]), int64_pointer(arguments[4]), arguments[5]
    has_positions, batch_at, row_bytes = arguments[4] != 0, arguments[6], arguments[7]
    into_table, streaming = arguments[8] != 0, arguments[9] != 0
    ahead = rows_ahead(row_bytes)
    block = min(_BLOCK_BYTES // row_bytes + 1, _BLOCK_ROWS, count // _FEWEST_BLOCKS + 1)
    in_table = stack_int64(_LOCATED_ROWS)

    while True:
        first = fetch_add(arguments_at, block)
        if first >= count:
            break
        size = min(block, count - first)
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


@inlined
def rows_ahead(row_bytes: int) -> int:
    """How far ahead to prefetch."""
    return min(_PREFETCH_BYTES // row_bytes + 1, _MOST_ROWS_AHEAD)


@inlined
def locate(entries: Any, num_segments: int, row: int, row_bytes: int) -> Any:
    """The row's address, or 0 in an absent segment. The search has no branch to mispredict."""
    segment, span = 0, num_segments
    while span > 1:
        half = span >> 1
        segment += half & opaque((entries[segment + half] - 1 - row) >> 63)
        span -= half
    base = entries[num_segments + segment]
    return (base + (row - entries[segment]) * row_bytes) * (base != 0)
