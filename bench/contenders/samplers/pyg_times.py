"""PyG's link and temporal loaders, on pyg-lib or on ours."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data

from bench import workloads
from bench.contenders.samplers import FANOUTS, Inputs
from bench.contenders.samplers.pyg import loaders, time_loader

YEAR = 365 * 24 * 3600 * 10**9
ALONE = "temporal nodes, no features"


def measure(scale: float, seconds: float, is_peer: bool) -> dict[str, Any]:
    given = Inputs(scale, seconds)
    cases = _cases(given, is_peer, given.data.tensor("features"), len(given.seeds))
    return {
        name: time_loader(given, is_peer, kind, data, FANOUTS, **options)
        for name, (kind, data, options) in cases.items()
    }


def measure_from_disk(scale: float, share: float) -> list[dict[str, Any]]:
    """Two whole epochs of each case from a cold start, with `share` of the features cached."""
    import featstore as fs

    given, rows = Inputs(scale, 0), []
    path, batches = given.data.path("features"), given.data.epoch_batches
    cases = _cases(given, False, given.data.tensor("features")[:, :2].clone(), batches)
    del cases[ALONE]
    for name, (kind, data, options) in cases.items():
        # The first, tiny cache loads the kernels, and is not reported.
        for budget, epochs in ((1 << 20, ()), (int(share * path.stat().st_size), (1, 2))):
            workloads.drop_page_cache(path)
            with fs.Feature(path, cpu_cache=budget) as data.x:
                loader = kind(data, FANOUTS, shuffle=True, seed=0, **options)
                if not epochs:
                    next(iter(loader))
                rows += [{"case": name, "epoch": n, **_epoch(loader, batches)} for n in epochs]
    return rows


def _epoch(loader: Any, batches: int) -> dict[str, float]:
    feature = loader.data.x
    start, before = time.perf_counter(), feature.stats()
    for batch in loader:
        ids, rows = batch.n_id[-2:].clone(), batch.x[-2:].clone()
    seconds, after = time.perf_counter() - start, feature.stats()
    if not torch.equal(feature.read(ids), rows):
        raise AssertionError("the loader returned wrong rows")
    return {
        "seconds": seconds * batches / len(loader),
        "GB read": (after.disk_bytes_read - before.disk_bytes_read) / 1e9,
        "rows waited for": after.disk.hits - before.disk.hits,
    }


def _cases(given: Inputs, is_peer: bool, x: Any, batches: int) -> dict[str, tuple[Any, Any, Any]]:
    """By name: a loader's class, its data and its options, for an epoch of at most `batches`."""
    module, rng = loaders(is_peer), np.random.default_rng(0)
    edges = torch.stack([given.sources, given.targets]).long()
    # Each node's edges are spread over a year, in order, so neither library has to sort them.
    places = torch.arange(edges.size(1)) - given.indptr[edges[1]]
    times = places * (YEAR // given.indptr.diff().clamp(min=1).long())[edges[1]]
    plain = {"edge_index": edges, "num_nodes": given.num_nodes}

    def epoch(items: Any, size: int) -> tuple[Any, Any]:
        """Some items, and for each a time in the second half of the year."""
        chosen = items[rng.permutation(len(items))[: batches * size]].long()
        return chosen, torch.from_numpy(rng.integers(YEAR // 2, YEAR, size=len(chosen)))

    seeds, seed_times = epoch(given.seeds, given.batch_size)
    pairs, pair_times = epoch(given.links, given.links_per_batch)
    nodes = {"input_nodes": seeds, "input_time": seed_times, "time_attr": "time"}
    nodes["batch_size"] = given.batch_size
    links = {"edge_label_index": pairs.T, "neg_sampling": "triplet"}
    links["batch_size"] = given.links_per_batch
    newest = {"edge_label_time": pair_times, "time_attr": "time", "temporal_strategy": "last"}
    timed = Data(x=x, time=times, **plain)
    return {
        ALONE: (module.NeighborLoader, Data(time=times, **plain), nodes),
        "temporal nodes": (module.NeighborLoader, timed, nodes),
        "temporal links, most recent": (module.LinkNeighborLoader, timed, links | newest),
        "LinkNeighborLoader": (module.LinkNeighborLoader, Data(x=x, **plain), links),
    }
