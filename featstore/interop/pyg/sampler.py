"""Our sampler behind PyG's `BaseSampler`, for PyG's own `NodeLoader` and `LinkLoader`.

Those loaders cut tensors down to a batch, but would pass on a feature whole. They also tell their
sampler nothing of their data, which need not be the sampler's. So the sampler finds the calling
loader on the stack, and has it read the features' rows before it runs the user's transform.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, NumNeighbors, SamplerOutput
from torch_geometric.sampler.base import SubgraphType
from torch_geometric.sampler.neighbor_sampler import edge_sample, node_sample

from featstore.feature import Feature
from featstore.interop.pyg.data import domain_of, pyg_edge_type, set_node_counts, storage_of
from featstore.interop.pyg.stores import GraphStore
from featstore.sampling.adjacency import two_rows
from featstore.sampling.graph import Graph
from featstore.sampling.hops import Hops, HopSampler
from featstore.sampling.neighbor import Picker
from featstore.sampling.subgraph import as_tensors

_transform_lock = threading.Lock()


class NeighborSampler(BaseSampler):
    """PyG's `NeighborSampler`, for its `NodeLoader` and `LinkLoader`.

    Any attribute of those loaders' data may be an `fs.Feature`, and batches get its rows. Where
    only a feature tells the number of nodes, the sampler sets the data's `num_nodes`.

    Args:
        data: A `Data`, a `HeteroData`, an `fs.Graph`, this package's `GraphStore`, or a pair of a
            feature store and that.
        num_neighbors: How many neighbours to sample in each hop, from the seeds outwards, or a dict
            of such lists by edge type. -1 takes every neighbour.
        subgraph_type: "directional", or "bidirectional" to add the reverse of each sampled edge.
        replace: Whether to sample with replacement.
        disjoint: Whether each seed gets a subgraph of its own.
        weight_attr: The name of the edge attribute in proportion to which edges are sampled.

    Raises:
        NotImplementedError: If `subgraph_type` is "induced".
        TypeError: If the graph store is not this package's.
        ValueError: If `num_neighbors` does not fit the graph's types.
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
        """Samples the neighbourhood of seed nodes.

        Args:
            index: PyG's `NodeSamplerInput`.
            **kwargs: Have no effect.

        Returns:
            A `SamplerOutput`, or a `HeteroSamplerOutput` if the graph has types.

        Raises:
            NotImplementedError: If the seeds have times.
        """
        output = node_sample(index, self._sample)
        return output.to_bidirectional() if self.is_bidirectional else output

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> Any:
        """Samples the neighbourhood of both ends of seed edges.

        Args:
            index: PyG's `EdgeSamplerInput`.
            neg_sampling: PyG's `NegativeSampling`, or None for no negative edges.

        Returns:
            A `SamplerOutput`, or a `HeteroSamplerOutput` if the graph has types.

        Raises:
            NotImplementedError: If the seeds have times.
            ValueError: If the calling loader's `edge_label_index` does not have two rows.
        """
        _check_label_index(sys._getframe(1))
        counts = self.graph.num_nodes
        output = edge_sample(index, self._sample, counts, self.disjoint, None, neg_sampling)
        return output.to_bidirectional() if self.is_bidirectional else output

    @property
    def edge_permutation(self) -> None:
        """The order of the sampler's edges among the data's, which needs no translating here.

        PyG's loaders ask for it just before they build a batch, and in the process that builds it.
        That makes it the one place where the rows of features can be added.

        Returns:
            None, as sampled edge ids are the data's own.

        Raises:
            ValueError: If the calling loader guessed the number of nodes wrongly.
        """
        _add_feature_rows(sys._getframe(1), self.graph)

    def _sample(self, seeds: Any, seed_time: Any = None) -> Any:
        if seed_time is not None:
            raise NotImplementedError("input_time and edge_label_time are not supported")
        # The seed comes from torch's generator, which torch's loader seeds in each worker.
        return sampler_output(self.hops.sample(seeds, int(torch.randint(2**62, ()))))


def sampler_output(hops: Hops) -> Any:
    """Returns a sample in PyG's form."""
    edges = hops.edges()
    if None in hops.nodes:
        ends, ids, counts = edges[None]
        tensors = map(torch.from_numpy, (hops.nodes[None], ends[0], ends[1], ids))
        trees = hops.trees and torch.from_numpy(hops.trees[None])
        return SamplerOutput(*tensors, trees, hops.counts[None], counts)
    typed = [(pyg_edge_type(kind), own) for kind, own in edges.items()]
    return HeteroSamplerOutput(
        node=as_tensors(hops.nodes),
        row={key: torch.from_numpy(own.ends[0]) for key, own in typed},
        col={key: torch.from_numpy(own.ends[1]) for key, own in typed},
        edge={key: torch.from_numpy(own.ids) for key, own in typed},
        batch=hops.trees and as_tensors(hops.trees),
        num_sampled_nodes=hops.counts,
        num_sampled_edges={key: own.counts for key, own in typed},
    )


def graph_of(data: Any) -> Graph:
    if isinstance(data, tuple):
        data = data[1]
        if not isinstance(data, GraphStore):
            raise TypeError(f"expected featstore's GraphStore, not {type(data).__name__}")
    if isinstance(data, GraphStore):
        return data.graph
    return data if isinstance(data, Graph) else Graph.from_pyg(data)


def _fanouts(graph: Graph, num_neighbors: Any) -> list[Any]:
    """Returns each hop's fanout or, in a graph with types, its fanout for each relation."""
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


def _check_label_index(caller: FrameType) -> None:
    """Refuses pairs of shape (n, 2), which a `LinkLoader` would take for two pairs."""
    loader: Any = _loader_frame(caller, "sample_from_edges").f_locals.get("self")
    if isinstance(loader, LinkLoader):
        pairs = loader.edge_label_index
        pairs = pairs[-1] if isinstance(pairs, tuple | list) else pairs  # It may follow a type.
        if isinstance(pairs, Tensor):
            two_rows(pairs, "edge_label_index")


def _add_feature_rows(caller: FrameType, graph: Graph) -> None:
    """Has the calling loader read its features' rows for the batch that it is about to build.

    This acts only if `caller` is a `filter_fn`, which builds its local `data` from its local `out`.
    """
    names = _loader_frame(caller, "edge_permutation").f_locals
    if "data" in names:  # The loader asks again for each edge type, once it has built the batch.
        return
    loader: Any = names.get("self")
    if not isinstance(loader, NodeLoader | LinkLoader) or isinstance(loader.data, tuple):
        return
    data = loader.data
    features = {
        (storage._key, name): value
        for storage in (
            data.stores if isinstance(data, Data) else data.node_stores + data.edge_stores
        )
        for name, value in storage._mapping.items()
        if isinstance(value, Feature)
    }
    if not (features or isinstance(loader.transform, _ReadRows)):
        return
    set_node_counts(data)
    takes_all_nodes = isinstance(loader, NodeLoader) and loader.input_nodes is None
    if takes_all_nodes and len(loader.dataset) != data.num_nodes:
        raise ValueError(
            f"PyG guessed {len(loader.dataset)} nodes, as it does not see an fs.Feature; set "
            f"data.num_nodes = {data.num_nodes} before building the loader"
        )
    with _transform_lock:
        if not isinstance(reader := loader.transform, _ReadRows):
            reader = loader.transform = _ReadRows(reader)
    reader.wanted[threading.get_ident()] = {
        key: (feature, _ids(names["out"], data, graph, *key)) for key, feature in features.items()
    }


class _ReadRows:
    """A loader's transform, which reads the features' rows and then calls the user's transform.

    `wanted` holds for each thread a feature and its ids, by PyG's type and attribute name.
    """

    def __init__(self, then: Callable[[Any], Any] | None) -> None:
        self.then = then
        self.wanted: dict[int, dict[tuple[Any, str], tuple[Feature, Tensor | None]]] = {}

    def __call__(self, batch: Any) -> Any:
        for (kind, name), (feature, ids) in self.wanted.pop(threading.get_ident(), {}).items():
            storage = storage_of(batch, kind)
            if (
                name in storage and storage[name] is feature
            ):  # The loader replaces some, as `edge_label`.
                storage[name] = None if ids is None else feature.read(ids)
        return batch if self.then is None else self.then(batch)


def _loader_frame(caller: FrameType, method: str) -> FrameType:
    """Skips the frames of `method`, as a subclass of the sampler may have overridden it."""
    while caller.f_back and caller.f_code.co_name == method:
        caller = caller.f_back
    return caller


def _ids(sample: Any, data: Any, graph: Graph, kind: Any, name: str) -> Any:
    """Returns the ids of a batch's rows. Typed edges have none once their reverses are added."""
    if kind is None:
        edges = data.edge_index.size(1) if "edge_index" in data else graph.total_num_edges
        is_of_nodes = domain_of(name, data[name], data.num_nodes or 0, edges) == "node"
        return sample.node if is_of_nodes else sample.edge
    typed = sample.edge if isinstance(kind, tuple) else sample.node
    return typed.get(kind, torch.empty(0, dtype=torch.int64))
