"""DGL's GraphBolt."""

from __future__ import annotations

from functools import partial
from typing import Any

import dgl.graphbolt as gb
import torch

from bench import machine, workloads
from bench.contenders.dgl_classic import sage_step
from bench.contenders.timing import time_settings


def measure(
    workload: str, scale: float, fetch: bool, seconds: float, train: bool = False
) -> dict[str, Any]:
    data = workloads.load(workload, scale)
    # 32-bit ids, as GraphBolt's own datasets have when they fit.
    graph = gb.fused_csc_sampling_graph(data.tensor("indptr").int(), data.tensor("indices"))
    seeds = data.tensor("train_ids")
    items = gb.ItemSet((seeds.int(), data.tensor("labels")[seeds]), names=("seeds", "labels"))
    features = {}
    if fetch:
        features["node", None, "feat"] = gb.TorchBasedFeature(data.tensor("features"))

    def loader(workers: int) -> Any:
        pipe = gb.ItemSampler(items, batch_size=data.batch_size, shuffle=True)
        pipe = pipe.sample_neighbor(graph, [torch.tensor([k]) for k in workloads.FANOUTS])
        # The loader hands its workers what precedes this stage, so sampling alone needs it too.
        pipe = pipe.fetch_feature(gb.BasicFeatureStore(features), ["feat"] if fetch else None)
        return gb.DataLoader(pipe, num_workers=workers)

    step = sage_step(workload) if train else None

    def count_rows(batch: Any) -> int:
        if step:
            step(batch.node_features["feat"], batch.blocks, batch.labels)
        return len(batch.node_features["feat"] if fetch else batch.input_nodes)

    settings = {f"{n} workers": partial(loader, n) for n in (0, machine.cores())}
    return time_settings(settings, count_rows, data, seconds)
