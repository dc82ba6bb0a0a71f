"""The work that both sides do. It is the suites' own, and uses only featstore's public names.

A job is a generator that runs in a side's process. It prepares one case after another, and yields
the case's name with a function that takes one turn at it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import featstore as fs
from bench import disk, workloads
from bench.suites import distributed, embedding, gather, training
from bench.suites.disk import LONG_RUN_EPOCHS, SHARE

PAPERS, PRODUCTS = workloads.RECIPES
QUARTER = distributed.WORKLOAD_SCALE
TRAINING_BATCHES = 20
"""A turn of training is an epoch of this many batches, as a whole one takes five seconds."""
LEAST_GATHERED_ROWS = 10_000

Turn = Callable[[], dict[str, Any]]
"""Returns its figures by name, among them "seconds"."""
Cases = Iterator[tuple[str, Turn]]


class Setting(NamedTuple):
    """What a job is handed."""

    scale: float
    rank: int
    folder: Path
    """An empty folder that the ranks of one side share."""


@dataclass(frozen=True)
class Job:
    """Some cases that one process, or one group of ranks, prepares and times.

    Attributes:
        turns: How many turns each side takes at each case, in each launch.
        warm_up: How many turns come before those, and do not count.
        launches: How often both sides start anew. A process is a little faster or slower for all
            its life, by the pages that it happens to get, and more turns do not even that out.
        most_ratio: The target for the checkout's time over the commit's.
        most_seconds: A target for the checkout's own time, which replaces `most_ratio`.
        watches_memory: Whether the turns are epochs over which memory should stay flat.
    """

    cases: Callable[[Setting], Cases]
    turns: int
    warm_up: int = 1
    launches: int = 1
    ranks: int = 1
    most_ratio: float = 1.05
    most_seconds: float | None = None
    watches_memory: bool = False


def epochs_from_ram(workload: str, fetch: bool, setting: Setting) -> Cases:
    data = workloads.load(workload, setting.scale)
    pipe = disk.one_epoch_pipe(data, with_labels=True)
    if fetch:
        pipe = pipe.fetch_feature(fs.FeatureStore({"feat": data.tensor("features")}), ["feat"])
    yield f"an epoch of {workload}", partial(_timed, _exhaust, fs.DataLoader(pipe))


def training_epochs(fused: bool, setting: Setting) -> Cases:
    data = workloads.load(training.WORKLOAD, setting.scale)
    data = dataclasses.replace(data, epoch_batches=min(data.epoch_batches, TRAINING_BATCHES))
    pipe, trainer = training.with_model(disk.one_epoch_pipe(data, with_labels=True), data, fused)
    name = f"{data.epoch_batches} batches, {'fused' if fused else 'unfused'}"
    yield name, partial(_timed, trainer.train, fs.DataLoader(pipe))


def first_epochs_from_disk(setting: Setting) -> Cases:
    def turn() -> dict[str, Any]:
        return disk.time_epochs(PAPERS, setting.scale, SHARE, epochs=1)[0]

    yield f"the first epoch of {PAPERS}", turn


def later_epochs_from_disk(workload: str, setting: Setting) -> Cases:
    with contextlib.closing(disk.run_epochs(workload, setting.scale, SHARE)) as epochs:
        yield f"a later epoch of {workload}", partial(next, epochs)


def uniform_embedding_steps(contender: str, setting: Setting) -> Cases:
    table_rows, *counts = embedding.scaled_sizes(setting.scale)
    place = "in RAM" if contender == embedding.MEMORY else f"{embedding.CACHED:.0%} cached"
    all_steps = embedding.uniform_steps(contender, table_rows, counts)
    for count, steps in zip(counts, all_steps, strict=True):
        steps_a_turn = min(2 * counts[-1] // count, 20 if contender == embedding.DISK else 100)
        yield f"a step on {count:,} ids, {place}", partial(_mean_of, steps, steps_a_turn)


def sampled_embedding_steps(setting: Setting) -> Cases:
    """The graph is a quarter of the suite's, so that both sides' working files fit the disk."""
    for cached in embedding.SAMPLED_CACHED:
        table, batches = embedding.after_sampled_epoch(cached, setting.scale * QUARTER)
        with table:
            steps = embedding.step_seconds(table, table.optimizer, itertools.cycle(batches))
            yield f"a step on a sampled batch, {cached:.0%} cached", partial(_mean_of, steps, 2)


def gathers(fewest_rows: int, most_rows: float, setting: Setting) -> Cases:
    table_bytes, cases = gather.scaled_cases(setting.scale)
    cases = [case for case in cases if fewest_rows <= case[1] <= most_rows]
    seconds = 0.02 * min(setting.scale, 1)
    for source in gather.OURS:
        own = gather.cases_for(source, cases)
        for (size, rows), timer in zip(own, gather.timers(source, own, table_bytes), strict=True):
            yield f"{rows:,} x {size} B, {source}", lambda timer=timer: {"seconds": timer(seconds)}


def reader_groups(setting: Setting) -> Cases:
    data, graph = distributed.join(setting.rank, setting.folder, setting.scale * QUARTER)
    for name, share in distributed.BUDGETS.items():
        for size in distributed.GROUP_SIZES[1:]:
            feature, time_epoch = distributed.open_group(data, graph, size, share)
            with feature:
                yield f"an epoch, {name}, G = {size}", lambda f=time_epoch: {"seconds": f()}


def _exhaust(batches: Iterable[Any]) -> None:
    for _ in batches:
        pass


def _timed(work: Callable[..., object], *arguments: Any) -> dict[str, float]:
    start = time.perf_counter()
    work(*arguments)
    return {"seconds": time.perf_counter() - start}


def _mean_of(seconds: Iterator[float], count: int) -> dict[str, float]:
    return {"seconds": statistics.fmean(itertools.islice(seconds, count))}


SUITES = {
    "sampling": [
        Job(partial(epochs_from_ram, workload, False), turns=10, warm_up=2, launches=2)
        for workload in workloads.RECIPES
    ],
    "loader": [
        Job(partial(epochs_from_ram, workload, True), turns=6, launches=2)
        for workload in workloads.RECIPES
    ],
    "training": [Job(partial(training_epochs, f), turns=16, warm_up=2) for f in (True, False)],
    "disk": [
        Job(first_epochs_from_disk, turns=4, warm_up=0),
        Job(partial(later_epochs_from_disk, PAPERS), LONG_RUN_EPOCHS - 1, watches_memory=True),
        Job(partial(later_epochs_from_disk, PRODUCTS), turns=3),
    ],
    "embedding": [
        Job(partial(uniform_embedding_steps, embedding.MEMORY), turns=16, launches=2),
        Job(partial(uniform_embedding_steps, embedding.DISK), turns=6),
        Job(sampled_embedding_steps, turns=12),
    ],
    "gather": [Job(partial(gathers, LEAST_GATHERED_ROWS, float("inf")), turns=6, launches=2)],
    "one-row": [Job(partial(gathers, 1, 1), turns=20, most_seconds=12e-6)],
    "groups": [
        Job(reader_groups, 8, distributed.WARM_EPOCHS, ranks=distributed.RANKS, most_ratio=1.25)
    ],
}
