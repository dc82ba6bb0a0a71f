"""The model of the training benchmarks."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch_geometric.nn import SAGEConv

import featstore as fs
from bench.workloads import FANOUTS, Recipe

HIDDEN = 128


class Trainer:
    """GraphSAGE with a layer per fanout. Every `Trainer` starts from the same weights."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        torch.manual_seed(0)
        widths = [recipe.width, *[HIDDEN] * (len(FANOUTS) - 1), recipe.communities]
        self._convs = torch.nn.ModuleList(itertools.starmap(SAGEConv, itertools.pairwise(widths)))
        self._optimizer = torch.optim.Adam(self._convs.to(device).parameters())

    def train(self, batches: Iterable[fs.MiniBatch]) -> float:
        """Take a step on each batch, and return the mean loss. Only that waits for the device."""
        return torch.stack([self._step(batch) for batch in batches]).mean().item()

    def _step(self, batch: fs.MiniBatch) -> torch.Tensor:
        x = batch.node_features["feat"]
        for conv, layer in zip(self._convs, batch.sampled_subgraphs, strict=True):
            x, edge_index, size = layer.to_pyg(x)
            x = conv(x, edge_index, size=size)
            x = x if conv is self._convs[-1] else x.relu()
        loss = F.cross_entropy(x, batch.labels)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        return loss.detach()
