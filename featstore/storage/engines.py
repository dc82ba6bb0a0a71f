"""Two ways to keep many reads in flight: io_uring, and threads where the system refuses it."""

from __future__ import annotations

import contextlib
import os
import queue
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featstore.dtypes import Bytes, Ids
from featstore.runtime import limits, pages
from featstore.storage.files import LARGEST_SECTOR
from featstore_kernels import disk
from featstore_kernels.disk.uring import IoUring
from featstore_kernels.threads import run_together

Lane = Callable[..., tuple[int, int]]
"""Runs requests on one thread, through its own part of the staging buffer."""

_LONGEST_REQUEST = 1 << 20
_COPIED_PER_LANE = 1 << 20
_READ_THREADS = 32
_MOST_RINGS = 4
_CORES_PER_RING = 4


class Engine:
    """Runs requests through about `staging_bytes` of memory. Callers share its lanes."""

    def __init__(self, staging_bytes: int, row_bytes: int) -> None:
        self.row_bytes = row_bytes
        self._idle: queue.SimpleQueue[Lane] = queue.SimpleQueue()
        one_row = (row_bytes // LARGEST_SECTOR + 2) * LARGEST_SECTOR
        self.staging: Bytes = pages.zeros(max(staging_bytes, one_row), for_direct_reads=True)
        most_lanes = len(self.staging) // one_row
        try:
            # With two, one keeps the disk busy while the other copies or faults pages in.
            cores = limits.within_cpu_quota(os.cpu_count() or 1)
            count = min(max(cores // _CORES_PER_RING, 2), _MOST_RINGS, most_lanes)
            parts = self._divide_staging(count)
            lanes: list[Lane] = [partial(IoUring().read_requests, part) for part in parts]
            self.name, in_flight, self._requests_per_lane = "io_uring", 4, 128
        except OSError:
            parts = self._divide_staging(min(_READ_THREADS, most_lanes))
            lanes = [partial(disk.read_requests, part) for part in parts]
            self.name, in_flight, self._requests_per_lane = "threads", 1, 4
        for lane in lanes:
            self._idle.put(lane)
        self.longest_request = max(min(len(parts[0]) // in_flight, _LONGEST_REQUEST), one_row)

    def run(self, requests: NDArray[Any], offsets: Ids, targets: Ids) -> tuple[int, int]:
        """Returns a failed request's index and errno, or `NO_FAILURE`."""
        claimed = np.zeros(1, np.int64)
        wanted = len(requests) // self._requests_per_lane + 1
        wanted += len(targets) * self.row_bytes // _COPIED_PER_LANE
        taken: list[Lane] = []

        def work() -> tuple[int, int]:
            lane = taken.pop()
            try:
                return lane(requests, claimed, offsets, targets, self.row_bytes)
            finally:
                self._idle.put(lane)

        try:
            taken.append(self._idle.get())
            with contextlib.suppress(queue.Empty):
                while len(taken) < wanted:
                    taken.append(self._idle.get_nowait())
            return max(run_together(work, len(taken)))
        finally:
            while taken:
                self._idle.put(taken.pop())

    def _divide_staging(self, lanes: int) -> list[Bytes]:
        size = len(self.staging) // lanes // LARGEST_SECTOR * LARGEST_SECTOR
        return [self.staging[lane * size : (lane + 1) * size] for lane in range(lanes)]
