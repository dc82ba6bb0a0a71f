"""The bytes that an epoch of LABOR reads from disk, against its `batch_dependency`."""

from __future__ import annotations

import time
from typing import Any

from bench import disk, workloads
from bench.harness import Run

DEPENDENCIES = (1, 8, 64)
SHARES = (0.1, 0.3)


def main(run: Run) -> None:
    for name in workloads.RECIPES:
        workloads.load(name, run.scale)
        rows = run.measure(count_bytes, name=name, scale=run.scale)
        run.table(f"The second epoch of LABOR from disk, {name}", rows)


def count_bytes(name: str, scale: float) -> list[dict[str, Any]]:
    import featstore as fs

    data = workloads.load(name, scale)
    path, graph = data.path("features"), disk.graph_of(data)
    rows: list[dict[str, Any]] = []
    for share in SHARES:
        for dependency in DEPENDENCIES:
            pipe = disk.one_epoch_items(data).sample_layer_neighbor(
                graph, workloads.FANOUTS, batch_dependency=dependency
            )
            with fs.FeatureStore({"feat": path}, int(share * path.stat().st_size)) as store:
                epoch = _second_epoch(fs.DataLoader(pipe.fetch_feature(store, ["feat"])), store)
            if dependency == 1:
                independent = epoch["GB read"]
            saved = 100 * (1 - epoch["GB read"] / independent)
            rows.append(
                {"cache share": share, "batch_dependency": dependency, **epoch, "% saved": saved}
            )
    return rows


def _second_epoch(loader: Any, store: Any) -> dict[str, float]:
    for _ in range(2):
        before, start = store.stats(), time.perf_counter()
        rows = sum(len(batch.input_nodes) for batch in loader)
    seconds, after = time.perf_counter() - start, store.stats()
    return {
        "rows a batch": rows / len(loader),
        "seconds": seconds,
        "requests": after.disk_requests - before.disk_requests,
        "GB read": (after.disk_bytes_read - before.disk_bytes_read) / 1e9,
    }
