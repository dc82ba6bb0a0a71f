"""Page-locks host memory in place, so that a GPU's kernels can read it.

CUDA ties a registration to the pages that were there when it was made. If the memory is freed
first, the next tensor at that address passes for page-locked, and the card reads the old pages in
its place. So a registration keeps its memory alive, and ends before torch moves that elsewhere.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from featstore.runtime import cuda_driver

_PORTABLE_AND_MAPPED = 1 | 2
_MOST_BYTES = 480 << 30  # R580 drivers refuse 512 GiB or more in one call.
# `share_memory_`, and sending a tensor to another process, free its memory in one of these.
_MOVES = "_share_fd_cpu_", "_share_filename_cpu_"

_registrations: set[_Registration] = set()
_registering = threading.Lock()


class PageLock:
    """Keeps a range registered while it lives. CUDA refuses overlaps, so its tensors share one."""


def page_lock(memory: Tensor, card: torch.device) -> object | None:
    """Lets kernels address `memory` while the result lives. Returns None if CUDA refuses.

    `card` must be the thread's current one.
    """
    start, stop = memory.data_ptr(), memory.data_ptr() + memory.nbytes
    if start == stop:
        return memory
    with _registering:
        for other in _registrations.copy():
            if other.has_lost_its_memory:
                other.end()
            elif other.start < stop and start < other.stop:
                return other.lock() if other.start <= start and stop <= other.stop else None
        # `is_pinned` asks about a storage's first byte, so the last needs one of its own.
        if memory.is_pinned() and torch.from_numpy(memory.view(-1)[-1:].numpy()).is_pinned():
            return memory
        lock = PageLock()
        return lock if _Registration(memory, card, lock).begin() else None


class _Registration:
    """The driver's side of a `PageLock`. It is listed until the driver has let go."""

    def __init__(self, memory: Tensor, card: torch.device, lock: PageLock) -> None:
        self.start, self.stop = memory.data_ptr(), memory.data_ptr() + memory.nbytes
        self.lock = weakref.ref(lock)
        self.end = weakref.finalize(lock, self._unregister)
        self.end.atexit = False
        self._memory, self._card, self._pid = memory, card, os.getpid()
        self._pieces: list[int] = []

    @property
    def has_lost_its_memory(self) -> bool:
        """Whether it moved by a way that gives no warning, as all do before torch 2.2."""
        return self._memory.data_ptr() != self.start

    def begin(self) -> bool:
        _registrations.add(self)
        for start in range(self.start, self.stop, _MOST_BYTES):
            size = min(_MOST_BYTES, self.stop - start)
            if int(torch.cuda.cudart().cudaHostRegister(start, size, _PORTABLE_AND_MAPPED)):
                # The failure would surface at the user's next launch: let ours take it instead.
                with contextlib.suppress(RuntimeError):
                    torch.ones(1, device=self._card)
                break
            self._pieces.append(start)
        else:
            if self._is_one_range_to_kernels():
                storage = self._memory.untyped_storage()
                for move in _MOVES:
                    setattr(storage, move, partial(_end_and_move, weakref.ref(storage), move))
                return True
        self.end()
        return False

    def _is_one_range_to_kernels(self) -> bool:
        addresses = {start: cuda_driver.device_address(start) for start in self._pieces}
        offsets = {there and there - start for start, there in addresses.items()}
        return len(offsets) == 1 and None not in offsets

    def _unregister(self) -> None:
        """This can run on any thread at any moment, and in a forked child, which has no card."""
        if self._pid == os.getpid():
            with torch.cuda.device(self._card), cuda_driver.captures_ignored():
                for start in self._pieces:
                    torch.cuda.cudart().cudaHostUnregister(start)
        _registrations.discard(self)


def _end_and_move(reference: weakref.ref[Any], move: str, *args: Any, **options: Any) -> Any:
    """Takes the place of a storage's method `move`, and ends its registrations first."""
    storage: Any = reference()
    start = storage.data_ptr()
    for registration in _registrations.copy() if not storage.is_shared() else ():
        if start <= registration.start < start + storage.nbytes():
            registration.end()
    return getattr(type(storage), move)(storage, *args, **options)
