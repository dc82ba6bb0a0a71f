"""Reusable output buffers. Faulting in fresh pages costs several times the copy that fills them."""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featstore.memory import limits, pages

SMALLEST_POOLED = 64 << 10  # malloc reuses smaller ones well.
_HEADROOM = 1.25  # For the next, slightly larger batch. Pages that are never written cost nothing.
_LOOSEST_FIT = 3


class _Block(NamedTuple):
    address: int
    size: int
    memory: NDArray[np.uint8]


class BufferPool:
    """Lends out arrays, and takes one back when the last array or tensor on it dies.

    That can happen in any thread at any moment, so the pool uses atomic dict operations, not locks.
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
        memory = pages.zeros(int(size * _HEADROOM))
        return _Block(memory.ctypes.data, len(memory), memory)

    def _idle_bytes(self) -> int:
        return sum([block.size for block in self._idle.copy().values()])

    def _drop_oldest(self) -> None:
        self._idle.pop(next(iter(self._idle.copy()), 0), None)


class _Loan(pages.Borrowed):
    pool: weakref.ref[BufferPool]

    def __del__(self) -> None:
        if (pool := self.pool()) is not None:
            pool.take_back(self.owner)
