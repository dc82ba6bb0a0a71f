"""What the CPU's kernels share: where a row is, when to ask for it, and on how many threads."""

from __future__ import annotations

from typing import Any

from featstore_kernels.copying import LINE
from featstore_kernels.intrinsics import inlined, opaque

MOST_ROWS_AHEAD = 48
_PREFETCH_BYTES = 8192
# As torch's grain. A team waits for its last thread, which on a busy machine may not be running.
_BYTES_PER_THREAD = 64 << 10


def threads_for(count: int, row_bytes: int) -> int:
    """The most threads that moving so many rows keeps busy."""
    return count * (row_bytes if row_bytes > LINE else LINE) // _BYTES_PER_THREAD


def fewest_for_a_team(row_bytes: int) -> int:
    return 2 * _BYTES_PER_THREAD // max(row_bytes, LINE)


@inlined
def rows_ahead(row_bytes: int) -> int:
    """How far ahead to prefetch."""
    return min(_PREFETCH_BYTES // row_bytes + 1, MOST_ROWS_AHEAD)


@inlined
def locate(entries: Any, num_segments: int, row: int, row_bytes: int) -> Any:
    """The row's address, or 0 in an absent segment. The search has no branch to mispredict."""
    segment, span = 0, num_segments
    while span > 1:
        half = span >> 1
        segment += half & opaque((entries[segment + half] - 1 - row) >> 63)
        span -= half
    base = entries[num_segments + segment]
    return (base + (row - entries[segment]) * row_bytes) * (base != 0)
