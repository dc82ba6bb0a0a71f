"""DGL's classic `DataLoader`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import dgl
import torch

from bench import machine, workloads
from bench.contenders.timing import time_settings
from bench.contenders.training import Training


def measure(
    workload: str, scale: float, fetch: bool, seconds: float, train: bool = False
) -> dict[str, Any]:
    data = workloads.load(workload, scale)
    indptr, indices = data.tensor("indptr"), data.tensor("indices")
    node_data = {"label": data.tensor("labels")}
    if fetch:
        node_data["feat"] = data.tensor("features")

    def loader(workers: int, fused: bool) -> Any:
        # 32-bit ids are faster, but with them DGL 2.3's fused sampler returns a sixteenth of the
        # nodes that it should.
        ids = torch.int64 if fused else torch.int32
        csc = indptr.to(ids), indices.to(ids), torch.empty(0, dtype=ids)
        graph = dgl.graph(("csc", csc), num_nodes=len(indptr) - 1).formats("csc")
        graph.ndata.update(node_data)
        sampler = dgl.dataloading.NeighborSampler(
            workloads.FANOUTS,
            prefetch_node_feats=["feat"] if fetch else [],
            prefetch_labels=["label"],
            fused=fused,
        )
        return dgl.dataloading.DataLoader(
            graph,
            data.tensor("train_ids").to(ids),
            sampler,
            batch_size=data.batch_size,
            shuffle=True,
            num_workers=workers,
            persistent_workers=workers > 0,
        )

    step = sage_step(workload) if train else None

    def count_rows(batch: Any) -> int:
        input_nodes, _, blocks = batch
        if step:
            step(blocks[0].srcdata["feat"], blocks, blocks[-1].dstdata["label"])
        return len(blocks[0].srcdata["feat"] if fetch else input_nodes)

    settings = {"0 workers, fused": partial(loader, 0, True)}  # Workers never fuse.
    settings |= {f"{n} workers": partial(loader, n, False) for n in (0, machine.cores())}
    return time_settings(settings, count_rows, data, seconds)


def sage_step(workload: str) -> Callable[..., torch.Tensor]:
    """A training step on features, blocks and labels."""
    make_layer = partial(dgl.nn.SAGEConv, aggregator_type="mean")
    training = Training(workloads.RECIPES[workload], make_layer)
    return partial(training.step, apply=lambda conv, block, x: conv(block, x))
