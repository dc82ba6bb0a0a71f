"""What features and loaders report about themselves."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass, field, fields, replace

from featstore.terminal import aligned


@dataclass(frozen=True)
class TierStats:
    """One tier's share of the work. Every requested row is a hit in exactly one tier."""

    hits: int = 0
    bytes_served: int = 0
    memory_bytes: int = 0
    """What the tier has reserved out of its budget: rows, index, staging and reading ahead."""
    budget_bytes: int = 0

    def __add__(self, other: TierStats) -> TierStats:
        return TierStats(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Stats:
    """What a feature has served since it was made, and the memory that it holds now.

    Args:
        gpu: The rows served from the GPU's memory, and what the GPU cache holds.
        cpu: The same for host memory. Rows that were read ahead in time are hits here.
        disk: The rows that a read had to wait for.
        prefetched_rows: The rows that were read ahead.
        disk_requests: The requests sent to the disk.
        disk_bytes_read: Their bytes, with sector padding and the gaps inside merged requests.
        pinned_bytes: The host memory that is page-locked for a GPU.
        staging_floor_bytes: Buffers for disk reads that a very small budget could not pay for.
        output_bytes: Host buffers of returned rows, in use or idle. They are outside the budget.
        remote_bytes_read: The rows that other ranks sent. Rows that were read from their shared
            memory do not count.
        prefetch_hits: The hits that were the first use of a row that was read ahead. The hottest
            rows, which are loaded once and stay, do not count.
    """

    gpu: TierStats = TierStats()
    cpu: TierStats = TierStats()
    disk: TierStats = TierStats()
    prefetched_rows: int = 0
    disk_requests: int = 0
    disk_bytes_read: int = 0
    pinned_bytes: int = 0
    staging_floor_bytes: int = 0
    output_bytes: int = 0
    remote_bytes_read: int = 0
    prefetch_hits: int = 0

    @property
    def tiers(self) -> dict[str, TierStats]:
        """`gpu`, `cpu` and `disk`, by name."""
        return {"gpu": self.gpu, "cpu": self.cpu, "disk": self.disk}

    @property
    def rows_requested(self) -> int:
        """The hits of all tiers together."""
        return self.gpu.hits + self.cpu.hits + self.disk.hits

    @property
    def hit_rates(self) -> dict[str, float]:
        """The share of requested rows that each tier served."""
        return {name: tier.hits / max(self.rows_requested, 1) for name, tier in self.tiers.items()}

    @classmethod
    def total(cls, parts: Iterable[Stats]) -> Stats:
        """Adds up the statistics of several features.

        Args:
            parts: The statistics to add.

        Returns:
            Their sum, field by field.
        """
        return sum(parts, cls())

    def __repr__(self) -> str:
        rows = [["tier", "hits", "share", "bytes served", "memory", "budget"]]
        for name, tier in self.tiers.items():
            hits, *sizes = (f"{number:,}" for number in astuple(tier))
            rows.append([name, hits, f"{self.hit_rates[name]:.1%}", *sizes])
        others = [f.name for f in fields(self) if f.name not in self.tiers]
        totals = [[name, f"{getattr(self, name):,}"] for name in others]
        return f"{aligned(rows, range(1, 6))}\n\n{aligned(totals, [1])}"

    def __add__(self, other: Stats) -> Stats:
        return Stats(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))


@dataclass(frozen=True)
class LoaderStats:
    batches: int = 0
    wait_seconds: dict[str, float] = field(default_factory=dict)
    """How long the training loop has waited for batches so far, by the stage that held them up."""
    scratch_bytes: int = 0
    """The samplers' id tables and pooled outputs. They are outside the budget."""
    held_bytes: int = 0
    """The tensors of batches that a user's code made early, and that wait. Outside it too."""
    gpu_scratch_bytes: int = 0
    """The most scratch that the samplers have needed at once on a GPU. Outside the budget too."""


def without_hits(stats: Stats) -> Stats:
    """Memory and disk traffic alone, to add to a cache that has counted the same rows already."""
    gpu, cpu, disk = (replace(tier, hits=0, bytes_served=0) for tier in stats.tiers.values())
    return replace(stats, gpu=gpu, cpu=cpu, disk=disk, prefetch_hits=0)


class Counters:
    """The running totals behind a cache's `Stats`. Any thread may add to them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.gpu_hits = self.cpu_hits = self.disk_hits = 0
        self.gpu_bytes = self.cpu_bytes = self.disk_bytes = 0
        self.prefetched_rows = self.disk_requests = self.disk_bytes_read = 0
        self.prefetch_hits = 0
        """Only the cache's clock adds to this, under its own lock."""

    def count_read(self, rows: int, row_bytes: int, on_gpu: int, on_disk: int) -> None:
        on_cpu = rows - on_gpu - on_disk
        with self.lock:
            self.gpu_hits += on_gpu
            self.cpu_hits += on_cpu
            self.disk_hits += on_disk
            self.gpu_bytes += on_gpu * row_bytes
            self.cpu_bytes += on_cpu * row_bytes
            self.disk_bytes += on_disk * row_bytes

    def count_prefetched(self, rows: int) -> None:
        with self.lock:
            self.prefetched_rows += rows

    def count_requests(self, requests: int, size: int) -> None:
        with self.lock:
            self.disk_requests += requests
            self.disk_bytes_read += size

    def stats(self) -> Stats:
        gpu, cpu = (
            TierStats(self.gpu_hits, self.gpu_bytes),
            TierStats(self.cpu_hits, self.cpu_bytes),
        )
        disk = TierStats(self.disk_hits, self.disk_bytes)
        traffic = self.prefetched_rows, self.disk_requests, self.disk_bytes_read
        # An embedding also caches the rows that it writes, without reading them ahead.
        return Stats(
            gpu, cpu, disk, *traffic, prefetch_hits=min(self.prefetch_hits, self.prefetched_rows)
        )


class WaitClock:
    """Counts how long training waits. Any thread may read it, and sees a wait while it lasts."""

    def __init__(self) -> None:
        # The waits that have ended, and the start and stage of the present one. They are one
        # attribute, so that another thread never counts a wait twice.
        self._state: tuple[dict[str, float], float, Callable[[], str] | None] = {}, 0.0, None

    def begin(self, stage: Callable[[], str]) -> float:
        """Starts a wait for whichever stage `stage()` names, and returns the time of its start."""
        self._state = self._state[0], time.perf_counter(), stage
        return self._state[1]

    def end(self, weights: Mapping[str, float] | None = None) -> None:
        """Ends the wait. Any `weights` share it out among the stages."""
        self._state = self.seconds(weights), 0.0, None

    def seconds(self, weights: Mapping[str, float] | None = None) -> dict[str, float]:
        now = time.perf_counter()
        ended, start, stage = self._state
        seconds = {**ended}
        if stage is not None and now > start:
            if not weights or not (total := sum(weights.values())):
                weights, total = {stage(): 1.0}, 1.0
            for name in weights:
                seconds[name] = seconds.get(name, 0.0) + (now - start) * weights[name] / total
        return seconds
