"""The one range check that ids pass before any kernel uses them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from featstore_kernels.intrinsics import inlined, int64_pointer, kernel


@kernel
def first_outside(ids: NDArray[np.integer[Any]], stop: int) -> int:
    """The position of the first id outside range(stop), or -1."""
    if not all_below(ids, len(ids), stop):
        for i in range(len(ids)):
            if ids[i] < 0 or ids[i] >= stop:
                return i
    return -1


@kernel
def all_inside(ids_at: int, count: int, stop: int) -> bool:
    """For int64 ids at an address, which spares making an array of a tensor."""
    return bool(all_below(int64_pointer(ids_at), count, stop))


@inlined
def all_below(ids: Any, count: int, stop: int) -> Any:
    largest = np.uint64(0)
    for i in range(count):  # No early exit, so that it vectorises. Negatives wrap upwards.
        largest = max(largest, np.uint64(ids[i]))
    return (count == 0) | (largest < np.uint64(stop))
