"""The model that the training benchmarks run on featstore's batches."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch_geometric.nn import SAGEConv

import featstore as fs
from bench.contenders.training import Training
from bench.workloads import Recipe


class Trainer:
    """GraphSAGE with the weights of PyG's layers, on fused or unfused batches."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self._training = Training(recipe, SAGEConv, device)

    def train(self, batches: Iterable[fs.MiniBatch]) -> float:
        """Take a step on each batch, and return the mean loss. Only that waits for the device."""
        return torch.stack([self.step(batch) for batch in batches]).mean().item()

    def step(self, batch: fs.MiniBatch) -> torch.Tensor:
        x = (batch.aggregated_features or batch.node_features)["feat"]
        return self._training.step(x, batch.sampled_subgraphs, batch.labels, _apply)


def _apply(
    conv: SAGEConv, layer: fs.SampledSubgraph, x: torch.Tensor | fs.Aggregated
) -> torch.Tensor:
    own, neighbors = x if isinstance(x, fs.Aggregated) else _aggregate(x, layer.sampled_csc)
    return conv.lin_l(neighbors).addmm_(own, conv.lin_r.weight.T)


def _aggregate(x: torch.Tensor, csc: fs.CSCFormatBase) -> fs.Aggregated:
    """Like DGL's layers, it builds no row per edge."""
    means = F.embedding_bag(csc.indices, x, csc.indptr[:-1], mode="mean")
    return fs.Aggregated(x[: len(means)], means)
