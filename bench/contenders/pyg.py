"""PyG's `NeighborLoader` over pyg-lib. It expands only new nodes, so its batches are smaller."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
import torch_geometric
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.sampler import NeighborSampler

from bench import machine, workloads
from bench.contenders.timing import time_settings


def measure(workload: str, scale: float, fetch: bool, seconds: float) -> dict[str, Any]:
    if not torch_geometric.typing.WITH_PYG_LIB:
        raise RuntimeError("PyG cannot import pyg-lib, so it would be measured below its best")
    data = workloads.load(workload, scale)
    degrees, sources = np.diff(data.array("indptr")), data.array("indices", mapped=True)
    targets = np.repeat(np.arange(len(degrees), dtype=sources.dtype), degrees)
    edge_index = torch.from_numpy(np.stack([sources, targets], dtype=np.int64))
    graph = Data(edge_index=edge_index, y=data.tensor("labels"), num_nodes=len(degrees))
    if fetch:
        graph.x = data.tensor("features")
    fanouts = list(reversed(workloads.FANOUTS))
    sampler = NeighborSampler(graph, fanouts, is_sorted=True)

    def loader(workers: int, gather_in_workers: bool) -> Any:
        return NeighborLoader(
            graph,
            fanouts,
            input_nodes=data.tensor("train_ids"),
            neighbor_sampler=sampler,
            batch_size=data.batch_size,
            shuffle=True,
            num_workers=workers,
            persistent_workers=workers > 0,
            filter_per_worker=gather_in_workers,
        )

    cores = machine.cores()
    settings = {f"{n} workers": partial(loader, n, False) for n in (0, cores)}
    if fetch:
        settings[f"{cores} workers that also gather"] = partial(loader, cores, True)
    return time_settings(settings, lambda b: len(b.x if fetch else b.n_id), data, seconds)
