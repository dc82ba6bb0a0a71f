"""The figures that every view shows."""

import time

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.monitor import probe
from featstore.stats import TierStats
from tests.monitor.doubles import FakeFeature


def test_a_row_counts_as_read_ahead_when_it_is_requested_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "RECENT_SECONDS", float("inf"))
    np.save(tmp_path / "feat.npy", np.ones((100_000, 32), np.float32))
    store = fs.FeatureStore({"feat": tmp_path / "feat.npy"}, cpu_cache="4MiB")
    monitor = fs.MemoryMonitor()
    batches = torch.arange(0, 100_000, 5).view(100, 200)
    for _ in store.prefetch(batches, lambda ids: ids):
        pass  # This reads every batch ahead and requests none.
    assert monitor.workers()[0].total_rates.row_shares == {}

    feature, last = store["feat"], batches[-1]
    for ids in (last, last, last, last + 1):
        feature.read(ids)
    [worker], metrics = monitor.workers(), monitor.step()
    expected = {"gpu": 0, "cpu": 0.5, "read_ahead": 0.25, "disk": 0.25}
    assert worker.total.rows_read_ahead > sum(worker.total.rows_served.values())
    assert worker.total_rates.row_shares == worker.recent_rates.row_shares == expected
    assert worker.features[0].row_shares == expected
    assert {source: metrics[f"data/{source}_row_share"] for source in expected} == expected
    assert metrics["data/cpu_hit_rate"] == store.stats().hit_rates["cpu"] == 0.75


def test_the_recent_period_and_the_whole_run_have_their_own_figures(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    feature, monitor = FakeFeature(), fs.MemoryMonitor()
    feature.fields = {"disk": TierStats(hits=30), "disk_bytes_read": 2000}
    now[0] = 15
    monitor.workers()
    feature.fields["gpu"] = TierStats(hits=10)
    now[0] = 20
    [worker] = monitor.workers()
    figures = [
        (rates.seconds, rates.disk_bytes_per_second, rates.row_shares["gpu"], rates.wait_share)
        for rates in (worker.recent_rates, worker.total_rates)
    ]
    assert figures == [(5, 0, 1, None), (20, 100, 0.25, None)]


def test_a_peak_keeps_the_time_and_the_step_at_which_it_was_seen(monkeypatch):
    feature, monitor = FakeFeature(), fs.MemoryMonitor(1)

    def hold(*sizes):
        for size in sizes:
            feature.fields["cpu"] = TierStats(memory_bytes=size)
            monkeypatch.setattr(time, "time", lambda size=size: 1000.0 + size)
            monitor.step()
        gauge = monitor.workers()[0].memory["cpu_tier"]
        return gauge.peak_time, gauge.peak_step, gauge.lifetime_peak_time, gauge.lifetime_peak_step

    assert hold(1, 9, 9, 2) == (1009, 2, 1009, 2)
    monitor.reset_peaks()
    assert hold(1) == (1002, 4, 1009, 2)
    assert hold(5, 3) == (1005, 6, 1009, 2)


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ([None, None, "x"], ["unnamed feature #1", "unnamed feature #2", "x"]),
        (["x", "x #1", "x"], ["x #2", "x #1", "x #3"]),
    ],
)
def test_each_feature_has_a_label_of_its_own(names, labels):
    features = [fs.Feature(torch.ones(3)) for _ in names]
    for feature, name in zip(features, names, strict=True):
        feature.name = name or feature.name
    assert [feature.label for feature in fs.MemoryMonitor().workers()[0].features] == labels
