"""Widening and aggregation on the CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from featstore_kernels.aggregate.lanes import FORMAT_CODES, LANES, add_lanes, add_one
from featstore_kernels.gather import SegmentTable
from featstore_kernels.gather.numba_kernel import locate, rows_ahead, threads_for
from featstore_kernels.intrinsics import fetch_add, int64_pointer, prefetch, zero_bytes
from featstore_kernels.openmp import TeamKernel

_BLOCK_BYTES = 128 << 10


def launch(
    table: SegmentTable,
    dtype: torch.dtype,
    rows: Tensor,
    out: Tensor,
    indptr: Tensor | None,
    indices: Tensor | None,
    mean: bool,
) -> None:
    _add_rows(
        threads_for(len(out if indices is None else indices), table.row_bytes),
        0,
        table.entries.data_ptr(),
        table.num_segments,
        rows.data_ptr(),
        0 if indptr is None else indptr.data_ptr(),
        0 if indices is None else indices.data_ptr(),
        len(out),
        out.data_ptr(),
        table.row_bytes // dtype.itemsize,
        dtype.itemsize,
        out.element_size(),
        FORMAT_CODES[dtype],
        mean,
    )


@TeamKernel
def _add_rows(arguments_at: int) -> None:
    arguments = int64_pointer(arguments_at)  # The first counts the outputs that have been claimed.
    entries, num_segments = int64_pointer(arguments[1]), arguments[2]
    rows, has_edges = int64_pointer(arguments[3]), arguments[4] != 0
    indptr, indices = int64_pointer(arguments[4]), int64_pointer(arguments[5])
    count, out_at, width = arguments[6], arguments[7], arguments[8]
    stored, wide, code, mean = arguments[9], arguments[10], arguments[11], arguments[12] != 0
    row_bytes, in_lanes = width * stored, width - width % LANES
    ahead, block = rows_ahead(row_bytes), _BLOCK_BYTES // (width * wide) + 1
    last_edge = (indptr[count] if has_edges else count) - 1

    while True:
        first = fetch_add(arguments_at, block)
        if first >= count:
            break
        for v in range(first, min(first + block, count)):
            start, stop = (indptr[v], indptr[v + 1]) if has_edges else (v, v + 1)
            target = out_at + v * width * wide
            if start == stop:
                zero_bytes(target, width * wide)
            for edge in range(start, stop):
                later = min(edge + ahead, last_edge)
                row = rows[indices[edge] if has_edges else edge]
                upcoming_row = rows[indices[later] if has_edges else later]
                source = locate(entries, num_segments, row, row_bytes)
                upcoming = locate(entries, num_segments, upcoming_row, row_bytes)
                scale = 1 / (stop - start) if mean and edge == stop - 1 else 1.0
                for i in range(0, in_lanes, LANES):
                    prefetch(upcoming + i * stored)
                    add_lanes(target + i * wide, source + i * stored, code, edge == start, scale)
                prefetch(upcoming + min(in_lanes, width - 1) * stored)
                prefetch(upcoming + row_bytes - 1)
                for i in range(in_lanes, width):
                    add_one(target + i * wide, source + i * stored, code, edge == start, scale)
