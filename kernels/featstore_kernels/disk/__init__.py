"""Reads rows of files to any addresses, and writes them.

`merge_rows` turns sorted rows into aligned requests. `read_requests` runs those with plain system
calls, and `uring.IoUring` runs many at once. Both report a failure as `(request, errno)`.
"""

from __future__ import annotations

import errno
import sys
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from featstore_kernels.compiling import inlined, kernel
from featstore_kernels.copying import LINE, copy_row, stream_row
from featstore_kernels.intrinsics import address_of, claim, fence, prefetch

_PAGE = 4096
_ROWS_AHEAD = 6
# The rows `first_row` to `stop_row` start at byte `data_offset` of an open file.
FILE = np.dtype([(name, "i8") for name in ("first_row", "stop_row", "fd", "data_offset", "sector")])
# `length` bytes at `offset` hold the rows `first` to `stop` of the list, within `needed` bytes.
REQUEST = np.dtype(
    [(name, "i8") for name in ("file", "fd", "offset", "length", "needed", "first", "stop")]
)
NO_FAILURE = (-1, 0)
END_OF_FILE = -1

# Unlike ctypes functions, these do not stop Numba from caching their callers.
_TRANSFER = types.int64(types.int32, types.int64, types.int64, types.int64)
_pread = types.ExternalFunction("pread", _TRANSFER)
_pwrite = types.ExternalFunction("pwrite", _TRANSFER)
_errno_location = types.ExternalFunction(
    "__error" if sys.platform == "darwin" else "__errno_location", types.CPointer(types.int32)()
)
_EINTR = errno.EINTR


@kernel
def merge_rows(
    rows: NDArray[np.int64],
    files: NDArray[Any],
    row_bytes: int,
    least_cost: int,
    overhead: int,
    longest: int,
    offsets: NDArray[np.int64],
    requests: NDArray[Any],
    work: NDArray[np.int64],
) -> int:
    """Fills each row's place in its request, and the requests, whose number it returns.

    `rows` are sorted and may repeat. They are divided for the least total cost, where a request
    costs `max(least_cost, overhead + length)` bytes. A request that is then longer than `longest`,
    which must hold any one row, is cut. `work` is `[2, n + 1]`.
    """
    count = first = 0
    for shard in range(len(files)):
        file = files[shard]
        stop = first
        while stop < len(rows) and rows[stop] < file.stop_row:
            stop += 1
        starts = offsets[first:stop]
        for i in range(len(starts)):
            starts[i] = file.data_offset + (rows[first + i] - file.first_row) * row_bytes
        _cheapest_stops(starts, row_bytes, file.sector, least_cost, overhead, work[0], work[1])
        stops, begins = work[0], 0
        for i in range(len(starts)):
            low, high = _sectors(starts[i], row_bytes, file.sector)
            request = requests[max(count - 1, 0)]
            if i == begins or high - request.offset > longest:
                request = requests[count]
                request.file, request.fd, request.offset = shard, file.fd, low
                request.first = first + i
                count += 1
            begins = stops[i] if i == begins else begins
            starts[i] -= request.offset
            request.length, request.needed = high - request.offset, starts[i] + row_bytes
            request.stop = first + i + 1
        first = stop
    return count


@inlined
def _sectors(start: int, row_bytes: int, sector: int) -> tuple[int, int]:
    """Where the sectors that hold a row begin and end."""
    return start & -sector, (start + row_bytes + sector - 1) & -sector


@kernel
def _cheapest_stops(
    starts: NDArray[np.int64],
    row_bytes: int,
    sector: int,
    least_cost: int,
    overhead: int,
    stops: NDArray[np.int64],
    cost_from: NDArray[np.int64],
) -> None:
    """Fills `stops` with where each row's request should stop, if the row begins one.

    This is dynamic programming, from the last row back. A request is either short enough to cost
    `least_cost`, and then takes every row that it can, or else it pays for each byte.
    """
    count = len(starts)
    cost_from[count] = 0
    short_stop, long_stop, long_cost = count, count, 1 << 62
    for i in range(count - 1, -1, -1):
        low = starts[i] & -sector
        while short_stop > i:
            high = _sectors(starts[short_stop - 1], row_bytes, sector)[1]
            if overhead + high - low <= least_cost:
                break
            if high + cost_from[short_stop] < long_cost:
                long_stop, long_cost = short_stop, high + cost_from[short_stop]
            short_stop -= 1
        stops[i], cost_from[i] = long_stop, overhead + long_cost - low
        if short_stop > i and least_cost + cost_from[short_stop] < cost_from[i]:
            stops[i], cost_from[i] = short_stop, least_cost + cost_from[short_stop]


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
        # A streaming copy does not load the target's cache lines, but must fill them whole.
        if (target | size) % (LINE if size < _PAGE else 16) == 0:
            stream_row(target, source, size, upcoming)
        else:
            for line in range(0, min(row_bytes, _PAGE) + LINE - 1, LINE):
                prefetch(targets[later] + line)
            copy_row(target, source, size, upcoming)
    fence()


@kernel
def last_errno() -> int:
    return int(_errno_location()[0])


@kernel
def read_fully(request: Any, buffer: int, done: int) -> int:
    """Reads what is missing after `done` bytes. Returns 0, an errno or `END_OF_FILE`."""
    while done < request.needed:
        # Direct reads must resume on a sector, and a read that ends the file may stop inside one.
        start = done & -4096
        got = _pread(
            np.int32(request.fd), buffer + start, request.length - start, request.offset + start
        )
        if got < 0:
            if last_errno() != _EINTR:
                return last_errno()
        elif start + got <= done:
            return END_OF_FILE
        else:
            done = start + got
    return 0


@kernel
def read_requests(
    staging: NDArray[np.uint8],
    requests: NDArray[Any],
    claimed: NDArray[np.int64],
    offsets: NDArray[np.int64],
    targets: NDArray[np.int64],
    row_bytes: int,
) -> tuple[int, int]:
    """Runs requests one at a time, as long as it can claim one."""
    buffer = address_of(staging, 0)
    while True:
        index = claim(claimed, 1)
        if index >= len(requests):
            return NO_FAILURE
        error = read_fully(requests[index], buffer, 0)
        if error:
            claim(claimed, len(requests))
            return index, error
        deliver(requests[index], buffer, offsets, targets, row_bytes)


@kernel
def write_rows(fd: int, offsets: NDArray[np.int64], values: int, row_bytes: int) -> int:
    """Writes the rows at address `values`, one call per consecutive run. Returns 0 or an errno."""
    first = 0
    while first < len(offsets):
        stop = first + 1
        while stop < len(offsets) and offsets[stop] == offsets[stop - 1] + row_bytes:
            stop += 1
        source, end, offset = values + first * row_bytes, values + stop * row_bytes, offsets[first]
        while source < end:
            wrote = _pwrite(np.int32(fd), source, end - source, offset)
            if wrote >= 0:
                source, offset = source + wrote, offset + wrote
            elif last_errno() != _EINTR:
                return last_errno()
        first = stop
    return 0
