"""What the server knows of a job: each rank's record and history, who is stuck, and who ended."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from featstore.monitor.dashboard.history import History, Record

_SILENT_SECONDS = 3.0
"""A rank sends a record every second, and is unresponsive after missing three."""
_AFTERMATH_SECONDS = 60.0
"""For how long a crash explains the end of other ranks. `torchrun` gives them 30 s to stop."""
_LAST_WORDS = ("finished", "failed")


@dataclass
class _Rank:
    record: Record = field(default_factory=dict)
    heard: float = 0.0
    connection: object = None
    ended: float | None = None
    history: History = field(default_factory=History)


class JobState:
    """Times are in seconds since the job's start, on the server's clock. Any thread may call it."""

    def __init__(self, stall_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._stall_seconds = stall_seconds
        self._clock = clock
        self._start, self._start_time = clock(), time.time()
        self._ranks: dict[int, _Rank] = {}
        self._lock = threading.Lock()

    def post(self, worker: Record, connection: object = None) -> None:
        with self._lock:
            rank = self._ranks.setdefault(worker["rank"], _Rank())
            rank.record, rank.heard, rank.connection = worker, self._now(), connection
            rank.ended = rank.heard if worker["status"] in _LAST_WORDS else None
            rank.history.add(rank.heard, worker)

    def mark_disconnected(self, connection: object, seconds_ago: float = 0.0) -> None:
        """Ends the rank that reported over `connection`, unless it has connected again since."""
        with self._lock:
            for rank in self._ranks.values():
                if rank.connection is connection:
                    rank.ended = self._now() - seconds_ago
                    rank.heard = min(rank.heard, rank.ended)

    def view(self, history_since: float | None = None) -> Record:
        with self._lock:
            now = self._now()
            workers = [self._with_status(now, self._ranks[rank]) for rank in sorted(self._ranks)]
            _tell_terminated_from_lost(workers)
            _tell_waiting_from_stalled(workers)
            view = {"start_time": self._start_time, "time_seconds": now, "workers": workers}
            if history_since is not None:
                view["history"] = {
                    number: [p for p in rank.history.points if p["time_seconds"] > history_since]
                    for number, rank in self._ranks.items()
                }
            return view

    def _now(self) -> float:
        return self._clock() - self._start

    def _with_status(self, now: float, rank: _Rank) -> Record:
        status, idle = rank.record["status"], rank.record["idle_seconds"]
        if rank.ended is not None:
            status = status if status in _LAST_WORDS else "lost"
        elif now - rank.heard > _SILENT_SECONDS:
            status, idle = "unresponsive", idle + now - rank.heard
        elif rank.record["compiling"]:
            status = "compiling"
        elif idle >= self._stall_seconds:
            status = "stalled"
        return rank.record | {
            "status": status,
            "idle_seconds": idle,
            "heard_time": self._start_time + rank.heard,
            "end_time": None if rank.ended is None else self._start_time + rank.ended,
        }


def _tell_terminated_from_lost(workers: list[Record]) -> None:
    """Marks the ranks that vanished after a crash, which is when a launcher stops them."""
    crashes = [worker["end_time"] for worker in workers if worker["status"] in ("lost", "failed")]
    for worker in workers:
        end = worker["end_time"]
        if worker["status"] == "lost" and any(0 < end - at < _AFTERMATH_SECONDS for at in crashes):
            worker["status"] = "terminated"


def _tell_waiting_from_stalled(workers: list[Record]) -> None:
    """Marks as waiting the idle ranks that another rank holds up at a collective."""
    absent = any(worker["status"] in ("unresponsive", "lost", "failed") for worker in workers)
    counts = [worker["collectives"] for worker in workers if worker["collectives"] is not None]
    for worker in workers:
        ahead = worker["collectives"] is not None and worker["collectives"] > min(counts)
        if worker["status"] == "stalled" and (absent or ahead):
            worker["status"] = "waiting"
