"""Widening and aggregation on the CPU, with the vector instructions that they are made of."""

from __future__ import annotations

from typing import Any

import torch
from llvmlite import ir
from numba import int64, types, void
from numba.core import cgutils

from featstore_kernels.copying import LINE
from featstore_kernels.gather.numba_kernel import locate, rows_ahead
from featstore_kernels.intrinsics import (
    emit_prefetch,
    intrinsic,
    pointer_address,
    pointer_to,
    stack_int64,
    zero_bytes,
)
from featstore_kernels.threads import Int64Pointer, Team, TeamKernel, claim_next
from featstore_kernels.vectors import emit_repeated

_BLOCK_BYTES = 256 << 10
_LOCATED_ROWS = 512
_LANES = (64, 16, 4, 1)  # A row is cut into vectors of these lengths, the longest first.
_SHORT, _INT, _LONG = (ir.IntType(bits) for bits in (16, 32, 64))
_FLOAT, _DOUBLE = ir.FloatType(), ir.DoubleType()
_BYTES = {_SHORT: 2, _FLOAT: 4, _DOUBLE: 8}


@TeamKernel
def add_rows(
    team: Team,
    entries: Int64Pointer,
    num_segments: int,
    row_bytes: int,
    rows: Int64Pointer,
    indptr: Int64Pointer,
    indices: Int64Pointer,
    count: int,
    out_at: int,
    out_bytes: int,
    width: int,
    code: int,
    mean: bool,
) -> None:
    """Fills `count` rows of `out_bytes` each. To widen only, `indptr` and `indices` are null."""
    has_edges = pointer_address(indptr) != 0
    ahead, block = rows_ahead(row_bytes), _BLOCK_BYTES // out_bytes + 1
    last_edge = (indptr[count] if has_edges else count) - 1
    sources = stack_int64(_LOCATED_ROWS)  # The addresses for the edges in `range(low, high)`.

    while True:
        first = claim_next(team, block)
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
                scale = 1 / (stop - start) if mean != 0 and until == stop else 1.0
                fresh = edge == start
                sum_rows(target, sources, edge - low, until - low, ahead, width, code, fresh, scale)
                edge = until


def _like(vector: Any, element: Any) -> Any:
    return ir.VectorType(element, vector.type.count)


def _unchanged(builder: Any, values: Any) -> Any:
    return values


def _from_bfloat16(builder: Any, bits: Any) -> Any:
    ints = _like(bits, _INT)
    return builder.bitcast(builder.shl(builder.zext(bits, ints), ints(16)), _like(bits, _FLOAT))


def _from_float16(builder: Any, bits: Any) -> Any:
    """Works on the bits, as without F16C LLVM's conversion calls a function that Numba lacks."""
    ints, floats = _like(bits, _INT), _like(bits, _FLOAT)
    bits = builder.zext(bits, ints)
    size = builder.and_(bits, ints(0x7FFF))
    is_finite, is_subnormal = (builder.icmp_signed("<", size, ints(n)) for n in (0x7C00, 0x400))
    bias = builder.select(is_finite, ints((127 - 15) << 23), ints((255 - 31) << 23))
    normal = builder.add(builder.shl(size, ints(13)), bias)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(size, floats), floats(2.0**-24)), ints)
    sign = builder.shl(builder.xor(bits, size), ints(16))
    wide = builder.or_(sign, builder.select(is_subnormal, subnormal, normal))
    return builder.bitcast(wide, floats)


_FORMATS = {
    torch.float32: (_FLOAT, _unchanged),
    torch.float16: (_SHORT, _from_float16),
    torch.bfloat16: (_SHORT, _from_bfloat16),
    torch.float64: (_DOUBLE, _unchanged),
}
FORMAT_CODES = {dtype: code for code, dtype in enumerate(_FORMATS)}


@intrinsic(void(int64, types.CPointer(int64), *[int64] * 5, types.boolean, types.float64))
def sum_rows(
    builder: Any,
    target: Any,
    sources: Any,
    first: Any,
    stop: Any,
    ahead: Any,
    width: Any,
    code: Any,
    fresh: Any,
    scale: Any,
) -> None:
    """Adds the rows at `sources[first:stop]` to that at `target`, and scales the sum.

    They are in the format `code`. If `fresh`, the target's old values do not count. `sources` must
    have `ahead` more addresses, whose rows are prefetched.
    """

    def sum_columns(column: Any, stored: Any, widen: Any) -> None:
        """The sum stays in registers, which is twice as fast as adding row by row in memory."""
        wide = ir.VectorType(_DOUBLE if stored.element == _DOUBLE else _FLOAT, stored.count)

        def columns_at(address: Any, vector: Any) -> Any:
            start = builder.gep(pointer_to(builder, address, vector.element), [column])
            return builder.bitcast(start, vector.as_pointer())

        def source(index: Any) -> Any:
            return columns_at(builder.load(builder.gep(sources, [index])), stored)

        total = cgutils.alloca_once_value(builder, wide(-0.0))  # +0 would lose a zero's sign.
        with builder.if_then(builder.not_(fresh)):
            builder.store(builder.load(columns_at(target, wide), align=1), total)
        with cgutils.for_range(builder, stop, start=first) as loop:
            upcoming = builder.ptrtoint(source(builder.add(loop.index, ahead)), _LONG)
            size = stored.count * _BYTES[stored.element]
            for offset in (*range(0, size, LINE), size - 1):
                emit_prefetch(builder, builder.add(upcoming, _LONG(offset)))
            values = widen(builder, builder.load(source(loop.index), align=1))
            builder.store(builder.fadd(builder.load(total), values), total)
        factor = emit_repeated(builder, builder.fptrunc(scale, wide.element), wide)
        builder.store(builder.fmul(builder.load(total), factor), columns_at(target, wide), align=1)

    for number, (element, widen) in enumerate(_FORMATS.values()):
        with builder.if_then(builder.icmp_signed("==", code, _LONG(number))):
            done = _LONG(0)
            for lanes in _LANES:
                end = builder.and_(width, _LONG(-lanes))
                with cgutils.for_range_slice(builder, done, end, _LONG(lanes)) as (column, _):
                    sum_columns(column, ir.VectorType(element, lanes), widen)
                done = end
