"""A cache line of float32 as one value in Numba, with `+`, `-`, `*`, `/` and `sqrt`.

LLVM vectorises a plain loop by itself, but not one that also prefetches a line for each line done.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from featstore_kernels.intrinsics import intrinsic, pointer_to

LANES = 16
_INT = ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)


class _Vector(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _Vector("float32x16")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


@intrinsic(_VECTOR(types.float32))
def repeated(builder: Any, value: Any) -> Any:
    """`value` in every lane."""
    return emit_repeated(builder, value, _FLOATS)


@intrinsic(_VECTOR(types.int64, types.int32))
def load(builder: Any, address: Any, count: Any) -> Any:
    """The first `count` values at `address`, or a whole vector if that is less. The rest are 0."""
    pointer, mask = pointer_to(builder, address, _FLOATS), _first_lanes(builder, count)
    return _call(builder, "masked.load", _FLOATS, pointer, _INT(4), mask, _FLOATS(None))


@intrinsic(types.void(types.int64, types.int32, _VECTOR))
def store(builder: Any, address: Any, count: Any, vector: Any) -> None:
    """Writes the first `count` lanes of `vector` to `address`."""
    pointer, mask = pointer_to(builder, address, _FLOATS), _first_lanes(builder, count)
    _call(builder, "masked.store", ir.VoidType(), vector, pointer, _INT(4), mask)


@intrinsic(_VECTOR(_VECTOR))
def sqrt(builder: Any, vector: Any) -> Any:
    return _call(builder, "sqrt", _FLOATS, vector)


def _define(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    type_callable(operation)(lambda _: lambda a, b: _VECTOR if a == b == _VECTOR else None)
    lower_builtin(operation, _Vector, _Vector)(
        lambda context, builder, signature, args: getattr(builder, instruction)(*args)
    )


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def emit_repeated(builder: Any, value: Any, kind: Any) -> Any:
    first = builder.insert_element(kind(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, kind.count)(None))


def _first_lanes(builder: Any, count: Any) -> Any:
    lanes = _INTS(list(range(LANES)))
    return builder.icmp_signed("<", lanes, emit_repeated(builder, count, _INTS))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Calls one of LLVM's intrinsics. LLVM corrects the types in the name by itself."""
    kind = ir.FunctionType(result, [argument.type for argument in args])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v16f32"), args
    )
