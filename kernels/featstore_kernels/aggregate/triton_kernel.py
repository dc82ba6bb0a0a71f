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
    own,
    sums,
    STORED: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    WIDTH: tl.constexpr,
    SEARCH_STEPS: tl.constexpr,
    HAS_OWN: tl.constexpr,
    HAS_EDGES: tl.constexpr,
    MEAN: tl.constexpr,
    TILE_EDGES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    """Each program owns a tile of the outputs and sums it in registers, so it needs no atomics."""
    tiles_across: tl.constexpr = (WIDTH + TILE_COLUMNS - 1) // TILE_COLUMNS
    program = tl.program_id(0).to(tl.int64)
    index = program // tiles_across * TILE_ROWS + tl.arange(0, TILE_ROWS)
    column = (program % tiles_across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    wanted = index < count
    place, mask = index[:, None] * WIDTH + column, wanted[:, None] & (column < WIDTH)

    if HAS_OWN:
        own_row = tl.load(rows + index, mask=wanted, other=0)
        own_address = _address(entries, num_segments, own_row, wanted, ROW_BYTES, SEARCH_STEPS)
        _store(
            own + place, _widened(own_address, column, STORED, ALIGNMENT, ROW_BYTES, WIDTH), mask
        )
    if HAS_EDGES:
        start = tl.load(indptr + index, mask=wanted, other=0)
        degree = tl.load(indptr + index + 1, mask=wanted, other=0) - start
        # From here on the shape is [TILE_EDGES, TILE_ROWS]. An edge exists where `left > 0`.
        edge = indices + start[None, :] + tl.arange(0, TILE_EDGES)[:, None]
        left = degree[None, :] - tl.arange(0, TILE_EDGES)[:, None]
        # An edge leads to its source, that to a row, that to an address, and that to the values.
        # Each pass takes all four steps, for different edges, so that none waits for another.
        source = tl.load(edge, mask=left > 0, other=0)
        row = tl.load(rows + source, mask=left > 0, other=0)
        source = tl.load(edge + TILE_EDGES, mask=left > TILE_EDGES, other=0)
        address = _address(entries, num_segments, row, left > 0, ROW_BYTES, SEARCH_STEPS)
        row = tl.load(rows + source, mask=left > TILE_EDGES, other=0)
        source = tl.load(edge + 2 * TILE_EDGES, mask=left > 2 * TILE_EDGES, other=0)
        total = tl.zeros(
            [TILE_ROWS, TILE_COLUMNS],
            tl.float64 if sums.dtype.element_ty == tl.float64 else tl.float32,
        )
        most = tl.max(degree, axis=0)
        while most > 0:
            values = _widened(address, column, STORED, ALIGNMENT, ROW_BYTES, WIDTH)
            edge, left, most = edge + TILE_EDGES, left - TILE_EDGES, most - TILE_EDGES
            address = _address(entries, num_segments, row, left > 0, ROW_BYTES, SEARCH_STEPS)
            row = tl.load(rows + source, mask=left > TILE_EDGES, other=0)
            source = tl.load(edge + 2 * TILE_EDGES, mask=left > 2 * TILE_EDGES, other=0)
            total += tl.sum(values, axis=0)
        if MEAN:
            total = total / tl.maximum(degree, 1).to(total.dtype)[:, None]
        _store(sums + place, total, mask)


@triton.jit  # type: ignore[untyped-decorator]
def _address(  # type: ignore[no-untyped-def]
    entries, num_segments, row, wanted, ROW_BYTES: tl.constexpr, SEARCH_STEPS: tl.constexpr
):
    """Each wanted row's address, and 0 for the others. Threads then need not exchange a mask."""
    address, _ = locate(entries, num_segments, row, ROW_BYTES, SEARCH_STEPS)
    return tl.where(wanted, address, 0)


@triton.jit  # type: ignore[untyped-decorator]
def _widened(  # type: ignore[no-untyped-def]
    address,
    column,
    STORED: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """The columns of the rows at `address`, in one more dimension. Address 0 gives zeros."""
    address = tl.expand_dims(address, -1)
    wanted = address != 0
    # Triton 3.0 makes no pointer type from a constexpr, so the type comes from a value.
    pointers = address.to(tl.pointer_type(tl.full([1], 0, STORED).dtype))
    pointers = tl.multiple_of(pointers, [ALIGNMENT] * len(address.shape)) + column
    values = tl.load(pointers, mask=wanted & (column < WIDTH), other=0)
    if values.dtype == tl.int16:
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    if values.dtype == tl.float16:
        values = values.to(tl.float32)
    if values.dtype == tl.int8:
        scales = (address + (ROW_BYTES - 4)).to(tl.pointer_type(tl.float32))
        values = values.to(tl.float32) * tl.load(scales, mask=wanted, other=0)
    return values


@triton.jit
def _store(pointers, values, mask):  # type: ignore[no-untyped-def]
    """Rounds to the nearest. For bfloat16 it works on the bits, as the interpreter truncates."""
    if pointers.dtype.element_ty == tl.int16:
        bits = values.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        values = tl.where(values == values, rounded, 0x7FC0).to(tl.int16)
    tl.store(pointers, values, mask=mask)
