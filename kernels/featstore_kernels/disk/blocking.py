"""Reads and writes with plain system calls. A failure is `(index, errno)`."""

from __future__ import annotations

import errno
import sys
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from featstore_kernels.disk.requests import deliver
from featstore_kernels.intrinsics import address_of, claim, kernel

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
