"""Collects one process's memory, traffic and progress into metrics and a `WorkerStats`."""

from __future__ import annotations

import itertools
import math
import os
import socket
import threading
import time
import weakref
from collections import Counter, deque
from dataclasses import replace
from functools import partial

from featstore.monitor import memory, stacks
from featstore.monitor.memory import Meter, Reading
from featstore.monitor.ranks import RETRIES_KEY, RankGroup
from featstore.monitor.records import FeatureUsage, Traffic, WorkerStats
from featstore.monitor.traffic import rates_of, row_shares, traffic_metrics
from featstore.runtime import registry
from featstore.runtime.limits import total_memory
from featstore.stats import LoaderStats, Stats

RECENT_SECONDS = 5.0
_TIME_SHARE = 0.0005
"""The fraction of the time that each meter may spend on its readings."""
_SLOW_STEP_SECONDS = 0.05
_SNAPSHOT_SECONDS = 0.5
_UNNAMED = {"the feature": "unnamed feature", "the embedding": "unnamed embedding"}
"""The names that error messages use for want of a better one, each with its label."""


class ProcessProbe:
    """Measures this process, for the training thread and for the live page's thread."""

    def __init__(self, ranks: RankGroup) -> None:
        self.steps = 0
        self.training_thread = threading.get_ident()
        self._ranks = ranks
        self._capacity_bytes = total_memory()
        self._allocator = allocator = memory.CudaAllocator()
        self._usage = _UsageTotals()
        meter = partial(Meter, time_share=_TIME_SHARE, steps=lambda: self.steps)
        self._process = meter(lambda: memory.read_resident() | allocator.read())
        self._lock = threading.Lock()
        self._snapshots: deque[Traffic] = deque()
        self._quick_meters = (self._process, meter(self._read_usage))
        self._proportional = meter(self._read_proportional)
        self._meters = (*self._quick_meters, self._proportional)
        self._metrics: dict[str, float] = {}
        self._due = self._last_asked = 0.0

        self._progress = _progress(self.steps, Traffic())
        self._progress_time = time.monotonic()
        self._compiler: str | None = None

    def refresh(self, *, proportional: bool = True) -> None:
        """Takes readings now, due or not. The proportional size is slow, and can be left out."""
        for meter in self._meters if proportional else self._quick_meters:
            meter.refresh()
        self._due = 0.0

    def reset_peaks(self) -> None:
        self.refresh(proportional=False)  # The lifetime peaks keep what is about to be cleared.
        memory.reset_resident_peak()
        self._allocator.reset_peaks()
        for meter in self._meters:
            meter.refresh(reset_peaks=True)
        self._due = 0.0

    def metrics(self) -> dict[str, float]:
        now = time.monotonic()
        if now - self._last_asked >= _SLOW_STEP_SECONDS:  # A slow step can afford a reading.
            self._process.due = self._due = 0.0
        self._last_asked = now
        # In most steps no reading is due and the CPU's caches are cold, so they do very little.
        if now >= self._due:
            self._metrics = {}
            self._hurry_proportional_if_stale()
            for meter in self._meters:
                meter.refresh_if_due()
                self._metrics.update(meter.metrics)
            self._metrics.update(self._traffic_metrics)
            if self._allocator.retries is not None:
                self._metrics[RETRIES_KEY] = self._allocator.retries
            self._due = min(meter.due for meter in self._meters)
        return self._metrics.copy()

    def worker(self) -> WorkerStats:
        self.refresh(proportional=False)
        self._hurry_proportional_if_stale()
        self._proportional.refresh_if_due()
        with self._lock:
            total, recent = self._total, self._recent
            idle_seconds, compiling = self._idleness(total)
        recent_rates = rates_of(recent)
        return WorkerStats(
            rank=self._ranks.rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            status="compiling" if compiling else "running",
            steps=self.steps,
            idle_seconds=idle_seconds,
            location=stacks.location(self.training_thread) if idle_seconds else None,
            collectives=self._ranks.collectives_entered(),
            cpu_percent=recent_rates.cpu_percent,
            host_capacity_bytes=self._capacity_bytes,
            host_held_bytes=self._held_bytes(),
            memory={kind: gauge for meter in self._meters for kind, gauge in meter.gauges.items()},
            alloc_retries=self._allocator.retries,
            gpus=memory.read_gpus(self._allocator.devices),
            features=self._usage.features(),
            total=total,
            recent=recent,
            total_rates=rates_of(total),
            recent_rates=recent_rates,
            compiling=compiling,
        )

    def _read_usage(self) -> dict[str, Reading]:
        """Takes the traffic's metrics too, so that their cost counts towards the meter's share."""
        readings = self._usage.read()
        with self._lock:
            now = self._snapshot()
            if not self._snapshots:
                self._start = now
                self._snapshots.append(now)
            self._total, self._recent = now - self._start, now - self._start_of_recent(now)
            self._traffic_metrics = traffic_metrics(self._total, self._recent)
        return readings

    def _read_proportional(self) -> dict[str, Reading]:
        self._resident_at_last_proportional = self._process.gauges["host"].current_bytes
        return memory.read_proportional()

    def _held_bytes(self) -> int:
        """The proportional size is read too seldom to show the growth that leads to a kill."""
        growth = self._process.gauges["host"].current_bytes - self._resident_at_last_proportional
        return max(self._proportional.gauges["proportional"].current_bytes + growth, 0)

    def _hurry_proportional_if_stale(self) -> None:
        resident = self._process.gauges["host"].current_bytes
        if not math.isclose(resident, self._resident_at_last_proportional, rel_tol=0.1):
            self._proportional.hurry()

    def _snapshot(self) -> Traffic:
        counts = self._usage.traffic()
        return replace(counts, seconds=time.monotonic(), cpu_seconds=time.process_time())

    def _start_of_recent(self, now: Traffic) -> Traffic:
        """Returns the newest snapshot that is at least `RECENT_SECONDS` old, or else the first."""
        kept = self._snapshots
        while len(kept) > 1 and now.seconds - kept[1].seconds >= RECENT_SECONDS:
            kept.popleft()
        if now.seconds - kept[-1].seconds >= _SNAPSHOT_SECONDS:
            kept.append(now)
        return kept[0]

    def _idleness(self, total: Traffic) -> tuple[float, str | None]:
        """Returns the time since the last progress, and any compiler that explains it."""
        progress, now = _progress(self.steps, total), time.monotonic()
        has_moved = progress != self._progress
        before, self._compiler = self._compiler, None if has_moved else stacks.busy_compiler()
        # The end of a compilation is progress too, or a long one would turn into a stall.
        if has_moved or (before and not self._compiler):
            self._progress, self._progress_time = progress, now
        return now - self._progress_time, self._compiler


def _progress(steps: int, total: Traffic) -> int:
    # Batches and reads count too, so that an evaluation loop with no step() is not called stuck.
    return steps + total.batches + sum(total.rows_served.values())


class _UsageTotals:
    """Sums the statistics of the process's features and loaders, their owners, which come and go.

    An owner's memory counts while it lives. Its traffic stays counted, up to the last `read`.
    """

    def __init__(self) -> None:
        self._living: dict[int, tuple[weakref.ref[object], Stats | LoaderStats]] = {}
        self._features: list[tuple[str, Stats]] = []
        # The traffic of dead owners, and the statistics of living ones. They are one attribute, so
        # that another thread never counts an owner twice.
        self._counts: tuple[Traffic, list[Stats | LoaderStats]] = (Traffic(), [])

    def read(self) -> dict[str, Reading]:
        features = [(feature, feature.stats()) for feature in registry.features.alive()]
        loaders = [(loader, loader.stats()) for loader in registry.loaders.alive()]
        self._record([*features, *loaders])
        self._features = [(feature.name, stats) for feature, stats in features]

        parts = [stats for _, stats in features]
        held = {
            f"{tier}_tier": sum(getattr(stats, tier).memory_bytes for stats in parts)
            for tier in ("gpu", "cpu")
        }
        held["pinned"] = sum(stats.pinned_bytes for stats in parts) + memory.pinned_by_torch()
        held["buffer"] = sum(stats.output_bytes + stats.staging_floor_bytes for stats in parts)
        # Scratch belongs to a graph, and every loader over that graph reports all of it.
        held["buffer"] += max((stats.scratch_bytes for _, stats in loaders), default=0)
        held["buffer"] += sum(stats.held_bytes for _, stats in loaders)
        return {kind: Reading(size) for kind, size in held.items()}

    def traffic(self) -> Traffic:
        retired, living = self._counts
        return sum(map(_traffic, living), retired)

    def features(self) -> list[FeatureUsage]:
        features = self._features
        labels = _distinct_labels([name for name, _ in features])
        return [
            FeatureUsage(
                name,
                memory_bytes={tier: part.memory_bytes for tier, part in stats.tiers.items()},
                budget_bytes={tier: part.budget_bytes for tier, part in stats.tiers.items()},
                rows_served=_traffic(stats).rows_served,
                rows_read_ahead=stats.prefetched_rows,
                label=label,
                row_shares=row_shares(_traffic(stats)),
            )
            for (name, stats), label in zip(features, labels, strict=True)
        ]

    def _record(self, owners: list[tuple[object, Stats | LoaderStats]]) -> None:
        retired, listed = self._counts[0], {id(owner) for owner, _ in owners}
        for key, (owner, last_stats) in self._living.items():
            if key not in listed or owner() is None:  # A dead owner's id may have been reused.
                retired += _traffic(last_stats)
        self._living = {id(owner): (weakref.ref(owner), stats) for owner, stats in owners}
        self._counts = retired, [stats for _, stats in owners]


def _distinct_labels(names: list[str]) -> list[str]:
    """Numbers the features that share a name in the order of their making, as each rank does."""
    counts, labels = Counter(names), dict[str, None]()
    for name in names:
        base = _UNNAMED.get(name, name)
        numbered = (f"{base} #{number}" for number in itertools.count(1))
        free = (label for label in numbered if label not in labels and label not in counts)
        labels[next(free) if counts[name] > 1 or name in _UNNAMED else name] = None
    return list(labels)


def _traffic(stats: Stats | LoaderStats) -> Traffic:
    if isinstance(stats, LoaderStats):
        return Traffic(batches=stats.batches, wait_seconds=stats.wait_seconds)
    return Traffic(
        rows_served={tier: part.hits for tier, part in stats.tiers.items()},
        rows_read_ahead=stats.prefetched_rows,
        disk_read_bytes=stats.disk_bytes_read,
        read_ahead_hits=stats.prefetch_hits,
    )
