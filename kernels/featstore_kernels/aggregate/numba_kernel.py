"""Conversion and aggregation on the CPU, with the vector instructions that they are made of."""

from __future__ import annotations

from collections.abc import Iterator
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
_PIECE_WORDS = 1024
_PIECE_VALUES = 2 * _PIECE_WORDS
_LANES = (64, 16, 4, 1)  # A row is cut into vectors of these lengths, the longest first.
_BYTE, _SHORT, _INT, _LONG = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_FLOAT, _DOUBLE = ir.FloatType(), ir.DoubleType()
_BYTES = {_BYTE: 1, _SHORT: 2, _FLOAT: 4, _DOUBLE: 8}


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
    width: int,
    code: int,
    out_code: int,
    mean: bool,
) -> None:
    """Fills `count` rows of `width` values. To convert only, `indptr` and `indices` are null.

    `code` and `out_code` are the `FORMAT_CODES` of the table and the output.
    """
    has_edges, out_size = pointer_address(indptr) != 0, _SIZES[out_code]
    ahead, block = rows_ahead(row_bytes), _BLOCK_BYTES // (width * out_size) + 1
    last_edge = (indptr[count] if has_edges else count) - 1
    sources = stack_int64(_LOCATED_ROWS)  # The addresses for the edges in `range(low, high)`.
    # For a 16-bit output, a piece of a row is summed here in float32, and is then rounded once.
    unrounded = pointer_address(stack_int64(_PIECE_WORDS))
    piece = _PIECE_VALUES if out_size == 2 else width

    while True:
        first = claim_next(team, block)
        if first >= count:
            break
        end = min(first + block, count)
        for column in range(0, width, piece):
            size, offset = min(piece, width - column), column * _SIZES[code]
            scale_offset, low, high = row_bytes - 4 - offset, 0, 0
            for v in range(first, end):
                start, stop = (indptr[v], indptr[v + 1]) if has_edges else (v, v + 1)
                target, edge = out_at + (v * width + column) * out_size, start
                total = unrounded if out_size == 2 else target
                while edge < stop:
                    if edge >= high:
                        low = edge
                        high = min(low + _LOCATED_ROWS - ahead, indptr[end] if has_edges else end)
                        for i in range(high - low + ahead):
                            at = min(low + i, last_edge)
                            row = rows[indices[at] if has_edges else at]
                            sources[i] = locate(entries, num_segments, row, row_bytes) + offset
                    until = min(stop, high)
                    factor = 1 / (stop - start) if mean != 0 and until == stop else 1.0
                    sum_rows(
                        total,
                        sources,
                        edge - low,
                        until - low,
                        ahead,
                        size,
                        code,
                        scale_offset,
                        edge == start,
                        factor,
                    )
                    edge = until
                if start == stop:
                    zero_bytes(target, size * out_size)
                elif out_size == 2:
                    round_row(target, unrounded, size, out_code)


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


def _from_int8(builder: Any, codes: Any) -> Any:
    return builder.sitofp(codes, _like(codes, _FLOAT))


def _rounded_shift(builder: Any, bits: Any, by: int) -> Any:
    """`bits >> by`, rounded to the nearest and then to even."""
    ints = bits.type
    is_odd = builder.and_(builder.lshr(bits, ints(by)), ints(1))
    return builder.lshr(builder.add(builder.add(bits, ints((1 << by - 1) - 1)), is_odd), ints(by))


def _to_bfloat16(builder: Any, values: Any) -> Any:
    ints = _like(values, _INT)
    rounded = _rounded_shift(builder, builder.bitcast(values, ints), 16)
    return builder.select(builder.fcmp_unordered("uno", values, values), ints(0x7FC0), rounded)


def _to_float16(builder: Any, values: Any) -> Any:
    """Works on the bits, for the same reason as `_from_float16`."""
    ints, floats = _like(values, _INT), values.type
    bits = builder.bitcast(values, ints)
    size = builder.and_(bits, ints(0x7FFFFFFF))
    half = _rounded_shift(builder, builder.sub(size, ints((127 - 15) << 23)), 13)
    # Adding 0.5 rounds a small value to a multiple of 2**-24, the step of float16's subnormals.
    added = builder.bitcast(builder.fadd(builder.bitcast(size, floats), floats(0.5)), ints)
    subnormal = builder.sub(added, ints((127 - 1) << 23))
    for comparison, exponent, result in [
        ("<", 127 - 14, subnormal),
        (">=", 127 + 16, ints(0x7C00)),  # Infinity.
        (">", 255, ints(0x7E00)),  # NaN.
    ]:
        applies = builder.icmp_signed(comparison, size, ints(exponent << 23))
        half = builder.select(applies, result, half)
    return builder.or_(half, builder.lshr(builder.xor(bits, size), ints(16)))


_FORMATS = {
    torch.float32: (_FLOAT, _unchanged),
    torch.float16: (_SHORT, _from_float16),
    torch.bfloat16: (_SHORT, _from_bfloat16),
    torch.float64: (_DOUBLE, _unchanged),
    torch.uint8: (_BYTE, _from_int8),
}
FORMAT_CODES = {dtype: code for code, dtype in enumerate(_FORMATS)}
_SIZES = tuple(dtype.itemsize for dtype in _FORMATS)


def _columns_at(builder: Any, address: Any, column: Any, vector: Any) -> Any:
    start = builder.gep(pointer_to(builder, address, vector.element), [column])
    return builder.bitcast(start, vector.as_pointer())


def _vectors_if(
    builder: Any, code: Any, dtype: torch.dtype, width: Any
) -> Iterator[tuple[Any, int]]:
    """Emits loops over a row, to run if `code` is `dtype`'s. Yields each one's column and lanes."""
    with builder.if_then(builder.icmp_signed("==", code, _LONG(FORMAT_CODES[dtype]))):
        done = _LONG(0)
        for lanes in _LANES:
            end = builder.and_(width, _LONG(-lanes))
            with cgutils.for_range_slice(builder, done, end, _LONG(lanes)) as (column, _):
                yield column, lanes
            done = end


@intrinsic(void(int64, int64, int64, int64))
def round_row(builder: Any, target: Any, source: Any, width: Any, code: Any) -> None:
    """Rounds the float32 values at `source` to the 16-bit format `code`, at `target`."""
    for dtype, narrow in (torch.float16, _to_float16), (torch.bfloat16, _to_bfloat16):
        for column, lanes in _vectors_if(builder, code, dtype, width):
            floats, shorts = ir.VectorType(_FLOAT, lanes), ir.VectorType(_SHORT, lanes)
            values = builder.load(_columns_at(builder, source, column, floats), align=1)
            bits = builder.trunc(narrow(builder, values), shorts)
            builder.store(bits, _columns_at(builder, target, column, shorts), align=1)


@intrinsic(void(int64, types.CPointer(int64), *[int64] * 6, types.boolean, types.float64))
def sum_rows(
    builder: Any,
    target: Any,
    sources: Any,
    first: Any,
    stop: Any,
    ahead: Any,
    width: Any,
    code: Any,
    scale_offset: Any,
    fresh: Any,
    factor: Any,
) -> None:
    """Adds the rows at `sources[first:stop]` to that at `target`, and multiplies by `factor`.

    They are in the format `code`, and int8 has its scale `scale_offset` bytes on. If `fresh`, the
    target's old values do not count. `sources` must have `ahead` more addresses, whose rows are
    prefetched.
    """

    def sum_columns(column: Any, stored: Any, widen: Any) -> None:
        """The sum stays in registers, which is twice as fast as adding row by row in memory."""
        wide = ir.VectorType(_DOUBLE if stored.element == _DOUBLE else _FLOAT, stored.count)
        in_target = _columns_at(builder, target, column, wide)
        total = cgutils.alloca_once_value(builder, wide(-0.0))  # +0 would lose a zero's sign.
        with builder.if_then(builder.not_(fresh)):
            builder.store(builder.load(in_target, align=1), total)
        with cgutils.for_range(builder, stop, start=first) as loop:
            row, upcoming = (
                builder.load(builder.gep(sources, [index]))
                for index in (loop.index, builder.add(loop.index, ahead))
            )
            soon = builder.ptrtoint(_columns_at(builder, upcoming, column, stored), _LONG)
            size = stored.count * _BYTES[stored.element]
            for offset in (*range(0, size, LINE), size - 1):
                emit_prefetch(builder, builder.add(soon, _LONG(offset)))
            values = widen(
                builder, builder.load(_columns_at(builder, row, column, stored), align=1)
            )
            if stored.element == _BYTE:
                emit_prefetch(builder, builder.add(upcoming, scale_offset))
                scale_at = pointer_to(builder, builder.add(row, scale_offset), _FLOAT)
                scale = emit_repeated(builder, builder.load(scale_at, align=1), wide)
                values = builder.fmul(values, scale)
            builder.store(builder.fadd(builder.load(total), values), total)
        factors = emit_repeated(builder, builder.fptrunc(factor, wide.element), wide)
        builder.store(builder.fmul(builder.load(total), factors), in_target, align=1)

    for dtype, (element, widen) in _FORMATS.items():
        for column, lanes in _vectors_if(builder, code, dtype, width):
            sum_columns(column, ir.VectorType(element, lanes), widen)
