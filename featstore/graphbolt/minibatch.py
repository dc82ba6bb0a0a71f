"""GraphBolt's batch and layer. They differ from featstore's only in a typed layer's `to_pyg`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from featstore.sampling import minibatch, subgraph
from featstore.sampling.subgraph import PyGLayerData
from featstore.sampling.types import etype_tuple_to_str


class SampledSubgraph(subgraph.SampledSubgraph):
    """`fs.SampledSubgraph`, whose `to_pyg` gives a typed layer in GraphBolt's shape.

    Args:
        sampled_csc: The edges, with nodes numbered within the layer.
        original_column_node_ids: The graph's id of each destination node.
        original_row_node_ids: The graph's id of each source node.
        original_edge_ids: The graph's id of each edge.
    """

    def to_pyg(self, x: Tensor | Mapping[str, Tensor]) -> PyGLayerData:
        """Returns the arguments for a PyG layer.

        Args:
            x: A row for each source node. On a typed graph, a dict of them by node type.

        Returns:
            `((x, x_dst), edge_index, size)`. On a typed graph the first two are dicts by node
            type, and the others are dicts by "src:rel:dst".
        """
        layer = subgraph.SampledSubgraph.to_pyg(self, x)
        if isinstance(x, Tensor):
            return layer
        x_dst = {target: rows for (_, _, target), (_, rows) in layer.x.items()}
        edge_index = {etype_tuple_to_str(kind): own for kind, own in layer.edge_index.items()}
        size = {etype_tuple_to_str(kind): own for kind, own in layer.size.items()}
        return PyGLayerData((x, x_dst), edge_index, size)


class MiniBatch(minibatch.MiniBatch):
    """`fs.MiniBatch`, whose layers are GraphBolt's whichever sampler has made them.

    Args:
        seeds: The nodes, or the `[n, 2]` pairs of nodes, that the batch is about.
        labels: A label for each seed.
        indexes: For each seed, the given pair that it came from.
        sampled_subgraphs: A layer for each fanout, the one furthest from the seeds first.
        input_nodes: The source nodes of the first layer.
        node_features: The rows of `input_nodes`.
        edge_features: For each layer, the rows of its edges.
        compacted_seeds: For pairs, `seeds` as positions among the last layer's destinations.
        aggregated_features: The results of a fused fetch, by name.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "sampled_subgraphs" and isinstance(value, list):
            for layer in value:
                if type(layer) is subgraph.SampledSubgraph:
                    layer.__class__ = SampledSubgraph
        super().__setattr__(name, value)


def minibatcher_default(batch: Any, names: Sequence[str]) -> MiniBatch:
    """Makes a batch of some items, as an item sampler does when it has no `minibatcher`.

    Args:
        batch: The items as indexing their set gives them: a tensor for one column, a tuple of
            tensors for several, and for a `HeteroItemSet` a dict of those by type.
        names: The name of each column.

    Returns:
        A batch with an attribute for each column.
    """
    made = MiniBatch()
    for number, name in enumerate(names):
        if len(names) == 1:
            setattr(made, name, batch)
        elif isinstance(batch, Mapping):
            setattr(made, name, {kind: columns[number] for kind, columns in batch.items()})
        else:
            setattr(made, name, batch[number])
    return made
