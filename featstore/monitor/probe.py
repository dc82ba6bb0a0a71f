"""Everything that one process can tell about itself."""

from __future__ import annotations

import math
import os
import socket
import sys
import sysconfig
import threading
import time
import traceback
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from featstore.monitor import cuda, host
from featstore.monitor.ledger import Ledger
from featstore.monitor.meter import Meter, Reading
from featstore.monitor.ranks import RETRIES_KEY, Ranks
from featstore.monitor.records import Traffic, WorkerStats
from featstore.runtime.limits import total_memory

RECENT_SECONDS = 5.0
_TIME_SHARE = 0.0005
_SLOW_STEP_SECONDS = 0.05
_CHECKPOINT_SECONDS = 0.5
_LIBRARIES = (
    "<frozen ",
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]) + os.sep,
)


class _Checkpoint(NamedTuple):
    traffic: Traffic
    cpu_seconds: float


class Probe:
    def __init__(self, ranks: Ranks) -> None:
        self.steps = 0
        self.training_thread = threading.get_ident()
        self._ranks = ranks
        self._capacity_bytes = total_memory()
        self._allocator = allocator = cuda.Allocator()
        self._ledger = Ledger()
        self._process = Meter(lambda: host.read_resident() | allocator.read(), _TIME_SHARE)
        self._quick_meters = (self._process, Meter(self._ledger.read, _TIME_SHARE))
        self._proportional = Meter(self._read_proportional, _TIME_SHARE)
        self._meters = (*self._quick_meters, self._proportional)
        self._metrics: dict[str, float] = {}
        self._due = self._last_asked = 0.0

        self._lock = threading.Lock()
        self._start = self._checkpoint()
        self._checkpoints = deque([self._start])
        self._progress = _progress(self.steps, Traffic())
        self._progress_time = time.monotonic()

    def refresh(self, *, proportional: bool = True) -> None:
        """Read now, due or not. Only the proportional size is slow enough to leave out."""
        for meter in self._meters if proportional else self._quick_meters:
            meter.refresh()
        self._due = 0.0

    def reset_peaks(self) -> None:
        self.refresh(proportional=False)  # The lifetime peaks keep what is about to be cleared.
        host.reset_peak()
        self._allocator.reset_peaks()
        for meter in self._meters:
            meter.refresh(reset_peaks=True)
        self._due = 0.0

    def metrics(self) -> dict[str, float]:
        now = time.monotonic()
        if now - self._last_asked >= _SLOW_STEP_SECONDS:  # It can pay for a reading of its own.
            self._process.due = self._due = 0.0
        self._last_asked = now
        # Most steps come with cold caches and nothing due, so that path touches very little.
        if now >= self._due:
            self._metrics = {}
            self._check_proportional()
            for meter in self._meters:
                meter.refresh_if_due()
                self._metrics.update(meter.metrics)
            if self._allocator.retries is not None:
                self._metrics[RETRIES_KEY] = self._allocator.retries
            self._due = min(meter.due for meter in self._meters)
        return self._metrics.copy()

    def worker(self) -> WorkerStats:
        self.refresh(proportional=False)
        self._check_proportional()
        self._proportional.refresh_if_due()
        with self._lock:
            now = self._checkpoint()
            earlier = self._start_of_recent(now)
            total = now.traffic - self._start.traffic
            idle_seconds = self._idle_seconds(total)
        recent = now.traffic - earlier.traffic
        cpu_seconds = now.cpu_seconds - earlier.cpu_seconds
        return WorkerStats(
            rank=self._ranks.rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            status="running",
            steps=self.steps,
            idle_seconds=idle_seconds,
            location=_location(self.training_thread) if idle_seconds else None,
            collectives=self._ranks.collectives_entered(),
            cpu_percent=100 * cpu_seconds / recent.seconds if recent.seconds > 0.1 else None,
            host_capacity_bytes=self._capacity_bytes,
            memory={kind: gauge for meter in self._meters for kind, gauge in meter.gauges.items()},
            alloc_retries=self._allocator.retries,
            gpus=cuda.read_gpus(self._allocator.devices),
            features=self._ledger.features(),
            total=total,
            recent=recent,
        )

    def _read_proportional(self) -> dict[str, Reading]:
        self._resident_then = self._process.gauges["host"].current_bytes
        return host.read_proportional()

    def _check_proportional(self) -> None:
        resident = self._process.gauges["host"].current_bytes
        if not math.isclose(resident, self._resident_then, rel_tol=0.1):
            self._proportional.hurry()

    def _checkpoint(self) -> _Checkpoint:
        traffic = replace(self._ledger.traffic(), seconds=time.monotonic())
        return _Checkpoint(traffic, time.process_time())

    def _start_of_recent(self, now: _Checkpoint) -> _Checkpoint:
        """The newest checkpoint that is at least `RECENT_SECONDS` old, or else the first."""
        kept = self._checkpoints
        while len(kept) > 1 and now.traffic.seconds - kept[1].traffic.seconds >= RECENT_SECONDS:
            kept.popleft()
        if now.traffic.seconds - kept[-1].traffic.seconds >= _CHECKPOINT_SECONDS:
            kept.append(now)
        return kept[0]

    def _idle_seconds(self, total: Traffic) -> float:
        progress, now = _progress(self.steps, total), time.monotonic()
        if progress != self._progress:
            self._progress, self._progress_time = progress, now
        return now - self._progress_time


def _progress(steps: int, total: Traffic) -> int:
    # Batches and reads count too, so that an evaluation loop with no step() is not called stuck.
    return steps + total.batches + sum(total.rows_served.values())


def _location(thread: int) -> str | None:
    """The thread's innermost line outside installed libraries, or else its innermost line."""
    top = sys._current_frames().get(thread)
    if top is None:
        return None
    stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(top)]
    own = (entry for entry in stack if not entry[0].co_filename.startswith(_LIBRARIES))
    code, line = next(own, stack[0])
    return f"{os.path.basename(code.co_filename)}:{line} in {code.co_name}"
