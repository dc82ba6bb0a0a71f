"""A graph's arrays that stay in their files, as `np.memmap`s.

Kernels trust a graph that was checked once. So a file that is edited or cut short afterwards could
crash the process, and everything that reads these arrays first asks whether that has happened.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from typing import Any

import numpy as np

from featstore.runtime.pages import is_cut_short, memmap_of
from featstore_kernels.csc import Integers


class MappedFile:
    """Watches the file behind an array. Unlinking it, or renaming another over it, is no change."""

    def __init__(self, array: Integers) -> None:
        self._array, self._whole = array, memmap_of(array)
        self._path = os.fspath(self._whole.filename)
        self._fd = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._fd).atexit = False
        # A write through a mapping moves the file's time only if the page was already saved.
        with contextlib.suppress(OSError):
            os.fdatasync(self._fd)
        self._stamp = _stamp(self._fd)

    def check(self) -> None:
        if _stamp(self._fd) != self._stamp:
            raise _changed(self._path)

    def portable(self) -> Any:
        """What to pickle: the array's place in its file, or its values if the file has moved."""
        self.check()
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(self._path), os.fstat(self._fd)):
                array, whole = self._array, self._whole
                offset = whole.offset + array.ctypes.data - whole.ctypes.data
                return _ByPath(self._stamp, self._path, array.dtype, "r", offset, array.shape)
        return self._array


def can_stay_mapped(array: Integers) -> bool:
    """Whether a change would be noticed. A copy-on-write mapping changes without its file."""
    whole = memmap_of(array) if isinstance(array, np.memmap) else None
    if whole is None or not array.flags.c_contiguous or not whole.filename or whole.mode == "c":
        return False
    return os.path.isfile(whole.filename) and os.path.getsize(whole.filename) == whole.base.size()


def refuse_cut_short(array: Integers) -> None:
    if (whole := memmap_of(array)) is not None and is_cut_short(whole):
        raise _changed(whole.filename or "a file")


def for_random_reads(array: Integers) -> Integers:
    memmap_of(array).base.madvise(mmap.MADV_RANDOM)  # Readahead would evict more than it saves.
    return np.asarray(array)


def map_again(stamp: tuple[int, int], path: str, *place: Any) -> Integers:
    if _stamp(path) != stamp:  # Its edges are not checked again.
        raise _changed(path)
    return for_random_reads(np.memmap(path, *place))


class _ByPath:
    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return map_again, self._arguments


def _stamp(file: int | str) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


def _changed(path: str) -> ValueError:
    return ValueError(
        f"{path} has changed since it was mapped; load it again and build a new graph, or open "
        "the dataset again"
    )
