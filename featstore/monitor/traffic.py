"""Hit rates, disk traffic and waiting time, as flat metrics for a logger."""

from __future__ import annotations

from featstore.monitor.memory import GB
from featstore.monitor.records import TIERS, Traffic


def traffic_metrics(total: Traffic, recent: Traffic) -> dict[str, float]:
    """Amounts cover `total`, and rates cover `recent`. A rate of nothing is zero."""
    rows, waited = sum(recent.rows_served.values()), sum(recent.wait_seconds.values())
    return {
        **{
            f"data/{tier}_hit_rate": recent.rows_served.get(tier, 0) / (rows or 1) for tier in TIERS
        },
        "data/disk_read_gb": total.disk_read_bytes / GB,
        "data/disk_read_gb_per_second": recent.disk_read_bytes / GB / (recent.seconds or 1),
        "data/wait_seconds": float(sum(total.wait_seconds.values())),
        # A wait is counted when it ends, so one that began before the span can exceed it.
        "data/wait_share": waited / (max(recent.seconds, waited) or 1),
    }


TRAFFIC_KEYS = list(traffic_metrics(Traffic(), Traffic()))
