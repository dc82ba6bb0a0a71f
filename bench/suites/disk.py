"""The headline: epochs from disk with a tenth of the table's memory, beside the peers from RAM."""

from __future__ import annotations

import statistics
from typing import Any

from bench import disk, peers, workloads
from bench.harness import Run

SHARE = 0.1
LONG_RUN_EPOCHS = 20


def main(run: Run) -> None:
    def epochs(title: str, workload: str, count: int, throttle: bool = False) -> list[Any]:
        workloads.load(workload, run.scale)
        options = {"workload": workload, "scale": run.scale, "share": SHARE, "epochs": count}
        rows: list[Any] = run.measure(disk.time_epochs, **options, throttle=throttle)
        run.table(f"{workload} from disk, cpu_cache at {SHARE:.0%}{title}", rows)
        return rows

    def peer_seconds(workload: str, tuned: bool) -> float:
        best = peers.fastest(peers.time_peers(run, workload, tuned=tuned))
        run.table(f"The fastest peer from RAM, {workload}", [best.row()])
        return best.epoch_seconds

    default, tuned = peer_seconds("papers-like", False), peer_seconds("papers-like", True)
    rows = epochs("", "papers-like", LONG_RUN_EPOCHS)
    first, second = rows[0]["seconds"], rows[1]["seconds"]
    run.target("second epoch, times the fastest peer from RAM", default / second, at_least=2.3)
    run.target("the same, with the peers' malloc tuned", tuned / second, at_least=1)
    run.target("first epoch over the second", first / second, at_most=1.5)
    run.note(
        f"median of the later epochs: {statistics.median(r['seconds'] for r in rows[1:]):.2f} s"
    )
    allowed = max(row["budget + extras, MB"] for row in rows)
    run.target("peak memory over budget and extras", rows[-1]["peak MB"] / allowed, at_most=1)
    growth = rows[-1]["peak MB"] / rows[LONG_RUN_EPOCHS // 4]["peak MB"]
    run.target("peak memory, last epoch over the sixth", growth, at_most=1.02)

    rows = epochs(", throttled to 1.5 GB/s and 158K requests/s", "papers-like", 2, throttle=True)
    run.target("throttled, times the fastest peer", default / rows[1]["seconds"], at_least=1.3)

    seconds = epochs("", "products-like", 2)[1]["seconds"]
    ratio = peer_seconds("products-like", False) / seconds
    run.note(f"products-like, which has almost no hot set: {ratio:.2f} times the fastest peer")
