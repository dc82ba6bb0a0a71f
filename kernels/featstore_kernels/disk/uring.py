"""Reads through io_uring, driven by its two system calls and no library.

Layouts and numbers are those of <linux/io_uring.h>, and are the same on x86-64 and AArch64.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from featstore_kernels.compiling import kernel
from featstore_kernels.disk import NO_FAILURE, deliver, last_errno, read_fully
from featstore_kernels.intrinsics import address_of, claim, load_acquire, stack_int64, store_release

DEPTH = 128
_SETUP, _ENTER = 425, 426
_OP_READ = 22
_WAIT_FOR_COMPLETIONS = 1
_HAS_OP_READ = 1 << 3  # IORING_FEAT_RW_CUR_POS, which came with it in Linux 5.6.
_ENTRIES_OFFSET = 0x10000000
_RETRY = (errno.EINTR, errno.EAGAIN, errno.EBUSY)
_PAGE = 4096
_FIRST_BURST = 8

# Indices into struct io_uring_params, read as 32-bit words.
_CQ_ENTRIES, _FEATURES, _SQ_HEAD, _SQ_TAIL, _SQ_ARRAY = 1, 5, 10, 11, 16
_CQ_HEAD, _CQ_TAIL, _CQ_ARRAY = 20, 21, 25
_SUBMISSION = np.dtype(
    {
        "names": ["opcode", "fd", "offset", "address", "length", "tag"],
        "formats": ["u1", "i4", "i8", "i8", "u4", "i8"],
        "offsets": [0, 4, 8, 16, 24, 32],
        "itemsize": 64,
    }
)
_COMPLETION = np.dtype([("tag", "i8"), ("result", "i4"), ("flags", "u4")])
_syscall = types.ExternalFunction("syscall", types.int64(*[types.int64] * 7))


class IoUring:
    """One io_uring instance, for one thread at a time. Raises OSError where there is none."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise OSError(errno.ENOSYS, "io_uring needs Linux")
        params = (ctypes.c_uint32 * 30)()
        self._fd = ctypes.CDLL(None, use_errno=True).syscall(_SETUP, DEPTH, params)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, os.close, self._fd).atexit = False
        if not params[_FEATURES] & _HAS_OP_READ:
            raise OSError(errno.ENOSYS, "io_uring reads need Linux 5.6")

        queues = mmap.mmap(self._fd, params[_SQ_ARRAY] + 4 * DEPTH)
        entries = mmap.mmap(self._fd, DEPTH * _SUBMISSION.itemsize, offset=_ENTRIES_OFFSET)
        np.frombuffer(queues, np.uint32, DEPTH, params[_SQ_ARRAY])[:] = np.arange(DEPTH)
        self._submissions = np.frombuffer(entries, _SUBMISSION)
        self._submissions["opcode"] = _OP_READ
        self._completions = np.frombuffer(
            queues, _COMPLETION, params[_CQ_ENTRIES], params[_CQ_ARRAY]
        )
        base = np.frombuffer(queues, np.uint8).ctypes.data
        self._cursors = tuple(base + params[i] for i in (_SQ_HEAD, _SQ_TAIL, _CQ_HEAD, _CQ_TAIL))

    def read_requests(self, staging: NDArray[np.uint8], *job: Any) -> tuple[int, int]:
        """As `disk.read_requests`, but with as many requests in flight as `staging` holds."""
        queues = (self._fd, self._cursors, self._submissions, self._completions)
        return _read_requests(*queues, staging, *job)


@kernel
def _read_requests(
    fd: int,
    cursors: tuple[int, ...],
    submissions: NDArray[Any],
    completions: NDArray[Any],
    staging: NDArray[np.uint8],
    requests: NDArray[Any],
    claimed: NDArray[np.int64],
    offsets: NDArray[np.int64],
    targets: NDArray[np.int64],
    row_bytes: int,
) -> tuple[int, int]:
    sq_head, sq_tail, cq_head, cq_tail = cursors
    # Staging is a circular buffer, freed in the order of submission. For each read in flight we
    # keep its request's index (-1 once done) and its place in the buffer, counted without wrapping.
    flights, places = stack_int64(DEPTH), stack_int64(DEPTH)
    oldest = newest = free_from = pending = 0
    failure = NO_FAILURE
    index = claim(claimed, 1)

    while index < len(requests) or pending:
        tail = np.int64(load_acquire(sq_tail))
        # The device sees nothing until a call returns, so an empty queue is filled in steps.
        most = _FIRST_BURST + 2 * pending
        while index < len(requests) and newest - oldest < DEPTH and pending < most:
            request = requests[index]
            place = free_from
            if place % len(staging) + request.length > len(staging):
                place += -place % len(staging)
            if newest > oldest and place + request.length > places[oldest % DEPTH] + len(staging):
                break
            flights[newest % DEPTH], places[newest % DEPTH] = index, place
            entry = submissions[tail % DEPTH]
            entry.fd, entry.offset, entry.length = request.fd, request.offset, request.length
            entry.address, entry.tag = address_of(staging, place % len(staging)), newest % DEPTH
            free_from = (place + request.length + _PAGE - 1) & -_PAGE
            tail, newest, pending = tail + 1, newest + 1, pending + 1
            index = claim(claimed, 1)
        store_release(sq_tail, np.uint32(tail))

        unsent = (tail - np.int64(load_acquire(sq_head))) & 0xFFFFFFFF
        # Waking for every completion would cost more than the reads.
        awaited = 0 if pending == most else pending // 4 + 1
        if _syscall(_ENTER, fd, unsent, awaited, _WAIT_FOR_COMPLETIONS, 0, 0) < 0:
            error = last_errno()
            if error not in _RETRY:
                # Take back what was not sent, and let the rest finish before the queue is reused.
                unsent = (tail - np.int64(load_acquire(sq_head))) & 0xFFFFFFFF
                store_release(sq_tail, np.uint32(tail - unsent))
                failure = (min(index, len(requests) - 1), error)
                index, pending = len(requests), pending - int(unsent)

        head = np.int64(load_acquire(cq_head))
        while np.uint32(head) != load_acquire(cq_tail):
            completion = completions[head % len(completions)]
            flight, got = completion.tag, max(int(completion.result), 0)
            request = requests[flights[flight]]
            buffer = address_of(staging, places[flight] % len(staging))
            # A short or failed read is finished by a blocking one, which also finds the cause.
            error = read_fully(request, buffer, got)
            if error:
                failure = (flights[flight], error)
                claim(claimed, len(requests))
            else:
                deliver(request, buffer, offsets, targets, row_bytes)
            flights[flight] = -1
            head, pending = head + 1, pending - 1
        store_release(cq_head, np.uint32(head))
        while oldest < newest and flights[oldest % DEPTH] < 0:
            oldest += 1
    return failure
