"""Conversion and aggregation on a GPU."""

import torch
import triton
import triton.language as tl

from featstore_kernels.gather.triton_kernel import locate
from featstore_kernels.triton_common import gpu_kernel

STORED_TYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.int16,  # The high half of a float32.
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.uint8: tl.int8,  # With a scale at the end of each row.
}


@gpu_kernel(do_not_specialize=["num_segments", "rows", "indptr", "indices", "count"])
def add_rows(  # type: ignore[no-untyped-def]
    entries,
    num_segments,
    rows,
    indptr,
    indices,
    count,
    out,
    STORED: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    WIDTH: tl.constexpr,
    SEARCH_STEPS: tl.constexpr,
    HAS_EDGES: tl.constexpr,
    MEAN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    """Each program owns a tile of the output and sums it in registers, so it needs no atomics."""
    tiles_across: tl.constexpr = (WIDTH + TILE_COLUMNS - 1) // TILE_COLUMNS
    program = tl.program_id(0).to(tl.int64)
    index = program // tiles_across * TILE_ROWS + tl.arange(0, TILE_ROWS)
    column = (program % tiles_across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    wanted = index < count

    if HAS_EDGES:
        edge = tl.load(indptr + index, mask=wanted, other=0)
        stop = tl.load(indptr + index + 1, mask=wanted, other=0)
        degree = stop - edge
        total = tl.zeros(
            [TILE_ROWS, TILE_COLUMNS],
            tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32,
        )
        left = tl.max(degree, axis=0)
        while left > 0:
            more = edge < stop
            row = tl.load(rows + tl.load(indices + edge, mask=more, other=0), mask=more, other=0)
            address, _ = locate(entries, num_segments, row, ROW_BYTES, SEARCH_STEPS)
            total += _widened(address, more, column, STORED, ALIGNMENT, ROW_BYTES, WIDTH)
            edge, left = edge + 1, left - 1
        if MEAN:
            total = total / tl.maximum(degree, 1).to(total.dtype)[:, None]
    else:
        row = tl.load(rows + index, mask=wanted, other=0)
        address, _ = locate(entries, num_segments, row, ROW_BYTES, SEARCH_STEPS)
        total = _widened(address, wanted, column, STORED, ALIGNMENT, ROW_BYTES, WIDTH)
    if out.dtype.element_ty == tl.int16:
        total = _to_bfloat16(total)
    tl.store(out + index[:, None] * WIDTH + column, total, mask=wanted[:, None] & (column < WIDTH))


@triton.jit  # type: ignore[untyped-decorator]
def _widened(  # type: ignore[no-untyped-def]
    address,
    wanted,
    column,
    STORED: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """The columns of the rows at `address`, and zeros where a row is not wanted."""
    # Triton 3.0 makes no pointer type from a constexpr, so the type comes from a value.
    pointers = address.to(tl.pointer_type(tl.full([1], 0, STORED).dtype))
    pointers = tl.multiple_of(pointers, ALIGNMENT)[:, None] + column
    values = tl.load(pointers, mask=wanted[:, None] & (column < WIDTH), other=0)
    if values.dtype == tl.int16:
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    if values.dtype == tl.float16:
        values = values.to(tl.float32)
    if values.dtype == tl.int8:
        scales = (address + (ROW_BYTES - 4)).to(tl.pointer_type(tl.float32))
        values = values.to(tl.float32) * tl.load(scales, mask=wanted, other=0)[:, None]
    return values


@triton.jit  # type: ignore[untyped-decorator]
def _to_bfloat16(values):  # type: ignore[no-untyped-def]
    """Rounds to the nearest and then to even, on the bits, as Triton's interpreter truncates."""
    bits = values.to(tl.int32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return tl.where(values == values, rounded, 0x7FC0).to(tl.int16)
