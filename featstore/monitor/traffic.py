"""Turns counts into the rates and shares that every view shows. No view works out its own."""

from __future__ import annotations

from collections.abc import Mapping

from featstore.monitor.memory import GB
from featstore.monitor.records import SOURCES, TIERS, Rates, Traffic

_SHORTEST_CPU_PERIOD = 0.1
"""In seconds. The clock of a process's CPU time is too coarse for less."""


def rates_of(traffic: Traffic) -> Rates:
    seconds = traffic.seconds
    if seconds <= 0:
        return Rates()
    # Loaders on several threads can wait at once, but training cannot wait more than all the time.
    wait_share = min(max(sum(traffic.wait_seconds.values()) / seconds, 0.0), 1.0)
    # A wait is blamed on its stages when it ends, which can take seconds away from another name.
    blamed = _shares({stage: wait for stage, wait in traffic.wait_seconds.items() if wait > 0})
    return Rates(
        seconds,
        batches_per_second=traffic.batches / seconds,
        disk_bytes_per_second=traffic.disk_read_bytes / seconds,
        cpu_percent=100 * traffic.cpu_seconds / seconds if seconds > _SHORTEST_CPU_PERIOD else None,
        row_shares=row_shares(traffic),
        wait_share=wait_share if traffic.wait_seconds else None,
        wait_shares={stage: wait_share * share for stage, share in blamed.items()},
    )


def row_shares(traffic: Traffic) -> dict[str, float]:
    """Rows that were read ahead are hits in a cache, so they are taken out of the caches' hits."""
    gpu, cpu, disk = (traffic.rows_served.get(tier, 0) for tier in TIERS)
    via_cpu = min(traffic.read_ahead_hits, cpu)
    via_gpu = min(traffic.read_ahead_hits - via_cpu, gpu)
    rows = gpu - via_gpu, cpu - via_cpu, via_cpu + via_gpu, disk
    return _shares(dict(zip(SOURCES, rows, strict=True)))


def traffic_metrics(total: Traffic, recent: Traffic) -> dict[str, float]:
    """For a logger. Amounts cover `total`, and rates cover `recent`. An unknown rate is zero."""
    rates, hit_rates = rates_of(recent), _shares(recent.rows_served)
    return {
        **{f"data/{source}_row_share": rates.row_shares.get(source, 0.0) for source in SOURCES},
        **{f"data/{tier}_hit_rate": hit_rates.get(tier, 0.0) for tier in TIERS},
        "data/batches_per_second": rates.batches_per_second or 0.0,
        "data/disk_read_gb": total.disk_read_bytes / GB,
        "data/disk_read_gb_per_second": (rates.disk_bytes_per_second or 0.0) / GB,
        "data/wait_seconds": float(sum(total.wait_seconds.values())),
        "data/wait_share": rates.wait_share or 0.0,
    }


def _shares(parts: Mapping[str, float]) -> dict[str, float]:
    whole = sum(parts.values())
    return {name: part / whole for name, part in parts.items()} if whole else {}


TRAFFIC_KEYS = list(traffic_metrics(Traffic(), Traffic()))
