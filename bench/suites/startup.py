"""Seconds from `import torch` having finished to the first batch of a small dataset on disk."""

from __future__ import annotations

import statistics
import tempfile
import time

from bench import workloads
from bench.harness import Run

WORKLOAD, SCALE = "papers-like", 0.004
LATER_STARTS = 3


def main(run: Run) -> None:
    workloads.load(WORKLOAD, SCALE)
    with tempfile.TemporaryDirectory() as empty:
        env = {"NUMBA_CACHE_DIR": empty}
        first, *later = (run.measure(time_start, env=env) for _ in range(1 + LATER_STARTS))
    typical = {key: statistics.median(start[key] for start in later) for key in first}
    run.table(
        "Seconds after torch is imported",
        [{"start": "first, compiling", **first}, {"start": "later, median", **typical}],
    )
    run.target("seconds to the first batch on a later start", typical["first batch"], at_most=1.5)


def time_start() -> dict[str, float]:
    data = workloads.load(WORKLOAD, SCALE)  # That module has imported torch.
    start = time.perf_counter()
    import featstore as fs
    from bench.contenders.ours import sampling_pipe

    imported = time.perf_counter()
    path = data.path("features")
    store = fs.FeatureStore({"feat": path}, cpu_cache=path.stat().st_size // 4)
    next(iter(fs.DataLoader(sampling_pipe(data).fetch_feature(store, node_feature_keys=["feat"]))))
    return {"import featstore": imported - start, "first batch": time.perf_counter() - start}
