"""The bytes that an epoch of LABOR reads from disk, against its `batch_dependency`."""

from __future__ import annotations

import time
from typing import Any

from bench import disk, workloads
from bench.harness import Run

DEPENDENCIES = (1, 64)
SETTINGS: tuple[tuple[float, Any, int, int], ...] = ((0.1, "auto", 1, 4), (0.3, 0, 0, 1))
"""The cache's share of the table, the lookahead, and the epochs to warm up and to count.

Passes over the file do not end with the epochs, so with a lookahead one epoch says little.
"""
COUNTS = "GB wanted", "GB read"
"""The missed rows alone, and with the gaps that are read through. Those go by the disk's speed."""


def main(run: Run) -> None:
    for name in workloads.RECIPES:
        workloads.load(name, run.scale)
        rows = run.measure(count_bytes, name=name, scale=run.scale)
        run.table(f"An epoch of LABOR from disk, {name}", rows)


def count_bytes(name: str, scale: float) -> list[dict[str, Any]]:
    import featstore as fs

    data = workloads.load(name, scale)
    path, graph = data.path("features"), disk.graph_of(data)
    rows: list[dict[str, Any]] = []
    for share, lookahead, warm_up, epochs in SETTINGS:
        for dependency in DEPENDENCIES:
            pipe = disk.one_epoch_items(data).sample_layer_neighbor(
                graph, workloads.FANOUTS, batch_dependency=dependency
            )
            with fs.FeatureStore({"feat": path}, int(share * path.stat().st_size)) as store:
                loader = fs.DataLoader(pipe.fetch_feature(store, ["feat"]), lookahead=lookahead)
                for _ in range(warm_up):
                    _mean_epoch(loader, store, 1)
                epoch = _mean_epoch(loader, store, epochs)
            if dependency == 1:
                independent = epoch
            setting = {"cache share": share, "lookahead": lookahead, "batch_dependency": dependency}
            saved = {f"% saved, {n}": 100 * (1 - epoch[n] / independent[n]) for n in COUNTS}
            rows.append({**setting, **epoch, **saved})
    return rows


def _mean_epoch(loader: Any, store: Any, epochs: int) -> dict[str, float]:
    before, start = store.stats(), time.perf_counter()
    rows = sum(len(batch.input_nodes) for _ in range(epochs) for batch in loader)
    seconds, after = time.perf_counter() - start, store.stats()
    fetched = [stats.prefetched_rows + stats.disk.hits for stats in (before, after)]
    row_bytes = store["feat"].nbytes / len(store["feat"])
    return {
        "rows a batch": rows / len(loader) / epochs,
        "seconds": seconds / epochs,
        "GB wanted": (fetched[1] - fetched[0]) * row_bytes / 1e9 / epochs,
        "GB read": (after.disk_bytes_read - before.disk_bytes_read) / 1e9 / epochs,
    }
