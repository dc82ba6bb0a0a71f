"""The one range check that ids pass before any kernel uses them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from featstore_kernels.intrinsics import kernel


@kernel
def first_outside(ids: NDArray[np.integer[Any]], stop: int) -> int:
    """The position of the first id outside range(stop), or -1."""
    largest = np.uint64(0)
    for i in range(len(ids)):  # No early exit, so that it vectorises. Negatives wrap upwards.
        largest = max(largest, np.uint64(ids[i]))
    if largest >= np.uint64(stop):
        for i in range(len(ids)):
            if ids[i] < 0 or ids[i] >= stop:
                return i
    return -1
