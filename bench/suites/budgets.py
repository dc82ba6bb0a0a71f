"""Rows per second from disk against `cpu_cache`, beside `np.memmap` and the disk's limits."""

from __future__ import annotations

import itertools
import time
from typing import Any

import torch

from bench import disk, workloads
from bench.contenders.timing import passes
from bench.harness import Run

SHARES = (0.01, 0.03, 0.1, 0.2, 0.5, 0.8, 1.0)
UNIFORM = "uniform ids"
UNIFORM_BATCH = 100_000
TITLE = "Million rows per second, by cpu_cache as a share of the table"
LIMITS_TITLE = "Million rows per second with no cache"
NOISE = 0.85
MOST_WARM_UPS = 4


def main(run: Run) -> None:
    path = workloads.load("papers-like", run.scale).path("features")
    seconds = 3 * min(run.scale * 10, 1)
    curves = {}
    for name in (*workloads.RECIPES, UNIFORM):
        workloads.load("papers-like" if name == UNIFORM else name, run.scale)
        curves[name] = run.measure(time_curve, name=name, scale=run.scale, seconds=seconds)
    rows = [{"share": s} | {n: c[i] for n, c in curves.items()} for i, s in enumerate(SHARES)]
    run.table(TITLE, rows)

    limits = run.measure(disk.measure_limits, path=str(path))
    memmap = run.measure(disk.cold_memmap_rate, path=str(path), seconds=seconds / 3)
    row = {
        "cold np.memmap": memmap / 1e6,
        "one request per row": limits["requests_per_second"] / 1e6,
        "sequential, 512 B rows": limits["bytes_per_second"] / 512 / 1e6,
    }
    run.table(LIMITS_TITLE, [row])
    for name, curve in curves.items():
        worst = min(more / less for less, more in itertools.combinations(curve, 2))
        run.target(f"{name}: speed with more memory over less, at worst", worst, at_least=NOISE)


def time_curve(name: str, scale: float, seconds: float) -> list[float]:
    """At each budget, the rate over `seconds`, once the cache has filled."""
    import featstore as fs

    data = workloads.load("papers-like" if name == UNIFORM else name, scale)
    path = data.path("features")
    if name == UNIFORM:
        num_rows, size = len(data.array("features", mapped=True)), int(UNIFORM_BATCH * scale) + 1
        ids = torch.randint(num_rows, (size * 200,), generator=torch.Generator().manual_seed(0))
        pipe = fs.ItemSampler(fs.ItemSet(ids), size, shuffle=True, seed=0)
    else:
        pipe = disk.one_epoch_pipe(data)

    rates = []
    for share in SHARES:
        workloads.drop_page_cache(path)
        with fs.FeatureStore({"feat": path}, cpu_cache=int(share * path.stat().st_size)) as store:
            batches: Any = passes(fs.DataLoader(pipe.fetch_feature(store, ["feat"])))
            next(batches)
            _fill(batches, MOST_WARM_UPS * seconds)
            rates.append(_rate(batches, seconds) / 1e6)
            batches.close()
    return rates


def _fill(batches: Any, most_seconds: float) -> None:
    """Runs until resident memory stops growing: the first touch of a page is slow."""
    deadline, before = time.perf_counter() + most_seconds, 0
    while time.perf_counter() < deadline and disk.resident_bytes() > before + (8 << 20):
        before = disk.resident_bytes()
        _rate(batches, most_seconds / 10)


def _rate(batches: Any, seconds: float) -> float:
    start, rows = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        rows += sum(len(next(batches).node_features["feat"]) for _ in range(2))
    return rows / elapsed
