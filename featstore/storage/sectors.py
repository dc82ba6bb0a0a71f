"""Asks Linux how direct reads of a file must be aligned.

Trying a read is not enough: some file systems serve a misaligned one from the page cache.
"""

from __future__ import annotations

import ctypes
import os
import struct

SMALLEST_SECTOR = 512
_AT_EMPTY_PATH, _STATX_DIOALIGN = 0x1000, 0x2000
_STATX = struct.Struct("=I148xII96x")  # The fields given, and the memory's and offsets' alignments.
_BTRFS = 0x9123683E
_libc = ctypes.CDLL(None)


def stated_sector(fd: int) -> int | None:
    """The alignment in bytes, 0 if direct reads are refused, or None if Linux does not say."""
    answer = ctypes.create_string_buffer(_STATX.size)
    statx = getattr(_libc, "statx", None)  # Since glibc 2.28.
    if statx and statx(fd, b"", _AT_EMPTY_PATH, _STATX_DIOALIGN, answer) == 0:
        given, of_memory, of_offsets = _STATX.unpack(answer.raw)
        if given & _STATX_DIOALIGN:  # Since Linux 6.1, on some file systems.
            return int(of_offsets and max(of_offsets, of_memory, SMALLEST_SECTOR))
    # The answer of `fstatfs` is shorter, and begins with the kind of file system.
    is_btrfs = _libc.fstatfs(fd, answer) == 0 and struct.unpack_from("I", answer)[0] == _BTRFS
    return os.fstatvfs(fd).f_bsize if is_btrfs else None
