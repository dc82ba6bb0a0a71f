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
    """One batch, as in GraphBolt. Each stage of a pipeline fills some of its attributes.

    On a typed graph, each tensor of ids or labels is a dict of tensors by type. Columns of the
    item set that have other names become attributes too.

    Args:
        seeds: The nodes, or the `[n, 2]` pairs of nodes, that the batch is about.
        labels: A label for each seed.
        indexes: For each seed, the given pair that it came from, after negative sampling.
        sampled_subgraphs: A layer for each fanout, the one furthest from the seeds first.
        input_nodes: The source nodes of the first layer.
        node_features: The rows of `input_nodes`, by name or on a typed graph by `(type, name)`.
        edge_features: For each layer, a dict like `node_features` with the rows of its edges.
        compacted_seeds: For pairs, `seeds` as positions among the last layer's destinations.
        aggregated_features: The results of a fused fetch, by name.

    Example:
        >>> graph = fs.Graph.from_edges([1, 2, 3], [0, 0, 1])
        >>> store = fs.FeatureStore({"feat": torch.tensor([[0], [10], [20], [30]])})
        >>> pipe = fs.ItemSampler(fs.ItemSet(torch.tensor([1])), 1).sample_neighbor(graph, [-1])
        >>> (batch,) = pipe.fetch_feature(store, ["feat"])
        >>> batch.seeds, batch.input_nodes
        (tensor([1]), tensor([1, 3]))
        >>> batch.node_features["feat"].tolist()
        [[10], [30]]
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
        """Return the nodes whose features the model needs.

        Returns:
            `input_nodes`, which is None before sampling.
        """
        return self.input_nodes

    def num_layers(self) -> int:
        """Count the sampled layers.

        Returns:
            The length of `sampled_subgraphs`, or 0 before sampling.
        """
        return len(self.sampled_subgraphs or ())

    def edge_ids(self, layer: int) -> TypedIds | None:
        """Return the graph's ids of one layer's edges.

        Args:
            layer: A position in `sampled_subgraphs`.

        Returns:
            That layer's `original_edge_ids`.

        Raises:
            IndexError: If there is no such layer.
        """
        return (self.sampled_subgraphs or [])[layer].original_edge_ids

    @cached_property
    def blocks(self) -> list[Any] | None:
        """The layers as DGL blocks with the fetched features attached, or None before sampling."""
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
        """Convert the batch to one PyG graph, which has each edge of the layers once.

        Seed nodes come first. A node type's only feature becomes `x`; several keep their names.

        Returns:
            A `Data`, or for a typed graph a `HeteroData`, with `edge_index`, the node features,
            `y`, `n_id` and `batch_size`.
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
        """Move every tensor of the batch, in place.

        Args:
            device: Where to move them.
            non_blocking: As for `torch.Tensor.to`.

        Returns:
            This batch.
        """
        map_tensors(self, lambda tensor: tensor.to(device, non_blocking=non_blocking))
        move_foreign_layers(self, device)
        return self

    def __repr__(self) -> str:
        filled = [(k, v) for k, v in vars(self).items() if v is not None and k != "blocks"]
        lines = "".join(f"\n    {name}={_outline(value)}," for name, value in filled)
        return f"{type(self).__name__}({lines}\n)"


def _outline(value: Any) -> str:
    """Like `repr`, with a tensor's dtype and shape in place of its values."""
    if isinstance(value, Tensor):
        place = "" if value.is_cpu else f" on {value.device}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{place}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_outline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_outline, value))}]"
    return repr(value)


def move_foreign_layers(batch: MiniBatch, device: torch.device | str | int) -> None:
    """Moves the layers that a user's sampler has made of another class, such as sparse matrices."""
    layers: Any = batch.sampled_subgraphs
    for number, layer in enumerate(layers if isinstance(layers, list) else ()):
        if not isinstance(layer, SampledSubgraph | Tensor) and hasattr(layer, "to"):
            layers[number] = layer.to(device)


def tensor_bytes(value: Any) -> int:
    """The size of the distinct tensors in a batch or container, which it leaves untouched."""
    seen, pending = {}, [value]
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, MiniBatch | SampledSubgraph | CSCFormatBase):
            pending.append(vars(item))
        elif isinstance(item, dict | list | tuple):
            pending.extend(item.copy().values() if isinstance(item, dict) else item)
    return sum(t.numel() * t.element_size() for t in seen.values() if isinstance(t, Tensor))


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
        return {
            key: None if item is None else map_tensors(item, function, done)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        rebuild = getattr(value, "_make", type(value))
        return rebuild([map_tensors(item, function, done) for item in value])
    if isinstance(value, MiniBatch | SampledSubgraph | CSCFormatBase):
        vars(value).pop("blocks", None)  # Cached blocks hold the old tensors.
        vars(value).update(map_tensors(vars(value), function, done))
    return value
