"""What docs/limits.md promises: each limit can be reached, and past it nothing is attempted."""

import os
import resource
from pathlib import Path

import numpy as np
import pytest
import torch

import featstore as fs
from featstore.cache.tiers import CacheBytes, capacity_of
from featstore.sampling import scratch
from featstore.storage.source import RowSource
from tests.support.tables import assert_same, sparse_file

ROW = torch.tensor([7], dtype=torch.uint8)
LOOP = fs.Graph.from_edges([0], [0])
OVERCOMMIT = Path("/proc/sys/vm/overcommit_memory")
refuses_memory = pytest.mark.skipif(
    not OVERCOMMIT.exists() or OVERCOMMIT.read_text().strip() == "1",
    reason="this system promises any amount of memory",
)


@pytest.fixture(autouse=True)
def _no_attempt_takes_memory():
    def peak_kib():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    before = peak_kib()
    yield
    assert peak_kib() - before < 1 << 20


def sampled(fanout, seeds=1, graph=LOOP, **options):
    items = fs.ItemSampler(fs.ItemSet([0] * seeds), seeds)
    return next(iter(items.sample_neighbor(graph, [fanout], **options)))


def test_rows_in_a_feature(tmp_path):
    most = sparse_file(tmp_path / "most", 2**39, {2**39 - 1: ROW})
    feature = fs.Feature(most, 1000)
    pipe = fs.ItemSampler(fs.ItemSet([2**39 - 1, 0] * 2), 2)
    for batch in fs.DataLoader(pipe.fetch_feature(fs.FeatureStore({"x": feature}), ["x"])):
        assert_same(batch.node_features["x"], torch.stack([ROW, 0 * ROW]))
    with pytest.raises(ValueError, match="can have 549,755,813,888 rows, not 549,755,813,889"):
        fs.Feature([most, ROW[None]])


def test_a_table_with_too_many_rows_is_not_begun(tmp_path):
    with pytest.raises(ValueError, match="can have 549,755,813,888 rows"):
        fs.Feature.create(tmp_path / "x.npy", (2**39 + 1,), torch.uint8)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("shape", [(1, 2**28 + 1), (1, 2**70), (0, 2**70), (0, 0, 2**70)])
def test_bytes_in_a_row(tmp_path, shape):
    with pytest.raises(ValueError, match="a row can have 1,073,741,824 bytes"):
        fs.Feature.create(tmp_path / "x.npy", shape, torch.float32)
    assert not os.listdir(tmp_path)


def test_cached_rows_stop_growing_with_the_budget(tmp_path):
    source = RowSource(sparse_file(tmp_path / "most", 2**39, {0: ROW}), writable=False)
    capacity = capacity_of(source, CacheBytes(2**38, 2**38), need=CacheBytes(2**39, 2**39))
    assert capacity.slots == 2**31 - 3


def test_a_budget():
    assert len(fs.Feature(ROW, 2**62).read()) == 1
    for budget in (2**63, "8388608TiB"):
        with pytest.raises(ValueError, match="cpu_cache"):
            fs.Feature(ROW, budget)


@pytest.mark.parametrize("count", [2**39 + 1, 2**62, 2**70])
def test_nodes_of_a_type(count):
    with pytest.raises(ValueError, match="at most 549,755,813,888 nodes"):
        fs.Graph.from_edges([0], [count - 1 if count < 2**63 else 0], count)


@refuses_memory
def test_a_graph_that_memory_cannot_hold():
    with pytest.raises(MemoryError, match="cannot reserve"):
        fs.Graph.from_edges([0], [2**39 - 1])


def test_a_fanout():
    assert len(sampled(2**31 - 1).edge_ids(0)) == 1
    with pytest.raises(ValueError, match=r"fanout must be -1 or in range\(2147483648\)"):
        sampled(2**31)


@refuses_memory
def test_a_batch_that_memory_cannot_hold():
    with pytest.raises(MemoryError, match="cannot reserve"):
        sampled(2**31 - 1, seeds=1000, replace=True)
    assert sampled(3, replace=True).edge_ids(0).tolist() == [0, 0, 0]


def test_nodes_in_a_batch(monkeypatch):
    monkeypatch.setattr(scratch, "MOST_NODES_PER_BATCH", 10)
    graph = fs.Graph.from_edges(np.arange(20), np.zeros(20, np.int64))
    with pytest.raises(ValueError, match="at most 10 nodes"):
        sampled(10, graph=graph)
    assert [len(sampled(9, graph=graph).edge_ids(0)) for _ in range(3)] == [9] * 3


def test_a_pipe_is_refused_without_waiting_for_its_writer(tmp_path):
    os.mkfifo(tmp_path / "x.npy")
    with pytest.raises(ValueError, match=r"x\.npy is not a regular file"):
        fs.Feature(tmp_path / "x.npy")
