"""The CUDA side against stand-ins for torch's allocator and NVML, so that it runs anywhere."""

import os
from types import SimpleNamespace

import pynvml
import pytest
import torch

from featstore.monitor import GpuStats, MemoryMonitor, memory

# With expandable segments, torch counts no inactive bytes.
GIGABYTES = {"allocated": 1, "active": 2, "inactive_split": 0, "reserved": 5}


def refuse(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def resets(monkeypatch):
    """Two cards, of which this process uses CUDA's second: NVML's first."""

    def memory_stats(device):
        stats = {
            f"{name}_bytes": {
                "all": {"current": device * size * 10**9, "peak": device * size * 2 * 10**9}
            }
            for name, size in GIGABYTES.items()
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
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake, raising=False)

    processes = {"GPU-a": [SimpleNamespace(pid=os.getpid(), usedGpuMemory=5)], "GPU-b": []}
    fakes = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": list(processes).__getitem__,
        "nvmlDeviceGetHandleByUUID": str,
        "nvmlDeviceGetUUID": str,
        "nvmlDeviceGetName": lambda card: "Card",
        "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(used=7, total=80),
        "nvmlDeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=60, memory=99),
        "nvmlDeviceGetComputeRunningProcesses": processes.__getitem__,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, name, fake)
    memory._nvml.cache_clear()
    yield resets
    memory._nvml.cache_clear()


def gpus():
    return MemoryMonitor().workers()[0].gpus


def test_composers_keys_and_units_and_no_reset_until_asked(resets):
    monitor = MemoryMonitor(1)
    metrics = monitor.step()
    for kind in ("allocated", "active", "reserved"):
        assert metrics[f"memory/current_{kind}_mem"] == GIGABYTES[kind]
        assert metrics[f"memory/peak_{kind}_mem_max"] == 2 * GIGABYTES[kind]
    assert metrics["memory/current_inactive_mem"] == metrics["memory/peak_inactive_mem_max"] == 3
    assert metrics["memory/alloc_retries"] == metrics["memory/alloc_retries_avg"] == 3
    assert metrics["memory/current_pinned_mem"] == 0.5
    assert "GPU-a" in monitor.report()
    assert resets == []
    monitor.reset_peaks()
    assert resets == [1]


def test_nothing_is_asked_of_cuda_before_it_starts(resets, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for name in ("device_count", "get_device_properties", "memory_stats_as_nested_dict"):
        monkeypatch.delattr(torch.cuda, name)
    monitor = MemoryMonitor(1)
    monitor.reset_peaks()
    assert not [key for key in monitor.step() if "alloc" in key]
    [worker] = monitor.workers()
    assert (worker.gpus, worker.alloc_retries, resets) == ([], None, [])


@pytest.mark.usefixtures("resets")
class TestCards:
    def test_matched_by_uuid(self):
        assert gpus() == [GpuStats("GPU-a", "Card", 60, 7, 80, 5)]

    def test_matched_by_pid_where_torch_has_no_uuid(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: object())
        assert [gpu.uuid for gpu in gpus()] == ["GPU-a"]

    def test_refused_queries_and_foreign_pids_are_unknown(self, monkeypatch):
        monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", refuse)
        others = [SimpleNamespace(pid=os.getpid() + 1, usedGpuMemory=5)]
        monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda card: others)
        assert gpus() == [GpuStats("GPU-a", "Card", None, 7, 80, None)]

    def test_without_nvml_only_the_uuid_is_known(self, monkeypatch):
        monkeypatch.setattr(pynvml, "nvmlInit", refuse)
        assert gpus() == [GpuStats("GPU-a")]
