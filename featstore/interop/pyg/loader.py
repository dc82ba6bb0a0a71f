"""PyG's `NeighborLoader` on our pipeline, so that rows on disk are read ahead.

Its stages pass a `MiniBatch` along, and the last one turns that into PyG's `Data`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.loader import NodeLoader
from torch_geometric.loader.utils import index_select

from featstore.interop.pyg.data import (
    as_data,
    attribute_names,
    pyg_edge_type,
    take_features,
    with_graph_structure,
)
from featstore.interop.pyg.sampler import NeighborSampler, graph_of, sampler_output
from featstore.pipeline.epochs import Epochs
from featstore.pipeline.loader import DataLoader
from featstore.pipeline.pipe import Pipe
from featstore.pipeline.stages import FetchFeature, Job, Sampling, Stage
from featstore.runtime.devices import CPU, DeviceLike
from featstore.sampling.hops import Hops, HopSampler
from featstore.sampling.items import ItemSet
from featstore.sampling.subgraph import SampledSubgraph, as_tensors
from featstore.sampling.types import Kind, by_type
from featstore.store import FeatureStore

_WITHOUT_EFFECT = {"persistent_workers", "pin_memory", "prefetch_factor", "timeout"}


class NeighborLoader(DataLoader):
    """Takes the arguments of PyG's `NeighborLoader`, and yields the same kind of batches.

    Any attribute of `data` may be an `fs.Feature`, whose rows are read ahead of training.

    Args:
        data: A `Data`, a `HeteroData`, or a pair of this package's `FeatureStore` and `GraphStore`.
        num_neighbors: How many neighbours to sample in each hop, from the seeds outwards, or a dict
            of such lists by edge type. -1 takes every neighbour.
        input_nodes: The seeds as ids or a mask, or a pair of a node type and those. By default,
            every node.
        input_time: Not supported.
        replace: Whether to sample with replacement.
        subgraph_type: "directional", or "bidirectional" to add the reverse of each sampled edge.
        disjoint: Whether each seed gets a subgraph of its own.
        temporal_strategy: Has no effect.
        time_attr: Not supported.
        weight_attr: The name of the edge attribute in proportion to which edges are sampled.
        transform: A function that is applied to each batch.
        transform_sampler_output: Not supported.
        is_sorted: Has no effect.
        filter_per_worker: Has no effect.
        neighbor_sampler: This package's `NeighborSampler`, in place of the sampling arguments.
        directed: Must be True, as False asks for induced subgraphs.
        batch_size: The number of seeds in a batch.
        shuffle: Whether each epoch takes the seeds in a new order.
        drop_last: Whether to drop a last batch that is short.
        num_workers: The number of threads that prepare batches. 0 chooses for the machine.
        generator: The generator that `seed` is drawn from. By default, torch's.
        input_id: What `batch.input_id` holds for each seed. By default, its position in the input.
        device: Where batches go. Rows are gathered straight to it, through the GPU cache.
        lookahead: The most batches whose rows are read ahead, as for `fs.DataLoader`.
        seed: Fixes the order and every sample.
        **others: `persistent_workers`, `pin_memory`, `prefetch_factor` and `timeout`, which have
            no effect.

    Raises:
        NotImplementedError: If an argument is not supported, or a bidirectional subgraph would need
            the rows of an edge feature.
        TypeError: If the sampler or the graph store is not this package's.
        ValueError: If a feature has a row neither for each node nor for each edge.

    Example:
        >>> from torch_geometric.data import Data
        >>> from featstore.interop.pyg import NeighborLoader
        >>> np.save("x.npy", np.array([[0.0], [10.0], [20.0]], np.float32))
        >>> data = Data(x=fs.Feature("x.npy"), edge_index=torch.tensor([[0, 1], [1, 2]]))
        >>> (batch,) = NeighborLoader(data, [5], input_nodes=torch.tensor([2]))
        >>> batch.n_id.tolist(), batch.x.tolist()
        ([2, 1], [[20.0], [10.0]])
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: NeighborSampler | None = None,
        directed: bool = True,
        *,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        num_workers: int = 0,
        generator: torch.Generator | None = None,
        input_id: Tensor | None = None,
        device: DeviceLike | None = None,
        lookahead: int | Literal["auto"] = "auto",
        seed: int | None = None,
        **others: Any,
    ) -> None:
        others |= {"input_time": input_time, "time_attr": time_attr}
        others |= {"transform_sampler_output": transform_sampler_output}
        for name, value in others.items():
            if value is not None and name not in _WITHOUT_EFFECT:
                raise NotImplementedError(f"NeighborLoader does not support {name}")
        if not isinstance(neighbor_sampler, NeighborSampler | None):
            raise TypeError("neighbor_sampler must be featstore.interop.pyg's NeighborSampler")
        subgraph_type = subgraph_type if directed else "induced"
        self.node_sampler = neighbor_sampler or NeighborSampler(
            graph_of(data), num_neighbors, subgraph_type, replace, disjoint, weight_attr=weight_attr
        )
        graph = self.node_sampler.graph
        self.data, self._domains = data, {}
        if isinstance(data, tuple):
            self.data = as_data(data[0].store, graph)
            names = attribute_names(data[0].store)
            self._domains = {name: key.domain for key, name in names.items()}
        self.batch_size, self.transform = batch_size, transform
        self._device = None if device is None else torch.device(device)

        outline = with_graph_structure(as_data(FeatureStore(), graph), graph)
        input_nodes = _with_torch_mask(input_nodes)
        inputs = NodeLoader(outline, self.node_sampler, input_nodes, input_id=input_id).input_data
        self._input_type, self.dataset = inputs.input_type, range(len(inputs.node))
        ids = torch.arange(len(inputs.node)) if inputs.input_id is None else inputs.input_id
        items = ItemSet((inputs.node, ids), ("seeds", "input_id"))
        if seed is None:
            seed = int(torch.randint(2**62, (), generator=generator))
        self._options = num_workers, lookahead
        self._build(Epochs(items, batch_size, shuffle, drop_last, seed))

    def __iter__(self) -> Iterator[Any]:
        # Scripts add, delete and replace the attributes of `loader.data` between epochs.
        now = self._settings()
        if now.keys() != self._built.keys() or any(now[k] is not self._built[k] for k in now):
            self._build(self.datapipe.epochs)
        return super().__iter__()

    def _build(self, epochs: Epochs) -> None:
        sampler, rest = self.node_sampler, with_graph_structure(self.data, self.node_sampler.graph)
        store = take_features(rest, sampler.graph, self._domains)
        with_edges = any(key.domain == "edge" for key in store)
        if sampler.is_bidirectional and with_edges:
            raise NotImplementedError('subgraph_type="bidirectional" cannot fetch edge features')
        assemble = _Assemble(sampler, rest, self._input_type)
        stages = [
            _SampleHops(sampler.hops, self._input_type, with_edges),
            assemble,
            FetchFeature(store, store.keys(), self._device or CPU),
        ]
        pipe = Pipe(epochs, stages).transform(partial(assemble.finish, device=self._device))
        super().__init__(pipe.transform(self.transform) if self.transform else pipe, *self._options)
        self._built = self._settings()

    def _settings(self) -> dict[Any, Any]:
        """Returns what a script may replace, and the pipe is built from."""
        values = {(own._key, name): v for own in self.data.stores for name, v in own.items()}
        return {**values, "transform": self.transform}


def _with_torch_mask(nodes: Any) -> Any:
    """Turns a mask that is an array or a list into a tensor, or PyG would read it as ids."""
    if not isinstance(nodes, np.ndarray | list | tuple) or not len(nodes):
        return nodes
    if len(nodes) == 2 and isinstance(nodes[0], str):
        return nodes[0], _with_torch_mask(nodes[1])
    return torch.tensor(np.asarray(nodes)) if isinstance(nodes[0], bool | np.bool_) else nodes


class _SampleHops(Sampling):
    """Samples as PyG does. `with_edges` lists all edge ids as one layer, for the fetch stage."""

    name = "sample_neighbor"

    def __init__(self, sampler: HopSampler, input_type: Kind, with_edges: bool) -> None:
        self.graph, self._sampler = sampler.graph, sampler
        self._input_type, self._with_edges = input_type, with_edges

    def __call__(self, job: Job) -> None:
        batch = job.batch
        seeds = batch.seeds if self._input_type is None else {self._input_type: batch.seeds}
        batch.hops = self._sampler.sample(seeds, job.key)
        batch.input_nodes = as_tensors(batch.hops.nodes)
        if self._with_edges:
            edges = batch.hops.edges()
            batch.hops = batch.hops._replace(edges=edges.copy)  # Later calls reuse this result.
            ids = as_tensors({kind: own.ids for kind, own in edges.items()})
            batch.sampled_subgraphs = [SampledSubgraph({}, original_edge_ids=ids)]


class _Attribute(NamedTuple):
    """An attribute with an entry for each node, or each edge, along `dim`."""

    name: str
    values: Any
    dim: int

    def at(self, ids: Tensor) -> Any:
        if isinstance(self.values, Tensor) and not self.values.is_cpu:
            ids = ids.to(self.values.device)
        return index_select(self.values, ids, self.dim)


class _Assemble(Stage):
    """Builds the batch as PyG's `NodeLoader.filter_fn` does, except for the features' rows.

    That function would work out again for every batch what each attribute is.
    """

    name = "assemble"

    def __init__(self, sampler: NeighborSampler, data: Any, input_type: Kind) -> None:
        self._sampler, self._data, self._input_type = sampler, data, input_type
        storages = _storages(data)
        sampled = [("node", key) for key in sampler.graph.node_counts]
        sampled += [("edge", key) for key in sampler.edge_types.values()]
        self._attributes = {(d, key): _attributes_of(data, storages[key], d) for d, key in sampled}
        _empty_other_types(data, sampled)
        values = (attribute.values for some in self._attributes.values() for attribute in some)
        self._tensors = [
            own for own in values if isinstance(own, Tensor) and not own.is_inference()
        ]

    def __call__(self, job: Job) -> None:
        self._assemble(job.batch)

    def finish(self, batch: Any, device: torch.device | None) -> Any:
        """Returns PyG's batch, on the training thread. It is rebuilt if a tensor has changed."""
        # Some optimizers do not count their writes, and gradients follow this thread's mode.
        is_trained = any(tensor.requires_grad for tensor in self._tensors)
        if is_trained or batch.versions != [tensor._version for tensor in self._tensors]:
            self._sampler.graph.check_files()
            self._assemble(batch)
        return _with_features(batch, device)

    def _assemble(self, batch: Any) -> None:
        hops, both_ways = batch.hops, self._sampler.is_bidirectional
        batch.versions = [tensor._version for tensor in self._tensors]
        batch.data = copy.copy(self._data)
        storages = _storages(batch.data)
        for kind, nodes in by_type(batch.input_nodes).items():
            mapping = _select(storages[kind], self._attributes["node", kind], "n_id", nodes)
            mapping["num_nodes"] = nodes.size(0)
            if not both_ways:
                mapping["num_sampled_nodes"] = hops.counts[kind]
            if hops.trees is not None:
                mapping["batch"] = torch.from_numpy(hops.trees[kind])
            elif kind is None:
                mapping.pop("batch", None)
        for key, ends, ids, counts in self._edges(hops):
            mapping = _select(storages[key], self._attributes["edge", key], "e_id", ids)
            given = mapping["edge_index"]
            mapping["edge_index"] = ends if given.is_cpu else ends.to(given.device)
            if not both_ways:
                mapping["num_sampled_edges"] = counts
        mapping = storages[self._input_type]._mapping
        mapping["input_id"], mapping["batch_size"] = batch.input_id, batch.input_id.size(0)

    def _edges(self, hops: Hops) -> Iterator[tuple[Any, Tensor, Tensor | None, list[int]]]:
        """Yields each of PyG's edge types with its `edge_index`, its ids and each hop's count."""
        sampler = self._sampler
        if not sampler.is_bidirectional:
            for kind, (ends, ids, counts) in hops.edges().items():
                key = sampler.edge_types[kind]
                yield key, torch.from_numpy(ends), torch.from_numpy(ids), counts
            return
        output = sampler_output(hops).to_bidirectional()
        rows, columns, edges = map(by_type, (output.row, output.col, output.edge))
        for key in rows:
            yield key, torch.stack([rows[key], columns[key]]), edges[key], []


def _select(
    storage: Any, selected: list[_Attribute], name: str, ids: Tensor | None
) -> dict[str, Any]:
    """Cuts a storage's attributes down to `ids`, and keeps those under `name`.

    Typed edges have no ids once their reverses are added, and then lose their attributes.
    """
    mapping: dict[str, Any] = storage._mapping
    for attribute in selected:
        if ids is None:
            del mapping[attribute.name]
        else:
            mapping[attribute.name] = attribute.at(ids)
    if ids is not None:
        mapping.setdefault(name, ids)
    return mapping


def _empty_other_types(data: Any, sampled: Container[tuple[str, Any]]) -> None:
    """Empties the types that the sampler's graph lacks, as no batch has any of them."""
    none = torch.empty(0, dtype=torch.int64)
    for storage in data.node_stores:
        if ("node", storage._key) not in sampled:
            _select(storage, _attributes_of(data, storage, "node"), "n_id", none)["num_nodes"] = 0
    for storage in data.edge_stores:
        if ("edge", storage._key) not in sampled:
            mapping = _select(storage, _attributes_of(data, storage, "edge"), "e_id", none)
            mapping["edge_index"] = none.view(2, 0)


def _with_features(batch: Any, device: torch.device | None) -> Any:
    data, storages = batch.data, _storages(batch.data)
    for key, rows in (batch.node_features or {}).items():
        kind, name = key if isinstance(key, tuple) else (None, key)
        storages[kind]._mapping[name] = rows
    for key, rows in batch.edge_features[0].items() if batch.edge_features else ():
        kind, name = key if isinstance(key, tuple) else (None, key)
        storages[pyg_edge_type(kind)]._mapping[name] = rows
    return data if device is None else data.to(device)


def _storages(data: Any) -> dict[Any, Any]:
    """Returns the storages by PyG's type. That of a `Data` is None."""
    return {storage._key: storage for storage in data.stores}


def _attributes_of(data: Any, storage: Any, domain: str) -> list[_Attribute]:
    """Lists the attributes that have an entry for each node or, by `domain`, for each edge."""
    belongs = storage.is_node_attr if domain == "node" else storage.is_edge_attr
    return [
        _Attribute(name, values, data.__cat_dim__(name, values, storage))
        for name, values in storage.items()
        if name not in ("num_nodes", "edge_index") and belongs(name)
    ]
