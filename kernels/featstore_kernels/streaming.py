"""Copies a large buffer past the CPU's caches, which spares reading the target first."""

from __future__ import annotations

from torch import Tensor

from featstore_kernels.copying import LINE, copy_row, stream_row
from featstore_kernels.intrinsics import fence, fetch_add, int64_pointer
from featstore_kernels.openmp import TeamKernel

_BLOCK_BYTES = 128 << 10
_BYTES_AHEAD = 2048


def stream_copy(target: Tensor, source: Tensor) -> None:
    """For contiguous host tensors of one size, of which `target` starts on a cache line."""
    size = source.nbytes
    _copy_blocks(size // _BLOCK_BYTES, 0, target.data_ptr(), source.data_ptr(), size)


@TeamKernel
def _copy_blocks(arguments_at: int) -> None:
    arguments = int64_pointer(arguments_at)  # The first counts the bytes that have been claimed.
    target, source, size = arguments[1], arguments[2], arguments[3]
    while True:
        start = fetch_add(arguments_at, _BLOCK_BYTES)
        if start >= size:
            break
        length, upcoming = min(size - start, _BLOCK_BYTES), source + start + _BYTES_AHEAD
        if length % LINE:
            copy_row(target + start, source + start, length, upcoming)
        else:
            stream_row(target + start, source + start, length, upcoming)
    fence()
