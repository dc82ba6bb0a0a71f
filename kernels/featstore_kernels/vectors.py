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


@intrinsic
def repeated(typing: Any, value: Any) -> Any:
    """`value` in every lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _repeated(builder, args[0], _FLOATS)

    return _VECTOR(types.float32), generate


@intrinsic
def load(typing: Any, address: Any, count: Any) -> Any:
    """The first `count` values at `address`, or a whole vector if that is less. The rest are 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, mask = pointer_to(builder, args[0], _FLOATS), _first_lanes(builder, args[1])
        return _call(builder, "masked.load", _FLOATS, pointer, _INT(4), mask, _FLOATS(None))

    return _VECTOR(types.int64, types.int32), generate


@intrinsic
def store(typing: Any, address: Any, count: Any, vector: Any) -> Any:
    """The reverse of `load`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, mask = pointer_to(builder, args[0], _FLOATS), _first_lanes(builder, args[1])
        _call(builder, "masked.store", ir.VoidType(), args[2], pointer, _INT(4), mask)

    return types.void(types.int64, types.int32, _VECTOR), generate


@intrinsic
def sqrt(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "sqrt", _FLOATS, args[0])

    return _VECTOR(_VECTOR), generate


def _define(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    type_callable(operation)(lambda _: lambda a, b: _VECTOR if a == b == _VECTOR else None)
    lower_builtin(operation, _Vector, _Vector)(
        lambda context, builder, signature, args: getattr(builder, instruction)(*args)
    )


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def _repeated(builder: Any, value: Any, kind: Any) -> Any:
    first = builder.insert_element(kind(None), value, _INT(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _INTS(list(range(LANES))), _repeated(builder, count, _INTS))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """One of LLVM's intrinsics. It corrects the types in the name when it reads the module."""
    kind = ir.FunctionType(result, [argument.type for argument in args])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v16f32"), args
    )
