"""The batches that a loader keeps for a user's sampler show in its stats."""

import threading

import numpy as np
import torch

import featstore as fs
import featstore.graphbolt as gb


def test_stats_report_the_batches_that_wait(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((50_000, 64), np.float32))
    store = fs.FeatureStore({"feat": fs.Feature(tmp_path / "x.npy", cpu_cache="4MiB")})
    monitor = fs.MemoryMonitor()
    reported, has_reported = [], threading.Event()

    class Own(gb.SubgraphSampler):
        def sample_subgraphs(self, seeds, seeds_timestamp):
            if seeds[0] == 20:
                reported.append(loader.stats().held_bytes)
                reported.append(monitor.workers()[0].memory["buffer"].current_bytes)
                has_reported.set()
            return seeds, [torch.zeros(10_000, dtype=torch.uint8)]

    pipe = Own(gb.ItemSampler(gb.ItemSet(30), 1)).fetch_feature(store, ["feat"])
    loader = fs.DataLoader(pipe, num_workers=1, lookahead=30)
    for _ in loader:
        assert has_reported.wait(60)
    assert 100_000 < reported[0] < 210_000
    assert reported[1] > 100_000
    assert loader.stats().held_bytes == 0
