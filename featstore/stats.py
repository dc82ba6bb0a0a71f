"""What features and loaders report about themselves."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import astuple, dataclass, field, fields


@dataclass(frozen=True)
class TierStats:
    """One tier's share of the work. Every requested row is a hit in exactly one tier."""

    hits: int = 0
    bytes_served: int = 0
    memory_bytes: int = 0
    """What the tier has reserved out of its budget: rows, index, staging and lookahead."""
    budget_bytes: int = 0

    def __add__(self, other: TierStats) -> TierStats:
        return TierStats(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Stats:
    """Counts since a feature was made, and the memory that it holds now."""

    gpu: TierStats = TierStats()
    cpu: TierStats = TierStats()
    disk: TierStats = TierStats()
    """Rows that a read had to wait for. Those read ahead of time are hits in `cpu`."""
    prefetched_rows: int = 0
    disk_requests: int = 0
    disk_bytes_read: int = 0
    """Includes sector padding and the gaps inside merged requests."""
    pinned_bytes: int = 0
    staging_floor_bytes: int = 0
    """Staging that a very small budget could not pay for."""
    output_bytes: int = 0
    """Pooled host buffers of returned rows, in use or idle. They are outside the budget."""
    remote_bytes_read: int = 0
    """Rows that other ranks sent. Those read from their shared memory do not count."""

    @property
    def tiers(self) -> dict[str, TierStats]:
        return {"gpu": self.gpu, "cpu": self.cpu, "disk": self.disk}

    @property
    def rows_requested(self) -> int:
        return self.gpu.hits + self.cpu.hits + self.disk.hits

    @property
    def hit_rates(self) -> dict[str, float]:
        """The share of requested rows that each tier served."""
        return {name: tier.hits / max(self.rows_requested, 1) for name, tier in self.tiers.items()}

    @classmethod
    def total(cls, parts: Iterable[Stats]) -> Stats:
        return sum(parts, cls())

    def __add__(self, other: Stats) -> Stats:
        return Stats(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))


@dataclass(frozen=True)
class LoaderStats:
    batches: int = 0
    wait_seconds: dict[str, float] = field(default_factory=dict)
    """How long the training loop has waited for batches, by the stage that held them up."""
    scratch_bytes: int = 0
    """The samplers' id tables and pooled outputs. They are outside the budget."""
