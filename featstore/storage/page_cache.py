"""What the operating system already has of a file, and hints about what it should have."""

from __future__ import annotations

import contextlib
import os
from mmap import PAGESIZE

import numpy as np

from featstore.dtypes import Bytes, Ids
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


def has(fd: int, offset: int) -> bool:
    """Also true where the system cannot tell."""
    try:
        os.preadv(fd, [bytearray(1)], offset, os.RWF_NOWAIT)
    except (AttributeError, OSError) as error:
        return not isinstance(error, BlockingIOError)
    return True


def ask_for(fd: int, pages: Ids) -> None:
    """Starts reading the sorted, distinct `pages`. Call it only once `has` has said no."""
    starts = np.flatnonzero((np.diff(pages, prepend=-2) != 1) | (pages % _PAGES_PER_HINT == 0))
    counts = np.diff(starts, append=len(pages))
    for page, count in zip(pages[starts].tolist(), counts.tolist(), strict=True):
        os.posix_fadvise(fd, page * PAGESIZE, count * PAGESIZE, os.POSIX_FADV_WILLNEED)


def start_writing(fd: int, offset: int, size: int) -> None:
    """Sends a range on its way to the disk, which leaves less for a flush to wait for."""
    with contextlib.suppress(AttributeError, OSError):
        os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)
