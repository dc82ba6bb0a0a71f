"""Reads and writes that go through the operating system's page cache.

Updates do, because rows need not fill sectors. A system call touches each mapped page first:
if the file has shrunk or the disk is full, those return an error, where a plain access would kill
the process.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import time
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featstore.dtypes import Bytes, Ids
from featstore.ids import first_of_each, sorted_distinct
from featstore.runtime.pages import HUGE_PAGE
from featstore_kernels import disk
from featstore_kernels.threads import run_together, team_size

_PIECE_BYTES = 4 << 20
_PAGES_PER_HINT = 32  # Linux ignores what goes past its read-ahead limit.


def read_cached(fd: int, offset: int, out: Bytes) -> int:
    """Fills `out` for as long as that needs no disk, and returns the bytes that it filled."""
    starts, stops = iter(range(0, len(out), _PIECE_BYTES)), [len(out)]

    def work() -> None:
        while len(stops) == 1 and (start := next(starts, None)) is not None:
            piece, got = out[start : start + _PIECE_BYTES], 0
            with contextlib.suppress(AttributeError, OSError):
                got = os.preadv(fd, [piece.data], offset + start, os.RWF_NOWAIT)
            if got < len(piece):
                stops.append(start + got)

    run_together(work, min(team_size(), len(out) // _PIECE_BYTES))
    return min(stops)


def _is_cached(fd: int, offset: int) -> bool:
    """Also true where the system cannot tell."""
    try:
        os.preadv(fd, [bytearray(1)], offset, os.RWF_NOWAIT)
    except (AttributeError, OSError) as error:
        return not isinstance(error, BlockingIOError)
    return True


def _start_reading(fd: int, pages: Ids) -> None:
    """Starts reading the sorted, distinct `pages`. Call it only once `_is_cached` has said no."""
    starts = np.flatnonzero((np.diff(pages, prepend=-2) != 1) | (pages % _PAGES_PER_HINT == 0))
    counts = np.diff(starts, append=len(pages))
    for page, count in zip(pages[starts].tolist(), counts.tolist(), strict=True):
        os.posix_fadvise(fd, page * mmap.PAGESIZE, count * mmap.PAGESIZE, os.POSIX_FADV_WILLNEED)


def _start_writing(fd: int, offset: int, size: int) -> None:
    """Sends a range on its way to the disk, which leaves less for a flush to wait for."""
    with contextlib.suppress(AttributeError, OSError):
        os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)


_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
_libc.mmap.restype = c_long
_MOST_PIECES = 1024  # IOV_MAX
_MOST_PROBES = 1 << 18


class FileMap:
    """A writable map of a file. Unlike `mmap.mmap`, it takes no descriptor of its own."""

    def __init__(self, fd: int, offset: int, size: int, flags: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.address: int = address
        span = c_void_p(address), c_size_t(size)
        self.close = weakref.finalize(self, _libc.munmap, *span)
        self.close.atexit = False
        _libc.madvise(*span, mmap.MADV_RANDOM)


def _store_rows(fd: int, offsets: Ids, values_at: int, row_bytes: int) -> int:
    """Copies rows to ascending `offsets` of a file, many to a call. Returns how many it could."""
    start = int(offsets[0]) & -HUGE_PAGE  # So that one fault can map a huge page.
    size = (int(offsets[-1]) + row_bytes - start + HUGE_PAGE - 1) & -HUGE_PAGE
    try:
        copy = _libc.process_vm_readv
        pages = FileMap(fd, start, size, mmap.MAP_SHARED)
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


def fault_in_pages(array: NDArray[Any], rows: Ids, name: str, for_writing: bool) -> None:
    """Has the system touch each page of `array[rows]`, so that touching it here is safe.

    A page in a hole takes room on the disk when it is first written, and on tmpfs when it is read.
    """
    strides = zip(array.shape[1:], array.strides[1:], strict=True)
    steps = (np.arange(size) * stride for size, stride in strides)
    starts = functools.reduce(np.add.outer, steps, np.zeros(1, np.int64)).ravel()
    # Keep the first and last offset in each page-sized part of a row. They touch all its pages.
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


_ROWS_PER_ROUND = 4096
_FEW_RUNS = 16
_PROBES = 8
_MAPPED_BYTES_PER_RUN = 2 * mmap.PAGESIZE
_LONG_RUN = 256 << 10


def write_rows(fd: int, data_offset: int, rows: Ids, values_at: int, row_bytes: int) -> int:
    """Writes the distinct `rows` in order. Returns 0 or an errno."""
    # A mapping may be half as fast as pwrite or ten times as fast, depending on the size of the
    # page cache's pages. So both are timed, and each round uses the quicker.
    seconds_by_mapping = {False: 0.0, True: 0.0}
    for first in range(0, len(rows), _ROWS_PER_ROUND):
        part, part_at = rows[first : first + _ROWS_PER_ROUND], values_at + first * row_bytes
        offsets, runs = data_offset + part * row_bytes, len(part)
        if runs > _FEW_RUNS:
            runs = 1 + int(np.count_nonzero(part[1:] - part[:-1] != 1))
        maps = False
        if runs > _FEW_RUNS:
            _load_pages(fd, offsets, row_bytes)
            is_dense = offsets[-1] - offsets[0] <= runs * _MAPPED_BYTES_PER_RUN
            maps = bool(is_dense) and seconds_by_mapping[True] < seconds_by_mapping[False]
        start = time.perf_counter()
        done = _store_rows(fd, offsets, part_at, row_bytes) if maps else 0
        if failure := disk.write_rows(fd, offsets[done:], part_at + done * row_bytes, row_bytes):
            return failure
        seconds_by_mapping[maps] = time.perf_counter() - start
        if runs == 1 and (size := len(part) * row_bytes) >= _LONG_RUN:
            _start_writing(fd, int(offsets[0]), size)
    return 0


def _load_pages(fd: int, offsets: Ids, row_bytes: int) -> None:
    """Asks at once for the pages that rows fill in part. Each write would wait for its own."""
    probes = offsets[:: len(offsets) // _PROBES].tolist()
    if not all(_is_cached(fd, offset) for offset in probes):
        ends = np.concatenate([offsets, offsets + row_bytes])
        _start_reading(fd, sorted_distinct(ends[ends % mmap.PAGESIZE != 0] // mmap.PAGESIZE))
