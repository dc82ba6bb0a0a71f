"""The bound on a conversion's memory."""

from __future__ import annotations

import math

import psutil

from featstore.datasets.lazy_array import DatasetError

MIB = 1 << 20
_FIXED = 256 * MIB
"""The bytes set aside for Numba's compiler, Arrow's parser and the chunks in flight."""
_LARGEST_RUN = 16 * MIB
"""The most bytes that are sorted at once. More would not fit in the processor's cache."""


class MemoryLimit:
    """A bound on the resident memory of the whole process, with all that it has imported."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit or 0
        taken = psutil.Process().memory_info().rss + _FIXED
        self._spare = math.inf if limit is None else limit - taken
        self.run_bytes = _LARGEST_RUN
        self.reserve(8 * self.run_bytes, "converting")

    def check(self, size: int, what: str) -> None:
        """Refuses a step that would need `size` bytes for a while."""
        if size > self._spare:
            needed = math.ceil((self._limit - self._spare + size) / MIB)
            raise DatasetError(f"{what} needs a --memory-limit of at least {needed}MiB")

    def reserve(self, size: int, what: str) -> None:
        """Does as `check`, and counts the bytes as taken until the conversion ends."""
        self.check(size, what)
        self._spare -= size
