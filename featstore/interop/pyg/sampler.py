"""Our sampler behind PyG's `BaseSampler`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, NumNeighbors, SamplerOutput
from torch_geometric.sampler.base import SubgraphType
from torch_geometric.sampler.neighbor_sampler import edge_sample, node_sample

from featstore.interop.pyg.data import set_node_counts
from featstore.interop.pyg.names import pyg_edge_type
from featstore.interop.pyg.own_loaders import add_feature_rows, check_pairs
from featstore.interop.pyg.stores import GraphStore
from featstore.sampling.graph import Graph
from featstore.sampling.hops import Hops, HopSampler
from featstore.sampling.neighbor import Picker
from featstore.sampling.subgraph import as_tensors


class NeighborSampler(BaseSampler):
    """PyG's `NeighborSampler`, for its `NodeLoader` and `LinkLoader`.

    Any attribute of those loaders' data may be an `fs.Feature`, and batches get its rows. Where
    only a feature tells the number of nodes, the sampler sets the data's `num_nodes`.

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
        self.graph = graph_of(data)
        if isinstance(data, Data | HeteroData):
            set_node_counts(data)
        self.is_bidirectional = SubgraphType(subgraph_type) == SubgraphType.bidirectional
        self.disjoint = disjoint
        self.edge_types = {kind: pyg_edge_type(kind) for kind in self.graph.relations}
        picker = Picker(self.graph, replace, weight_attr)
        self.hops = HopSampler(picker, _fanouts(self.graph, num_neighbors), disjoint)

    def sample_from_nodes(self, index: Any, **kwargs: Any) -> Any:
        return self.finish(node_sample(index, self._sample))

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> Any:
        check_pairs(sys._getframe(1))
        counts = self.graph.num_nodes
        return self.finish(
            edge_sample(index, self._sample, counts, self.disjoint, None, neg_sampling)
        )

    @property
    def edge_permutation(self) -> None:
        """None, as edge ids are the data's own.

        PyG's loaders ask for it just before they build a batch, and in the process that builds it.
        That makes it the one place where the rows of features can be added.
        """
        add_feature_rows(sys._getframe(1), self.graph)

    def finish(self, output: Any) -> Any:
        return output.to_bidirectional() if self.is_bidirectional else output

    def output(self, hops: Hops) -> Any:
        """The sample in PyG's form."""
        edges = hops.edges()
        if None in hops.nodes:
            ends, ids, counts = edges[None]
            tensors = map(torch.from_numpy, (hops.nodes[None], ends[0], ends[1], ids))
            trees = hops.trees and torch.from_numpy(hops.trees[None])
            return SamplerOutput(*tensors, trees, hops.counts[None], counts)
        typed = [(self.edge_types[kind], own) for kind, own in edges.items()]
        return HeteroSamplerOutput(
            node=as_tensors(hops.nodes),
            row={key: torch.from_numpy(own.ends[0]) for key, own in typed},
            col={key: torch.from_numpy(own.ends[1]) for key, own in typed},
            edge={key: torch.from_numpy(own.ids) for key, own in typed},
            batch=hops.trees and as_tensors(hops.trees),
            num_sampled_nodes=hops.counts,
            num_sampled_edges={key: own.counts for key, own in typed},
        )

    def _sample(self, seeds: Any, seed_time: Any = None) -> Any:
        if seed_time is not None:
            raise NotImplementedError("input_time and edge_label_time are not supported")
        # Torch's generator, because that is what its loader seeds in each worker.
        return self.output(self.hops.sample(seeds, int(torch.randint(2**62, ()))))


def graph_of(data: Any) -> Graph:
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
