"""PyG's `NeighborLoader` over pyg-lib. It expands only new nodes, so its batches are smaller."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
import torch_geometric
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import SAGEConv
from torch_geometric.sampler import NeighborSampler
from torch_geometric.utils import trim_to_layer

from bench import machine, workloads
from bench.contenders.timing import time_settings
from bench.contenders.training import Training


def measure(
    workload: str, scale: float, fetch: bool, seconds: float, train: bool = False
) -> dict[str, Any]:
    if not torch_geometric.typing.WITH_PYG_LIB:
        raise RuntimeError("PyG cannot import pyg-lib, so it would be measured below its best")
    data = workloads.load(workload, scale)
    labels = data.tensor("labels")
    graph = Data(edge_index=edge_list(data), y=labels, num_nodes=len(labels))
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

    training = Training(workloads.RECIPES[workload], SAGEConv) if train else None

    def count_rows(batch: Any) -> int:
        if training:
            _step(training, batch)
        return len(batch.x if fetch else batch.n_id)

    cores = machine.cores()
    settings = {f"{n} workers": partial(loader, n, False) for n in (0, cores)}
    if fetch:
        settings[f"{cores} workers that also gather"] = partial(loader, cores, True)
    return time_settings(settings, count_rows, data, seconds)


def edge_list(data: workloads.Workload) -> torch.Tensor:
    """PyG's `edge_index`, sorted by destination."""
    degrees, sources = np.diff(data.array("indptr")), data.array("indices", mapped=True)
    targets = np.repeat(np.arange(len(degrees), dtype=sources.dtype), degrees)
    return torch.from_numpy(np.stack([sources, targets], dtype=np.int64))


def _step(training: Training, batch: Data) -> None:
    nodes, edges = batch.num_sampled_nodes, batch.edge_index

    def apply(conv: SAGEConv, number: int, x: torch.Tensor) -> torch.Tensor:
        nonlocal edges
        _, edges, _ = trim_to_layer(number, nodes, batch.num_sampled_edges, batch.x, edges)
        # Like the others, it computes only the rows that the next layer reads. Trimming them
        # afterwards, as PyG's examples do, would be several times the arithmetic.
        return conv((x, x[: sum(nodes[: -1 - number])]), edges)

    training.step(batch.x, range(len(training.convs)), batch.y[: batch.batch_size], apply)
