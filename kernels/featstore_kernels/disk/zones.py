"""The index of a packed copy: a row's place follows from its zone, and its rank within that."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from featstore_kernels.compiling import kernel

ROWS_PER_BLOCK = 512


@kernel
def count_zones(zones: NDArray[np.uint8], counts: NDArray[np.int64]) -> None:
    """Adds to `counts[block, zone]` the number of that block's rows in that zone."""
    for row in range(len(zones)):
        counts[row // ROWS_PER_BLOCK, zones[row]] += 1


@kernel
def place_rows(
    zones: NDArray[np.uint8],
    firsts: NDArray[np.int64],
    rows: NDArray[np.int64],
    places: NDArray[np.int64],
) -> None:
    """Fills `places` `[n]` with the place of each of `rows`. A row of zone 0 keeps its number.

    `firsts[block, zone]` is the place of the block's first row in that zone.
    """
    for i in range(len(rows)):
        row = rows[i]
        zone, block = zones[row], row // ROWS_PER_BLOCK
        earlier, rank = zones[block * ROWS_PER_BLOCK : row], np.int16(0)
        for j in range(len(earlier)):  # A narrow sum vectorises well.
            rank = np.int16(rank + (earlier[j] == zone))
        places[i] = firsts[block, zone] + rank if zone else row
