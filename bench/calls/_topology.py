"""Random graphs, in each library's form."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.calls._cases import Trial

EdgeType = tuple[str, str, str]
NODE_TYPES = ("a", "b", "c", "d")


def skewed_edges(trial: Trial, nodes: int, edges: int) -> Tensor:
    """`[2, edges]` in no order, with hubs at both ends."""
    ranks = (nodes * trial.rng.random((2, edges), "float32") ** 2).astype(np.int64)
    return torch.from_numpy(trial.rng.permutation(nodes).take(ranks, mode="clip"))


@dataclass
class Topology:
    """With several relations, there are `nodes` of each type and `edges` in each relation."""

    trial: Trial
    nodes: int
    edges: int
    relations: int = 1

    @property
    def is_typed(self) -> bool:
        return self.relations > 1

    @cached_property
    def edge_lists(self) -> dict[EdgeType, Tensor]:
        kinds = [
            (NODE_TYPES[i % 4], f"r{i:02}", NODE_TYPES[i // 4 % 4]) for i in range(self.relations)
        ]
        return {
            kind: skewed_edges(self.trial, self.nodes, self.edges)
            for kind in (sorted(kinds) if self.is_typed else [("_N", "_E", "_N")])
        }

    def dgl(self) -> Any:
        import dgl

        counts = dict.fromkeys(NODE_TYPES if self.is_typed else ["_N"], self.nodes)
        return dgl.heterograph({k: tuple(ends) for k, ends in self.edge_lists.items()}, counts)

    def pyg(self) -> Any:
        from torch_geometric.data import Data, HeteroData

        if not self.is_typed:
            return Data(edge_index=self.edge_lists["_N", "_E", "_N"], num_nodes=self.nodes)
        edges = {kind: {"edge_index": ends} for kind, ends in self.edge_lists.items()}
        return HeteroData({kind: {"num_nodes": self.nodes} for kind in NODE_TYPES} | edges)
