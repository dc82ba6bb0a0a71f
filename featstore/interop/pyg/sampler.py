"""Our sampler behind PyG's `BaseSampler`, for PyG's own `NodeLoader` and `LinkLoader`.

Those loaders cut tensors down to a batch, but would pass on a feature whole. They also tell their
sampler nothing of their data, which need not be the sampler's. So the sampler finds the calling
loader on the stack, and has it read the features' rows before it runs the user's transform.
"""

from __future__ import annotations

import copy
import sys
import threading
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, NumNeighbors, SamplerOutput
from torch_geometric.sampler.base import SubgraphType

from featstore.feature import Feature
from featstore.interop.pyg.data import domain_of, pyg_edge_type, set_node_counts, storage_of
from featstore.interop.pyg.seeds import NegativeNodes, Seeds, link_seeds, node_seeds
from featstore.interop.pyg.sources import graph_of, time_values
from featstore.sampling.adjacency import two_rows
from featstore.sampling.graph import Graph
from featstore.sampling.hops import Hops, HopSampler, induced_edges
from featstore.sampling.neighbor import Picker
from featstore.sampling.subgraph import as_tensors
from featstore.sampling.temporal import TemporalPicker, TimeRule
from featstore.sampling.timeline import times_by_type
from featstore.sampling.types import as_given

_transform_lock = threading.Lock()


class NeighborSampler(BaseSampler):
    """PyG's `NeighborSampler`, for its `NodeLoader` and `LinkLoader`.

    Any attribute of those loaders' data may be an `fs.Feature`, and batches get its rows. Where
    only a feature tells the number of nodes, the sampler sets the data's `num_nodes`.

    Args:
        data: A `Data`, a `HeteroData`, an `fs.Graph`, any `GraphStore`, or a pair of any
            `FeatureStore` and that.
        num_neighbors: How many neighbours to sample in each hop, from the seeds outwards, or a dict
            of such lists by edge type. -1 takes every neighbour.
        subgraph_type: "directional", "bidirectional" to add the reverse of each sampled edge, or
            "induced" for every edge between the sampled nodes.
        replace: Whether to sample with replacement.
        disjoint: Whether each seed gets a subgraph of its own. With `time_attr`, it always does.
        temporal_strategy: "uniform", or "last" for the most recent neighbours.
        time_attr: The name of the nodes' or the edges' times, which are integers. A seed then sees
            nothing later than its own time.
        weight_attr: The name of the edge attribute in proportion to which edges are sampled.
        is_sorted: Has no effect.
        share_memory: Has no effect.
        directed: False is the same as `subgraph_type="induced"`.
        time_window: If given, a seed sees only the times above its own minus this.

    Raises:
        TypeError: If the times are not integers.
        ValueError: If `num_neighbors` does not fit the graph's types, an attribute is unknown, or
            disjoint subgraphs are to be induced.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        subgraph_type: Any = "directional",
        replace: bool = False,
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        is_sorted: bool = False,
        share_memory: bool = False,
        directed: bool = True,
        *,
        time_window: int | None = None,
    ) -> None:
        self.subgraph_type = SubgraphType(subgraph_type if directed else "induced")
        self.time_attr, self.time_window, self.weight_attr = time_attr, time_window, weight_attr
        self.is_temporal = time_attr is not None
        self.disjoint = disjoint or self.is_temporal
        if self.disjoint and self.subgraph_type == SubgraphType.induced:
            raise ValueError('subgraph_type="induced" cannot be disjoint, and so not temporal')
        if time_attr is None and time_window is not None:
            raise ValueError("time_window needs a time_attr")
        self.graph = graph_of(data)
        if isinstance(data, Data | HeteroData):
            set_node_counts(data)
        self.edge_types = {kind: pyg_edge_type(kind) for kind in self.graph.relations}
        node_time = None
        if time_attr is None:
            self._picker = Picker(self.graph, replace, weight_attr)
        else:
            node_time, edge_time = self._find_times(data, time_attr)
            rule = TimeRule(node_time, edge_time, True, temporal_strategy, time_window)
            self._picker = TemporalPicker(self.graph, rule, replace, weight_attr)
        times = times_by_type(self.graph.node_attributes, node_time)
        self._node_times = {kind: own.copy() for kind, own in times.items()}
        self._negatives = NegativeNodes(self.graph.node_counts, self._node_times)
        self.num_neighbors = num_neighbors

    @property
    def num_neighbors(self) -> Any:
        """The fanouts, as PyG's `NumNeighbors`. They may be replaced."""
        return self._num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, given: Any) -> None:
        if not isinstance(given, NumNeighbors):
            given = NumNeighbors(given if isinstance(given, Mapping) else list(given))
        self._hops = HopSampler(self._picker, _fanouts(self.graph, given), self.disjoint)
        self._num_neighbors = given

    def sample_from_nodes(self, index: Any, **kwargs: Any) -> Any:
        """Samples the neighbourhood of seed nodes.

        Args:
            index: PyG's `NodeSamplerInput`.
            **kwargs: Have no effect.

        Returns:
            A `SamplerOutput`, or a `HeteroSamplerOutput` if the graph has types.

        Raises:
            ValueError: If the seeds have times and the sampler has none, or the other way round.
        """
        return self._sample_for_pyg(index, None)

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> Any:
        """Samples the neighbourhood of both ends of seed edges.

        Args:
            index: PyG's `EdgeSamplerInput`.
            neg_sampling: PyG's `NegativeSampling`, or None for no negative edges.

        Returns:
            A `SamplerOutput`, or a `HeteroSamplerOutput` if the graph has types.

        Raises:
            ValueError: If the calling loader's `edge_label_index` does not have two rows, or only
                one of the seeds and the sampler has times.
        """
        _check_label_index(sys._getframe(1))
        return self._sample_for_pyg(index, neg_sampling)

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

    def _find_times(self, data: Any, name: str) -> tuple[str | None, str | None]:
        """Gives the graph the times, and returns `name` as the nodes' or else as the edges'."""
        domain, values = time_values(data, self.graph, name)
        self.graph = graph = copy.copy(self.graph)  # The graph may be the caller's.
        if values is not None:
            (graph.node_attributes if domain == "node" else graph.edge_attributes).add(name, values)
        return (name, None) if domain == "node" else (None, name)

    def _sample_for_pyg(self, index: Any, neg_sampling: Any) -> Any:
        # The key comes from torch's generator, which torch's loader seeds in each worker.
        return self._output(*self._sample(index, neg_sampling, int(torch.randint(2**62, ()))))

    def _sample(self, index: Any, neg_sampling: Any, key: int) -> tuple[Seeds, Hops]:
        """Samples around PyG's input for nodes or for links. `key` fixes the result."""
        if index.time is not None and not self.is_temporal:
            raise ValueError("input_time and edge_label_time need a time_attr")
        if hasattr(index, "node"):
            seeds = node_seeds(index, self._node_times)
        else:
            negatives = neg_sampling and self._negatives.for_batch(neg_sampling, index, key)
            seeds = link_seeds(index, negatives, self.graph, self.disjoint)
        if seeds.times is None and self.is_temporal:
            raise ValueError("the seeds need times: give input_time or edge_label_time")
        return seeds, self._hops.sample(seeds.nodes, key, seeds.times)

    def _output(self, seeds: Seeds, hops: Hops) -> Any:
        """Returns a sample in PyG's form."""
        is_induced = self.subgraph_type == SubgraphType.induced
        edges = induced_edges(self.graph, hops.nodes) if is_induced else hops.edges()
        trees = hops.trees
        if trees and seeds.links is not None:
            trees = {kind: np.take(seeds.links, own) for kind, own in trees.items()}
        ends = {kind: torch.from_numpy(own.ends) for kind, own in edges.items()}

        def by_edge_type(values: Mapping[Any, Any]) -> Any:
            if None in values:
                return values[None]
            return {self.edge_types[kind]: value for kind, value in values.items()}

        output = (SamplerOutput if None in hops.nodes else HeteroSamplerOutput)(
            node=as_tensors(hops.nodes),
            row=by_edge_type({kind: own[0] for kind, own in ends.items()}),
            col=by_edge_type({kind: own[1] for kind, own in ends.items()}),
            edge=by_edge_type({kind: torch.from_numpy(own.ids) for kind, own in edges.items()}),
            batch=trees and as_tensors(trees),
            metadata=seeds.metadata,
        )
        if self.subgraph_type == SubgraphType.bidirectional:
            return output.to_bidirectional()
        if not is_induced:
            output.num_sampled_nodes = as_given(hops.counts)
            output.num_sampled_edges = by_edge_type({k: own.counts for k, own in edges.items()})
        return output


def _fanouts(graph: Graph, num_neighbors: Any) -> list[Any]:
    """Returns each hop's fanout or, in a graph with types, its fanout for each relation."""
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
