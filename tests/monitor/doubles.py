"""Features, loaders and cards that report whatever a test sets, and a way to wait."""

import contextlib
import os
import time
from types import SimpleNamespace

import pynvml
import torch

from featstore.monitor import memory
from featstore.runtime import registry
from featstore.stats import LoaderStats, Stats


class FakeFeature:
    def __init__(self, name="feat", **fields):
        self.name, self.fields = name, fields
        registry.features.add(self)

    def stats(self):
        return Stats(**self.fields)


class FakeLoader:
    def __init__(self, **fields):
        self.fields = fields
        registry.loaders.add(self)

    def stats(self):
        return LoaderStats(**self.fields)


@contextlib.contextmanager
def fake_cuda(monkeypatch, allocator, *, name, used, total, busy):
    """Two cards, of which this process uses CUDA's second: NVML's first.

    `allocator` has the current and the peak bytes of each kind. It yields the cards that get reset.
    """

    def memory_stats(device):
        stats = {
            f"{kind}_bytes": {"all": {"current": device * current, "peak": device * peak}}
            for kind, (current, peak) in allocator.items()
        }
        return stats | {"num_alloc_retries": 3 * device}

    resets = []
    fakes = {
        "is_initialized": lambda: True,
        "device_count": lambda: 2,
        "memory_stats_as_nested_dict": memory_stats,
        "host_memory_stats_as_nested_dict": lambda: {"allocated_bytes": {"current": 5 * 10**8}},
        "get_device_properties": lambda device: SimpleNamespace(uuid="ba"[device]),
        "reset_peak_memory_stats": resets.append,
    }
    for function, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, function, fake, raising=False)

    processes = {"GPU-a": [SimpleNamespace(pid=os.getpid(), usedGpuMemory=5)], "GPU-b": []}
    fakes = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": list(processes).__getitem__,
        "nvmlDeviceGetHandleByUUID": str,
        "nvmlDeviceGetUUID": str,
        "nvmlDeviceGetName": lambda card: name,
        "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(used=used, total=total),
        "nvmlDeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=busy, memory=99),
        "nvmlDeviceGetComputeRunningProcesses": processes.__getitem__,
    }
    for function, fake in fakes.items():
        monkeypatch.setattr(pynvml, function, fake)
    memory._nvml.cache_clear()
    yield resets
    memory._nvml.cache_clear()


def eventually(condition, seconds=120):
    """Return `condition()` once it is true."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result
