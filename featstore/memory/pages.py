"""Anonymous memory on huge pages, which spare random reads most of their TLB misses."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

HUGE_PAGE = 2 << 20
_MADV_WIPEONFORK = 18  # Linux 4.14. Python does not name it.


def zeros(
    shape: int | tuple[int, ...], dtype: DTypeLike = np.uint8, *, for_direct_reads: bool = False
) -> NDArray[Any]:
    """A page-aligned array that takes memory only where it is written.

    A fork during a direct read can send its bytes to the child, so such memory is not inherited.
    """
    count = math.prod(shape) if isinstance(shape, tuple) else shape
    size = count * np.dtype(dtype).itemsize
    slack = HUGE_PAGE if size >= HUGE_PAGE else 0
    try:
        region = mmap.mmap(-1, max(size + slack, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"cannot reserve {size:,} bytes: {error.strerror}") from None
    start = -np.frombuffer(region, np.uint8).ctypes.data % (slack or 1)
    if slack and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # A kernel without them still works, more slowly.
            region.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    if for_direct_reads and sys.platform == "linux":
        with contextlib.suppress(OSError):
            region.madvise(_MADV_WIPEONFORK)
    return np.frombuffer(region, dtype, count, start).reshape(shape)


def memmap_of(array: Any) -> Any:
    """The `np.memmap` that `array` is a view of, or None."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


def is_cut_short(memmap: Any) -> bool:
    """Whether its file has lost a part of it. Touching that part would kill the process."""
    return bool(memmap.base.size() < memmap.offset + memmap.nbytes)


def trim_heap() -> None:
    """Gives the system what glibc keeps of freed memory, much of it for threads that have ended."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class Borrowed:
    """Memory at an address, as `np.asarray` takes it. The array keeps `owner` alive."""

    def __init__(self, owner: Any, address: int, shape: tuple[int, ...], typestr: str) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, False),
            "shape": shape,
            "typestr": typestr,
            "version": 3,
        }
