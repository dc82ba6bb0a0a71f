"""Epoch times of DGL and PyG with everything in RAM, measured once in a run."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from bench import workloads
from bench.harness import MeasurementError, Run

# Name: (module of bench.contenders, environment).
PEERS = {
    "DGL GraphBolt": ("graphbolt", "dgl"),
    "DGL classic": ("dgl_classic", "dgl"),
    "PyG + pyg-lib": ("pyg", "pyg"),
}
# The peers spend much of their time faulting in fresh outputs. These keep freed memory instead.
TUNED_MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": str(4 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(16 << 30),
    "THP_MEM_ALLOC_ENABLE": "1",
}
_QUOTED = {"torch", "dgl", "torch_geometric", "pyg_lib"}


@dataclass(frozen=True)
class Timing:
    """A contender at the best of its settings."""

    name: str
    tuned: bool
    setting: str
    epoch_seconds: float
    rows_per_batch: float
    batches_timed: int
    versions: dict[str, str]

    @classmethod
    def best(cls, name: str, tuned: bool, measured: dict[str, Any]) -> Timing:
        setting, figures = min(measured["settings"].items(), key=lambda s: s[1]["epoch_seconds"])
        return cls(name, tuned, setting, **figures, versions=measured["versions"])

    def row(self) -> dict[str, Any]:
        return {
            "contender": self.name,
            "malloc": "tuned" if self.tuned else "default",
            "best setting": self.setting,
            "s/epoch": self.epoch_seconds,
            "rows/batch": round(self.rows_per_batch),
            "batches timed": self.batches_timed,
            "versions": ", ".join(f"{k} {v}" for k, v in self.versions.items() if k in _QUOTED),
        }


def time_peers(
    run: Run, workload: str, *, fetch: bool = True, tuned: bool = False, train: bool = False
) -> list[Timing]:
    """Time each peer's loader, its sampling alone, or its training. A failure is recorded."""
    workloads.load(workload, run.scale)  # The peers' environments cannot generate it.
    timings = []
    for name, (module, environment) in PEERS.items():
        with run.attempt(f"{name} on {workload}"):
            measured = run.measure(
                f"bench.contenders.{module}:measure",
                peer=environment,
                env=TUNED_MALLOC if tuned else None,
                reuse=True,
                workload=workload,
                scale=run.scale,
                fetch=fetch,
                seconds=run.peer_seconds,
                train=train,
            )
            timings.append(Timing.best(name, tuned, measured))
    return timings


def fastest(timings: Iterable[Timing]) -> Timing:
    """The peer to beat. There is none if any failed, as the missing one may be the fastest."""
    timings = list(timings)
    if missing := PEERS.keys() - {timing.name for timing in timings}:
        raise MeasurementError(f"no comparison without {', '.join(sorted(missing))}")
    return min(timings, key=lambda timing: timing.epoch_seconds)
