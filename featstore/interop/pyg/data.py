"""Moves features between a store and PyG's `Data` or `HeteroData`."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from featstore.feature import Feature
from featstore.interop.pyg.names import our_type, part_of, pyg_edge_type
from featstore.sampling.foreign import count_by_features, count_pyg_nodes
from featstore.sampling.graph import Graph
from featstore.store import FeatureKey, FeatureStore


class _Borrowing(FeatureStore):
    def borrow(self, key: FeatureKey, feature: Any) -> None:
        """Holds a feature, and leaves it its name and its budget."""
        self._replace(key, feature)


def take_features(data: Any, graph: Graph, domains: Mapping[str, str]) -> FeatureStore:
    """Moves what we gather out of `data`: features, and the wide tensors of nodes."""
    store = _Borrowing()
    for part in data.stores:
        kind = our_type(part._key)
        if kind not in graph.node_counts and kind not in graph.relations:
            continue
        for name, value in list(part.items()):
            if isinstance(value, Feature):
                if kind is None:
                    counts = part.num_nodes, graph.total_num_edges
                    domain = domains.get(name) or domain_of(name, value, *counts)
                else:
                    domain = "node" if kind in graph.node_counts else "edge"
                store.borrow(FeatureKey(domain, kind, name), value)
            elif _is_wide(value) and part.is_node_attr(name) and not data.__cat_dim__(name, value):
                store["node", kind, name] = value
            else:
                continue
            del part[name]
    return store


def domain_of(name: str, feature: Feature, nodes: int, edges: int) -> str:
    """PyG's rule for a tensor in a `Data`: its length decides, and only in a tie its name."""
    counts = {"node": nodes, "edge": edges}
    fitting = [domain for domain, count in counts.items() if count == len(feature)]
    if not fitting:
        raise ValueError(f"{name} has {len(feature)} rows, for {nodes} nodes and {edges} edges")
    return fitting[-1 if "edge" in name else 0]


def set_node_counts(data: Any) -> None:
    """Tells PyG the numbers that only features know, so that it finds the nodes' tensors too."""
    for part in data.node_stores:
        if (count := count_by_features(part)) is not None:
            part.num_nodes = count
            vars(part).pop("_cached_attr", None)  # What PyG made of the attributes by its guess.


def _is_wide(value: Any) -> bool:
    is_plain = type(value) is Tensor and value.layout == torch.strided and not value.requires_grad
    return is_plain and value.is_cpu and value.is_contiguous() and value.shape[1:].numel() > 1


def attribute_names(store: FeatureStore) -> dict[FeatureKey, str]:
    """The attribute that each feature becomes. In a `Data`, nodes and edges cannot share one."""
    names = {key: key.name for key in store if key.domain in ("node", "edge")}
    untyped = [key for key in names if key.type is None]
    for key in untyped:
        if key.domain == "edge" and key.name in store:
            while names[key] in {names[other] for other in untyped if other != key}:
                names[key] = f"edge_{names[key]}"
    return names


def as_data(store: FeatureStore, graph: Graph) -> Any:
    data = Data() if None in graph.node_counts else HeteroData()
    for key, name in attribute_names(store).items():
        if not isinstance(store[key], Feature):
            raise TypeError(f"{key.name} is not an fs.Feature; use PyG's NodeLoader for it")
        kind = key.type if key.domain == "node" else pyg_edge_type(key.type)
        part_of(data, kind)[name] = store[key]
    return data


def completed(data: Any, graph: Graph) -> Any:
    """A shallow copy that has what PyG's filter looks for, whatever else is taken out of it."""
    data = copy.copy(data)
    for part in data.stores:  # What PyG took for a node attribute before it knew their number.
        vars(part).pop("_cached_attr", None)
    for kind, count in graph.node_counts.items():
        # A graph that was built from the edges alone lacks the last nodes if they have none.
        part = data._store if kind is None else data[kind]
        part.num_nodes = count_pyg_nodes(part) if "x" in part or "num_nodes" in part else count
    for part in (part_of(data, pyg_edge_type(kind)) for kind in graph.relations):
        if "edge_index" not in part:
            part.edge_index = torch.empty(2, 0, dtype=torch.int64)
    return data


def attributes(data: Any) -> dict[tuple[Any, str], Any]:
    return {(part._key, name): value for part in data.stores for name, value in part.items()}
