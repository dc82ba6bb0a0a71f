"""Copies memory on the CPU: a row while prefetching a later one, or a whole large buffer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from featstore_kernels.compiling import inlined
from featstore_kernels.intrinsics import (
    copy_bytes,
    fence,
    prefetch,
    stream_16_bytes,
    stream_64_bytes,
)
from featstore_kernels.threads import Team, TeamKernel, claim_next

if TYPE_CHECKING:
    from torch import Tensor

LINE = 64
"""The bytes in a line of the CPU's cache."""
_BLOCK_BYTES = 128 << 10
_BYTES_AHEAD = 2048


@inlined
def copy_row(target: int, source: int, size: int, upcoming: int) -> None:
    """Copies in fixed-size pieces, the last overlapping, and prefetches the row at `upcoming`.

    A line is prefetched per line copied: a whole row's worth at once stalls the core.
    """
    if size >= LINE:
        for offset in range(0, size - LINE, LINE):
            prefetch(upcoming + offset)
            copy_bytes(target + offset, source + offset, LINE)
        prefetch(upcoming + size - LINE)
        prefetch(upcoming + size - 1)
        copy_bytes(target + size - LINE, source + size - LINE, LINE)
        return
    prefetch(upcoming)
    if size >= 32:
        _copy_both_ends(target, source, size, 32)
    elif size >= 16:
        _copy_both_ends(target, source, size, 16)
    elif size >= 8:
        _copy_both_ends(target, source, size, 8)
    elif size >= 4:
        _copy_both_ends(target, source, size, 4)
    elif size >= 2:
        _copy_both_ends(target, source, size, 2)
    else:
        copy_bytes(target, source, 1)


@inlined
def _copy_both_ends(target: int, source: int, size: int, piece: int) -> None:
    copy_bytes(target, source, piece)
    copy_bytes(target + size - piece, source + size - piece, piece)


@inlined
def stream_row(target: int, source: int, size: int, upcoming: int) -> None:
    """`copy_row` past the caches, for a target and a size that are multiples of 16."""
    offset = 0
    while (target + offset) % LINE:
        stream_16_bytes(target + offset, source + offset)
        offset += 16
    prefetch(upcoming)
    while offset + LINE <= size:
        prefetch(upcoming + offset + LINE - 1)
        stream_64_bytes(target + offset, source + offset)
        offset += LINE
    prefetch(upcoming + size - 1)
    while offset < size:
        stream_16_bytes(target + offset, source + offset)
        offset += 16


def stream_copy(target: Tensor, source: Tensor) -> None:
    """Copies past the CPU's caches, which saves reading the target first.

    Both are contiguous host tensors of one size, and `target` starts on a cache line.
    """
    size = source.nbytes
    _copy_blocks(size // _BLOCK_BYTES, target.data_ptr(), source.data_ptr(), size)


@TeamKernel
def _copy_blocks(team: Team, target: int, source: int, size: int) -> None:
    while True:
        start = claim_next(team, _BLOCK_BYTES)
        if start >= size:
            break
        length, upcoming = min(size - start, _BLOCK_BYTES), source + start + _BYTES_AHEAD
        if length % LINE:
            copy_row(target + start, source + start, length, upcoming)
        else:
            stream_row(target + start, source + start, length, upcoming)
    fence()
