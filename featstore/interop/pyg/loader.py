"""PyG's `NeighborLoader` on our pipeline, so that rows on disk are read ahead."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import NodeLoader

from featstore.device import CPU, DeviceLike
from featstore.feature import Feature
from featstore.interop.pyg.names import our_type, pyg_edge_type
from featstore.interop.pyg.sampler import NeighborSampler
from featstore.interop.pyg.stages import Assemble, SampleHops, with_features
from featstore.pipeline.epochs import Epochs
from featstore.pipeline.fetch import FetchFeature
from featstore.pipeline.loader import DataLoader
from featstore.pipeline.pipe import Pipe
from featstore.sampling.graph import Graph
from featstore.sampling.items import ItemSet
from featstore.store import FeatureKey, FeatureStore

_WITHOUT_EFFECT = {"persistent_workers", "pin_memory", "prefetch_factor", "timeout"}


class NeighborLoader(DataLoader):
    """Takes PyG's arguments and yields its batches. Any attribute of `data` may be a feature.

    Args:
        data: a `Data`, a `HeteroData`, or a pair of our `FeatureStore` and `GraphStore`.
        device: where batches go. Rows are gathered straight to it, through the GPU cache.
        num_workers, lookahead: as for `fs.DataLoader`.
        seed: fixes the order and every sample. By default it is drawn from `generator`.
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
            data, num_neighbors, subgraph_type, replace, disjoint, weight_attr=weight_attr
        )
        graph = self.node_sampler.graph
        self.data, self._domains = data, {}
        if isinstance(data, tuple):
            self.data = _as_data(data[0].store, graph)
            self._domains = {name: key.domain for key, name in _names(data[0].store).items()}
        self.batch_size, self.transform = batch_size, transform
        self._device = None if device is None else torch.device(device)

        outline = _completed(_as_data(FeatureStore(), graph), graph)
        input_nodes = _with_torch_mask(input_nodes)
        inputs = NodeLoader(outline, self.node_sampler, input_nodes, input_id=input_id).input_data
        self._input_type, self.dataset = inputs.input_type, range(len(inputs.node))
        ids = torch.arange(len(inputs.node)) if inputs.input_id is None else inputs.input_id
        items = ItemSet((inputs.node, ids), ("seeds", "input_id"))
        if seed is None:
            seed = int(torch.randint(2**62, (), generator=generator))
        self._epochs = Epochs(items, batch_size, shuffle, drop_last, seed)
        self._options = num_workers, lookahead
        self._build()

    def __iter__(self) -> Iterator[Any]:
        # Scripts add, delete and replace the attributes of `loader.data` between epochs.
        now = _attributes(self.data)
        if now.keys() != self._built.keys() or any(now[k] is not self._built[k] for k in now):
            self._build()
        return super().__iter__()

    def _build(self) -> None:
        sampler, rest = self.node_sampler, _completed(self.data, self.node_sampler.graph)
        store = _take_features(rest, sampler.graph, self._domains)
        if sampler.is_bidirectional and any(key.domain == "edge" for key in store):
            raise NotImplementedError('subgraph_type="bidirectional" cannot fetch edge features')
        seeds = torch.empty(0, dtype=torch.int64)
        inputs = seeds if self._input_type is None else (self._input_type, seeds)
        stages = [
            SampleHops(sampler.hops, self._input_type),
            Assemble(sampler, NodeLoader(rest, sampler, inputs)),
            FetchFeature(store, store.keys(), self._device or CPU),
        ]
        pipe = Pipe(self._epochs, stages).transform(partial(with_features, device=self._device))
        super().__init__(pipe.transform(self.transform) if self.transform else pipe, *self._options)
        self._built = _attributes(self.data)


class _Borrowing(FeatureStore):
    def borrow(self, key: FeatureKey, feature: Any) -> None:
        """Holds a feature, and leaves it its name and its budget."""
        self._replace(key, feature)


def _take_features(data: Any, graph: Graph, domains: Mapping[str, str]) -> FeatureStore:
    """Moves what we gather out of `data`: features, and the wide tensors of nodes."""
    store = _Borrowing()
    for part in data.stores:
        kind = our_type(part._key)
        if kind not in graph.node_counts and kind not in graph.relations:
            continue
        for name, value in list(part.items()):
            if isinstance(value, Feature):
                if kind is None:
                    domain = domains.get(name) or _domain_of(name, value, graph)
                else:
                    domain = "node" if kind in graph.node_counts else "edge"
                store.borrow(FeatureKey(domain, kind, name), value)
            elif _is_wide(value) and part.is_node_attr(name) and not data.__cat_dim__(name, value):
                store["node", kind, name] = value
            else:
                continue
            del part[name]
    return store


def _domain_of(name: str, feature: Feature, graph: Graph) -> str:
    """PyG's rule for a tensor in a `Data`: its length decides, and only in a tie its name."""
    counts = {"node": graph.num_nodes, "edge": graph.num_edges}
    fitting = [domain for domain, count in counts.items() if count == len(feature)]
    if not fitting:
        raise ValueError(f"{name} has {len(feature)} rows, which fits no part of {graph}")
    return fitting[-1 if "edge" in name else 0]


def _with_torch_mask(nodes: Any) -> Any:
    """PyG would read a NumPy mask as the ids 0 and 1."""
    if isinstance(nodes, tuple) and len(nodes) == 2:
        return nodes[0], _with_torch_mask(nodes[1])
    return torch.tensor(nodes) if isinstance(nodes, np.ndarray) and nodes.dtype == bool else nodes


def _is_wide(value: Any) -> bool:
    is_plain = type(value) is Tensor and value.layout == torch.strided and not value.requires_grad
    return is_plain and value.is_cpu and value.is_contiguous() and value.shape[1:].numel() > 1


def _part(data: Any, kind: Any) -> Any:
    return data if kind is None else data[kind]


def _names(store: FeatureStore) -> dict[FeatureKey, str]:
    """The attribute that each feature becomes. In a `Data`, nodes and edges cannot share one."""
    names = {key: key.name for key in store if key.domain in ("node", "edge")}
    untyped = [key for key in names if key.type is None]
    for key in untyped:
        if key.domain == "edge" and key.name in store:
            while names[key] in {names[other] for other in untyped if other != key}:
                names[key] = f"edge_{names[key]}"
    return names


def _as_data(store: FeatureStore, graph: Graph) -> Any:
    data = Data() if None in graph.node_counts else HeteroData()
    for key, name in _names(store).items():
        if not isinstance(store[key], Feature):
            raise TypeError(f"{key.name} is not an fs.Feature; use PyG's NodeLoader for it")
        kind = key.type if key.domain == "node" else pyg_edge_type(key.type)
        _part(data, kind)[name] = store[key]
    return data


def _completed(data: Any, graph: Graph) -> Any:
    """A shallow copy that has what PyG's filter looks for, whatever else is taken out of it."""
    data = copy.copy(data)
    for part in data.stores:  # What PyG took for a node attribute before it knew their number.
        vars(part).pop("_cached_attr", None)
    for kind, count in graph.node_counts.items():
        _part(data, kind).num_nodes = count
    for part in (_part(data, pyg_edge_type(kind)) for kind in graph.relations):
        if "edge_index" not in part:
            part.edge_index = torch.empty(2, 0, dtype=torch.int64)
    return data


def _attributes(data: Any) -> dict[tuple[Any, str], Any]:
    return {(part._key, name): value for part in data.stores for name, value in part.items()}
