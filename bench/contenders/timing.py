"""One stopwatch for every library's loader."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from bench import machine
from bench.workloads import Workload

WARMUP_BATCHES = 6

# Kept until the process ends: torch takes 5 s a worker to stop a loader that the garbage
# collector finds. A finished loader fills its queue during the next one's warm-up, then sleeps.
_streams: list[Iterator[int]] = []


def passes(loader: Iterable[Any]) -> Generator[Any, None, None]:
    """Batches without end. An epoch of a workload is the next `epoch_batches` of them."""
    while True:
        yield from loader


def time_settings(
    settings: Mapping[str, Callable[[], Iterable[Any]]],
    count_rows: Callable[[Any], int],
    workload: Workload,
    seconds: float,
) -> dict[str, Any]:
    """Time each setting's loader for about `seconds`, once it has started and warmed up."""
    timings = {}
    for name, make_loader in settings.items():
        _streams.append(map(count_rows, passes(make_loader())))
        timings[name] = _steady_rate(_streams[-1], workload, seconds)
    return {"settings": timings, "versions": machine.versions()}


def _steady_rate(row_counts: Iterator[int], workload: Workload, seconds: float) -> dict[str, float]:
    # Workers deliver in bursts of one batch each, so start and stop at the end of a burst.
    burst = machine.cores()
    sum(islice(row_counts, -(-WARMUP_BATCHES // burst) * burst))
    rows = batches = 0
    start = time.perf_counter()
    while True:
        rows += sum(islice(row_counts, burst))
        batches += burst
        if (elapsed := time.perf_counter() - start) >= seconds:
            return {
                "epoch_seconds": elapsed / batches * workload.epoch_batches,
                "rows_per_batch": rows / batches,
                "batches_timed": batches,
            }
