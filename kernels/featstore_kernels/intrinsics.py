"""Machine operations that Numba lacks. Addresses are plain integers, and nothing is checked."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import int64, types, void
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic
from numpy.typing import NDArray

from featstore_kernels.compiling import inlined, kernel

Integers = NDArray[np.integer[Any]]
_BYTE, _INT, _LONG, _WIDE = (ir.IntType(bits) for bits in (8, 32, 64, 128))
MOST_ARGUMENTS = 16


def intrinsic(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates `emit(builder, *values)`, which writes LLVM code, for kernels to call.

    They leave out the builder, and their arguments are converted to the types of `signature`.
    """

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(emit)
        def define(typing: Any, *given: Any) -> Any:
            return signature, lambda context, builder, signature, values: emit(builder, *values)

        return cast(Callable[..., Any], numba_intrinsic(define))

    return decorate


def pointer_to(builder: Any, address: Any, pointee: Any) -> Any:
    return builder.inttoptr(address, pointee.as_pointer())


def emit_prefetch(builder: Any, address: Any) -> None:
    """Starts loading a cache line. Any address is allowed."""
    pointer = pointer_to(builder, address, _BYTE)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT, _INT, _INT])
    function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
    for_reading, keep_close, data = _INT(0), _INT(3), _INT(1)
    builder.call(function, [pointer, for_reading, keep_close, data])


prefetch = intrinsic(void(int64))(emit_prefetch)


@intrinsic(int64(int64))
def opaque(builder: Any, value: Any) -> Any:
    """`value`, hidden from LLVM, which would turn arithmetic on a mask back into a branch."""
    return builder.asm(ir.FunctionType(_LONG, [_LONG]), "", "=r,0", [value], side_effect=False)


@inlined
def address_of(array: Any, index: Any) -> Any:
    return int64(array.ctypes.data) + int64(index) * array.itemsize


@kernel
def address(array: Any) -> Any:
    """An array's address, for Python code, in which `array.ctypes.data` takes a microsecond."""
    return address_of(array, 0)


@intrinsic(types.CPointer(int64)(int64))
def int64_pointer(builder: Any, address: Any) -> Any:
    return pointer_to(builder, address, _LONG)


@intrinsic(int64(types.CPointer(int64)))
def pointer_address(builder: Any, pointer: Any) -> Any:
    return builder.ptrtoint(pointer, _LONG)


@numba_intrinsic  # type: ignore[untyped-decorator]
def stack_int64(typing: Any, count: Any) -> Any:
    """A pointer to a constant number of values, valid until the calling kernel returns."""
    if not isinstance(count, types.IntegerLiteral):
        return None  # Numba then tries again with the constant.

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, _LONG, size=count.literal_value)

    return types.CPointer(types.int64)(count), generate


@intrinsic(void(int64, int64, int64))
def copy_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    """C's `memcpy`. With a constant count it compiles to a few moves."""
    target, source = pointer_to(builder, target, _BYTE), pointer_to(builder, source, _BYTE)
    cgutils.raw_memcpy(builder, target, source, count, 1)


@intrinsic(void(int64, int64))
def zero_bytes(builder: Any, target: Any, count: Any) -> None:
    cgutils.memset(builder, pointer_to(builder, target, _BYTE), count, 0)


def _streaming_copy(size: int) -> Callable[..., Any]:
    @intrinsic(void(int64, int64))
    def stream(builder: Any, target: Any, source: Any) -> None:
        vector = ir.VectorType(_LONG, size // 8)
        value = builder.load(pointer_to(builder, source, vector), align=1)
        store = builder.store(value, pointer_to(builder, target, vector), align=size)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    return stream


# These copies bypass the caches. The target must be aligned to the size, and a `fence` must follow.
stream_16_bytes = _streaming_copy(16)
stream_64_bytes = _streaming_copy(64)


@intrinsic(types.int32(int64))
def call_function(builder: Any, address: Any) -> Any:
    """Calls a C function that takes nothing and returns an int."""
    return builder.call(pointer_to(builder, address, ir.FunctionType(_INT, [])), [])


@intrinsic(void(int64, int64, int64, int64))
def call_with_arguments(builder: Any, address: Any, first: Any, others_at: Any, count: Any) -> None:
    """Calls a C function with `first`, and then the `count` int64 values at `others_at`."""
    others = pointer_to(builder, others_at, _LONG)
    for number in range(MOST_ARGUMENTS + 1):
        with builder.if_then(builder.icmp_signed("==", count, _LONG(number))):
            values = [builder.load(builder.gep(others, [_LONG(i)])) for i in range(number)]
            kind = ir.FunctionType(ir.VoidType(), [_LONG] * (1 + number))
            builder.call(pointer_to(builder, address, kind), [first, *values])


@intrinsic(void())
def fence(builder: Any) -> None:
    builder.fence("seq_cst")


@intrinsic(int64(int64, int64))
def fetch_add(builder: Any, address: Any, amount: Any) -> Any:
    """Atomically adds to an int64, and returns its old value."""
    return builder.atomic_rmw("add", pointer_to(builder, address, _LONG), amount, "seq_cst")


@inlined
def claim(counter: Any, amount: int) -> Any:
    """Takes the next `amount` items of work that threads share, and returns the first."""
    return fetch_add(address_of(counter, 0), amount)


@intrinsic(types.uint32(int64))
def load_acquire(builder: Any, address: Any) -> Any:
    return builder.load_atomic(pointer_to(builder, address, _INT), "acquire", 4)


@intrinsic(void(int64, types.uint32))
def store_release(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, pointer_to(builder, address, _INT), "release", 4)


@intrinsic(int64(types.uint64, int64))
def scale(builder: Any, fraction: Any, bound: Any) -> Any:
    """`fraction * bound >> 64`, which maps 64 random bits onto `range(bound)` with no division."""
    product = builder.mul(builder.zext(fraction, _WIDE), builder.zext(bound, _WIDE))
    return builder.trunc(builder.lshr(product, _WIDE(64)), _LONG)


@intrinsic(int64(int64))
def count_bits(builder: Any, word: Any) -> Any:
    return builder.ctpop(word)
