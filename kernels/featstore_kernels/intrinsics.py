"""Machine operations that Numba lacks. Addresses are plain integers, and nothing is checked."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic
from numpy.typing import NDArray

Integers = NDArray[np.integer[Any]]
F = TypeVar("F", bound=Callable[..., Any])
_BYTE, _INT, _LONG, _WIDE = (ir.IntType(bits) for bits in (8, 32, 64, 128))
MOST_ARGUMENTS = 16


def kernel(function: F) -> F:
    """Compiles `function` to run without the GIL, and caches the machine code on disk.

    It cannot allocate: Numba's runtime is off, because its atomic reference counts can cost ten
    times the loop that they end up in.
    """
    return cast(F, compiled(numba.njit, function, nogil=True))


def compiled(decorator: Any, function: Any, *signature: Any, **options: Any) -> Any:
    """`function` under one of Numba's decorators, with the options that all kernels share."""
    options |= {"error_model": "numpy", "_nrt": False}
    try:
        return decorator(*signature, cache=True, **options)(function)
    except RuntimeError:  # No folder can keep the machine code, as in a read-only container.
        return decorator(*signature, **options)(function)


def inlined(function: F) -> F:
    """Compiles `function` into its callers."""
    return cast(F, numba.njit(function, inline="always", error_model="numpy"))


def intrinsic(define: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], numba_intrinsic(define))


def pointer_to(builder: Any, address: Any, pointee: Any) -> Any:
    return builder.inttoptr(address, pointee.as_pointer())


def emit_prefetch(builder: Any, address: Any) -> None:
    pointer = pointer_to(builder, address, _BYTE)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT, _INT, _INT])
    function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
    for_reading, keep_close, data = _INT(0), _INT(3), _INT(1)
    builder.call(function, [pointer, for_reading, keep_close, data])


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Starts loading a cache line. Any address is allowed."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, args[0])

    return types.void(types.int64), generate


@intrinsic
def opaque(typing: Any, value: Any) -> Any:
    """`value`, hidden from LLVM, which would turn arithmetic on a mask back into a branch."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.asm(ir.FunctionType(_LONG, [_LONG]), "", "=r,0", args, side_effect=False)

    return types.int64(types.int64), generate


@inlined
def address_of(array: Any, index: Any) -> Any:
    return numba.int64(array.ctypes.data) + numba.int64(index) * array.itemsize


@kernel
def address(array: Any) -> Any:
    """For Python, where `array.ctypes.data` takes a microsecond."""
    return address_of(array, 0)


@intrinsic
def int64_pointer(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return pointer_to(builder, args[0], _LONG)

    return types.CPointer(types.int64)(types.int64), generate


@intrinsic
def stack_int64(typing: Any, count: Any) -> Any:
    """A pointer to a constant number of values, valid until the calling kernel returns."""
    if not isinstance(count, types.IntegerLiteral):
        return None  # Numba then tries again with the constant.

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, _LONG, size=count.literal_value)

    return types.CPointer(types.int64)(count), generate


@intrinsic
def pointer_address(typing: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(args[0], _LONG)

    return types.int64(pointer), generate


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, count: Any) -> Any:
    """memcpy. With a constant count it compiles to a few moves."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source = (pointer_to(builder, address, _BYTE) for address in args[:2])
        cgutils.raw_memcpy(builder, target, source, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def zero_bytes(typing: Any, target: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.memset(builder, pointer_to(builder, args[0], _BYTE), args[1], 0)

    return types.void(types.int64, types.int64), generate


def _streaming_copy(size: int) -> Callable[..., Any]:
    def stream(typing: Any, target: Any, source: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            vector = ir.VectorType(_LONG, size // 8)
            value = builder.load(pointer_to(builder, args[1], vector), align=1)
            store = builder.store(value, pointer_to(builder, args[0], vector), align=size)
            store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

        return types.void(types.int64, types.int64), generate

    return intrinsic(stream)


# Copies that bypass the caches. The target must be aligned to the size; end with `fence`.
stream_16_bytes = _streaming_copy(16)
stream_64_bytes = _streaming_copy(64)


@intrinsic
def call_function(typing: Any, address: Any) -> Any:
    """Calls a C function that takes nothing and returns an int."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(pointer_to(builder, args[0], ir.FunctionType(_INT, [])), [])

    return types.int32(types.int64), generate


@intrinsic
def call_with_arguments(typing: Any, address: Any, first: Any, others_at: Any, count: Any) -> Any:
    """Calls a C function with `first`, and then the `count` int64 values at `others_at`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, first, others_at, count = args
        others = pointer_to(builder, others_at, _LONG)
        for number in range(MOST_ARGUMENTS + 1):
            with builder.if_then(builder.icmp_signed("==", count, _LONG(number))):
                values = [builder.load(builder.gep(others, [_LONG(i)])) for i in range(number)]
                kind = ir.FunctionType(ir.VoidType(), [_LONG] * (1 + number))
                builder.call(pointer_to(builder, address, kind), [first, *values])

    return types.void(*[types.int64] * 4), generate


@intrinsic
def fence(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic
def fetch_add(typing: Any, address: Any, amount: Any) -> Any:
    """Atomically adds to an int64, and returns its old value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", pointer_to(builder, args[0], _LONG), args[1], "seq_cst")

    return types.int64(types.int64, types.int64), generate


@inlined
def claim(counter: Any, amount: int) -> Any:
    """Takes the next `amount` items of work that threads share, and returns the first."""
    return fetch_add(address_of(counter, 0), amount)


@intrinsic
def load_acquire(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(pointer_to(builder, args[0], _INT), "acquire", 4)

    return types.uint32(types.int64), generate


@intrinsic
def store_release(typing: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store_atomic(args[1], pointer_to(builder, args[0], _INT), "release", 4)

    return types.void(types.int64, types.uint32), generate


@intrinsic
def scale(typing: Any, fraction: Any, bound: Any) -> Any:
    """`fraction * bound >> 64`: maps 64 random bits onto range(bound), with no division."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        product = builder.mul(builder.zext(args[0], _WIDE), builder.zext(args[1], _WIDE))
        return builder.trunc(builder.lshr(product, _WIDE(64)), _LONG)

    return types.int64(types.uint64, types.int64), generate


@intrinsic
def count_bits(typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), generate
