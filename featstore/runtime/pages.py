"""Host memory: arrays on huge pages, and a pool that reuses them."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from featstore.runtime import limits

HUGE_PAGE_SIZE = Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")
_MADV_WIPEONFORK = 18  # Linux 4.14. Python does not name it.


def _huge_page() -> int:
    """Usually 2 MiB, but 512 MiB where ordinary pages have 64 KiB, as on many ARM servers."""
    try:
        return int(HUGE_PAGE_SIZE.read_text())
    except (OSError, ValueError):
        return 2 << 20


HUGE_PAGE = _huge_page()


def zeros(
    shape: int | tuple[int, ...], dtype: DTypeLike = np.uint8, *, is_inherited: bool = True
) -> NDArray[Any]:
    """A page-aligned array that takes memory only where it is written.

    Unless it `is_inherited`, a forked child finds zeros in it. Direct reads need that, as a fork
    during one can send its bytes to the child.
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
    if not is_inherited and sys.platform == "linux":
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


SMALLEST_POOLED = 64 << 10  # malloc reuses smaller ones well.
_HEADROOM = 1.25  # For the next, slightly larger batch. Pages that are never written cost nothing.
_LOOSEST_FIT = 3


class _Block(NamedTuple):
    address: int
    size: int
    memory: NDArray[np.uint8]


class BufferPool:
    """Lends out arrays, and takes one back when the last array or tensor on it dies.

    Faulting in fresh pages costs several times the copy that fills them. An array can die on any
    thread at any moment, so the pool uses atomic dict operations, and no lock.
    """

    def __init__(self, most_idle: int) -> None:
        self._most_idle = most_idle
        self._most_idle_bytes = limits.total_memory() // 8
        self._idle: dict[int, _Block] = {}
        self._lent: dict[int, int] = {}

    @property
    def memory_bytes(self) -> int:
        return self._idle_bytes() + sum(self._lent.copy().values())

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if size < SMALLEST_POOLED:
            return np.empty(shape, dtype)
        block = self._reuse(size) or self._allocate(size)
        self._lent[block.address] = block.size
        loan = _Loan(block, block.address, shape, dtype.str)
        loan.pool = weakref.ref(self)
        return np.asarray(loan)

    def clear(self) -> None:
        self._idle.clear()

    def take_back(self, block: _Block) -> None:
        del self._lent[block.address]
        self._idle[id(block)] = block
        while len(self._idle) > self._most_idle or self._idle_bytes() > self._most_idle_bytes:
            self._drop_oldest()

    def _reuse(self, size: int) -> _Block | None:
        for key, block in reversed(self._idle.copy().items()):  # The newest is still cached.
            fits = size <= block.size <= _LOOSEST_FIT * size
            if fits and self._idle.pop(key, None) is block:  # Unless another thread was quicker.
                return block
        return None

    def _allocate(self, size: int) -> _Block:
        memory = zeros(int(size * _HEADROOM))
        return _Block(memory.ctypes.data, len(memory), memory)

    def _idle_bytes(self) -> int:
        return sum([block.size for block in self._idle.copy().values()])

    def _drop_oldest(self) -> None:
        self._idle.pop(next(iter(self._idle.copy()), 0), None)


class _Loan(Borrowed):
    pool: weakref.ref[BufferPool]

    def __del__(self) -> None:
        if (pool := self.pool()) is not None:
            pool.take_back(self.owner)
