"""Turns sorted rows into aligned, merged read requests."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from featstore_kernels.copying import LINE, copy_row, stream_row
from featstore_kernels.intrinsics import fence, kernel, prefetch

_PAGE = 4096
_ROWS_AHEAD = 6
# The rows `first_row` to `stop_row` start at byte `data_offset` of an open file.
FILE = np.dtype([(name, "i8") for name in ("first_row", "stop_row", "fd", "data_offset", "sector")])
# `length` bytes at `offset` hold the rows `first` to `stop` of the list, within `needed` bytes.
REQUEST = np.dtype(
    [(name, "i8") for name in ("file", "fd", "offset", "length", "needed", "first", "stop")]
)


@kernel
def merge_rows(
    rows: NDArray[np.int64],
    files: NDArray[Any],
    row_bytes: int,
    widest_gap: int,
    longest: int,
    offsets: NDArray[np.int64],
    requests: NDArray[Any],
) -> int:
    """Fills each row's place in its request, and the requests, whose number it returns.

    `rows` are sorted and may repeat. Neighbours share a request if at most `widest_gap` unwanted
    bytes lie between their sectors and it stays within `longest`, which must hold any one row.
    """
    count = shard = 0
    for i in range(len(rows)):
        while rows[i] >= files[shard].stop_row:
            shard += 1
        file = files[shard]
        start = file.data_offset + (rows[i] - file.first_row) * row_bytes
        low, high = start & -file.sector, (start + row_bytes + file.sector - 1) & -file.sector
        request = requests[max(count - 1, 0)]
        if (
            count == 0
            or request.file != shard
            or low - (request.offset + request.length) > widest_gap
            or high - request.offset > longest
        ):
            request = requests[count]
            request.file, request.fd, request.offset, request.first = shard, file.fd, low, i
            count += 1
        offsets[i] = start - request.offset
        request.length, request.needed = high - request.offset, offsets[i] + row_bytes
        request.stop = i + 1
    return count


@kernel
def deliver(
    request: Any, buffer: int, offsets: Any, targets: NDArray[np.int64], row_bytes: int
) -> None:
    """Copies the rows of a request that has arrived at `buffer` to their targets."""
    i = request.first
    while i < request.stop:
        source, target, size = buffer + offsets[i], targets[i], row_bytes
        i += 1
        while i < request.stop and (buffer + offsets[i], targets[i]) == (
            source + size,
            target + size,
        ):
            i, size = i + 1, size + row_bytes
        later = min(i + _ROWS_AHEAD, request.stop - 1)
        upcoming = buffer + offsets[later] if size < _PAGE else source + _PAGE
        # Streaming spares loading the target's lines, if it can fill them.
        if (target | size) % (LINE if size < _PAGE else 16) == 0:
            stream_row(target, source, size, upcoming)
        else:
            for line in range(0, min(row_bytes, _PAGE) + LINE - 1, LINE):
                prefetch(targets[later] + line)
            copy_row(target, source, size, upcoming)
    fence()
