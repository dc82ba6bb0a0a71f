"""The one object that goes through every stage of a pipeline."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from featstore.aggregation import Aggregated
from featstore.sampling.subgraph import CSCFormatBase, SampledSubgraph, TypedIds
from featstore.sampling.types import by_type, etype_str_to_tuple


@dataclass(eq=False)
class MiniBatch:
    """GraphBolt's minibatch. Items with other names become attributes too.

    Features are keyed by name, or on a typed graph by `(type, name)`. `edge_features` has an entry
    per layer.
    """

    seeds: TypedIds | None = None
    labels: TypedIds | None = None
    indexes: TypedIds | None = None
    sampled_subgraphs: list[SampledSubgraph] | None = None
    input_nodes: TypedIds | None = None
    node_features: dict[Any, Tensor] | None = None
    edge_features: list[dict[Any, Tensor]] | None = None
    compacted_seeds: TypedIds | None = None
    aggregated_features: dict[str, Aggregated] | None = None

    def node_ids(self) -> TypedIds | None:
        return self.input_nodes

    def num_layers(self) -> int:
        return len(self.sampled_subgraphs or ())

    def edge_ids(self, layer: int) -> TypedIds | None:
        return (self.sampled_subgraphs or [])[layer].original_edge_ids

    @cached_property
    def blocks(self) -> list[Any] | None:
        """The layers as DGL blocks, with the fetched features attached."""
        if not self.sampled_subgraphs:
            return None
        blocks = [layer.to_dgl() for layer in self.sampled_subgraphs]
        for key, rows in (self.node_features or {}).items():
            kind, name = key if isinstance(key, tuple) else ("_N", key)
            blocks[0].srcnodes[kind].data[name] = rows
        for block, features in zip(blocks, self.edge_features or (), strict=False):
            for key, rows in features.items():
                kind, name = key if isinstance(key, tuple) else ("_N:_E:_N", key)
                block.edges[etype_str_to_tuple(kind)].data[name] = rows
        return blocks

    def to_pyg_data(self) -> Any:
        """PyG's `Data`, or `HeteroData`, with each edge of the layers once.

        A node type's only feature becomes `x`; several keep their names. Seed nodes come first.
        """
        from torch_geometric.data import Data, HeteroData

        is_typed = isinstance(self.seeds, dict) or isinstance(self.input_nodes, dict)
        data = HeteroData() if is_typed else Data()

        def store(kind: str | None) -> Any:
            if kind is None:
                return data
            return data[etype_str_to_tuple(kind) if ":" in kind else kind]

        layers = [by_type(layer.sampled_csc) for layer in self.sampled_subgraphs or ()]
        for kind in layers[0] if layers else ():
            edges = torch.cat([layer[kind].edge_index() for layer in layers], dim=1)
            width = int(edges[1].max()) + 1 if edges.numel() else 1
            distinct = torch.unique(edges[0] * width + edges[1])
            store(kind).edge_index = torch.stack([distinct // width, distinct % width])
        keys = {k: k if isinstance(k, tuple) else (None, k) for k in self.node_features or ()}
        kinds = [kind for kind, _ in keys.values()]
        for key, rows in (self.node_features or {}).items():
            kind, name = keys[key]
            store(kind)["x" if kinds.count(kind) == 1 else name] = rows
        for name, typed in (("y", self.labels), ("n_id", self.input_nodes)):
            for kind, values in by_type(typed).items() if typed is not None else ():
                store(kind)[name] = values
        for kind, seeds in by_type(self.seeds).items():
            if seeds is not None:
                store(kind).batch_size = len(seeds)
        return data

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> MiniBatch:
        """Moves every tensor, in place."""
        map_tensors(self, lambda tensor: tensor.to(device, non_blocking=non_blocking))
        return self


def map_tensors(
    value: Any, function: Callable[[Tensor], Tensor], done: dict[int, Any] | None = None
) -> Any:
    """Replaces each tensor in a batch or container by `function` of it. A shared one is done once.

    Batches are changed in place, and dicts, lists and tuples are rebuilt.
    """
    done = {} if done is None else done
    if isinstance(value, Tensor):
        if id(value) not in done:
            done[id(value)] = value, function(value)  # Holding the original keeps its id unique.
        return done[id(value)][1]
    if type(value) is dict:
        return {key: map_tensors(item, function, done) for key, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        rebuild = getattr(value, "_make", type(value))
        return rebuild([map_tensors(item, function, done) for item in value])
    if isinstance(value, MiniBatch | SampledSubgraph | CSCFormatBase):
        vars(value).pop("blocks", None)  # They were built from the old tensors.
        vars(value).update(map_tensors(vars(value), function, done))
    return value
