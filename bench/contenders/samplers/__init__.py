"""The samplers beyond the uniform one, and the pipelines that move over, in each library.

Each module has `measure(scale, seconds)`, which returns `time_settings` by case.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from bench import machine, workloads
from bench.contenders.timing import time_settings

WORKLOAD = "papers-like"
RELATIONS = [("n", "a", "n"), ("n", "b", "n")]
FANOUTS = list(workloads.FANOUTS)
HALVES = [k // 2 for k in FANOUTS]


class Inputs:
    """The workload with weights, a mask that keeps 80% of the edges, two relations and links."""

    def __init__(self, scale: float, seconds: float) -> None:
        self.data, self._seconds = workloads.load(WORKLOAD, scale), seconds
        self.indptr, self.sources = self.data.tensor("indptr"), self.data.tensor("indices")
        self.seeds, degrees = self.data.tensor("train_ids"), self.indptr.diff()
        self.num_nodes, self.batch_size = len(degrees), self.data.batch_size
        self.targets = torch.from_numpy(np.arange(len(degrees), dtype=np.int32).repeat(degrees))
        draws = np.random.default_rng(0).random(len(self.sources), np.float32)
        self.weights, self.mask = torch.from_numpy(1 - draws), torch.from_numpy(draws < 0.8)
        middles = (self.indptr[:-1] + degrees // 2)[self.targets]
        self.in_second_relation = torch.arange(len(middles)) >= middles
        self.link_ids = self.indptr[self.seeds[degrees[self.seeds] > 0]].long()
        self.links = torch.stack([self.sources[self.link_ids], self.targets[self.link_ids]], 1)
        self.links_per_batch = self.batch_size // 3  # A link and its negative are three seeds.

    def relations(self) -> dict[tuple[str, str, str], tuple[torch.Tensor, torch.Tensor]]:
        parts = ~self.in_second_relation, self.in_second_relation
        return {
            kind: (self.sources[own], self.targets[own])
            for kind, own in zip(RELATIONS, parts, strict=True)
        }

    def time(
        self, loader: Callable[[int], Iterable[Any]], nodes: Callable[[Any], Any], is_peer: bool
    ) -> dict[str, Any]:
        """`loader` takes a number of workers. A peer gets two tries, and we keep our default."""

        def count_rows(batch: Any) -> int:
            found = nodes(batch)
            return len(found["n"] if isinstance(found, dict) else found)

        workers = (0, machine.cores()) if is_peer else (0,)
        settings = {f"{n} workers" if is_peer else "default": partial(loader, n) for n in workers}
        return time_settings(settings, count_rows, self.data, self._seconds)
