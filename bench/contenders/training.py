"""What every library's GraphSAGE has in common: its sizes, its loss and its optimizer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F

from bench.workloads import FANOUTS, Recipe

HIDDEN = 128


class Training:
    """A layer per fanout, each from `make_layer(inputs, outputs)`, always with the same weights."""

    def __init__(
        self,
        recipe: Recipe,
        make_layer: Callable[[int, int], torch.nn.Module],
        device: torch.device | str = "cpu",
    ) -> None:
        torch.manual_seed(0)
        widths = [recipe.width, *[HIDDEN] * (len(FANOUTS) - 1), recipe.communities]
        self.convs = torch.nn.ModuleList(itertools.starmap(make_layer, itertools.pairwise(widths)))
        self._optimizer = torch.optim.Adam(self.convs.to(device).parameters())

    def step(
        self, x: Any, layers: Iterable[Any], labels: torch.Tensor, apply: Callable[..., Any]
    ) -> torch.Tensor:
        """Runs `x = apply(conv, layer, x)` for each layer, learns, and returns the loss."""
        for conv, layer in zip(self.convs, layers, strict=True):
            x = apply(conv, layer, x)
            x = x if conv is self.convs[-1] else x.relu_()
        loss = F.cross_entropy(x, labels)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        return loss.detach()
