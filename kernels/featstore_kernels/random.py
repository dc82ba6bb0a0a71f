"""A counter-based generator: a draw depends on its key and its counter, and on nothing else."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from numpy import float32
from numpy.typing import NDArray

from featstore_kernels.compiling import inlined, kernel
from featstore_kernels.intrinsics import scale

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_MANTISSA_BITS = 23
_ROOT_OF_HALF = int(float32(0.5**0.5).view(np.int32))


def derive_key(*parts: int | str) -> int:
    """A 63-bit key that differs for every tuple of parts."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@inlined
def random_bits(key: Any, counter: Any) -> Any:
    """Output number `counter` of SplitMix64 seeded with `key`."""
    bits = np.uint64(key) + np.uint64(counter) * GOLDEN_RATIO
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inlined
def random_below(key: Any, counter: Any, bound: Any) -> Any:
    return scale(random_bits(key, counter), bound)


@kernel
def draw_normal(key: int, std: float, rows: NDArray[np.int64], out: NDArray[float32]) -> None:
    """Fills `out[i]` with row `rows[i]` of an endless table of normal numbers that `key` fixes.

    This is Box and Muller's method, with series for the logarithm and the sine. Unlike a library's
    functions, the series are vectorised, and give the same bits on every machine.
    """
    width = out.shape[1]
    for i in range(len(rows)):
        first, values = rows[i] * width, out[i]
        for j in range(width):
            bits = random_bits(key, first + j)
            uniform = (float32(np.int32(bits >> np.uint64(33))) + float32(0.5)) * float32(2.0**-31)
            angle = float32(np.int32(bits)) * float32(np.pi / 2**32)
            values[j] = float32(std) * np.sqrt(float32(-2) * _log(uniform)) * _sin(angle)


@inlined
def _log(x: Any) -> Any:
    bits = float32(x).view(np.int32)
    exponent = np.int32(bits - _ROOT_OF_HALF) >> _MANTISSA_BITS
    near_one = np.int32(bits - (exponent << _MANTISSA_BITS)).view(float32)
    s = (near_one - float32(1)) / (near_one + float32(1))
    series = float32(2 / 3) + s * s * (float32(2 / 5) + s * s * float32(2 / 7))
    return float32(np.int32(exponent)) * float32(np.log(2)) + s * (float32(2) + s * s * series)


@inlined
def _sin(x: Any) -> Any:
    """The sine of an angle between -pi / 2 and pi / 2."""
    series = float32(1)
    for divisor in (10 * 11, 8 * 9, 6 * 7, 4 * 5, 2 * 3):
        series = float32(1) - x * x * float32(1 / divisor) * series
    return x * series
