"""Moves rows between a batch and a table that is spread over any number of buffers."""

from __future__ import annotations

from torch import Tensor

from featstore_kernels.gather import numba_kernel
from featstore_kernels.gather.numba_kernel import assign, can_assign
from featstore_kernels.gather.segments import Backend, SegmentTable

__all__ = ["Backend", "SegmentTable", "assign", "can_assign", "gather", "scatter"]


def gather(table: SegmentTable, rows: Tensor, out: Tensor, positions: Tensor | None = None) -> None:
    """`out[positions[i]] = table[rows[i]]`, skipping rows of absent segments.

    Args:
        rows: int64 `[n]`, contiguous, each in `range(table.num_rows)`.
        out: contiguous `[m, ...]` with `table.row_bytes` bytes a row, of any dtype.
        positions: int64 `[n]`, contiguous and distinct, each in `range(m)`. By default `range(n)`.
    """
    _move(table, rows, out, positions, into_table=False)


def scatter(
    table: SegmentTable, rows: Tensor, values: Tensor, positions: Tensor | None = None
) -> None:
    """`table[rows[i]] = values[positions[i]]`. As `gather`, but it is `rows` that are distinct."""
    _move(table, rows, values, positions, into_table=True)


def _move(
    table: SegmentTable, rows: Tensor, batch: Tensor, positions: Tensor | None, into_table: bool
) -> None:
    if not (rows.numel() and table.row_bytes):
        return
    if table.backend == "numba":
        numba_kernel.launch(table, rows, batch, positions, into_table)
    else:
        from featstore_kernels.gather import triton_kernel  # Triton is optional, and slow to load.

        triton_kernel.launch(table, rows, batch, positions, into_table)
