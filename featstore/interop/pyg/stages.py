"""The stages of `NeighborLoader`. They pass a `MiniBatch` along, and end with PyG's `Data`."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.loader.utils import index_select

from featstore.interop.pyg.names import pyg_edge_type
from featstore.interop.pyg.sampler import NeighborSampler
from featstore.pipeline.stages import Job, Sampling, Stage
from featstore.sampling.hops import Hops, HopSampler
from featstore.sampling.subgraph import SampledSubgraph, as_tensors
from featstore.sampling.types import Kind, by_type


class SampleHops(Sampling):
    """With `with_edges`, the batch has the ids of all its edges as one layer, for the fetch."""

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
            batch.hops = batch.hops._replace(edges=edges.copy)  # So that they are joined once.
            ids = as_tensors({kind: own.ids for kind, own in edges.items()})
            batch.sampled_subgraphs = [SampledSubgraph({}, original_edge_ids=ids)]


class _Column(NamedTuple):
    """An attribute with an entry for each node, or each edge, along `dim`."""

    name: str
    values: Any
    dim: int

    def at(self, ids: Tensor) -> Any:
        is_elsewhere = isinstance(self.values, Tensor) and not self.values.is_cpu
        return index_select(
            self.values, ids.to(self.values.device) if is_elsewhere else ids, self.dim
        )


class Assemble(Stage):
    """Builds the batch as PyG's `NodeLoader.filter_fn` does, but for the features.

    That function would work out again for every batch what each attribute is.
    """

    name = "assemble"

    def __init__(self, sampler: NeighborSampler, data: Any, input_type: Kind) -> None:
        self._sampler, self._data, self._input_type = sampler, data, input_type
        parts, self._columns = _parts(data), {}
        for key in sampler.graph.node_counts:
            self._columns["node", key] = _columns(data, parts[key], parts[key].is_node_attr)
        for key in sampler.edge_types.values():
            self._columns["edge", key] = _columns(data, parts[key], parts[key].is_edge_attr)
        _empty_other_types(data, self._columns)
        values = (column.values for columns in self._columns.values() for column in columns)
        self._tensors = [
            own for own in values if isinstance(own, Tensor) and not own.is_inference()
        ]

    def __call__(self, job: Job) -> None:
        self._assemble(job.batch)

    def finish(self, batch: Any, device: torch.device | None) -> Any:
        """PyG's batch, on the thread that trains. Tensors may have changed since it was built."""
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
        parts = _parts(batch.data)
        for kind, nodes in by_type(batch.input_nodes).items():
            held = _selected(parts[kind], self._columns["node", kind], "n_id", nodes)
            held["num_nodes"] = nodes.size(0)
            if not both_ways:
                held["num_sampled_nodes"] = hops.counts[kind]
            if hops.trees is not None:
                held["batch"] = torch.from_numpy(hops.trees[kind])
            elif kind is None:
                held.pop("batch", None)
        for key, ends, ids, counts in self._edges(hops):
            held = _selected(parts[key], self._columns["edge", key], "e_id", ids)
            given = held["edge_index"]
            held["edge_index"] = ends if given.is_cpu else ends.to(given.device)
            if not both_ways:
                held["num_sampled_edges"] = counts
        held = parts[self._input_type]._mapping
        held["input_id"], held["batch_size"] = batch.input_id, batch.input_id.size(0)

    def _edges(self, hops: Hops) -> Iterator[tuple[Any, Tensor, Tensor | None, list[int]]]:
        """Each of PyG's edge types, with its `edge_index`, its ids and each hop's count."""
        sampler = self._sampler
        if not sampler.is_bidirectional:
            for kind, (ends, ids, counts) in hops.edges().items():
                key = sampler.edge_types[kind]
                yield key, torch.from_numpy(ends), torch.from_numpy(ids), counts
            return
        output = sampler.finish(sampler.output(hops))
        rows, columns, edges = map(by_type, (output.row, output.col, output.edge))
        for key in rows:
            yield key, torch.stack([rows[key], columns[key]]), edges[key], []


def _selected(part: Any, columns: list[_Column], name: str, ids: Tensor | None) -> dict[str, Any]:
    """A store's attributes, cut to `ids`. Typed edges have none once their reverses are added."""
    held: dict[str, Any] = part._mapping
    for column in columns:
        if ids is None:
            del held[column.name]
        else:
            held[column.name] = column.at(ids)
    if ids is not None:
        held.setdefault(name, ids)
    return held


def _empty_other_types(data: Any, sampled: Container[tuple[str, Any]]) -> None:
    """Types that the sampler's graph lacks have nothing in any batch."""
    none = torch.empty(0, dtype=torch.int64)
    for part in data.node_stores:
        if ("node", part._key) not in sampled:
            _selected(part, _columns(data, part, part.is_node_attr), "n_id", none)["num_nodes"] = 0
    for part in data.edge_stores:
        if ("edge", part._key) not in sampled:
            held = _selected(part, _columns(data, part, part.is_edge_attr), "e_id", none)
            held["edge_index"] = none.view(2, 0)


def _with_features(batch: Any, device: torch.device | None) -> Any:
    data, parts = batch.data, _parts(batch.data)
    for key, rows in (batch.node_features or {}).items():
        kind, name = key if isinstance(key, tuple) else (None, key)
        parts[kind]._mapping[name] = rows
    for key, rows in batch.edge_features[0].items() if batch.edge_features else ():
        kind, name = key if isinstance(key, tuple) else (None, key)
        parts[pyg_edge_type(kind)]._mapping[name] = rows
    return data if device is None else data.to(device)


def _parts(data: Any) -> dict[Any, Any]:
    """The stores by PyG's type. A `Data`'s only one has None."""
    return {part._key: part for part in data.stores}


def _columns(data: Any, part: Any, is_column: Any) -> list[_Column]:
    return [
        _Column(name, values, data.__cat_dim__(name, values, part))
        for name, values in part.items()
        if name not in ("num_nodes", "edge_index") and is_column(name)
    ]
