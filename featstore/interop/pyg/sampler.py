"""Our sampler behind PyG's `BaseSampler`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, NumNeighbors, SamplerOutput
from torch_geometric.sampler.base import SubgraphType
from torch_geometric.sampler.neighbor_sampler import edge_sample, node_sample

from featstore.interop.pyg.names import pyg_edge_type
from featstore.interop.pyg.stores import GraphStore
from featstore.sampling.graph import Graph
from featstore.sampling.hops import Hops, HopSampler
from featstore.sampling.picks import Picker
from featstore.sampling.types import Kind, by_type, endpoints
from featstore_kernels.sample.pairs import repeat_columns


class NeighborSampler(BaseSampler):
    """PyG's `NeighborSampler`, for its `NodeLoader` and `LinkLoader`.

    Args:
        data: a `Data`, a `HeteroData`, an `fs.Graph`, our `GraphStore`, or a pair of stores.
        num_neighbors: for each hop from the seeds outwards, and for each relation; or a dict of
            such lists by edge type.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        subgraph_type: Any = "directional",
        replace: bool = False,
        disjoint: bool = False,
        *,
        weight_attr: str | None = None,
    ) -> None:
        if SubgraphType(subgraph_type) == SubgraphType.induced:
            raise NotImplementedError('subgraph_type="induced" is not supported')
        self.graph = _graph_of(data)
        self.is_bidirectional = SubgraphType(subgraph_type) == SubgraphType.bidirectional
        self.disjoint = disjoint
        picker = Picker(self.graph, replace, weight_attr)
        self.hops = HopSampler(picker, _fanouts(self.graph, num_neighbors), disjoint)

    def sample_from_nodes(self, index: Any, **kwargs: Any) -> Any:
        return self.finish(node_sample(index, self._sample))

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> Any:
        counts = self.graph.num_nodes
        return self.finish(
            edge_sample(index, self._sample, counts, self.disjoint, None, neg_sampling)
        )

    def finish(self, output: Any) -> Any:
        return output.to_bidirectional() if self.is_bidirectional else output

    def output(self, hops: Hops) -> tuple[Any, dict[Any, Tensor]]:
        """The sample in PyG's form, and the `edge_index` that each `row` and `col` are part of."""
        nodes = {
            "node": {kind: torch.from_numpy(ids) for kind, ids in hops.nodes.items()},
            "num_sampled_nodes": {k: np.diff(own).tolist() for k, own in hops.bounds.items()},
        }
        if hops.trees is not None:
            nodes["batch"] = {kind: torch.from_numpy(ids) for kind, ids in hops.trees.items()}
        joined = {pyg_edge_type(kind): self._join(hops, kind) for kind in self.graph.relations}
        parts = {kind: (*pairs, ids, counts) for kind, (pairs, ids, counts) in joined.items()}
        fields: dict[str, Any] = nodes | {
            name: {kind: own[i] for kind, own in parts.items()}
            for i, name in enumerate(["row", "col", "edge", "num_sampled_edges"])
        }
        edge_indices = {kind: own[0] for kind, own in joined.items()}
        if None in hops.nodes:
            return SamplerOutput(**{name: own[None] for name, own in fields.items()}), edge_indices
        return HeteroSamplerOutput(**fields), edge_indices

    def _sample(self, seeds: Any, seed_time: Any = None) -> Any:
        if seed_time is not None:
            raise NotImplementedError("input_time and edge_label_time are not supported")
        # Torch's generator, because that is what its loader seeds in each worker.
        return self.output(self.hops.sample(seeds, int(torch.randint(2**62, ()))))[0]

    def _join(self, hops: Hops, kind: Kind) -> tuple[Tensor, Tensor, list[int]]:
        """One relation's `edge_index` and edge ids through all hops, and each hop's count."""
        columns = [by_type(layer.sampled_csc)[kind] for layer in hops.layers]
        counts = [len(csc.indices) for csc in columns]
        edge_index, edge = (self.graph.scratch.empty(*rows, sum(counts)) for rows in ([2], []))
        row, col = edge_index
        bounds, start = hops.bounds[endpoints(kind)[1]], 0
        for hop, (layer, csc) in enumerate(zip(hops.layers, columns, strict=True)):
            part, start = slice(start, start + counts[hop]), start + counts[hop]
            ids: Any = by_type(layer.original_edge_ids)[kind]
            row[part], edge[part] = csc.indices.numpy(), ids.numpy()
            repeat_columns(csc.indptr.numpy(), np.arange(bounds[hop], bounds[hop + 1]), col[part])
        return torch.from_numpy(edge_index), torch.from_numpy(edge), counts


def _graph_of(data: Any) -> Graph:
    if isinstance(data, tuple):
        data = data[1]
        if not isinstance(data, GraphStore):
            raise TypeError(f"expected featstore's GraphStore, not {type(data).__name__}")
    if isinstance(data, GraphStore):
        return data.graph
    return data if isinstance(data, Graph) else Graph.from_pyg(data)


def _fanouts(graph: Graph, num_neighbors: Any) -> list[Any]:
    """For each hop, a fanout for each relation."""
    if not isinstance(num_neighbors, NumNeighbors):
        given = num_neighbors
        num_neighbors = NumNeighbors(given if isinstance(given, Mapping) else list(given))
    if None in graph.relations:
        if isinstance(num_neighbors.values, Mapping):
            raise ValueError("num_neighbors is by edge type, but the graph has no types")
        return list(num_neighbors.values)
    kinds = list(map(pyg_edge_type, graph.relations))
    typed = num_neighbors.get_values(kinds)
    return list(zip(*(typed[kind] for kind in kinds), strict=True))
