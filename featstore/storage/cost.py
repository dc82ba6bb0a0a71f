"""What reading from a device costs, which decides what to merge and what to cache."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class DiskCost(NamedTuple):
    """Seconds per request and per byte, with the queue full. The defaults are a plain SSD's."""

    per_request: float = 1 / 150e3
    per_byte: float = 1 / 2e9

    @property
    def merge_distance(self) -> int:
        """The widest gap that is cheaper to read through than to skip with another request."""
        return int(self.per_request / self.per_byte)

    def pass_seconds(self, rows: Any, row_bytes: int, table_bytes: int) -> Any:
        """The time to read so many rows, spread at random, in one sorted and merged pass."""
        mean_gap = _mean_gap(rows, row_bytes, table_bytes)
        # Gaps are exponential, and each costs the lesser of its bytes and one request.
        bytes_per_gap = -mean_gap * np.expm1(-self.merge_distance / mean_gap)
        return rows * (row_bytes + bytes_per_gap) * self.per_byte

    def pass_bytes(self, rows: float, row_bytes: int, table_bytes: int, padding: int) -> float:
        """What that pass moves: the rows, the gaps read through, and `padding` per request."""
        mean_gap = _mean_gap(rows, row_bytes, table_bytes)
        skipped = np.exp(-(self.merge_distance + padding) / mean_gap)
        # A gap that is skipped is on average `mean_gap` longer than the shortest such gap.
        return float(rows * (row_bytes + mean_gap - skipped * (self.merge_distance + mean_gap)))


def _mean_gap(rows: Any, row_bytes: int, table_bytes: int) -> Any:
    return np.maximum(table_bytes / np.maximum(rows, 1e-9) - row_bytes, 1e-9)
