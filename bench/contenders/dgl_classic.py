"""DGL's classic `DataLoader`."""

from __future__ import annotations

from functools import partial
from typing import Any

import dgl
import torch

from bench import machine, workloads
from bench.contenders.timing import time_settings


def measure(workload: str, scale: float, fetch: bool, seconds: float) -> dict[str, Any]:
    data = workloads.load(workload, scale)
    csc = data.tensor("indptr"), data.tensor("indices").long(), torch.empty(0, dtype=torch.int64)
    graph = dgl.graph(("csc", csc), num_nodes=len(csc[0]) - 1).formats("csc")
    graph.ndata["label"] = data.tensor("labels")
    if fetch:
        graph.ndata["feat"] = data.tensor("features")
    sampler = dgl.dataloading.NeighborSampler(
        workloads.FANOUTS, prefetch_node_feats=["feat"] if fetch else [], prefetch_labels=["label"]
    )

    def loader(workers: int) -> Any:
        return dgl.dataloading.DataLoader(
            graph,
            data.tensor("train_ids"),
            sampler,
            batch_size=data.batch_size,
            shuffle=True,
            num_workers=workers,
            persistent_workers=workers > 0,
        )

    def count_rows(batch: Any) -> int:
        input_nodes, _, blocks = batch
        return len(blocks[0].srcdata["feat"] if fetch else input_nodes)

    settings = {f"{n} workers": partial(loader, n) for n in (0, machine.cores())}
    return time_settings(settings, count_rows, data, seconds)
