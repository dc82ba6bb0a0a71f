"""What the memory monitor costs an epoch, with the live page on and a client polling it.

The epoch is the loader alone, from RAM: the shortest there is, so the hardest for the monitor.
Under 1% is below the noise between two epochs, so the monitor's parts are timed directly.
"""

from __future__ import annotations

import threading
import time
from itertools import islice

import psutil

import featstore as fs
from bench import workloads
from bench.contenders.ours import sampling_pipe
from bench.contenders.timing import passes
from bench.harness import Run
from featstore.cli.top import fetch_workers
from featstore.monitor import MemoryMonitor

AGGREGATE_INTERVAL = 100


def _poll(url: str, stop: threading.Event) -> None:
    while not stop.wait(1.0):
        fetch_workers(url)


def measure(workload: str, scale: float, seconds: float) -> dict[str, float]:
    data = workloads.load(workload, scale)
    store = fs.FeatureStore({"feat": data.tensor("features")})
    pipe = sampling_pipe(data).fetch_feature(store, node_feature_keys=["feat"])
    batches = passes(fs.DataLoader(pipe))

    with MemoryMonitor(AGGREGATE_INTERVAL) as monitor:
        stop = threading.Event()
        client = threading.Thread(target=_poll, args=(monitor.serve(), stop), daemon=True)
        client.start()
        [server] = [p for p in psutil.Process().children() if "dashboard" in str(p.cmdline())]
        [reporter] = [t for t in threading.enumerate() if t.name == "featstore-monitor"]
        reporter_clock = time.pthread_getcpuclockid(reporter.ident or 0)

        def background_seconds() -> tuple[float, float]:
            return time.clock_gettime(reporter_clock), sum(server.cpu_times()[:2])

        for _ in islice(batches, 10):
            monitor.step()
        before = background_seconds()
        steps, in_step, start = 0, 0.0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            next(batches)
            entered = time.perf_counter()
            monitor.step()
            in_step += time.perf_counter() - entered
            steps += 1
        after = background_seconds()
        stop.set()
        client.join()

    return {
        "batch, ms": 1e3 * elapsed / steps,
        "step(), µs": 1e6 * in_step / steps,
        "step(), %": 100 * in_step / elapsed,
        "reporting thread, %": 100 * (after[0] - before[0]) / elapsed,
        "page server, %": 100 * (after[1] - before[1]) / elapsed,
    }


def main(run: Run) -> None:
    # Long enough for the slowest reading, the proportional size, to come round again.
    seconds = max(30 * run.scale, 1.0)
    costs = {}
    for workload in workloads.RECIPES:
        with run.attempt(workload):
            workloads.load(workload, run.scale)
            costs[workload] = run.measure(
                measure, workload=workload, scale=run.scale, seconds=seconds
            )
    run.table("Cost of monitoring", [{"workload": name, **cost} for name, cost in costs.items()])
    for workload, cost in costs.items():
        total = sum(value for name, value in cost.items() if name.endswith("%"))
        run.target(f"monitoring, % of a {workload} epoch", total, at_most=1.0)
