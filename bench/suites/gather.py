"""`Feature.read` from RAM, beside `torch.index_select` and a sequential copy.

Each contender has a process to itself: torch's OpenMP threads spin for a while after a call, and
would take cores from whichever contender came next.
"""

from __future__ import annotations

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bench import workloads
from bench.harness import Run
from bench.shards import uneven_shards

TABLE_BYTES = 1 << 30
LARGE_BYTES = 32 << 20
"""From here up, glibc maps a fresh output anew each time."""
USUAL_ROW_BYTES = 512
OTHER_ROW_BYTES = (4, 64, 400, 4096, 16384)

TENSOR, SHARDS, FILE = OURS = ("tensor", "8 shards", ".npy")
FRESH, REUSED, COPY = "index_select", "reused output", "copy"
Case = tuple[int, int]
"""Bytes per row, and rows per call."""
Read = Callable[[Tensor], Tensor]
Timer = Callable[[float], float]
"""Calls a read for about that many seconds, and returns the median seconds of a call."""


def main(run: Run) -> None:
    table_bytes, cases = scaled_cases(run.scale)
    times: dict[str, dict[Case, float]] = {}
    for contender in (*OURS, FRESH, REUSED, COPY):
        own = cases_for(contender, cases)
        medians = run.measure(
            time_cases,
            contender=contender,
            cases=own,
            table_bytes=table_bytes,
            seconds=0.2 * min(run.scale, 1),
        )
        times[contender] = dict(zip(own, medians, strict=True))

    rows = [
        {"row bytes": case[0], "rows": case[1]}
        | {name: own[case] * 1e6 for name, own in times.items() if case in own}
        | {"tensor, GB/s": case[0] * case[1] / times[TENSOR][case] / 1e9}
        for case in cases
    ]
    run.table(f"Microseconds per gather of random rows; ours are {', '.join(OURS)}", rows)

    def worst(label: str, peer: str, among: list[Case], at_least: float) -> None:
        ratios = [
            (times[peer][case] / times[name][case], name, case)
            for name, case in itertools.product(OURS, among)
            if case in times[name]
        ]
        if ratios:
            ratio, name, (size, count) = min(ratios)
            run.target(f"{label} (worst: {name}, {count:,} x {size} B)", ratio, at_least=at_least)

    large = [(size, rows) for size, rows in cases if size * rows >= LARGE_BYTES]
    worst("gathers of 32 MiB and up, times index_select", FRESH, large, 5)
    worst("the same, times index_select with a reused output", REUSED, large, 1)
    worst("1,000 rows and up, times index_select", FRESH, [c for c in cases if c[1] >= 1000], 1)


def scaled_cases(scale: float) -> tuple[int, list[Case]]:
    """The bytes of the table, and the cases whose output is at most half of that."""
    table_bytes = max(int(TABLE_BYTES * scale), 1 << 20)
    cases = [(USUAL_ROW_BYTES, 10**power) for power in range(7)]
    cases += [(size, rows) for size in OTHER_ROW_BYTES for rows in (10**3, 10**4, 10**5, 10**6)]
    return table_bytes, [(size, rows) for size, rows in cases if size * rows <= table_bytes // 2]


def cases_for(contender: str, cases: list[Case]) -> list[Case]:
    """A file is read like a tensor once it is held, so one width of it is enough."""
    return [case for case in cases if contender != FILE or case[0] == USUAL_ROW_BYTES]


def time_cases(contender: str, cases: list[Case], table_bytes: int, seconds: float) -> list[float]:
    """The median seconds of a call in each case."""
    return [time_calls(seconds) for time_calls in timers(contender, cases, table_bytes)]


def timers(contender: str, cases: list[Case], table_bytes: int) -> Iterator[Timer]:
    """Prepares one case after another, and checks the rows that it returns."""
    rng = np.random.default_rng(0)
    # Tables and reused outputs come from NumPy, which asks for huge pages.
    values = rng.random(table_bytes // 4, np.float32)
    output = torch.from_numpy(np.ones(len(values) // 2, np.float32))
    for row_bytes, same_width in itertools.groupby(cases, key=lambda case: case[0]):
        width = row_bytes // 4
        table = torch.from_numpy(values[: len(values) // width * width].reshape(-1, width))
        ours = _our_read(contender, table) if contender in OURS else None
        for _, rows in same_width:
            read = ours or _torch_read(contender, table, output[: rows * width].view(rows, width))
            ids = torch.from_numpy(rng.integers(len(table), size=rows))
            first = read(ids).numpy()
            if contender != COPY and not np.array_equal(first, table.numpy()[ids.numpy()]):
                raise AssertionError(f"{contender} returned wrong rows of {row_bytes} B")
            del first
            yield partial(_median_call, read, len(table), rows, rng)


def _our_read(contender: str, table: Tensor) -> Read:
    import featstore as fs

    if contender != FILE:
        return fs.Feature(table if contender == TENSOR else uneven_shards(table, 8)).read
    with tempfile.TemporaryDirectory(dir=workloads.data_folder()) as folder:
        np.save(path := Path(folder, "table.npy"), table.numpy())
        feature = fs.Feature(path, cpu_cache=2 * table.nbytes)
        feature.read()  # Every row is in memory after this.
    return feature.read


def _torch_read(contender: str, table: Tensor, out: Tensor) -> Read:
    if contender == FRESH:
        return lambda ids: torch.index_select(table, 0, ids)
    if contender == REUSED:
        return lambda ids: torch.index_select(table, 0, ids, out=out)
    starts = itertools.cycle(range(0, len(table) - len(out) + 1, len(out)))
    return lambda ids: out.copy_(table.narrow(0, next(starts), len(out)))


def _median_call(
    read: Read, table_rows: int, rows: int, rng: np.random.Generator, seconds: float
) -> float:
    durations: list[float] = []
    end = time.perf_counter() + seconds
    while len(durations) < 5 or time.perf_counter() < end:
        ids = torch.from_numpy(rng.integers(table_rows, size=rows))  # Old ids would be in cache.
        start = time.perf_counter()
        read(ids)
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)
