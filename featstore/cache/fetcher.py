"""Brings rows that kernels cannot reach to any buffer, through staging if it is on a GPU."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from featstore.cache.capacity import STAGING_FLOOR
from featstore.cache.counters import Counters
from featstore.dtypes import Ids
from featstore.runtime import pages
from featstore.runtime.device import HOST, Device
from featstore.storage.source import Source
from featstore_kernels.gather import SegmentTable, scatter

LOADING_STAGING = 8 << 20
_LOADING_ROWS = 1 << 18


class HostRows:
    """Rows in host memory that the device's kernels can address. Its size is exact."""

    def __init__(self, count: int, row_bytes: int, device: Device) -> None:
        self.tensor = torch.from_numpy(pages.zeros((count, row_bytes)))
        self._lock = device.page_lock(self.tensor)
        if self._lock is None:
            raise MemoryError(
                f"CUDA could not page-lock {self.tensor.nbytes:,} bytes; lower cpu_cache"
            )


class Fetcher:
    def __init__(
        self, source: Source, device: Device, staging_bytes: int, counters: Counters
    ) -> None:
        self._source, self._device = source, device
        staging_bytes = max(staging_bytes, STAGING_FLOOR)
        staged_rows = max(staging_bytes // 2 // source.row_bytes, 1) if device.is_gpu else 0
        self._staging = HostRows(staged_rows, source.row_bytes, device)
        self._staging_in_use = threading.Lock()
        self.pinned_bytes = self._staging.tensor.nbytes
        self._reader = source.open_reader(
            staging_bytes // 2 if device.is_gpu else staging_bytes, counters.count_requests
        )
        self.memory_bytes = self.pinned_bytes
        if self._reader is not None:
            self.memory_bytes += len(self._reader.engine.staging)

    def to_host(self, rows: Ids, out: Tensor, positions: Ids) -> None:
        """`out[positions] = table[rows]`, for sorted `rows`."""
        self._source.fetch(rows, out, positions, self._reader)

    def to_device(self, rows: Ids, table: SegmentTable, locations: Ids) -> None:
        """`table[locations] = source[rows]`, in as many launches as staging needs."""
        device, staging = self._device, self._staging.tensor
        for start in range(0, len(rows), len(staging)):
            part = slice(start, start + len(staging))
            with self._staging_in_use:
                self.to_host(rows[part], staging, np.arange(len(rows[part])))
                try:
                    targets = device.upload(torch.from_numpy(locations[part]))
                    device.launch(scatter, table, targets, staging)
                finally:
                    device.wait()


def load_rows(
    source: Source,
    parts: Mapping[int, Tensor],
    counters: Counters,
    device: Device = HOST,
    staging_bytes: int = LOADING_STAGING,
) -> None:
    """Fills each of `parts`, which are in the memory of `device`, with the rows from its key on."""
    staging_bytes = min(staging_bytes, LOADING_STAGING)
    fetcher = functools.cache(lambda: Fetcher(source, device, staging_bytes, counters))
    for first, out in parts.items() if source.row_bytes else ():
        done = 0 if device.is_gpu else source.read_at_hand(first, out)
        counters.count_requests(min(done, 1), done * source.row_bytes)
        for start in range(done, len(out), _LOADING_ROWS):
            positions = np.arange(start, min(start + _LOADING_ROWS, len(out)))
            if device.is_gpu:
                table = device.segment_table([out], source.row_bytes)
                fetcher().to_device(positions + first, table, positions)
            else:
                fetcher().to_host(positions + first, out, positions)
