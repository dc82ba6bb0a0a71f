"""Brings rows that kernels cannot reach to any buffer, through staging if it is on a GPU."""

from __future__ import annotations

import threading

import numpy as np
import torch
from torch import Tensor

from featstore.cache.capacity import STAGING_FLOOR
from featstore.cache.counters import Counters
from featstore.device import Device
from featstore.dtypes import Ids
from featstore.memory import pages
from featstore.storage.source import Source
from featstore_kernels.gather import SegmentTable, scatter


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
