"""Vector instructions that widen stored values and add them to a sum."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types

from featstore_kernels.intrinsics import intrinsic, pointer_to

LANES = 16
_SHORT, _INT, _FLOAT, _DOUBLE = ir.IntType(16), ir.IntType(32), ir.FloatType(), ir.DoubleType()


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


def _adder(lanes: int) -> Callable[..., Any]:
    def add(typing: Any, target: Any, source: Any, code: Any, first: Any, scale: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            target, source, code, first, scale = args
            for own_code, (stored, widen) in enumerate(_FORMATS.values()):
                with builder.if_then(builder.icmp_signed("==", code, code.type(own_code))):
                    stored_at = pointer_to(builder, source, ir.VectorType(stored, lanes))
                    values = widen(builder, builder.load(stored_at, align=1))
                    total_at = pointer_to(builder, target, values.type)
                    with builder.if_else(first) as (starting, adding):
                        with starting:
                            builder.store(values, total_at, align=1)
                        with adding:
                            total = builder.fadd(builder.load(total_at, align=1), values)
                            total = builder.fmul(total, _spread(builder, scale, values.type))
                            builder.store(total, total_at, align=1)

        integer = types.int64
        return types.void(integer, integer, integer, types.boolean, types.float64), generate

    return intrinsic(add)


def _spread(builder: Any, number: Any, vector: Any) -> Any:
    one = builder.insert_element(vector(None), builder.fptrunc(number, vector.element), _INT(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_INT, vector.count)(None))


# `target = source if first else (target + source) * scale`, for a source in the format `code`.
add_lanes = _adder(LANES)
add_one = _adder(1)
