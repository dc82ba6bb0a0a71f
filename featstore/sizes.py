"""How many rows there can be, and the integers that count them. This module needs no torch."""

from __future__ import annotations

import numpy as np

POSITION_BITS = 24
MOST_ROWS = 1 << (63 - POSITION_BITS)


def index_dtype(largest: int) -> type[np.int32 | np.int64]:
    return np.int32 if largest < 2**31 else np.int64
