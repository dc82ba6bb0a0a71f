"""Totals over the features and loaders of a process, which come and go."""

from __future__ import annotations

import weakref

from featstore.monitor import cuda
from featstore.monitor.meter import Reading
from featstore.monitor.records import FeatureUsage, Traffic
from featstore.runtime import registry
from featstore.stats import LoaderStats, Stats


class Ledger:
    """Memory counts while its owner lives. Work stays counted, up to the last `read` it saw."""

    def __init__(self) -> None:
        self._retired = Traffic()
        self._living: dict[int, tuple[weakref.ref[object], Stats | LoaderStats]] = {}
        self._features: list[tuple[str, Stats]] = []
        # One attribute, so that another thread never counts an owner as both living and retired.
        self._books: tuple[Traffic, list[Stats | LoaderStats]] = (self._retired, [])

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
        held["pinned"] = sum(stats.pinned_bytes for stats in parts) + cuda.pinned_by_torch()
        held["buffer"] = sum(stats.output_bytes + stats.staging_floor_bytes for stats in parts)
        # Scratch belongs to a graph, and every loader over that graph reports all of it.
        held["buffer"] += max((stats.scratch_bytes for _, stats in loaders), default=0)
        return {kind: Reading(size) for kind, size in held.items()}

    def traffic(self) -> Traffic:
        retired, living = self._books
        return sum(map(_traffic, living), retired)

    def features(self) -> list[FeatureUsage]:
        return [
            FeatureUsage(
                name,
                memory_bytes={tier: part.memory_bytes for tier, part in stats.tiers.items()},
                budget_bytes={tier: part.budget_bytes for tier, part in stats.tiers.items()},
                rows_served=_traffic(stats).rows_served,
                rows_read_ahead=stats.prefetched_rows,
            )
            for name, stats in self._features
        ]

    def _record(self, owners: list[tuple[object, Stats | LoaderStats]]) -> None:
        listed = {id(owner) for owner, _ in owners}
        for key, (owner, last_stats) in self._living.items():
            if key not in listed or owner() is None:  # Closed; or dead, and its id perhaps reused.
                self._retired += _traffic(last_stats)
        self._living = {id(owner): (weakref.ref(owner), stats) for owner, stats in owners}
        self._books = self._retired, [stats for _, stats in owners]


def _traffic(stats: Stats | LoaderStats) -> Traffic:
    if isinstance(stats, LoaderStats):
        return Traffic(batches=stats.batches, wait_seconds=stats.wait_seconds)
    return Traffic(
        rows_served={tier: part.hits for tier, part in stats.tiers.items()},
        rows_read_ahead=stats.prefetched_rows,
        disk_read_bytes=stats.disk_bytes_read,
    )
