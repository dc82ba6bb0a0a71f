"""Ranks within a fixed set of rows, from a bitmap that is small enough for the CPU's caches.

A word covers 32 rows: its low half marks the members, and its high half counts all earlier ones.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from featstore_kernels.intrinsics import address_of, count_bits, kernel, prefetch
from featstore_kernels.slots import Ids

ROWS_PER_WORD = 32
_AHEAD = 32


@kernel
def mark(rows: Ids, words: Ids) -> None:
    """Enters sorted, distinct rows in an empty bitmap."""
    for rank in range(len(rows)):
        word = rows[rank] // ROWS_PER_WORD
        words[word] = (words[word] or rank << 32) | 1 << rows[rank] % ROWS_PER_WORD


@kernel
def rank_rows(words: Ids, rows: Ids, ranks: NDArray[np.int32], others: Ids) -> int:
    """Fills each member's rank, and -1 elsewhere. Lists those positions, and returns how many."""
    count = 0
    for i in range(len(rows)):
        prefetch(address_of(words, rows[uint64(min(i + _AHEAD, len(rows) - 1))] >> 5))
        word, bit = words[uint64(rows[i] >> 5)], rows[i] & 31
        outside: Any = ((word >> bit) & 1) - 1
        ranks[i] = ((word >> 32) + count_bits(word & ((1 << bit) - 1))) | outside
        others[uint64(count)] = i
        count -= outside
    return count


@kernel
def look_up(values: NDArray[np.int32], ranks: NDArray[np.int32]) -> None:
    """Replaces each rank by `values[rank + 1]`, so that -1 has a value too."""
    for i in range(len(ranks)):
        prefetch(address_of(values, ranks[uint64(min(i + _AHEAD, len(ranks) - 1))]))
        ranks[i] = values[uint64(ranks[i] + 1)]
