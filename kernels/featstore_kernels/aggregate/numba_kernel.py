"""Widening and aggregation on the CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from featstore_kernels.aggregate.lanes import FORMAT_CODES, sum_rows
from featstore_kernels.gather import SegmentTable
from featstore_kernels.gather.locating import locate, rows_ahead, threads_for
from featstore_kernels.intrinsics import fetch_add, int64_pointer, stack_int64, zero_bytes
from featstore_kernels.openmp import TeamKernel

_BLOCK_BYTES = 256 << 10
_LOCATED_ROWS = 512


def launch(
    table: SegmentTable,
    dtype: torch.dtype,
    rows: Tensor,
    out: Tensor,
    indptr: Tensor | None,
    indices: Tensor | None,
    mean: bool,
) -> None:
    width = table.row_bytes // dtype.itemsize
    count = out.numel() // width
    _add_rows(
        threads_for(count if indices is None else indices.numel(), table.row_bytes),
        0,
        *table.layout,
        rows.data_ptr(),
        0 if indptr is None else indptr.data_ptr(),
        0 if indices is None else indices.data_ptr(),
        count,
        out.data_ptr(),
        out.nbytes // count,
        width,
        FORMAT_CODES[dtype],
        mean,
    )


@TeamKernel
def _add_rows(arguments_at: int) -> None:
    arguments = int64_pointer(arguments_at)  # The first counts the outputs that have been claimed.
    entries, num_segments, row_bytes = int64_pointer(arguments[1]), arguments[2], arguments[3]
    rows, has_edges = int64_pointer(arguments[5]), arguments[6] != 0
    indptr, indices = int64_pointer(arguments[6]), int64_pointer(arguments[7])
    count, out_at, out_bytes = arguments[8], arguments[9], arguments[10]
    width, code, mean = arguments[11], arguments[12], arguments[13] != 0
    ahead, block = rows_ahead(row_bytes), _BLOCK_BYTES // out_bytes + 1
    last_edge = (indptr[count] if has_edges else count) - 1
    sources = stack_int64(_LOCATED_ROWS)  # The addresses for the edges in `range(low, high)`.

    while True:
        first = fetch_add(arguments_at, block)
        if first >= count:
            break
        end = min(first + block, count)
        low = high = 0
        for v in range(first, end):
            start, stop = (indptr[v], indptr[v + 1]) if has_edges else (v, v + 1)
            target, edge = out_at + v * out_bytes, start
            if start == stop:
                zero_bytes(target, out_bytes)
            while edge < stop:
                if edge >= high:
                    low = edge
                    high = min(low + _LOCATED_ROWS - ahead, indptr[end] if has_edges else end)
                    for i in range(high - low + ahead):
                        at = min(low + i, last_edge)
                        row = rows[indices[at] if has_edges else at]
                        sources[i] = locate(entries, num_segments, row, row_bytes)
                until = min(stop, high)
                scale = 1 / (stop - start) if mean and until == stop else 1.0
                sum_rows(
                    target,
                    sources,
                    edge - low,
                    until - low,
                    ahead,
                    width,
                    code,
                    edge == start,
                    scale,
                )
                edge = until
