"""What a worker reports. Units are in the field names, and what is unknown is `None`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal[
    "running",
    "compiling",
    "stalled",
    "waiting",
    "unresponsive",
    "finished",
    "failed",
    "lost",
    "terminated",
]

TIERS = ("gpu", "cpu", "disk")
SOURCES = ("gpu", "cpu", "read_ahead", "disk")
"""Where a requested row came from: a cache that held it anyway, or the disk, in time or late."""


@dataclass(frozen=True)
class Gauge:
    """The size of one kind of memory.

    Args:
        current_bytes: The size at the last reading.
        peak_bytes: The largest size since `MemoryMonitor.reset_peaks`.
        lifetime_peak_bytes: The largest size since the start.
        peak_time: When the peak was first seen, in seconds since 1970.
        peak_step: How many steps had been counted by then.
        lifetime_peak_time: When the lifetime peak was first seen.
        lifetime_peak_step: How many steps had been counted by then.
    """

    current_bytes: int
    peak_bytes: int
    lifetime_peak_bytes: int
    peak_time: float | None = None
    peak_step: int | None = None
    lifetime_peak_time: float | None = None
    lifetime_peak_step: int | None = None


@dataclass(frozen=True)
class GpuStats:
    """One GPU, as NVML describes it. What NVML does not tell is None.

    Args:
        uuid: The card's UUID.
        name: The card's model.
        utilization_percent: The share of recent time in which a kernel was running.
        memory_used_bytes: The memory that all processes on the card use.
        memory_total_bytes: The card's memory.
        process_memory_bytes: The memory that this process uses, its CUDA context included.
    """

    uuid: str
    name: str | None = None
    utilization_percent: float | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    process_memory_bytes: int | None = None


@dataclass(frozen=True)
class FeatureUsage:
    """One feature's memory, and its reads since it was made. Tiers are "gpu", "cpu" and "disk".

    Args:
        name: The feature's name.
        memory_bytes: What each tier holds.
        budget_bytes: What each tier may hold.
        rows_served: How many requested rows each tier has served.
        rows_read_ahead: How many rows were read from disk before they were requested.
        label: The name, made distinct among the rank's features.
        row_shares: Where its rows came from, as in `Rates`.
    """

    name: str
    memory_bytes: dict[str, int]
    budget_bytes: dict[str, int]
    rows_served: dict[str, int]
    rows_read_ahead: int
    label: str
    row_shares: dict[str, float]


@dataclass(frozen=True)
class Traffic:
    """The work of a process's features and loaders over a span of time.

    Args:
        seconds: The length of the span.
        batches: How many batches the loaders yielded.
        rows_served: How many requested rows each tier served.
        disk_read_bytes: The bytes that were read from disk.
        wait_seconds: How long training waited for batches, by the stage that held them up.
        rows_read_ahead: How many rows were read from disk before they were requested.
        cpu_seconds: The CPU time of all the process's threads.
        read_ahead_hits: How many requested rows were cached only because they were read ahead.
    """

    seconds: float = 0.0
    batches: int = 0
    rows_served: dict[str, int] = field(default_factory=dict)
    disk_read_bytes: int = 0
    wait_seconds: dict[str, float] = field(default_factory=dict)
    rows_read_ahead: int = 0
    cpu_seconds: float = 0.0
    read_ahead_hits: int = 0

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
            self.cpu_seconds + sign * other.cpu_seconds,
            self.read_ahead_hits + sign * other.read_ahead_hits,
        )


@dataclass(frozen=True)
class Rates:
    """The figures of one period, as the live page, `featstore top` and the report show them.

    Args:
        seconds: The length of the period.
        batches_per_second: How fast the loaders yielded batches.
        disk_bytes_per_second: How fast the disk was read.
        cpu_percent: The use of the CPU, where 100 is one core.
        row_shares: The share of requested rows that came from "gpu", "cpu", "read_ahead" and
            "disk". They add up to 1. It is empty if no row was requested.
        wait_share: The share of the time that training waited for batches. None with no loader.
        wait_shares: The parts of `wait_share`, by the stage that held the batches up.
    """

    seconds: float = 0.0
    batches_per_second: float | None = None
    disk_bytes_per_second: float | None = None
    cpu_percent: float | None = None
    row_shares: dict[str, float] = field(default_factory=dict)
    wait_share: float | None = None
    wait_shares: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class WorkerStats:
    """One rank's memory, traffic and progress. What is unknown is None.

    Args:
        rank: The global rank.
        host: The name of its host.
        pid: Its process id.
        status: "running" or "compiling". On the live page also "stalled", "waiting" or
            "unresponsive", and in the end "finished", "failed", "lost" or "terminated".
        steps: How often it has called `MemoryMonitor.step`.
        idle_seconds: The time since a step, a batch or a read was last seen.
        location: The line of the user's code that its training thread is in, if it is idle, or
            the line that raised, if it has failed.
        collectives: How many collectives it has entered. If all ranks are idle, one that has
            entered fewer is the cause.
        cpu_percent: Its recent use of the CPU, where 100 is one core.
        host_capacity_bytes: The host's memory, or its container's limit.
        host_held_bytes: Its part of that memory, with shared pages split among their users. It is
            the last "proportional" reading, plus what the process has grown by since.
        memory: A gauge for each kind of memory, such as "host" or "allocated".
        alloc_retries: How often torch's CUDA allocator has had to empty its cache and try again.
        gpus: The cards that it has allocated on.
        features: Its living features.
        total: Its work since the monitor was made, with that of dead features and loaders.
        recent: Its work in the last few seconds, or since the record before if that is older.
        total_rates: The rates and shares of `total`.
        recent_rates: The rates and shares of `recent`.
        compiling: "Numba", "Triton" or "torch.compile", if it is idle because that is compiling.
        error: The exception that it has failed with.
        heard_time: When the live page last heard from it, in seconds since 1970.
        end_time: When the live page saw it end.
    """

    rank: int
    host: str
    pid: int
    status: Status
    steps: int
    idle_seconds: float
    location: str | None
    collectives: int | None
    cpu_percent: float | None
    host_capacity_bytes: int
    host_held_bytes: int
    memory: dict[str, Gauge]
    alloc_retries: int | None
    gpus: list[GpuStats]
    features: list[FeatureUsage]
    total: Traffic
    recent: Traffic
    total_rates: Rates
    recent_rates: Rates
    compiling: str | None = None
    error: str | None = None
    heard_time: float | None = None
    end_time: float | None = None

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> WorkerStats:
        """Rebuilds a record from JSON. It is the inverse of `dataclasses.asdict`.

        Args:
            record: One of the `workers` that the live page's `/api/workers` returns.

        Returns:
            The record, with its nested records.
        """
        nested: dict[str, Any] = {
            "memory": {kind: Gauge(**gauge) for kind, gauge in record["memory"].items()},
            "gpus": [GpuStats(**gpu) for gpu in record["gpus"]],
            "features": [FeatureUsage(**feature) for feature in record["features"]],
            **{name: Traffic(**record[name]) for name in ("total", "recent")},
            **{name: Rates(**record[name]) for name in ("total_rates", "recent_rates")},
        }
        return cls(**(record | nested))
