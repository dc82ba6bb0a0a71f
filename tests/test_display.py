"""What a notebook shows, and what a logger gets."""

from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.monitor import probe


@pytest.fixture
def store(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((100, 8), np.float32))
    return fs.FeatureStore({"x": tmp_path / "x.npy", "y": torch.ones(100)}, cpu_cache=0)


@pytest.fixture
def loader(store):
    graph = fs.Graph.from_edges([50], [0], 100)
    pipe = fs.ItemSampler(fs.ItemSet(10), 5).sample_neighbor(graph, [2])
    return fs.DataLoader(pipe.fetch_feature(store, ["x", "y"]), num_workers=1, lookahead=0)


def test_reprs_say_what_is_inside(loader, store):
    pipe = "Pipe(10 items in 2 batches -> sample_neighbor -> fetch_feature)"
    assert repr(loader) == f"DataLoader({pipe}, num_workers=1)"
    assert repr(next(iter(loader.datapipe))).splitlines() == [
        "MiniBatch(",
        "    seeds=int64[5],",
        "    sampled_subgraphs=[SampledSubgraph(num_edges=1)],",
        "    input_nodes=int64[6],",
        "    node_features={'x': float32[6, 8], 'y': float32[6]},",
        ")",
    ]
    assert repr(store.stats()).splitlines()[3].split()[:4] == ["disk", "6", "50.0%", "192"]
    assert repr(fs.MemoryMonitor()) == "MemoryMonitor(steps=0)"


def test_a_report_is_text_and_tables(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "<a&b>")
    report = fs.MemoryMonitor().report()
    assert repr(report) == str(report) == report
    headings, cells = ElementTree.fromstring(f"<p>{report._repr_html_()}</p>").find("table")
    row = {heading.text: cell.text for heading, cell in zip(headings, cells, strict=True)}
    assert (row["rank"], row["host"]) == ("0", "<a&b>")


def test_a_step_has_hit_rates_disk_traffic_and_waiting_time(loader, store, monkeypatch):
    monkeypatch.setattr(probe, "RECENT_SECONDS", float("inf"))
    monitor = fs.MemoryMonitor()
    list(loader)
    metrics = monitor.step()
    assert [metrics[f"data/{tier}_hit_rate"] for tier in ("gpu", "cpu", "disk")] == [0, 0.5, 0.5]
    assert metrics["data/disk_read_gb"] == store.stats().disk_bytes_read / 1e9 > 0
    assert metrics["data/disk_read_gb_per_second"] > 0
    assert metrics["data/wait_seconds"] == pytest.approx(sum(loader.stats().wait_seconds.values()))
    assert 0 < metrics["data/wait_share"] <= 1
    assert monitor.aggregate()["data/disk_hit_rate_max"] == 0.5
