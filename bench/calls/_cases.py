"""What a case is, and how its contenders are timed."""

from __future__ import annotations

import gc
import importlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from bench import workloads
from bench.harness import Run

T = TypeVar("T")
OURS = "featstore"
_ROUNDS = 5
_WARM_UP_CALLS = 2
Contenders = Mapping[str, Callable[[], object]]


@dataclass(frozen=True)
class Trial:
    """What a case is handed."""

    size: int
    scale: float
    folder: Path
    """Empty, and on the disk under test."""
    rng: np.random.Generator

    def scaled(self, count: int) -> int:
        return max(int(count * self.scale), min(count, 64))

    def fresh(self, draw: Callable[[], T]) -> Iterator[T]:
        """Arguments for call after call. Old ones would find their rows in the CPU's cache."""
        return itertools.cycle([draw() for _ in range(min(max(2**20 // self.size, 4), 2**14))])

    def fresh_ids(self, stop: int) -> Iterator[torch.Tensor]:
        """`size` uniform ids at a time."""
        return self.fresh(lambda: torch.from_numpy(self.rng.integers(stop, size=self.size)))


@dataclass(frozen=True)
class Prepared:
    """A contender with a step before each call that is not timed."""

    before: Callable[[], object]
    call: Callable[[], object]

    def __call__(self) -> object:
        return self.call()


class Seconds(float):
    """What a contender returns if it has timed itself, in another process."""


@dataclass(frozen=True)
class Case:
    name: str
    sizes: tuple[int, int]
    unit: str
    environment: str | None
    at_least: float
    prepare: Callable[[Trial], Contenders]


def case(
    name: str,
    sizes: tuple[int, int],
    unit: str,
    environment: str | None = None,
    at_least: float = 1,
) -> Callable[[Callable[[Trial], Contenders]], Case]:
    """Makes a case of a function that returns a call for `OURS`, and one for each rival.

    Args:
        environment: The peer's environment, in which all the contenders then run.
        at_least: The target, as a multiple of the fastest rival's speed.
    """
    return lambda prepare: Case(name, sizes, unit, environment, at_least, prepare)


def cases_of(area: str) -> list[Case]:
    values = vars(importlib.import_module(f"bench.calls.{area}")).values()
    return [value for value in values if isinstance(value, Case)]


def report(run: Run, area: str, words: str = "") -> None:
    """Times each of the area's cases whose name has `words`, in a process of its own."""
    rows, targets = [], []
    for one in (one for one in cases_of(area) if words in one.name):
        with run.attempt(one.name):
            timed = run.measure(
                time_case, peer=one.environment, area=area, name=one.name, scale=run.scale
            )
            own = [_row(one, size, seconds) for size, seconds in timed]
            rows += own
            worst = min(own, key=lambda row: row["ratio"])
            targets.append((f"{one.name} (worst: {worst['size']})", worst["ratio"], one.at_least))
    run.table(f"Microseconds per call: {area}", rows)
    for name, ratio, at_least in targets:
        run.target(name, ratio, at_least=at_least)


def time_case(area: str, name: str, scale: float) -> list[tuple[int, dict[str, float]]]:
    """Each size, with the median seconds of each contender's call."""
    (one,) = (one for one in cases_of(area) if one.name == name)
    timed = []
    for full_size in one.sizes:
        size = max(int(full_size * scale), min(full_size, 16))
        with tempfile.TemporaryDirectory(dir=workloads.data_folder()) as folder:
            trial = Trial(size, scale, Path(folder), np.random.default_rng(size))
            timed.append((size, _medians(one.prepare(trial), 0.04 * min(scale, 1))))
            gc.collect()
    return timed


def _medians(contenders: Contenders, seconds: float) -> dict[str, float]:
    """The contenders take turns, so that a noisy spell falls on all of them."""
    durations: dict[str, list[float]] = {name: [] for name in contenders}
    for call in contenders.values():
        for _ in range(_WARM_UP_CALLS):
            _time(call)
    for _, (name, call) in itertools.product(range(_ROUNDS), contenders.items()):
        end = time.perf_counter() + seconds
        while True:
            durations[name].append(_time(call))
            if time.perf_counter() >= end:
                break
    return {name: statistics.median(own) for name, own in durations.items()}


def _time(call: Callable[[], object]) -> float:
    if isinstance(call, Prepared):
        call.before()
    start = time.perf_counter()
    if type(result := call()) is Seconds:
        return result
    del result  # Freeing it is part of the cost.
    return time.perf_counter() - start


def _row(one: Case, size: int, seconds: dict[str, float]) -> dict[str, Any]:
    rival, best = min(((n, s) for n, s in seconds.items() if n != OURS), key=lambda pair: pair[1])
    return {
        "call": one.name,
        "size": f"{size:,} {one.unit}",
        OURS: seconds[OURS] * 1e6,
        "fastest rival": rival,
        "its time": best * 1e6,
        "ratio": best / seconds[OURS],
    }
