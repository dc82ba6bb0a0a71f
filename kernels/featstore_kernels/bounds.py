"""The one range check that ids pass before any kernel uses them."""

from __future__ import annotations

import numpy as np

from featstore_kernels.intrinsics import Integers, kernel


@kernel
def first_outside(ids: Integers, stop: int) -> int:
    """The position of the first id outside `range(stop)`, or -1."""
    largest = np.uint64(0)
    for i in range(len(ids)):  # With no early exit, this vectorises. Negative ids become huge.
        largest = max(largest, np.uint64(ids[i]))
    if largest < np.uint64(stop):
        return -1
    for i in range(len(ids)):
        if ids[i] < 0 or ids[i] >= stop:
            return i
    return -1
