"""Reads this process's host and GPU memory, and keeps its peaks. Nothing here starts CUDA."""

from __future__ import annotations

import functools
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import torch

from featstore.monitor.records import Gauge, GpuStats

GB = 1e9

KINDS = {
    "host": "host (resident)",
    "proportional": "host (proportional)",
    "pinned": "pinned",
    "gpu_tier": "GPU tier",
    "cpu_tier": "CPU tier",
    "buffer": "batches and scratch",
    "allocated": "CUDA allocated",
    "active": "CUDA active",
    "inactive": "CUDA inactive",
    "reserved": "CUDA reserved",
}
"""Each kind of memory, with its label in tables."""

METRIC_KEYS = {
    kind: tuple(f"memory/{when}_{kind}_mem" for when in ("current", "peak", "lifetime_peak"))
    for kind in KINDS
}
T = TypeVar("T")

_SIZE = re.compile(rb"\nVm(RSS|HWM):\s+(\d+) kB")


class Reading(NamedTuple):
    current_bytes: int
    peak_bytes: int | None = None
    """The true peak, if Linux or torch keeps one. Otherwise the largest reading stands in."""


class Meter:
    """Keeps the gauges of the kinds of memory that `read` reports.

    A read costs from microseconds to tens of milliseconds, depending on the process. So each is
    timed, and the next is put off until reading has taken at most `time_share` of the time.
    `gauges` and `metrics` are replaced whole, so any thread may read them. A new peak is noted
    with the time, and with the step that `steps` gives.
    """

    def __init__(
        self,
        read: Callable[[], dict[str, Reading]],
        time_share: float,
        steps: Callable[[], int] = int,
    ) -> None:
        self.gauges: dict[str, Gauge] = {}
        self.metrics: dict[str, float] = {}
        self._read, self._steps = read, steps
        self._time_share = time_share
        self._read_at = self._pause = 0.0
        self._costs: deque[float] = deque(maxlen=3)
        self._lock = threading.Lock()
        self.refresh()
        self.due = 0.0  # Much is loaded between making a monitor and the first step.

    def hurry(self) -> None:
        """Takes the next reading after a fifth of the pause, as the last one is out of date."""
        self.due = min(self.due, self._read_at + self._pause / 5)

    def refresh_if_due(self) -> None:
        # Training never waits for a read that the background thread has begun.
        if time.monotonic() >= self.due and not self._lock.locked():
            self.refresh()

    def refresh(self, *, reset_peaks: bool = False) -> None:
        with self._lock:
            start = time.thread_time()
            gauges = {}
            metrics: dict[str, float] = {}
            for kind, reading in self._read().items():
                gauge = gauges[kind] = self._updated(self.gauges.get(kind), reading, reset_peaks)
                sizes = gauge.current_bytes, gauge.peak_bytes, gauge.lifetime_peak_bytes
                values = (size / GB for size in sizes)
                metrics.update(zip(METRIC_KEYS[kind], values, strict=True))
            self.gauges, self.metrics = gauges, metrics
            # The median cost counts, since one read may have met a garbage collection.
            self._costs.append(time.thread_time() - start)
            self._read_at = time.monotonic()
            self._pause = sorted(self._costs)[(len(self._costs) - 1) // 2] / self._time_share
            self.due = self._read_at + self._pause

    def _updated(self, last: Gauge | None, reading: Reading, reset_peaks: bool) -> Gauge:
        current, true_peak = reading
        now = time.time(), self._steps()
        last = last or Gauge(0, 0, 0, *now, *now)
        earlier_peak = 0 if reset_peaks else last.peak_bytes
        # Linux's peak can slip a little, as it counts in batches. Only a larger fall is a reset.
        if true_peak is not None and 0.99 * earlier_peak < true_peak < earlier_peak:
            true_peak = earlier_peak
        peak = max(current, earlier_peak if true_peak is None else true_peak)
        seen = now if reset_peaks or peak != last.peak_bytes else (last.peak_time, last.peak_step)
        if peak > last.lifetime_peak_bytes:
            return Gauge(current, peak, peak, *seen, *seen)
        lifetime_seen = last.lifetime_peak_time, last.lifetime_peak_step
        return Gauge(current, peak, last.lifetime_peak_bytes, *seen, *lifetime_seen)


@functools.cache
def _status_file(pid: int) -> int:
    """Opens the file once in each process, as every system call may lose the GIL to a loader."""
    return os.open("/proc/self/status", os.O_RDONLY)


def read_resident() -> dict[str, Reading]:
    # psutil has no peak on Linux, and getrusage's starts at the parent process's.
    status = os.pread(_status_file(os.getpid()), 1 << 14, 0)
    sizes = {name: int(size) * 1024 for name, size in _SIZE.findall(status)}
    return {"host": Reading(sizes[b"RSS"], sizes.get(b"HWM"))}


def read_proportional() -> dict[str, Reading]:
    """Reads resident memory with each shared page split among its users, which is slow."""
    return {"proportional": Reading(psutil.Process().memory_full_info().pss)}


def reset_resident_peak() -> None:
    if read_resident()["host"].peak_bytes is not None:  # Sandboxes such as gVisor keep none.
        Path("/proc/self/clear_refs").write_text("5")


class CudaAllocator:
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
        allocated, active, reserved = (
            Reading(*(sum(card[stat]["all"][key] for card in cards) for key in ("current", "peak")))
            for stat in ("allocated_bytes", "active_bytes", "reserved_bytes")
        )
        # Torch's own count of inactive bytes leaves expandable segments out.
        inactive = Reading(reserved.current_bytes - active.current_bytes)
        return {
            "allocated": allocated,
            "active": active,
            "inactive": inactive,
            "reserved": reserved,
        }

    def reset_peaks(self) -> None:
        for index in self.devices:
            torch.cuda.reset_peak_memory_stats(index)


def pinned_by_torch() -> int:
    """Returns the bytes that `pin_memory()`'s allocator holds, or 0 if torch does not say."""
    stats: dict[str, Any] = getattr(torch.cuda, "host_memory_stats_as_nested_dict", dict)()
    # Newer releases count cached blocks as allocated, and have no "reserved_bytes".
    held = stats.get("reserved_bytes") or stats.get("allocated_bytes")
    return int(held["current"]) if held else 0


def read_gpus(devices: list[int]) -> list[GpuStats]:
    """Describes these CUDA devices. NVML numbers cards differently, so they are matched by UUID."""
    if not devices:
        return []
    cards = [torch.cuda.get_device_properties(index) for index in devices]
    if all(hasattr(card, "uuid") for card in cards):
        return [_gpu_stats(f"GPU-{card.uuid}") for card in cards]
    # Older releases of torch give no UUID: take the cards that list this process.
    gpus = [_gpu_stats(uuid) for uuid in _query_nvml(_all_uuids) or []]
    return [gpu for gpu in gpus if gpu.process_memory_bytes is not None]


@functools.cache
def _nvml() -> Any:
    import pynvml  # Only a process that uses a GPU needs it.

    pynvml.nvmlInit()
    return pynvml


def _query_nvml(query: Callable[[Any], T]) -> T | None:
    """Returns a query's answer, or None where NVML is missing or refuses, as it does under MIG."""
    import pynvml

    try:
        return query(_nvml())
    except pynvml.NVMLError:
        return None


def _all_uuids(nvml: Any) -> list[str]:
    cards = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    return [nvml.nvmlDeviceGetUUID(card) for card in cards]


def _gpu_stats(uuid: str) -> GpuStats:
    card = _query_nvml(lambda nvml: nvml.nvmlDeviceGetHandleByUUID(uuid))
    if card is None:
        return GpuStats(uuid)
    memory = _query_nvml(lambda nvml: nvml.nvmlDeviceGetMemoryInfo(card))
    # In a container these pids may be the host's, which leaves this process's share unknown.
    processes = _query_nvml(lambda nvml: nvml.nvmlDeviceGetComputeRunningProcesses(card)) or []
    return GpuStats(
        uuid,
        name=_query_nvml(lambda nvml: nvml.nvmlDeviceGetName(card)),
        utilization_percent=_query_nvml(lambda nvml: nvml.nvmlDeviceGetUtilizationRates(card).gpu),
        memory_used_bytes=None if memory is None else memory.used,
        memory_total_bytes=None if memory is None else memory.total,
        process_memory_bytes={p.pid: p.usedGpuMemory for p in processes}.get(os.getpid()),
    )
