"""Normal numbers that depend on a key and their place in a table, and on nothing else.

It is Box and Muller's method, with series for the logarithm and the sine. Unlike a library's
functions, they are vectorised, and give the same bits on every machine.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import float32
from numpy.typing import NDArray

from featstore_kernels.intrinsics import inlined, kernel
from featstore_kernels.random import random_bits

_MANTISSA_BITS = 23
_ROOT_OF_HALF = int(float32(0.5**0.5).view(np.int32))


@kernel
def draw_normal(key: int, std: float, rows: NDArray[np.int64], out: NDArray[float32]) -> None:
    """`out[i]` becomes row `rows[i]` of the table that `key` stands for."""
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
    """Within a quarter turn of zero."""
    series = float32(1)
    for divisor in (10 * 11, 8 * 9, 6 * 7, 4 * 5, 2 * 3):
        series = float32(1) - x * x * float32(1 / divisor) * series
    return x * series
