"""This process's GPUs: torch's allocators and the cards themselves. Nothing here starts CUDA."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from featstore.monitor.meter import Reading
from featstore.monitor.records import GpuStats

T = TypeVar("T")

_ALLOCATOR_STATS = {
    "allocated": "allocated_bytes",
    "active": "active_bytes",
    "inactive": "inactive_split_bytes",
    "reserved": "reserved_bytes",
}


class Allocator:
    """Torch's CUDA allocator, summed over the cards that this process has allocated on.

    The current device is no guide: it is per thread, and `model.to("cuda:1")` does not set it.
    """

    def __init__(self) -> None:
        self.devices: list[int] = []
        self.retries: int | None = None

    def read(self) -> dict[str, Reading]:
        if not torch.cuda.is_initialized():
            return {}
        cards = [
            torch.cuda.memory_stats_as_nested_dict(i) for i in range(torch.cuda.device_count())
        ]
        self.devices = [
            index
            for index, card in enumerate(cards)
            if index in self.devices or card["reserved_bytes"]["all"]["peak"]
        ]
        self.retries = sum(card["num_alloc_retries"] for card in cards)
        return {
            kind: Reading(*(sum(c[stat]["all"][key] for c in cards) for key in ("current", "peak")))
            for kind, stat in _ALLOCATOR_STATS.items()
        }

    def reset_peaks(self) -> None:
        for index in self.devices:
            torch.cuda.reset_peak_memory_stats(index)


def pinned_by_torch() -> int:
    """Bytes held by the allocator behind `pin_memory()`, which older releases do not report."""
    stats: dict[str, Any] = getattr(torch.cuda, "host_memory_stats_as_nested_dict", dict)()
    # Newer releases count cached blocks as allocated, and have no "reserved_bytes".
    held = stats.get("reserved_bytes") or stats.get("allocated_bytes")
    return int(held["current"]) if held else 0


def read_gpus(devices: list[int]) -> list[GpuStats]:
    """Describe these CUDA devices. NVML numbers cards differently, so they are matched by UUID."""
    if not devices:
        return []
    cards = [torch.cuda.get_device_properties(index) for index in devices]
    if all(hasattr(card, "uuid") for card in cards):
        return [_describe(f"GPU-{card.uuid}") for card in cards]
    # Older releases of torch give no UUID: take the cards that list this process.
    gpus = [_describe(uuid) for uuid in _ask(_all_uuids) or []]
    return [gpu for gpu in gpus if gpu.process_memory_bytes is not None]


@functools.cache
def _nvml() -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def _ask(query: Callable[[Any], T]) -> T | None:
    """A query's answer, or None where NVML is missing or refuses, as it does under MIG."""
    import pynvml

    try:
        return query(_nvml())
    except pynvml.NVMLError:
        return None


def _all_uuids(nvml: Any) -> list[str]:
    cards = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    return [nvml.nvmlDeviceGetUUID(card) for card in cards]


def _describe(uuid: str) -> GpuStats:
    card = _ask(lambda nvml: nvml.nvmlDeviceGetHandleByUUID(uuid))
    if card is None:
        return GpuStats(uuid)
    memory = _ask(lambda nvml: nvml.nvmlDeviceGetMemoryInfo(card))
    # In a container these pids may be the host's, which leaves this process's share unknown.
    processes = _ask(lambda nvml: nvml.nvmlDeviceGetComputeRunningProcesses(card)) or []
    return GpuStats(
        uuid,
        name=_ask(lambda nvml: nvml.nvmlDeviceGetName(card)),
        utilization_percent=_ask(lambda nvml: nvml.nvmlDeviceGetUtilizationRates(card).gpu),
        memory_used_bytes=None if memory is None else memory.used,
        memory_total_bytes=None if memory is None else memory.total,
        process_memory_bytes={p.pid: p.usedGpuMemory for p in processes}.get(os.getpid()),
    )
