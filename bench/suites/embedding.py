"""A training step of `fs.Embedding`: in memory beside torch's, and on disk beside bare reads."""

from __future__ import annotations

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench import workloads
from bench.harness import Run
from bench.peers import TUNED_MALLOC

TABLE_ROWS, WIDTH = 1_000_000, 128
STEP_ROWS = (1_000, 10_000, 100_000)
ROW_BYTES = 3 * 4 * WIDTH
CACHED = 0.25
TORCH, TUNED, MEMORY, DISK = "torch", "torch, malloc tuned", "featstore", "featstore, 25% cached"
MISSES = "reading its misses alone"
SAMPLED_CACHED = (0.02, 0.1)


def main(run: Run) -> None:
    table_rows, *counts = scaled_sizes(run.scale)
    sizes: dict[str, Any] = {"table_rows": table_rows, "counts": counts}
    times = {
        name: run.measure(
            time_steps, env=TUNED_MALLOC if name == TUNED else None, contender=name, **sizes
        )
        for name in (MEMORY, TORCH, TUNED, DISK)
    }
    times[MISSES] = run.measure(time_misses, **sizes)
    rows = [
        {"ids": count} | {name: own[i] * 1e3 for name, own in times.items()}
        for i, count in enumerate(counts)
    ]
    run.table(f"Milliseconds per forward, backward and Adam step, {table_rows:,} x {WIDTH}", rows)
    worst = min(row[TORCH] / row[MEMORY] for row in rows)
    run.target("an embedding step, times torch's (worst size)", worst, at_least=2)
    worst = min(row[MISSES] / row[DISK] for row in rows[:-1])
    run.target("a step on disk, as a share of its misses' speed (worst size)", worst, at_least=0.5)
    sampled = [run.measure(time_sampled, cached=part, scale=run.scale) for part in SAMPLED_CACHED]
    run.table("The second epoch of Adam steps on papers-like's input nodes", sampled)


def scaled_sizes(scale: float) -> list[int]:
    """The rows of the table, and then the ids of each size of step."""
    return [max(int(n * scale), 10) for n in (TABLE_ROWS, *STEP_ROWS)]


def time_steps(contender: str, table_rows: int, counts: list[int]) -> list[float]:
    """The median seconds of a step on each count of uniform ids."""
    return [_median(steps) for steps in uniform_steps(contender, table_rows, counts)]


def uniform_steps(contender: str, table_rows: int, counts: list[int]) -> list[Iterator[float]]:
    """For each count of uniform ids, the seconds of step after step on one table."""
    embedding: Any
    if contender in (TORCH, TUNED):
        embedding = torch.nn.Embedding(table_rows, WIDTH, sparse=True)
        optimizer: Any = torch.optim.SparseAdam(embedding.parameters())
    else:
        embedding = _ours(table_rows, 1 if contender == MEMORY else CACHED)
        optimizer = embedding.optimizer
    if contender == DISK:  # As late in a run: every row has been written, and the file is full.
        for _ in range(2):
            list(step_seconds(embedding, optimizer, torch.randperm(table_rows).tensor_split(10)))
    return [step_seconds(embedding, optimizer, _uniform(table_rows, n)) for n in counts]


def time_misses(table_rows: int, counts: list[int]) -> list[float]:
    """A ceiling: only reads, and only of the rows that any cache of that size would miss."""
    import featstore as fs

    def reads(feature: fs.Feature, count: int) -> Iterator[float]:
        for ids in _uniform(table_rows, int(count * (1 - CACHED))):
            start = time.perf_counter()
            feature.read(ids)
            yield time.perf_counter() - start

    with tempfile.TemporaryDirectory(dir=workloads.data_folder()) as folder:
        path, shape = Path(folder, "rows.npy"), (table_rows, ROW_BYTES)
        with fs.Feature.create(path, shape, torch.uint8, cpu_cache=0) as feature:
            for ids in torch.arange(table_rows).tensor_split(10):
                feature.update(torch.ones(len(ids), ROW_BYTES, dtype=torch.uint8), ids)
        feature = fs.Feature(path, cpu_cache=0)
        return [_median(reads(feature, count)) for count in counts]


def after_sampled_epoch(cached: float, scale: float) -> tuple[Any, list[Tensor]]:
    """An embedding that has trained for one epoch of papers-like, and the next epoch's ids."""
    import featstore as fs

    workload = workloads.load("papers-like", scale)
    graph = fs.Graph.from_csc(workload.tensor("indptr"), workload.tensor("indices"))
    items = fs.ItemSet(workload.tensor("train_ids"), names="seeds")
    seeds = fs.ItemSampler(items, workload.batch_size, shuffle=True, seed=0)
    passes = itertools.repeat(seeds.sample_neighbor(graph, workloads.FANOUTS))
    batches = (batch.input_nodes.clone() for batch in itertools.chain.from_iterable(passes))
    first, second = (list(itertools.islice(batches, workload.epoch_batches)) for _ in range(2))

    embedding = _ours(len(workload.array("indptr", mapped=True)) - 1, cached)
    list(step_seconds(embedding, embedding.optimizer, first))
    return embedding, second


def time_sampled(cached: float, scale: float) -> dict[str, Any]:
    embedding, second = after_sampled_epoch(cached, scale)
    before = embedding.stats().disk.hits
    seconds = sum(step_seconds(embedding, embedding.optimizer, second))
    return {
        "cached": f"{cached:.0%}",
        "ids a step": sum(map(len, second)) // len(second),
        "misses a step": (embedding.stats().disk.hits - before) // len(second),
        "ms a step": 1e3 * seconds / len(second),
    }


def _ours(table_rows: int, cached: float) -> Any:
    import featstore as fs

    budget, folder = int(cached * table_rows * ROW_BYTES), workloads.data_folder()
    return fs.Embedding(table_rows, WIDTH, fs.SparseAdam(), cpu_cache=budget, directory=folder)


def _uniform(table_rows: int, count: int) -> Iterator[Tensor]:
    rng = np.random.default_rng(count)
    return (torch.from_numpy(rng.integers(table_rows, size=count)) for _ in itertools.count())


def step_seconds(embedding: Any, optimizer: Any, batches: Iterable[Tensor]) -> Iterator[float]:
    """Takes a step on each batch of ids, and yields its seconds."""
    gradients = torch.empty(0, WIDTH)
    for ids in batches:
        if len(gradients) < len(ids):
            gradients = torch.randn(len(ids), WIDTH)
        start = time.perf_counter()
        optimizer.zero_grad()
        embedding(ids).backward(gradients[: len(ids)])
        optimizer.step()
        yield time.perf_counter() - start


def _median(seconds: Iterator[float]) -> float:
    """Of a second's worth, after one that warms up."""
    next(seconds)
    durations: list[float] = []
    while len(durations) < 3 or (len(durations) < 100 and sum(durations) < 1):
        durations.append(next(seconds))
    return statistics.median(durations)
