"""The stages of our PyG loaders. They pass a `MiniBatch` along, and the last makes PyG's `Data`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.loader.utils import index_select

from featstore.interop.pyg.data import our_type, pyg_type, storage_of
from featstore.interop.pyg.sampler import NeighborSampler
from featstore.interop.pyg.sources import StoreReader
from featstore.pipeline.stages import Job, Sampling, Stage
from featstore.sampling.subgraph import SampledSubgraph, as_tensors
from featstore.sampling.types import Kind, as_given, by_type
from featstore.store import FeatureKey

_NO_IDS = torch.empty(0, dtype=torch.int64)


@dataclass(eq=False)
class Sample(Sampling):
    """Sets `batch.output` to a function that gives PyG's sampler output.

    Reading ahead seldom needs the edges, and then never calls it.
    """

    sampler: NeighborSampler
    inputs: Any
    """PyG's input for all the seeds. A batch's `indexes` are positions in it."""
    neg_sampling: Any
    with_edges: bool
    """Whether to list the edges' ids as one layer, for the fetch stage."""

    name = "sample_neighbor"

    def __post_init__(self) -> None:
        self.graph = self.sampler.graph

    def __call__(self, job: Job) -> None:
        batch = job.batch
        seeds, hops = self.sampler._sample(self.inputs[batch.indexes], self.neg_sampling, job.key)
        batch.output = partial(self.sampler._output, seeds, hops)
        batch.input_nodes = as_tensors(hops.nodes)
        if self.with_edges:
            _set_output(batch, batch.output())


def transform_output(function: Callable[[Any], Any], batch: Any) -> Any:
    """Applies PyG's `transform_sampler_output`."""
    if (output := function(batch.output())) is None:
        raise TypeError(f"transform_sampler_output {function!r} returned None")
    _set_output(batch, output)
    return batch


def _set_output(batch: Any, output: Any) -> None:
    batch.output, batch.input_nodes = lambda: output, output.node
    ids = {our_type(key): own for key, own in by_type(output.edge).items()}
    listed = as_given({kind: _NO_IDS if own is None else own for kind, own in ids.items()})
    batch.sampled_subgraphs = [SampledSubgraph({}, original_edge_ids=listed)]


class _Attribute(NamedTuple):
    """An attribute with an entry for each node, or each edge, along `dim`."""

    name: str
    values: Any
    dim: int

    def at(self, ids: Tensor) -> Any:
        if isinstance(self.values, Tensor) and not self.values.is_cpu:
            ids = ids.to(self.values.device)
        return index_select(self.values, ids, self.dim)


@dataclass(eq=False)
class Assemble(Stage):
    """Builds the batch as PyG's `filter_fn` does, which would ask each time what every value is."""

    sampler: NeighborSampler
    data: Any
    """What is left of the loader's data without the features that the fetch stage reads."""
    names: Mapping[FeatureKey, list[str]]
    """The attributes that each of those features becomes."""
    reader: StoreReader | None
    describe_seeds: Callable[[Any, tuple[Any, ...]], None]
    """Adds the sampler output's `metadata` to a batch."""
    device: torch.device | None

    name = "assemble"

    def __post_init__(self) -> None:
        data, storages = self.data, _storages(self.data)
        sampled = [("node", key) for key in self.sampler.graph.node_counts]
        sampled += [("edge", key) for key in self.sampler.edge_types.values()]
        self._attributes = {(d, key): _attributes_of(data, storages[key], d) for d, key in sampled}
        _empty_other_types(data, sampled)
        values = (attribute.values for some in self._attributes.values() for attribute in some)
        self._tensors = [
            own for own in values if isinstance(own, Tensor) and not own.is_inference()
        ]

    def __call__(self, job: Job) -> None:
        job.batch.sample = job.batch.output()
        self._assemble(job.batch)

    def finish(self, batch: Any) -> Any:
        """Returns PyG's batch, on the training thread. It is rebuilt if a tensor has changed."""
        # Some optimizers do not count their writes, and gradients follow this thread's mode.
        is_trained = any(tensor.requires_grad for tensor in self._tensors)
        if is_trained or batch.versions != [tensor._version for tensor in self._tensors]:
            self._assemble(batch)
        data, storages = batch.data, _storages(batch.data)
        for key, names in self.names.items():
            if key[:2] in batch.ids:
                fetched = batch.node_features if key.domain == "node" else batch.edge_features[0]
                rows = fetched[key.name if key.type is None else key[1:]]
                storages[pyg_type(key)]._mapping.update(dict.fromkeys(names, rows))
        # Another library's store may be safe only on this thread, and cannot tell us of changes.
        for key, rows in self.reader.read(batch.ids).items() if self.reader else ():
            storage_of(data, pyg_type(key))[key.name] = rows
        self.describe_seeds(data, batch.sample.metadata)
        return data if self.device is None else data.to(self.device)

    def _assemble(self, batch: Any) -> None:
        sample = batch.sample
        batch.versions = [tensor._version for tensor in self._tensors]
        batch.data = copy.copy(self.data)
        storages = _storages(batch.data)
        ids: dict[tuple[str, Kind], Tensor] = {}
        for (domain, key), attributes in self._attributes.items():
            if domain == "node":
                own = _of_type(sample.node, key, _NO_IDS)
                mapping = _select(storages[key], attributes, "n_id", own)
                mapping["num_nodes"] = own.size(0)
                optional = {"num_sampled_nodes": sample.num_sampled_nodes, "batch": sample.batch}
                if key is None:
                    mapping.pop("batch", None)
            else:
                own = _of_type(sample.edge, key, _NO_IDS)
                mapping = _select(storages[key], attributes, "e_id", own)
                ends = _stacked(*(_of_type(end, key, _NO_IDS) for end in (sample.row, sample.col)))
                given = mapping["edge_index"]
                mapping["edge_index"] = ends if given.is_cpu else ends.to(given.device)
                optional = {"num_sampled_edges": sample.num_sampled_edges}
            for name, typed in optional.items():
                if (value := _of_type(typed, key, None)) is not None:
                    mapping[name] = value
            if own is not None:
                ids[domain, our_type(key)] = own
        batch.ids = ids


def _of_type(values: Any, key: Any, default: Any) -> Any:
    return values if key is None or values is None else values.get(key, default)


def _stacked(row: Tensor, col: Tensor) -> Tensor:
    """`edge_index`. The sampler's `row` and `col` are the halves of one, so it needs no copy."""
    whole = row._base
    if whole is None or whole is not col._base or whole.shape != (2, row.size(0)):
        return torch.stack([row, col])
    is_whole = row.is_set_to(whole[0]) and col.is_set_to(whole[1])
    return whole if is_whole else torch.stack([row, col])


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
