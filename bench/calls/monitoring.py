"""The monitor's calls, beside psutil's readings of the same memory, which keep no peaks."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch

import featstore as fs
from bench.calls._cases import OURS, Contenders, Trial, case
from bench.calls._tables import in_ram

_FEATURES = (1, 100)


def _beside(method: Callable[[fs.MemoryMonitor], object], reading: str, trial: Trial) -> Contenders:
    features = [fs.Feature(in_ram(trial, 1000)) for _ in range(trial.size)]
    for feature in features:
        feature.read(torch.tensor([0]))
    monitor, read = fs.MemoryMonitor(), getattr(psutil.Process(), reading)
    return {OURS: lambda: (method(monitor), features), f"psutil's {reading}": read}


_CALLS: dict[str, tuple[Callable[[Any], object], str, float]] = {
    "step": (fs.MemoryMonitor.step, "memory_info", 1),
    # These also ask each feature, and then work out rates or a table.
    "aggregate": (fs.MemoryMonitor.aggregate, "memory_full_info", 0.5),
    "report": (fs.MemoryMonitor.report, "memory_full_info", 0.5),
    "building": (lambda _: fs.MemoryMonitor(), "memory_full_info", 0.5),
}
CALLS = [
    case(f"MemoryMonitor, {name}", _FEATURES, "features", at_least=target)(
        partial(_beside, method, reading)
    )
    for name, (method, reading, target) in _CALLS.items()
]
