"""The CUDA side against stand-ins for torch's allocator and NVML, so that it runs anywhere."""

import os
from types import SimpleNamespace

import pynvml
import pytest
import torch

from featstore.monitor import GpuStats, MemoryMonitor
from tests.monitor.doubles import fake_cuda

# With expandable segments, torch counts no inactive bytes.
GIGABYTES = {"allocated": 1, "active": 2, "inactive_split": 0, "reserved": 5}


def refuse(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def resets(monkeypatch):
    allocator = {kind: (size * 10**9, 2 * size * 10**9) for kind, size in GIGABYTES.items()}
    with fake_cuda(monkeypatch, allocator, name="Card", used=7, total=80, busy=60) as resets:
        yield resets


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
