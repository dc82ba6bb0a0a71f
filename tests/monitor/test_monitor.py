import dataclasses
import gc
import json
import os
import time

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.monitor import MemoryMonitor, WorkerStats, memory, probe
from featstore.monitor.memory import Meter, Reading
from featstore.monitor.probe import ProcessProbe
from featstore.monitor.ranks import RankGroup
from featstore.runtime import registry
from featstore.stats import TierStats
from tests.monitor.doubles import FakeFeature, FakeLoader


def spike(gigabytes):
    torch.ones(int(gigabytes * 1e9), dtype=torch.uint8)


def test_peak_catches_a_spike_between_two_steps_and_survives_a_reset_as_lifetime_peak():
    monitor = MemoryMonitor(1)
    monitor.reset_peaks()
    before = monitor.step()["memory/current_host_mem"]
    spike(0.2)
    after = monitor.step()
    assert after["memory/current_host_mem"] == pytest.approx(before, abs=0.03)
    assert after["memory/peak_host_mem"] == pytest.approx(before + 0.2, abs=0.03)

    monitor.reset_peaks()
    reset = monitor.step()
    assert reset["memory/peak_host_mem"] == pytest.approx(before, abs=0.03)
    assert reset["memory/lifetime_peak_host_mem"] >= after["memory/peak_host_mem"]


def test_a_slow_step_gets_a_fresh_peak_even_when_none_is_due(monkeypatch):
    monkeypatch.setattr(probe, "_TIME_SHARE", 1e-9)
    monitor = MemoryMonitor()
    monitor.reset_peaks()
    before = monitor.step()["memory/peak_host_mem"]
    spike(0.2)
    time.sleep(0.05)
    assert monitor.step()["memory/peak_host_mem"] > before + 0.15


def test_a_reset_keeps_a_spike_that_no_step_saw():
    memory.reset_resident_peak()
    monitor = MemoryMonitor()
    spike(0.2)
    monitor.reset_peaks()
    metrics = monitor.step()
    assert metrics["memory/lifetime_peak_host_mem"] > metrics["memory/peak_host_mem"] + 0.15


def test_monitoring_leaves_the_kernels_peak_and_cuda_alone():
    spike(0.2)
    peak, initialized = memory.read_resident()["host"].peak_bytes, torch.cuda.is_initialized()
    monitor = MemoryMonitor(1)
    monitor.step()
    monitor.report()
    assert memory.read_resident()["host"].peak_bytes >= peak
    assert torch.cuda.is_initialized() == initialized


def test_aggregates_appear_on_the_interval_without_a_process_group():
    monitor = MemoryMonitor(dist_aggregate_batch_interval=3)
    steps = [monitor.step() for _ in range(6)]
    assert ["memory/peak_host_mem_max" in step for step in steps] == [False, False, True] * 2
    for suffix in ("avg", "min", "max", "sum"):
        assert steps[2][f"memory/peak_host_mem_{suffix}"] == steps[2]["memory/peak_host_mem"]
    assert steps[2]["memory/peak_host_mem_max_rank"] == 0
    assert {type(value) for value in steps[2].values()} <= {int, float}


def test_the_returned_dict_is_the_callers():
    monitor = MemoryMonitor()
    monitor.step().clear()
    assert monitor.step()["memory/current_host_mem"] > 0


def test_tiers_count_while_a_feature_lives_and_their_peaks_remain():
    monitor = MemoryMonitor()
    features = [
        FakeFeature(gpu=TierStats(memory_bytes=10**9), pinned_bytes=3 * 10**8, output_bytes=10**8),
        FakeFeature(gpu=TierStats(memory_bytes=10**9), cpu=TierStats(memory_bytes=5 * 10**8)),
        FakeLoader(scratch_bytes=10**8),
    ]
    metrics = monitor.step()
    expected = {"gpu_tier": 2.0, "cpu_tier": 0.5, "buffer": 0.2}
    assert {kind: metrics[f"memory/current_{kind}_mem"] for kind in expected} == expected
    assert metrics["memory/current_pinned_mem"] >= 0.3

    features.clear()
    metrics = monitor.aggregate()
    assert (metrics["memory/current_gpu_tier_mem"], metrics["memory/peak_gpu_tier_mem"]) == (0, 2)
    monitor.reset_peaks()
    metrics = monitor.aggregate()
    assert metrics["memory/peak_gpu_tier_mem"] == 0
    assert metrics["memory/lifetime_peak_gpu_tier_mem"] == 2


def test_totals_start_with_the_monitor_and_outlive_features_and_loaders():
    old = FakeFeature("old", cpu=TierStats(hits=1000))
    monitor = MemoryMonitor()
    old.fields["cpu"] = TierStats(hits=1007)
    for _ in range(50):  # Enough for ids to be reused.
        epoch = [
            FakeFeature(disk=TierStats(hits=2), disk_bytes_read=512, prefetched_rows=1),
            FakeLoader(batches=3, wait_seconds={"fetch": 0.5}),
        ]
        monitor.aggregate()
        epoch.clear()
    registry.features.discard(old)
    [worker] = monitor.workers()
    assert worker.total.rows_served == {"gpu": 0, "cpu": 7, "disk": 100}
    assert (worker.total.batches, worker.total.disk_read_bytes) == (150, 50 * 512)
    assert worker.total.rows_read_ahead == 50
    assert worker.total.wait_seconds == {"fetch": 25.0}
    assert worker.features == []


def test_a_real_store_is_found_and_its_work_stays_counted_once_it_is_gone(tmp_path):
    np.save(tmp_path / "feat.npy", np.ones((10_000, 128), np.float32))
    monitor = MemoryMonitor()
    store = fs.FeatureStore({"feat": tmp_path / "feat.npy"}, cpu_cache="2MiB")
    store["feat"].read(torch.arange(300))
    [reading] = monitor.workers()
    assert 0 < reading.memory["cpu_tier"].current_bytes == store.stats().cpu.memory_bytes
    assert [feature.name for feature in reading.features] == ["feat"]
    assert sum(reading.total.rows_served.values()) == 300

    store.close()
    del store
    gc.collect()
    [closed] = monitor.workers()
    assert (closed.memory["cpu_tier"].current_bytes, closed.features) == (0, [])
    assert closed.total.rows_served == reading.total.rows_served


def test_a_worker_record_is_plain_json_with_none_for_the_unknown():
    feature = FakeFeature(cpu=TierStats(hits=1))
    [worker] = MemoryMonitor().workers()
    assert (worker.rank, worker.pid, worker.status) == (0, os.getpid(), "running")
    assert (worker.features[0].name, worker.collectives) == (feature.name, None)
    assert WorkerStats.from_json(json.loads(json.dumps(dataclasses.asdict(worker)))) == worker


def test_a_costly_source_is_read_no_more_than_its_share_allows(monkeypatch):
    now, reads = [0.0], []

    def read():
        reads.append(now[0])
        now[0] += 0.1 if len(reads) == 5 else 0.001  # One slow read must not silence the meter.
        return {"host": Reading(1)}

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "thread_time", lambda: now[0])
    meter = Meter(read, time_share=0.001)
    while now[0] < 10:
        now[0] += 0.004
        meter.refresh_if_due()
    assert len(reads) == 1 + 10


def test_the_proportional_size_is_read_sooner_once_the_resident_size_has_moved(monkeypatch):
    now, resident = [0.0], [10**9]

    def read_proportional():
        now[0] += 0.025  # Which earns it a pause of 50 s.
        return {"proportional": Reading(resident[0])}

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "thread_time", lambda: now[0])
    monkeypatch.setattr(memory, "read_resident", lambda: {"host": Reading(resident[0])})
    monkeypatch.setattr(memory, "read_proportional", read_proportional)
    monitor = MemoryMonitor()
    monitor.step()
    for size, expected in [(1.05, 1.0), (2.0, 2.0)]:
        resident[0] = int(size * 10**9)
        for _ in range(12):
            now[0] += 1
            metrics = monitor.step()
        assert metrics["memory/current_proportional_mem"] == expected


def test_without_a_kernel_peak_the_largest_reading_stands_in():
    sizes = iter([1, 9, 4])
    meter = Meter(lambda: {"host": Reading(next(sizes))}, time_share=1)
    meter.refresh()
    meter.refresh()
    assert dataclasses.astuple(meter.gauges["host"])[:3] == (4, 9, 9)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: MemoryMonitor(0), ValueError, "dist_aggregate_batch_interval"),
        (lambda: MemoryMonitor(2.5), TypeError, "integer"),
        (lambda: MemoryMonitor(group=-100), TypeError, "process group that this rank is in"),
        (lambda: MemoryMonitor().serve(70000), ValueError, "port"),
        (lambda: MemoryMonitor().serve(stall_seconds=0), ValueError, "stall_seconds"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_peak_does_not_slip_and_held_memory_follows_growth_between_slow_readings(monkeypatch):
    resident = {"host": memory.Reading(1000, 2000)}
    monkeypatch.setattr(memory, "read_resident", resident.copy)
    monkeypatch.setattr(memory, "read_proportional", lambda: {"proportional": memory.Reading(600)})
    probe = ProcessProbe(RankGroup(None))
    monkeypatch.setattr(memory.Meter, "refresh_if_due", lambda meter: None)
    resident["host"] = memory.Reading(1500, 1995)
    worker = probe.worker()
    assert (worker.memory["host"].peak_bytes, worker.host_held_bytes) == (2000, 1100)
