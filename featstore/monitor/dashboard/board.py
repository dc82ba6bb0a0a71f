"""The latest record of each rank, a bounded history, and the verdict on who is stuck."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from . import REPORT_SECONDS

Record = dict[str, Any]

HISTORY_POINTS = 600
"""Per rank: ten minutes."""
_SILENT_SECONDS = 3 * REPORT_SECONDS


class Board:
    def __init__(self, stall_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._stall_seconds = stall_seconds
        self._clock = clock
        self._start = clock()
        self._latest: dict[int, tuple[float, Record]] = {}
        self._history: dict[int, deque[Record]] = {}
        self._lock = threading.Lock()

    def post(self, worker: Record) -> None:
        with self._lock:
            now, rank = self._now(), worker["rank"]
            self._latest[rank] = now, worker
            history = self._history.setdefault(rank, deque(maxlen=HISTORY_POINTS))
            history.append(_point(now, worker))

    def hang_up(self, rank: int) -> None:
        """A rank's connection has closed. If it did not say goodbye, it was killed."""
        with self._lock:
            received, worker = self._latest[rank]
            if worker["status"] != "exited":
                self._latest[rank] = received, worker | {"status": "lost"}

    def view(self, history_since: float | None = None) -> Record:
        with self._lock:
            now = self._now()
            workers = [self._judge(now, *self._latest[rank]) for rank in sorted(self._latest)]
            _tell_waiting_from_stalled(workers)
            view: Record = {"time_seconds": now, "workers": workers}
            if history_since is not None:
                view["history"] = {
                    rank: [point for point in points if point["time_seconds"] > history_since]
                    for rank, points in self._history.items()
                }
            return view

    def _now(self) -> float:
        return self._clock() - self._start

    def _judge(self, now: float, received: float, worker: Record) -> Record:
        status, idle, silence = worker["status"], worker["idle_seconds"], now - received
        if status == "running" and silence > _SILENT_SECONDS:
            status = "unresponsive"
        elif status == "running" and idle >= self._stall_seconds:
            status = "stalled"
        if status in ("unresponsive", "lost"):
            idle += silence
        return worker | {"status": status, "idle_seconds": idle}


def _tell_waiting_from_stalled(workers: list[Record]) -> None:
    """One stuck rank stops them all at the next collective. Blame only those that missed it."""
    absent = any(worker["status"] in ("unresponsive", "lost") for worker in workers)
    counts = [worker["collectives"] for worker in workers if worker["collectives"] is not None]
    for worker in workers:
        ahead = worker["collectives"] is not None and worker["collectives"] > min(counts)
        if worker["status"] == "stalled" and (absent or ahead):
            worker["status"] = "waiting"


def _point(now: float, worker: Record) -> Record:
    """What the charts need."""
    memory = {kind: worker["memory"].get(kind) for kind in ("host", "allocated")}
    return {"time_seconds": now, "memory": memory, "recent": worker["recent"]}
