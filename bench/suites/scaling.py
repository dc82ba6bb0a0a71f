"""Time and memory at ten times a size, over those at the size. Linear growth gives 10 at most."""

from __future__ import annotations

import contextlib
import ctypes
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench import disk, workloads
from bench.harness import Run

FACTOR = 10
NODES, DEGREE, WIDTH, BATCH = 2_000_000, 10, 32, 1024
SHARDS, ROWS, NEIGHBORS = 100, 400_000, 1_000_000
MOST_TIME, MOST_MEMORY = 2 * FACTOR, 1.2 * FACTOR
"""Ten times the data also falls out of the processor's caches, and sorting adds a logarithm."""

Job = Callable[[], object]


def main(run: Run) -> None:
    rows = [row for name in CASES for row in run.measure(time_case, name=name, scale=run.scale)]
    run.table(f"At a size, and at {FACTOR} times that size", rows)
    for unit, most in (("seconds", MOST_TIME), ("peak MB", MOST_MEMORY)):
        worst = max(row[f"{FACTOR}x, {unit}"] / row[unit] for row in rows)
        run.target(f"growth of {unit}, at worst", worst, at_most=most)


def time_case(name: str, scale: float) -> list[dict[str, Any]]:
    prepare, size = CASES[name]
    row: dict[str, Any] = {"case": name, "size": (size := max(int(size * scale), 2))}
    with tempfile.TemporaryDirectory(dir=workloads.data_folder()) as folder:
        prepare(size // FACTOR + 2, Path(folder))()  # Compiles.
        for prefix, count in (("", size), (f"{FACTOR}x, ", FACTOR * size)):
            seconds, peak = _measure(prepare(count, Path(folder)))
            row |= {f"{prefix}seconds": seconds, f"{prefix}peak MB": max(peak / 1e6, 1)}
    return [row]


def _measure(job: Job) -> tuple[float, int]:
    """The better time of two runs, and the most memory that they add."""
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)  # Or a small job would reuse memory that is counted.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, seconds = disk.resident_bytes(), []
    for _ in range(2):
        start = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - start)
    return min(seconds), disk.resident_bytes("VmHWM") - before


def _ids(stop: int, *shape: int) -> Any:
    return np.random.default_rng(0).integers(stop, size=shape, dtype=np.int32)


def _table(path: Path, rows: int) -> Path:
    import featstore as fs

    path.unlink(missing_ok=True)
    with fs.Feature.create(path, (rows, WIDTH), torch.float32) as feature:
        for ids in torch.arange(rows).split(1 << 16):
            feature.update(torch.ones(len(ids), WIDTH), ids)
    return path


def _build(nodes: int, folder: Path) -> Job:
    import featstore as fs

    edges = _ids(nodes, 2, DEGREE * nodes)
    return lambda: fs.Graph.from_edges(*edges, nodes)


def _epoch(nodes: int, folder: Path) -> Job:
    import featstore as fs

    path = _table(folder / "feat.npy", nodes)
    graph = fs.Graph.from_csc(np.arange(nodes + 1) * DEGREE, _ids(nodes, DEGREE * nodes))
    items = fs.ItemSampler(fs.ItemSet(nodes // 40 + 1), BATCH, shuffle=True, seed=0)

    def epoch() -> None:
        with fs.FeatureStore({"feat": path}, path.stat().st_size // 10) as store:
            pipe = items.sample_neighbor(graph, [5, 5]).fetch_feature(store, ["feat"])
            for _ in fs.DataLoader(pipe):
                pass

    return epoch


def _read(count: int, folder: Path) -> Job:
    import featstore as fs

    path, ids = _table(folder / "feat.npy", count), _ids(count, count)
    return lambda: fs.Feature(path, path.stat().st_size // 10).read(ids)


def _shards(count: int, folder: Path) -> Job:
    import featstore as fs

    paths = [folder / f"{shard}.npy" for shard in range(count)]
    for path in paths:
        np.save(path, np.ones((1000, WIDTH), np.float32))
    ids = _ids(1000 * count, 100 * count)
    return lambda: fs.Feature(paths, 0).read(ids)


def _hub(neighbors: int, folder: Path) -> Job:
    import featstore as fs

    edges = np.arange(neighbors), np.zeros(neighbors, np.int32)
    items = fs.ItemSampler(fs.ItemSet([0]), 1)
    graph = fs.Graph.from_edges(*edges)
    return lambda: list(items.sample_neighbor(graph, [-1]))


CASES: dict[str, tuple[Callable[[int, Path], Job], int]] = {
    "nodes: building a graph": (_build, NODES),
    "nodes: a cold epoch from disk": (_epoch, ROWS),
    "ids in one read from disk": (_read, ROWS),
    "shards: opening and reading": (_shards, SHARDS),
    "neighbours of one node": (_hub, NEIGHBORS),
}
