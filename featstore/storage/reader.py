"""Reads sorted rows from files, with merged requests of which many are in flight at once."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featstore.dtypes import Bytes, Ids
from featstore.ids import sort_together
from featstore.runtime import limits, pages
from featstore.runtime.registry import reset_in_children
from featstore.storage.files import LARGEST_SECTOR, FileShard
from featstore.storage.packed import PackedRows
from featstore.storage.watches import cut_short
from featstore_kernels import disk
from featstore_kernels.disk import END_OF_FILE, FILE, NO_FAILURE, REQUEST, merge_rows
from featstore_kernels.disk.uring import IoUring
from featstore_kernels.threads import run_together


class DiskCost(NamedTuple):
    """What a device takes, in seconds, with its queue full. The defaults are a plain SSD's."""

    per_request: float = 1 / 150e3
    per_byte: float = 1 / 2e9
    added_part: float = 1
    """The part of a short request's time that a long one still takes, on top of its bytes.

    It is small where the request rate and the bandwidth are separate limits, as on cloud volumes.
    """

    @property
    def merge_distance(self) -> int:
        """The widest gap that can be cheaper to read through than to skip with another request."""
        return int(self.per_request / self.per_byte)

    def seconds(self, lengths: Ids) -> float:
        """The time for requests of these lengths."""
        long = self.added_part * self.per_request + lengths * self.per_byte
        return float(np.maximum(long, self.per_request).sum())

    def pass_seconds(self, rows: Any, row_bytes: int, table_bytes: Any) -> Any:
        """The time to read so many rows, spread at random, in one sorted and merged pass."""
        mean_gap = _mean_gap(rows, row_bytes, table_bytes)
        # Gaps are exponential. If the two prices add, each costs the lesser of its bytes and a
        # request. If they do not, a request takes along all the rows within the merge distance.
        distance, pitch = max(self.merge_distance, row_bytes), row_bytes + mean_gap
        added = row_bytes - mean_gap * np.expm1(-self.merge_distance / mean_gap)
        apart = distance * pitch / (distance + mean_gap)
        return rows * (apart + self.added_part * (added - apart)) * self.per_byte

    def pass_bytes(self, rows: Any, row_bytes: int, table_bytes: Any, padding: int) -> Any:
        """What that pass moves: the rows, the gaps read through, and `padding` per request."""
        mean_gap = _mean_gap(rows, row_bytes, table_bytes)
        skipped = np.exp(-(self.merge_distance + padding) / mean_gap)
        # A gap that is skipped is on average `mean_gap` longer than the shortest such gap.
        return rows * (row_bytes + mean_gap - skipped * (self.merge_distance + mean_gap))


def _mean_gap(rows: Any, row_bytes: int, table_bytes: Any) -> Any:
    return np.maximum(table_bytes / np.maximum(rows, 1e-9) - row_bytes, 1e-9)


Runner = Callable[..., tuple[int, int]]
"""Runs requests on one thread, through its own part of the staging buffer."""

_LONGEST_REQUEST = 1 << 20
_COPIED_PER_RUNNER = 1 << 20
_READ_THREADS = 32
_MOST_RINGS = 4
_CORES_PER_RING = 4


class Engine:
    """Runs requests through about `staging_bytes` of memory. Callers share its runners."""

    def __init__(self, staging_bytes: int, row_bytes: int) -> None:
        self.row_bytes = row_bytes
        self._idle: queue.SimpleQueue[Runner] = queue.SimpleQueue()
        one_row = (row_bytes // LARGEST_SECTOR + 2) * LARGEST_SECTOR
        self.staging: Bytes = pages.zeros(max(staging_bytes, one_row), is_inherited=False)
        most_runners = len(self.staging) // one_row
        try:
            # With two, one keeps the disk busy while the other copies or faults pages in.
            cores = limits.within_cpu_quota(os.cpu_count() or 1)
            count = min(max(cores // _CORES_PER_RING, 2), _MOST_RINGS, most_runners)
            parts = self._divide_staging(count)
            runners: list[Runner] = [partial(IoUring().read_requests, part) for part in parts]
            self.name, in_flight, self._requests_per_runner = "io_uring", 4, 128
        except OSError:
            parts = self._divide_staging(min(_READ_THREADS, most_runners))
            runners = [partial(disk.read_requests, part) for part in parts]
            self.name, in_flight, self._requests_per_runner = "threads", 1, 4
        for runner in runners:
            self._idle.put(runner)
        self.longest_request = max(min(len(parts[0]) // in_flight, _LONGEST_REQUEST), one_row)

    def run(self, requests: NDArray[Any], offsets: Ids, targets: Ids) -> tuple[int, int]:
        """Returns a failed request's index and errno, or `NO_FAILURE`."""
        claimed = np.zeros(1, np.int64)
        wanted = len(requests) // self._requests_per_runner + 1
        wanted += len(targets) * self.row_bytes // _COPIED_PER_RUNNER
        taken: list[Runner] = []

        def work() -> tuple[int, int]:
            runner = taken.pop()
            try:
                return runner(requests, claimed, offsets, targets, self.row_bytes)
            finally:
                self._idle.put(runner)

        try:
            taken.append(self._idle.get())
            with contextlib.suppress(queue.Empty):
                while len(taken) < wanted:
                    taken.append(self._idle.get_nowait())
            return max(run_together(work, len(taken)))
        finally:
            while taken:
                self._idle.put(taken.pop())

    def _divide_staging(self, runners: int) -> list[Bytes]:
        size = len(self.staging) // runners // LARGEST_SECTOR * LARGEST_SECTOR
        return [self.staging[runner * size : (runner + 1) * size] for runner in range(runners)]


_SHORTEST_TIMED = 1e-3  # A shorter round does not fill the queue.
_SECONDS_PER_CORRECTION = 0.5
_LARGEST_CORRECTION = 4


class Disk:
    """A device's cost, first as it was measured when idle, and then corrected by its real work."""

    def __init__(self, idle: DiskCost) -> None:
        self.cost = self._idle = idle
        self.reset_after_fork()
        reset_in_children(self)

    def reset_after_fork(self) -> None:
        self._lock = threading.Lock()
        self._rounds: dict[object, float] = {}
        """When each round of requests in progress began."""
        self._counted_until = 0.0
        self._totals = np.zeros(4)

    def run_timed(self, run: Callable[[], None], lengths: Ids, wanted_bytes: int) -> None:
        """Calls `run`, which reads requests of these lengths to get so many bytes of rows."""
        if (expected := self.cost.seconds(lengths)) < _SHORTEST_TIMED:
            return run()
        self._rounds[run] = time.perf_counter()
        try:
            run()
            with self._lock:
                # Rounds overlap, and each moment in which the device was busy counts once.
                since = max(min(self._rounds.copy().values()), self._counted_until)
                self._counted_until = time.perf_counter()
                self._totals += self._counted_until - since, expected, lengths.sum(), wanted_bytes
                if self._totals[0] >= _SECONDS_PER_CORRECTION:
                    self._correct(*self._totals)
                    self._totals[:] = 0
        finally:
            del self._rounds[run]

    def _correct(self, taken: float, expected: float, read: float, wanted: float) -> None:
        """Blames the error on the two prices, each by its part in the expected time."""
        if wanted > read / 2:  # Copying the rows took much of that time, whatever the requests.
            return
        cost, idle, for_bytes = self.cost, self._idle, read * self.cost.per_byte / expected
        errors = np.sqrt(taken / expected) ** np.array([1 - for_bytes, for_bytes])
        factors = np.clip(
            errors * cost[:2] / idle[:2], 1 / _LARGEST_CORRECTION, _LARGEST_CORRECTION
        )
        per_request, per_byte = (factors * idle[:2]).tolist()
        self.cost = DiskCost(per_request, per_byte, idle.added_part)


_ROWS_PER_ROUND = 1 << 18  # Bounds the request list.
SMALLEST_MEASURED = 64 << 20
_PROBE_REQUESTS = 512
_PROBE_BYTES = 16 << 20
_LEAST_ADDED_PART = 1 / 16  # Each request also takes some of the processor's time.
_measured: dict[tuple[int, str], Disk] = {}


class DiskReader:
    """Reads the file shards of one table, given with their first rows.

    `report` is told the number of requests and of bytes after each round. The rows that `packed`
    has are read from there.
    """

    def __init__(
        self,
        shards: Sequence[tuple[int, FileShard]],
        staging_bytes: int,
        report: Callable[[int, int], None],
        packed: PackedRows | None = None,
    ) -> None:
        self._packed = packed
        shards = [*shards, (packed.copy.num_rows, packed.shard)] if packed else shards
        self._shards = [shard for _, shard in shards]
        self._files = np.array(
            [(row, row + s.num_rows, s.fd, s.data_offset, s.sector) for row, s in shards], FILE
        )
        self._report = report
        self._row_bytes = self._shards[0].row_bytes
        self.engine = Engine(staging_bytes, self._row_bytes)
        self._disk = self._measured_disk()

    @property
    def cost(self) -> DiskCost:
        return self._disk.cost if self._disk else DiskCost()

    def fetch(self, rows: Ids, address: int, positions: Ids, stride: int | None = None) -> None:
        """Reads each of the sorted `rows` to `address + position * stride`, by default a row's."""
        addresses = address + positions * (stride or self._row_bytes)
        if self._packed:
            rows, order = sort_together(self._packed.places(rows), np.arange(len(rows)))
            addresses = addresses[order]
        cost, longest = self.cost, self.engine.longest_request
        prices = cost.merge_distance, int(cost.added_part * cost.merge_distance)
        for start in range(0, len(rows), _ROWS_PER_ROUND):
            part, targets = (array[start : start + _ROWS_PER_ROUND] for array in (rows, addresses))
            offsets, requests = np.empty_like(part), np.empty(len(part), REQUEST)
            work = np.empty((2, len(part) + 1), np.int64)
            count = merge_rows(
                part, self._files, self._row_bytes, *prices, longest, offsets, requests, work
            )
            run = partial(self._run, requests[:count], offsets, targets)
            lengths = requests["length"][:count]
            if self._disk:
                self._disk.run_timed(run, lengths, len(part) * self._row_bytes)
            else:
                run()
            self._report(count, int(lengths.sum()))

    def _run(self, requests: np.ndarray, offsets: Ids, targets: Ids) -> None:
        index, error = failure = self.engine.run(requests, offsets, targets)
        if failure != NO_FAILURE:
            path = self._shards[requests["file"][index]].name
            raise (
                cut_short(path)
                if error == END_OF_FILE
                else OSError(error, os.strerror(error), path)
            )

    def _measured_disk(self) -> Disk | None:
        """Measured once per device, on a file large enough for the answer to matter."""
        file = max(range(len(self._shards)), key=lambda i: self._shards[i].size)
        if self._packed and self._shards[-1].size >= SMALLEST_MEASURED:
            file = len(self._shards) - 1  # It may be on another device, and gets most reads.
        key = os.fstat(self._shards[file].fd).st_dev, self.engine.name
        if key not in _measured and _written(self._shards[file]) >= SMALLEST_MEASURED:
            longest = min(self.engine.longest_request, _PROBE_BYTES)
            per_request = self._time(file, _PROBE_REQUESTS, LARGEST_SECTOR)
            per_byte = self._time(file, _PROBE_BYTES // longest, longest) / longest
            # At this length a request's bytes take as long as a short request does.
            sectors = min(per_request / per_byte, longest) // LARGEST_SECTOR
            length = max(int(sectors), 1) * LARGEST_SECTOR
            seconds = self._time(file, min(_PROBE_REQUESTS, _PROBE_BYTES // length), length)
            added = np.clip((seconds - length * per_byte) / per_request, _LEAST_ADDED_PART, 1)
            _measured[key] = Disk(DiskCost(per_request, per_byte, float(added)))
        return _measured.get(key)

    def _time(self, file: int, count: int, length: int) -> float:
        """Seconds per request of `length` bytes at random places: the best of three tries."""
        shard, nothing = self._shards[file], np.empty(0, np.int64)
        length -= length % LARGEST_SECTOR
        places = np.random.default_rng().integers(
            (_written(shard) - length) // LARGEST_SECTOR, size=(3, count)
        )
        requests = np.zeros(count, REQUEST)
        requests["file"], requests["fd"] = file, shard.fd
        requests["length"] = requests["needed"] = length
        seconds = []
        for sectors in places:
            requests["offset"] = np.sort(sectors) * LARGEST_SECTOR
            start = time.perf_counter()
            self._run(requests, nothing, nothing)
            seconds.append(time.perf_counter() - start)
        return min(seconds) / count


def _written(shard: FileShard) -> int:
    """The bytes before its first hole. Reading a hole does not reach the device."""
    try:
        return min(os.lseek(shard.fd, 0, os.SEEK_HOLE), shard.size)
    except OSError:
        return shard.size
