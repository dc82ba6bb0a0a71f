"""Maps parts of files, for the operating system's use alone.

Touching such memory here would kill the process if the file had shrunk or the disk were full. A
system call that touches it returns an error instead.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featstore.dtypes import Ids
from featstore.ids import first_of_each
from featstore.runtime.pages import HUGE_PAGE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
_libc.mmap.restype = c_long
_MOST_PIECES = 1024  # IOV_MAX
_MOST_PROBES = 1 << 18


class Mapping:
    """Not an `mmap.mmap`, which takes a descriptor of its own."""

    def __init__(self, fd: int, offset: int, size: int, flags: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.address: int = address
        span = c_void_p(address), c_size_t(size)
        self.close = weakref.finalize(self, _libc.munmap, *span)
        self.close.atexit = False
        _libc.madvise(*span, mmap.MADV_RANDOM)


def store_rows(fd: int, offsets: Ids, values_at: int, row_bytes: int) -> int:
    """Copies rows to ascending `offsets` of a file, many to a call. Returns how many it could."""
    start = int(offsets[0]) & -HUGE_PAGE  # So that one fault can map a huge page.
    size = (int(offsets[-1]) + row_bytes - start + HUGE_PAGE - 1) & -HUGE_PAGE
    try:
        copy = _libc.process_vm_readv
        pages = Mapping(fd, start, size, mmap.MAP_SHARED)
    except (AttributeError, OSError):
        return 0
    pieces = np.full((len(offsets), 2), row_bytes)
    pieces[:, 0] = offsets + (pages.address - start)
    with contextlib.closing(pages):
        for first in range(0, len(pieces), _MOST_PIECES):
            part = pieces[first : first + _MOST_PIECES]
            source = (c_long * 2)(values_at + first * row_bytes, size := len(part) * row_bytes)
            arguments = c_void_p(part.ctypes.data), c_long(len(part)), source, c_long(1), c_long(0)
            if (copied := copy(os.getpid(), *arguments)) != size:
                return first + max(int(copied), 0) // row_bytes
    return len(pieces)


def claim_pages(array: NDArray[Any], rows: Ids, name: str, for_writing: bool) -> None:
    """Has the system touch each page of `array[rows]`, so that touching it here is safe.

    A page in a hole takes room on the disk when it is first written, and on tmpfs when it is read.
    """
    strides = zip(array.shape[1:], array.strides[1:], strict=True)
    steps = (np.arange(size) * stride for size, stride in strides)
    starts = functools.reduce(np.add.outer, steps, np.zeros(1, np.int64)).ravel()
    # Of a row's bytes, the first and last in each page's worth reach every page that it has.
    edges = np.sort(np.concatenate([starts, starts + array.itemsize - 1]))
    pages = edges // mmap.PAGESIZE
    edges = edges[first_of_each(pages) | first_of_each(pages[::-1])[::-1]]
    output, entry = os.pipe()
    with open(output, "rb", buffering=0) as pipe, open(entry, "wb"):
        for part in np.array_split(rows, len(rows) * len(edges) // _MOST_PROBES + 1):
            addresses = np.add.outer(edges, array.ctypes.data + part * array.strides[0]).ravel()
            addresses = addresses[first_of_each(addresses // mmap.PAGESIZE)]
            for first in range(0, len(addresses), _MOST_PIECES):
                pieces = np.ones((count := min(len(addresses) - first, _MOST_PIECES), 2), np.int64)
                pieces[:, 0] = addresses[first : first + count]
                # One byte of each page goes into the pipe and, for a write, back to its place.
                vector = c_void_p(pieces.ctypes.data), count
                done = _libc.writev(entry, *vector)
                if done == count:
                    done = _libc.readv(output, *vector) if for_writing else len(pipe.read(count))
                if done != count:
                    cause = "The mapped file's disk is full, or has failed"
                    raise OSError(errno.ENOSPC, cause, name)
