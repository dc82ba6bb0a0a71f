"""Vector instructions that widen stored values and add them to a sum."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from featstore_kernels.copying import LINE
from featstore_kernels.intrinsics import emit_prefetch, intrinsic, pointer_to

_LANES = (64, 16, 4, 1)  # A row is covered by as many of each as still fit.
_SHORT, _INT, _LONG = (ir.IntType(bits) for bits in (16, 32, 64))
_FLOAT, _DOUBLE = ir.FloatType(), ir.DoubleType()
_BYTES = {_SHORT: 2, _FLOAT: 4, _DOUBLE: 8}


class _Call(NamedTuple):
    """The arguments of `sum_rows`."""

    target: Any
    sources: Any
    first: Any
    stop: Any
    ahead: Any
    width: Any
    code: Any
    fresh: Any
    scale: Any


def _like(vector: Any, element: Any) -> Any:
    return ir.VectorType(element, vector.type.count)


def _unchanged(builder: Any, values: Any) -> Any:
    return values


def _from_bfloat16(builder: Any, bits: Any) -> Any:
    ints = _like(bits, _INT)
    return builder.bitcast(builder.shl(builder.zext(bits, ints), ints(16)), _like(bits, _FLOAT))


def _from_float16(builder: Any, bits: Any) -> Any:
    """By hand: on a CPU without F16C, LLVM's own conversion calls a function that Numba lacks."""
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


@intrinsic
def sum_rows(
    typing: Any,
    target: Any,
    sources: Any,
    first: Any,
    stop: Any,
    ahead: Any,
    width: Any,
    code: Any,
    fresh: Any,
    scale: Any,
) -> Any:
    """Adds the rows at `sources[first:stop]` to that at `target`, and scales the sum.

    They are in the format `code`. If `fresh`, the target's old values do not count. `sources` must
    have `ahead` more addresses, whose rows are prefetched.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        call = _Call(*args)
        for code, (stored, widen) in enumerate(_FORMATS.values()):
            with builder.if_then(builder.icmp_signed("==", call.code, _LONG(code))):
                done = _LONG(0)
                for lanes in _LANES:
                    stop = builder.and_(call.width, _LONG(-lanes))
                    with cgutils.for_range_slice(builder, done, stop, _LONG(lanes)) as (column, _):
                        _sum_columns(builder, call, column, ir.VectorType(stored, lanes), widen)
                    done = stop

    return types.void(
        types.int64, sources, *[types.int64] * 5, types.boolean, types.float64
    ), generate


def _sum_columns(builder: Any, call: _Call, column: Any, stored: Any, widen: Any) -> None:
    """The sum stays in registers, which is twice as fast as adding row by row in memory."""
    wide = ir.VectorType(_DOUBLE if stored.element == _DOUBLE else _FLOAT, stored.count)

    def columns_at(address: Any, vector: Any) -> Any:
        first = builder.gep(pointer_to(builder, address, vector.element), [column])
        return builder.bitcast(first, vector.as_pointer())

    def source(index: Any) -> Any:
        return columns_at(builder.load(builder.gep(call.sources, [index])), stored)

    total = cgutils.alloca_once_value(builder, wide(-0.0))  # Adding to +0 would lose a zero's sign.
    with builder.if_then(builder.not_(call.fresh)):
        builder.store(builder.load(columns_at(call.target, wide), align=1), total)
    with cgutils.for_range(builder, call.stop, start=call.first) as loop:
        upcoming = builder.ptrtoint(source(builder.add(loop.index, call.ahead)), _LONG)
        size = stored.count * _BYTES[stored.element]
        for offset in (*range(0, size, LINE), size - 1):
            emit_prefetch(builder, builder.add(upcoming, _LONG(offset)))
        values = widen(builder, builder.load(source(loop.index), align=1))
        builder.store(builder.fadd(builder.load(total), values), total)
    scaled = builder.fmul(builder.load(total), _spread(builder, call.scale, wide))
    builder.store(scaled, columns_at(call.target, wide), align=1)


def _spread(builder: Any, number: Any, vector: Any) -> Any:
    one = builder.insert_element(vector(None), builder.fptrunc(number, vector.element), _INT(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_INT, vector.count)(None))
