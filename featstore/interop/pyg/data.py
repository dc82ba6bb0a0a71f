"""Translates between a store's features and the attributes of PyG's `Data` or `HeteroData`.

PyG keeps the attributes of each node type and edge type in an object that it calls a storage.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from featstore.feature import Feature
from featstore.sampling.foreign import count_by_features, count_pyg_nodes
from featstore.sampling.graph import Graph
from featstore.sampling.types import Kind, etype_str_to_tuple, etype_tuple_to_str
from featstore.store import FeatureKey, FeatureLike, FeatureStore


def our_type(kind: Any) -> Kind:
    """Returns a type as we write it: PyG's edge types are tuples, and ours "src:rel:dst"."""
    return etype_tuple_to_str(kind) if isinstance(kind, tuple) else kind


def pyg_edge_type(kind: Kind) -> Any:
    return None if kind is None else etype_str_to_tuple(kind)


def pyg_type(key: FeatureKey) -> Any:
    return key.type if key.domain == "node" else pyg_edge_type(key.type)


def storage_of(data: Any, kind: Any) -> Any:
    """Returns what holds the attributes of one of PyG's types. A `Data` holds its own."""
    return data if kind is None else data[kind]


class _BorrowingStore(FeatureStore):
    def borrow(self, key: FeatureKey, feature: Any) -> None:
        """Adds a feature without changing its name or its budget."""
        self._replace(key, feature)


def take_features(
    data: Any, graph: Graph, domains: Mapping[str, str]
) -> tuple[FeatureStore, dict[FeatureKey, list[str]]]:
    """Moves features, and nodes' tensors of several values a row, out of `data` into a store.

    It also returns each one's names, so that a feature that has several is read only once.
    """
    store = _BorrowingStore()
    names: dict[FeatureKey, list[str]] = {}
    for storage in data.stores:
        kind = our_type(storage._key)
        keys: dict[object, FeatureKey] = {}
        if kind not in graph.node_counts and kind not in graph.relations:
            continue
        for name, value in list(storage.items()):
            if isinstance(value, Feature) or (name in domains and isinstance(value, FeatureLike)):
                if kind is None:
                    counts = storage.num_nodes, graph.total_num_edges
                    domain = domains.get(name) or domain_of(name, value, *counts)
                else:
                    domain = "node" if kind in graph.node_counts else "edge"
                key = keys.setdefault((domain, id(value)), FeatureKey(domain, kind, name))
                store.borrow(key, value)
            elif (
                _is_wide(value) and storage.is_node_attr(name) and not data.__cat_dim__(name, value)
            ):
                store[key := FeatureKey("node", kind, name)] = value
            else:
                continue
            names.setdefault(key, []).append(name)
            del storage[name]
    return store, names


def domain_of(name: str, feature: Any, nodes: int, edges: int) -> str:
    """Returns "node" or "edge" by PyG's rule: the length decides, and in a tie the name."""
    counts = {"node": nodes, "edge": edges}
    fitting = [domain for domain, count in counts.items() if count == len(feature)]
    if not fitting:
        raise ValueError(f"{name} has {len(feature)} rows, for {nodes} nodes and {edges} edges")
    return fitting[-1 if "edge" in name else 0]


def set_node_counts(data: Any) -> None:
    """Tells PyG the node counts that only features know, so that it finds node attributes."""
    for storage in data.node_stores:
        if (count := count_by_features(storage)) is not None:
            storage.num_nodes = count
            vars(storage).pop("_cached_attr", None)  # It was made with a guessed count.


def _is_wide(value: Any) -> bool:
    is_plain = type(value) is Tensor and value.layout == torch.strided and not value.requires_grad
    return is_plain and value.is_cpu and value.is_contiguous() and value.shape[1:].numel() > 1


def attribute_names(store: Mapping[FeatureKey, Any]) -> dict[FeatureKey, str]:
    """Names the attribute that each feature becomes. In a `Data`, no two may share a name."""
    names = {key: key.name for key in store if key.domain in ("node", "edge")}
    untyped = [key for key in names if key.type is None]
    for key in untyped:
        if key.domain == "edge" and ("node", None, key.name) in store:
            while names[key] in {names[other] for other in untyped if other != key}:
                names[key] = f"edge_{names[key]}"
    return names


def as_data(store: Mapping[FeatureKey, Any], graph: Graph) -> Any:
    data = Data() if None in graph.node_counts else HeteroData()
    for key, name in attribute_names(store).items():
        storage_of(data, pyg_type(key))[name] = store[key]
    for kind, count in graph.node_counts.items():
        storage_of(data, kind).num_nodes = count
    return data


def with_graph_structure(data: Any, graph: Graph) -> Any:
    """Returns a shallow copy with `num_nodes` and an `edge_index` for each of the graph's types.

    PyG needs those to tell the attributes of nodes from those of edges.
    """
    data = copy.copy(data)
    for storage in data.stores:  # PyG may have guessed which attributes are the nodes'.
        vars(storage).pop("_cached_attr", None)
    for kind, count in graph.node_counts.items():
        # A graph that was built from the edges alone lacks the last nodes if they have none.
        storage = data._store if kind is None else data[kind]
        is_counted = "x" in storage or "num_nodes" in storage
        storage.num_nodes = count_pyg_nodes(storage) if is_counted else count
    for storage in (storage_of(data, pyg_edge_type(kind)) for kind in graph.relations):
        if "edge_index" not in storage:
            storage.edge_index = torch.empty(2, 0, dtype=torch.int64)
    return data
