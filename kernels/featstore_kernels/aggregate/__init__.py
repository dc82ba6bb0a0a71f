"""Reads a table's rows as numbers, and converts or sums them on their way out of it."""

from __future__ import annotations

import torch
from torch import Tensor

from featstore_kernels.aggregate import numba_kernel
from featstore_kernels.gather import SegmentTable, gather

_SINGLE = torch.float32, torch.float16, torch.bfloat16
OUTPUTS = {**dict.fromkeys(_SINGLE, _SINGLE), torch.float64: (torch.float64,)}
"""For each dtype of a table's values, those that the output may have. Sums are in the first."""
SCALED = torch.uint8
"""Stands for rows of int8 that are padded to a multiple of 4 bytes, and end in a float32 scale."""
_EDGES_PER_PASS = 4


def aggregate(
    table: SegmentTable,
    dtype: torch.dtype,
    rows: Tensor,
    out: Tensor,
    indptr: Tensor | None = None,
    indices: Tensor | None = None,
    mean: bool = False,
    own: Tensor | None = None,
) -> None:
    """`out[v]` is the sum or mean of `table[rows[indices[indptr[v] : indptr[v + 1]]]]`.

    Without `indptr` and `indices` it only converts: `out[v] = table[rows[v]]`. Sums run in a fixed
    order, so results are repeatable. The mean of no rows is zero. All tensors are contiguous.

    Args:
        dtype: what the table holds, or `SCALED`. On a GPU its floats are aligned.
        rows: int64 `[n]`, each in a segment that is present.
        out: `m` rows of any shape, in one of the `OUTPUTS`, rounded as by `Tensor.to`.
        indptr: int64 `[m + 1]`, never decreasing, each in `range(e + 1)`.
        indices: int64 `[e]`, each in `range(n)`.
        own: with edges, a tensor like `out` that is given `table[rows[:m]]` in the same launch.
    """
    if not out.numel():
        return
    count = rows.numel() if indptr is None else indptr.numel() - 1
    width = out.numel() // count
    if table.backend == "numba":
        if own is not None and own.dtype is dtype:
            gather(table, rows[:count], own)
        elif own is not None:
            aggregate(table, dtype, rows[:count], own)
        numba_kernel.add_rows(
            int((count if indices is None else indices.numel()) / table.rows_per_thread),
            *table.layout,
            rows.data_ptr(),
            0 if indptr is None else indptr.data_ptr(),
            0 if indices is None else indices.data_ptr(),
            count,
            out.data_ptr(),
            width,
            numba_kernel.FORMAT_CODES[dtype],
            numba_kernel.FORMAT_CODES[out.dtype],
            mean,
        )
        return

    from featstore_kernels.aggregate import triton_kernel  # Triton is optional.
    from featstore_kernels.triton_common import tiles_for_sums

    outputs = out if own is None else own, out
    grid, tiles = tiles_for_sums(count, width)
    triton_kernel.add_rows[grid](
        table.entries,
        table.num_segments,
        rows,
        rows if indptr is None else indptr,
        rows if indices is None else indices,
        count,
        *(t.view(torch.int16) if t.dtype is torch.bfloat16 else t for t in outputs),
        STORED=triton_kernel.STORED_TYPES[dtype],
        ALIGNMENT=table.alignment,
        ROW_BYTES=table.row_bytes,
        WIDTH=width,
        SEARCH_STEPS=table.search_steps,
        HAS_OWN=indptr is None or own is not None,
        HAS_EDGES=indptr is not None,
        MEAN=mean,
        TILE_EDGES=_EDGES_PER_PASS,
        **tiles,
    )
