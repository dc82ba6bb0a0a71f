"""The worst moment for another thread to take every slot that it can, made certain."""

import numpy as np
import pytest
import torch

import featstore as fs
from tests.pipeline.world import NODES, ROW_BYTES, rows, write_table

CACHED = np.arange(0, 2000, 100)


@pytest.fixture
def feature(tmp_path):
    feature = fs.Feature(write_table(tmp_path / "feat.npy"), 60 * ROW_BYTES)
    feature.read(CACHED)
    return feature


def evict(tiers, first):
    tiers.slot_index.release(tiers.hold(np.arange(first, NODES, 50)))


@pytest.mark.parametrize("aggregated", [False, True])
def test_slots_are_not_recycled_under_a_kernel(feature, monkeypatch, aggregated):
    tiers, evictions = feature._cache.tiers, []
    launch = tiers.device.launch

    def evict_first(*args):
        evictions.append(evict(tiers, 1))
        launch(*args)

    monkeypatch.setattr(tiers.device, "launch", evict_first)
    read = feature.aggregate(CACHED, [0] * 21, []).own if aggregated else feature.read(CACHED)
    assert torch.equal(read, rows(CACHED))
    assert evictions
    assert feature.stats().cpu.hits == len(CACHED)


def test_rows_that_were_read_ahead_and_never_used_are_evicted_whole(feature):
    tiers = feature._cache.tiers
    for first in (1, 2):
        evict(tiers, first)
    buckets, entries, _ = tiers.slot_index.clock._index
    links = np.concatenate([buckets, entries["next"]])
    assert sorted(links[links > 0]) == [*range(1, len(entries) + 1)]
    ids = np.arange(NODES)[np.arange(NODES) % 50 < 3]
    assert torch.equal(feature.read(ids), rows(ids))
