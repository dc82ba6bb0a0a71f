"""Fetches sorted rows from files, with merged and asynchronous requests."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence

import numpy as np

from featstore.dtypes import Ids
from featstore.storage.cost import DiskCost
from featstore.storage.engines import Engine
from featstore.storage.file_watch import cut_short
from featstore.storage.files import LARGEST_SECTOR, FileShard
from featstore_kernels.disk import END_OF_FILE, FILE, NO_FAILURE, REQUEST, merge_rows

_ROWS_PER_ROUND = 1 << 18  # Bounds the request list.
SMALLEST_MEASURED = 64 << 20
_PROBE_REQUESTS = 512
_PROBE_BYTES = 16 << 20
_measured: dict[tuple[int, str], DiskCost] = {}


class DiskReader:
    """Reads the file shards of one table, given with their first rows.

    `report` is told the number of requests and of bytes after each round.
    """

    def __init__(
        self,
        shards: Sequence[tuple[int, FileShard]],
        staging_bytes: int,
        report: Callable[[int, int], None],
    ) -> None:
        self._shards = [shard for _, shard in shards]
        self._files = np.array(
            [(row, row + s.num_rows, s.fd, s.data_offset, s.sector) for row, s in shards], FILE
        )
        self._report = report
        self._row_bytes = self._shards[0].row_bytes
        self.engine = Engine(staging_bytes, self._row_bytes)
        self.cost = self._cost()

    def fetch(self, rows: Ids, address: int, positions: Ids) -> None:
        """Reads each of the sorted `rows` to its position in the buffer at `address`."""
        for start in range(0, len(rows), _ROWS_PER_ROUND):
            part = rows[start : start + _ROWS_PER_ROUND]
            offsets, requests = np.empty_like(part), np.empty(len(part), REQUEST)
            limits = self.cost.merge_distance, self.engine.longest_request
            count = merge_rows(part, self._files, self._row_bytes, *limits, offsets, requests)
            targets = address + positions[start : start + _ROWS_PER_ROUND] * self._row_bytes
            self._run(requests[:count], offsets, targets)
            self._report(count, int(requests["length"][:count].sum()))

    def _run(self, requests: np.ndarray, offsets: Ids, targets: Ids) -> None:
        index, error = failure = self.engine.run(requests, offsets, targets)
        if failure != NO_FAILURE:
            path = self._shards[requests["file"][index]].name
            raise (
                cut_short(path)
                if error == END_OF_FILE
                else OSError(error, os.strerror(error), path)
            )

    def _cost(self) -> DiskCost:
        """Measured once per device, on a file large enough for the answer to matter."""
        file = max(range(len(self._shards)), key=lambda i: self._shards[i].size)
        key = os.fstat(self._shards[file].fd).st_dev, self.engine.name
        if key not in _measured and _written(self._shards[file]) >= SMALLEST_MEASURED:
            longest = min(self.engine.longest_request, _PROBE_BYTES)
            _measured[key] = DiskCost(
                per_request=self._time(file, _PROBE_REQUESTS, LARGEST_SECTOR),
                per_byte=self._time(file, _PROBE_BYTES // longest, longest) / longest,
            )
        return _measured.get(key, DiskCost())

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
