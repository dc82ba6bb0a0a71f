"""The bound on a conversion's memory."""

from __future__ import annotations

from featstore.datasets.tables import DatasetError

MIB = 1 << 20
_FIXED = 256 * MIB
"""Numba's compiler, the parser, and the chunks on their way through."""
_LARGEST_RUN = 16 * MIB
"""Longer runs sort no faster: they fall out of the processor's cache."""


class MemoryLimit:
    """Covers the resident memory of the whole process, the interpreter included."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._spare = None if limit is None else limit - _resident_bytes() - _FIXED
        self.run_bytes = _LARGEST_RUN
        self.reserve(8 * self.run_bytes, "converting")

    def check(self, size: int, what: str) -> None:
        """Refuses a step that would need `size` bytes for a while."""
        if self._limit is not None and self._spare is not None and size > self._spare:
            needed = -((self._spare - self._limit - size) // MIB)
            raise DatasetError(f"{what} needs a --memory-limit of at least {needed}MiB")

    def reserve(self, size: int, what: str) -> None:
        """As `check`, for memory that is kept to the end."""
        self.check(size, what)
        if self._spare is not None:
            self._spare -= size


def _resident_bytes() -> int:
    import psutil

    return psutil.Process().memory_info().rss
