"""Plain `read` from a cold disk, beside what the disk's request rate and bandwidth allow."""

from __future__ import annotations

import contextlib
import statistics
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from bench import disk, workloads
from bench.harness import Run

SHARE = 0.1
SEQUENTIAL = "all, in order"
SEQUENTIAL_BATCH = 100_000


def main(run: Run) -> None:
    path = str(workloads.load("papers-like", run.scale).path("features"))
    for engine in ("io_uring", "threads"):
        rows = run.measure(time_reads, path=path, engine=engine, scale=run.scale)
        run.table(f"Cold reads of 512 B rows with {engine}, cpu_cache at {SHARE:.0%}", rows)
        if engine == "io_uring":
            for row in rows:
                run.target(f"rows: {row['rows']}; share of the limit", row["share"], at_least=0.8)


def time_reads(path: str, engine: str, scale: float) -> list[dict[str, Any]]:
    """The disk's speed drifts, so its limits are measured again beside each size."""
    import featstore as fs
    from featstore.storage.reader import DiskCost

    workloads.drop_page_cache(Path(path))
    rng, results = np.random.default_rng(0), []
    for size in (1_000, 10_000, 100_000, 1_000_000, SEQUENTIAL):
        limits = disk.measure_limits(path, seconds=0.3 * min(scale * 10, 1))
        refused = mock.patch("featstore.storage.reader.IoUring", side_effect=OSError)
        with refused if engine == "threads" else contextlib.nullcontext():
            feature = fs.Feature(path, cpu_cache=int(SHARE * Path(path).stat().st_size))
            count, row_bytes = len(feature), feature.read([0]).nbytes
        # Memory is slow to touch the first time, so the cache and the output are filled once.
        feature.read(np.arange(count // 8))
        if isinstance(size, int):
            calls = [
                rng.integers(count, size=min(size, count)) for _ in range(30 if size < 1e5 else 3)
            ]
        else:
            calls = np.array_split(np.arange(count), count // SEQUENTIAL_BATCH + 1)
        durations, fetched = [], []
        for ids in calls:
            before, start = feature.stats().disk.hits, time.perf_counter()
            feature.read(ids)
            durations.append(time.perf_counter() - start)
            fetched.append(feature.stats().disk.hits - before)
        seconds = statistics.median(durations)
        # The least time for the rows that were not cached, with the best merging.
        cost = DiskCost(1 / limits["requests_per_second"], 1 / limits["bytes_per_second"])
        span = count if isinstance(size, int) else len(calls[0])
        least = float(cost.pass_seconds(statistics.median(fetched), row_bytes, span * row_bytes))
        results.append(
            {
                "rows": size,
                "rows/s": len(calls[0]) / seconds,
                "disk requests/s": limits["requests_per_second"],
                "disk GB/s": limits["bytes_per_second"] / 1e9,
                "share": least / seconds,
            }
        )
        feature.close()
    return results
