"""Totals over the features and loaders of a process, which come and go."""

from __future__ import annotations

import weakref

from featstore import registry
from featstore.monitor import cuda
from featstore.monitor.meter import Reading
from featstore.monitor.records import TIERS, FeatureUsage, Traffic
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
            for tier in TIERS
        }
        held["pinned"] = sum(stats.pinned_bytes for stats in parts) + cuda.pinned_by_torch()
        held["buffer"] = sum(stats.output_bytes + stats.staging_floor_bytes for stats in parts)
        held["buffer"] += sum(stats.scratch_bytes for _, stats in loaders)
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
            )
            for name, stats in self._features
        ]

    def _record(self, owners: list[tuple[object, Stats | LoaderStats]]) -> None:
        # Whoever is alive now is in `owners`, so an id that was reused is retired here first.
        for owner, last_stats in self._living.values():
            if owner() is None:
                self._retired += _traffic(last_stats)
        self._living = {id(owner): (weakref.ref(owner), stats) for owner, stats in owners}
        self._books = self._retired, [stats for _, stats in owners]


def _traffic(stats: Stats | LoaderStats) -> Traffic:
    if isinstance(stats, LoaderStats):
        return Traffic(batches=stats.batches, wait_seconds=stats.wait_seconds)
    rows = {tier: part.hits for tier, part in stats.tiers.items()}
    return Traffic(rows_served=rows, disk_read_bytes=stats.disk_bytes_read)
