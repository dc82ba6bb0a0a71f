"""Maps parts of files, for the operating system's use alone.

Touching such memory here would kill the process if the file had shrunk or the disk were full. A
system call that touches it returns an error instead.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p

import numpy as np

from featstore.dtypes import Ids
from featstore.memory.pages import HUGE_PAGE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
_libc.mmap.restype = c_long
_MOST_PIECES = 1024  # IOV_MAX
_MARK = b"/dev/null/\0"  # No directory. Rows can spell a path that exists: 46 is ".".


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


class RewriteWatch:
    """Notices that a file has been emptied, as `np.save` and `cp` do before they write.

    Its times cannot tell that from another rank's update. But emptying a file, and nothing else,
    takes away private copies of its first page. Ours holds a path, for `access` to read.
    """

    def __init__(self, fd: int, path: str) -> None:
        self._path = path
        self._page: Mapping | None = None
        try:
            page = Mapping(fd, 0, len(_MARK), mmap.MAP_PRIVATE)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                return  # Some file systems cannot map.
            cause = "Each shard takes a memory map. Raise vm.max_map_count, or use fewer shards"
            raise OSError(error.errno, cause, path) from None
        output, entry = os.pipe()
        with open(output, "rb"), open(entry, "wb", buffering=0) as pipe:
            pipe.write(_MARK)
            _libc.read(output, c_void_p(page.address), len(_MARK))
        if _is_marked(page):  # An empty file has no first page.
            self._page = page

    def check(self) -> None:
        if (page := self._page) and not _is_marked(page):
            cause = "The file was saved anew or cut short while it was open; make a new feature"
            raise OSError(errno.ESTALE, cause, self._path)

    def close(self) -> None:
        self._page = None


def _is_marked(page: Mapping) -> bool:
    failed = _libc.access(c_void_p(page.address), os.F_OK)
    return bool(failed) and ctypes.get_errno() == errno.ENOTDIR
