"""A training step of `fs.Embedding`, beside `nn.Embedding(sparse=True)` with `SparseAdam`."""

from __future__ import annotations

import statistics
import time
from typing import Any

import numpy as np
import torch

from bench import workloads
from bench.harness import Run
from bench.peers import TUNED_MALLOC

TABLE_ROWS, WIDTH = 1_000_000, 128
STEP_ROWS = (1_000, 10_000, 100_000)
TORCH, TUNED, MEMORY, DISK = "torch", "torch, malloc tuned", "featstore", "featstore, 25% cached"


def main(run: Run) -> None:
    table_rows, *counts = (max(int(n * run.scale), 10) for n in (TABLE_ROWS, *STEP_ROWS))
    times = {
        name: run.measure(
            time_steps,
            env=TUNED_MALLOC if name == TUNED else None,
            contender=name,
            table_rows=table_rows,
            counts=counts[:-1] if name == DISK else counts,  # Writing through is slow.
        )
        for name in (MEMORY, TORCH, TUNED, DISK)
    }
    rows = [
        {"ids": count} | {name: own[i] * 1e3 for name, own in times.items() if i < len(own)}
        for i, count in enumerate(counts)
    ]
    run.table(f"Milliseconds per forward, backward and Adam step, {table_rows:,} x {WIDTH}", rows)
    worst = min(row[TORCH] / row[MEMORY] for row in rows)
    run.target("an embedding step, times torch's (worst size)", worst, at_least=2)


def time_steps(contender: str, table_rows: int, counts: list[int]) -> list[float]:
    """The median seconds of a step on each count of uniform ids."""
    embedding: Any
    if contender in (TORCH, TUNED):
        embedding = torch.nn.Embedding(table_rows, WIDTH, sparse=True)
        optimizer: Any = torch.optim.SparseAdam(embedding.parameters())
    else:
        import featstore as fs

        size, optimizer = 3 * 4 * table_rows * WIDTH, fs.SparseAdam()
        budget = size if contender == MEMORY else size // 4
        embedding = fs.Embedding(
            table_rows, WIDTH, optimizer, cpu_cache=budget, directory=workloads.data_folder()
        )

    rng, medians = np.random.default_rng(0), []
    for count in counts:
        gradient = torch.from_numpy(rng.standard_normal((count, WIDTH), np.float32))
        durations: list[float] = []
        while len(durations) < 3 or (len(durations) < 20 and sum(durations[1:]) < 1):
            ids = torch.from_numpy(rng.integers(table_rows, size=count))
            start = time.perf_counter()
            optimizer.zero_grad()
            embedding(ids).backward(gradient)
            optimizer.step()
            durations.append(time.perf_counter() - start)
        medians.append(statistics.median(durations[1:]))
    return medians
