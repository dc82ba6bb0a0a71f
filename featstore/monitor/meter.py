"""Turns readings of memory into gauges with peaks, within a fixed share of the time."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from featstore.monitor.records import Gauge

GB = 1e9

KINDS = {
    "host": "host (resident)",
    "proportional": "host (proportional)",
    "pinned": "pinned",
    "gpu_tier": "GPU tier",
    "cpu_tier": "CPU tier",
    "buffer": "batches and scratch",
    "allocated": "CUDA allocated",
    "active": "CUDA active",
    "inactive": "CUDA inactive",
    "reserved": "CUDA reserved",
}
"""Each kind of memory, with its label in tables."""

METRIC_KEYS = {
    kind: tuple(f"memory/{when}_{kind}_mem" for when in ("current", "peak", "lifetime_peak"))
    for kind in KINDS
}


class Reading(NamedTuple):
    current_bytes: int
    peak_bytes: int | None = None
    """A true peak, if the source keeps one. Otherwise the largest reading stands in."""


class Meter:
    """Follows one source. `gauges` and `metrics` are replaced whole, so any thread may read them.

    Sources cost from microseconds to tens of milliseconds, depending on the process. So each read
    is timed, and the next is put off until reading has taken no more than `time_share`.
    """

    def __init__(self, read: Callable[[], dict[str, Reading]], time_share: float) -> None:
        self.gauges: dict[str, Gauge] = {}
        self.metrics: dict[str, float] = {}
        self._read = read
        self._time_share = time_share
        self._read_at = self._pause = 0.0
        self._costs: deque[float] = deque(maxlen=3)
        self._lock = threading.Lock()
        self.refresh()
        self.due = 0.0  # Much is loaded between making a monitor and the first step.

    def hurry(self) -> None:
        """The last reading is known to be out of date: take the next after a fifth of the pause."""
        self.due = min(self.due, self._read_at + self._pause / 5)

    def refresh_if_due(self) -> None:
        # Training never waits for a read that the background thread has begun.
        if time.monotonic() >= self.due and not self._lock.locked():
            self.refresh()

    def refresh(self, *, reset_peaks: bool = False) -> None:
        with self._lock:
            start = time.thread_time()
            gauges = {}
            metrics: dict[str, float] = {}
            for kind, (current, true_peak) in self._read().items():
                last = self.gauges.get(kind) or Gauge(0, 0, 0)
                earlier_peak = 0 if reset_peaks else last.peak_bytes
                peak = max(current, earlier_peak if true_peak is None else true_peak)
                lifetime_peak = max(peak, last.lifetime_peak_bytes)
                gauges[kind] = Gauge(current, peak, lifetime_peak)
                values = current / GB, peak / GB, lifetime_peak / GB
                metrics.update(zip(METRIC_KEYS[kind], values, strict=True))
            self.gauges, self.metrics = gauges, metrics
            # The median, or one read that met a garbage collection would put off the next for long.
            self._costs.append(time.thread_time() - start)
            self._read_at = time.monotonic()
            self._pause = sorted(self._costs)[(len(self._costs) - 1) // 2] / self._time_share
            self.due = self._read_at + self._pause


def summarize(by_rank: dict[int, float]) -> dict[str, float]:
    values = by_rank.values()
    total = sum(values)
    return {
        "min": min(values),
        "avg": total / len(values),
        "max": max(values),
        "max_rank": max(by_rank, key=by_rank.__getitem__),
        "sum": total,
    }
