"""How many programs a GPU kernel that reads host memory may have."""

from __future__ import annotations

import threading

_thread = threading.local()


def limit_programs(most: int | None) -> None:
    """Caps this thread's launches over host memory. Such programs mostly wait for the bus."""
    _thread.most = most


def program_limit() -> int | None:
    return getattr(_thread, "most", None)


def programs_for(tiles: int, on_host: bool) -> int:
    """For a kernel whose programs take turns at the tiles."""
    return min(tiles, (on_host and program_limit()) or tiles)
