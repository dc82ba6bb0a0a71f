"""What a worker reports. Units are in the field names, and what is unknown is `None`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["running", "stalled", "waiting", "unresponsive", "lost", "exited"]

TIERS = ("gpu", "cpu", "disk")


@dataclass(frozen=True)
class Gauge:
    """One kind of memory."""

    current_bytes: int
    peak_bytes: int
    """Since the last reset."""
    lifetime_peak_bytes: int


@dataclass(frozen=True)
class GpuStats:
    uuid: str
    name: str | None = None
    utilization_percent: float | None = None
    memory_used_bytes: int | None = None
    """By every process on the card."""
    memory_total_bytes: int | None = None
    process_memory_bytes: int | None = None
    """By this process, its CUDA context included."""


@dataclass(frozen=True)
class FeatureUsage:
    name: str
    memory_bytes: dict[str, int]
    """By tier, as are the next two."""
    budget_bytes: dict[str, int]
    rows_served: dict[str, int]
    rows_read_ahead: int


@dataclass(frozen=True)
class Traffic:
    """The work of a process's features and loaders over a span of time."""

    seconds: float = 0.0
    batches: int = 0
    rows_served: dict[str, int] = field(default_factory=dict)
    """By tier."""
    disk_read_bytes: int = 0
    wait_seconds: dict[str, float] = field(default_factory=dict)
    """How long training waited for batches, by the stage that held them up."""
    rows_read_ahead: int = 0
    """Rows that the lookahead brought from disk in time. They are served by the CPU tier."""

    def __add__(self, other: Traffic) -> Traffic:
        return self._plus(1, other)

    def __sub__(self, other: Traffic) -> Traffic:
        return self._plus(-1, other)

    def _plus(self, sign: int, other: Traffic) -> Traffic:
        def merge(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
            return {key: ours.get(key, 0) + sign * theirs.get(key, 0) for key in ours | theirs}

        return Traffic(
            self.seconds + sign * other.seconds,
            self.batches + sign * other.batches,
            merge(self.rows_served, other.rows_served),
            self.disk_read_bytes + sign * other.disk_read_bytes,
            merge(self.wait_seconds, other.wait_seconds),
            self.rows_read_ahead + sign * other.rows_read_ahead,
        )


@dataclass(frozen=True)
class WorkerStats:
    rank: int
    host: str
    pid: int
    status: Status
    steps: int
    idle_seconds: float
    """Since a step, a batch or a read was last seen."""
    location: str | None
    """The line of the user's code that an idle training thread is in."""
    collectives: int | None
    """How many this rank has entered. When all are idle, one that is behind is the cause."""
    cpu_percent: float | None
    """100 is one core."""
    host_capacity_bytes: int
    memory: dict[str, Gauge]
    alloc_retries: int | None
    gpus: list[GpuStats]
    features: list[FeatureUsage]
    total: Traffic
    """Since the monitor was made, features and loaders that have died included."""
    recent: Traffic
    """Over the last few seconds, or since the record before if that is older."""

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> WorkerStats:
        """The inverse of `dataclasses.asdict`."""
        nested: dict[str, Any] = {
            "memory": {kind: Gauge(**gauge) for kind, gauge in record["memory"].items()},
            "gpus": [GpuStats(**gpu) for gpu in record["gpus"]],
            "features": [FeatureUsage(**feature) for feature in record["features"]],
            "total": Traffic(**record["total"]),
            "recent": Traffic(**record["recent"]),
        }
        return cls(**(record | nested))
