"""Launches, copies, waits and Python calls of the GPU's path, beside 0.2.0's. It needs no card.

These are counts on a stand-in for CUDA, and not timings. See `bench/launches.py`.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench import launches, release
from bench.harness import Run

OLD, NEW = "0.2.0", "now"
BATCH_SIZE = 1024
_ON_THE_STAND_IN = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def main(run: Run) -> None:
    def both(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
        return {
            version: run.measure(function, env=_ON_THE_STAND_IN, tree=tree, **arguments)
            for version, tree in [(OLD, old_tree), (NEW, None)]
        }

    with tempfile.TemporaryDirectory() as scratch:
        release.export(release.RELEASE, Path(old_tree := f"{scratch}/old"))
        loaders = {
            name: both(launches.count_loader, **options)
            for name, (options, _) in launches.LOADERS.items()
        }
        reads = {name: both(launches.count_read, tiers=name) for name in launches.READS}
        topology = both(launches.count_topology, batch_size=max(int(BATCH_SIZE * run.scale), 1))

    for part, title in [("batch", "Each batch of three layers"), ("epoch", "Each epoch, besides")]:
        parts = {
            name: {v: own[part] for v, own in counts.items()} for name, counts in loaders.items()
        }
        run.table(title, _rows(parts))
    run.table("Feature.read of ids on the GPU", _rows(reads))
    run.table("One batch's topology, with fanouts 15, 10, 5", _rows({"CPU sampling": topology}))

    for name, (_, bounds) in launches.LOADERS.items():
        for count, most in bounds.items():
            run.target(f"{name}: {count}", loaders[name][NEW]["batch"][count], at_most=most)
    run.target("bytes of topology over 0.2.0's", _ratio(topology, "uploaded bytes"), at_most=1 / 2)
    for name, counts in reads.items():
        run.target(f"read, {name}: waits", counts[NEW]["waits"], at_most=1)
        run.target(
            f"read, {name}: calls over 0.2.0's", _ratio(counts, "Python calls"), at_most=1 / 4
        )


def _rows(cases: dict[str, dict[str, launches.Counts]]) -> list[dict[str, Any]]:
    return [
        {"case": name, "version": version, **counts}
        for name, versions in cases.items()
        for version, counts in versions.items()
    ]


def _ratio(versions: dict[str, launches.Counts], name: str) -> float:
    return versions[NEW][name] / versions[OLD][name]
