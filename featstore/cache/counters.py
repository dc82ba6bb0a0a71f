"""A table's running totals. They outlive its caches."""

from __future__ import annotations

import threading

GPU, CPU, DISK = range(3)


class Counters:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.hits = [0, 0, 0]
        self.bytes_served = [0, 0, 0]
        self.prefetched_rows = self.disk_requests = self.disk_bytes_read = 0

    def count_hits(self, tier: int, rows: int, row_bytes: int) -> None:
        with self.lock:
            self.hits[tier] += rows
            self.bytes_served[tier] += rows * row_bytes

    def count_prefetched(self, rows: int) -> None:
        with self.lock:
            self.prefetched_rows += rows

    def count_requests(self, requests: int, size: int) -> None:
        with self.lock:
            self.disk_requests += requests
            self.disk_bytes_read += size
