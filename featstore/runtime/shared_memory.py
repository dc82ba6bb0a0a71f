"""Memory that the ranks of a host share. It has no name, so it ends with the last of them."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import secrets
import weakref
from typing import NamedTuple

import numpy as np

from featstore.dtypes import Bytes

_CLOSE_ON_EXEC = 1


class Handle(NamedTuple):
    """Lets another process find the memory while its creator holds it."""

    path: str
    token: str
    size: int


class SharedMemory:
    """Zeros, which take memory only where they are written. The size of /dev/shm is no limit."""

    def __init__(self, size: int) -> None:
        token = f"featstore-{secrets.token_hex(16)}"
        descriptor = _create(token)
        weakref.finalize(self, os.close, descriptor).atexit = False
        os.ftruncate(descriptor, max(size, 1))
        self.handle = Handle(f"/proc/{os.getpid()}/fd/{descriptor}", token, size)
        self.bytes = _map(descriptor, size)


def attach(handle: Handle) -> Bytes | None:
    """The memory, or None if its creator is on another host or in another container."""
    try:
        if handle.token not in os.readlink(handle.path):
            return None
        descriptor = os.open(handle.path, os.O_RDWR)
    except (FileNotFoundError, PermissionError):
        return None
    try:
        return _map(descriptor, handle.size)
    finally:
        os.close(descriptor)


def _create(name: str) -> int:
    """`os.memfd_create`, which conda's builds of Python lack."""
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "shared memory")
    return descriptor


def _map(descriptor: int, size: int) -> Bytes:
    region = mmap.mmap(descriptor, max(size, 1))
    with contextlib.suppress(OSError):  # A kernel without huge pages still works, more slowly.
        region.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region, np.uint8, size)
