"""Finds the graph, the times and the rows in whatever PyG takes as `data`, with any stores."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric import data as pyg

from featstore.ids import as_integers
from featstore.interop.pyg.data import domain_of, our_type
from featstore.interop.pyg.stores import FeatureStore, GraphStore
from featstore.sampling.graph import Graph
from featstore.sampling.types import Kind, as_given, by_type, endpoints
from featstore.store import FeatureKey


def graph_of(data: Any) -> Graph:
    features, graph = data if isinstance(data, tuple | list) else (None, data)
    if isinstance(graph, GraphStore):
        return graph.graph
    if isinstance(graph, pyg.Data | pyg.HeteroData):
        return Graph.from_pyg(graph)
    if isinstance(graph, pyg.GraphStore):
        return _copied_graph(features, graph)
    if not isinstance(graph, Graph):
        raise TypeError(f"expected PyG's data, a GraphStore or a graph, not {type(graph).__name__}")
    return graph


def _copied_graph(features: Any, store: Any) -> Graph:
    """Reads any `GraphStore` once. Edges get the ids that PyG's own sampler would give them."""
    counts: dict[Any, int] = {}
    for attr in store.get_all_edge_attrs():
        if attr.size is not None:
            counts.update(zip(endpoints(our_type(attr.edge_type)), attr.size, strict=True))
    for attr in features.get_all_tensor_attrs() if features is not None else ():
        is_of_nodes = not isinstance(attr.group_name, tuple) and "edge" not in attr.attr_name
        if is_of_nodes and attr.group_name not in counts:
            counts[attr.group_name] = _count_rows(features, attr)
    sources, starts, ids = (by_type(part) for part in store.csc())
    arrays: dict[Any, list[Any]] = {}
    for key, own in sources.items():
        indptr, indices = as_integers(starts[key], "colptr"), as_integers(own, "row")
        arrays[our_type(key)] = [indptr, indices, ids.get(key)]
        source, target = endpoints(our_type(key))
        # With no size given, the edges tell only how many nodes there are at least.
        counts[source] = max(counts.get(source, 0), int(indices.max(initial=-1)) + 1)
        counts[target] = max(counts.get(target, 0), len(indptr) - 1)
    for kind, parts in arrays.items():
        parts[0] = np.pad(parts[0], (0, counts[endpoints(kind)[1]] + 1 - len(parts[0])), "edge")
    return Graph.from_csc(arrays, num_nodes=counts)


def time_values(data: Any, graph: Graph, name: str) -> tuple[str, Any]:
    """Whether the times are the "node"s' or the "edge"s', and them, unless the graph has them."""
    found: dict[str, dict[Kind, Any]] = {}
    holder = data[0] if isinstance(data, tuple | list) else data
    if isinstance(holder, FeatureStore):
        for key in holder.store:
            if key.name == name and key.domain in ("node", "edge"):
                found.setdefault(key.domain, {})[key.type] = holder.store.read(*key)
    else:
        for kind, values in _attributes(holder, name):
            if kind is None:
                domain = domain_of(name, values, graph.total_num_nodes, graph.total_num_edges)
            else:
                domain = "edge" if isinstance(kind, tuple) else "node"
            found.setdefault(domain, {})[our_type(kind)] = values
    held = {"node": graph.node_attributes, "edge": graph.edge_attributes}
    domains = list(found) or [domain for domain, own in held.items() if name in own]
    if len(domains) != 1:
        whose = "both the nodes' and the edges'" if domains else "neither the nodes' nor the edges'"
        raise ValueError(f"time_attr is {name!r}, which is {whose}")
    return domains[0], as_given(found[domains[0]]) if found else None


def _attributes(holder: Any, name: str) -> list[tuple[Any, Any]]:
    """The values called `name`, each with PyG's type."""
    if isinstance(holder, pyg.Data | pyg.HeteroData):
        storages = {own._key: own for own in (*holder.node_stores, *holder.edge_stores)}
        return [(key, own[name]) for key, own in storages.items() if name in own]
    attrs = holder.get_all_tensor_attrs() if isinstance(holder, pyg.FeatureStore) else ()
    named = [_at(attr, None) for attr in attrs if attr.attr_name == name]
    return [(attr.group_name, holder.get_tensor(attr)) for attr in named]


class StoreReader:
    """Reads a batch's rows from another `FeatureStore` than ours, with one request."""

    def __init__(self, store: Any, graph: Graph) -> None:
        self._store = store
        self._attrs: dict[FeatureKey, Any] = {}
        for attr in store.get_all_tensor_attrs():
            kind, name = our_type(attr.group_name), attr.attr_name
            if kind is None:
                counts = graph.total_num_nodes, graph.total_num_edges
                domain = domain_of(name, range(_count_rows(store, attr) or counts[0]), *counts)
                self._attrs[FeatureKey(domain, None, name)] = attr
            elif kind in graph.node_counts:
                self._attrs[FeatureKey("node", kind, name)] = attr
            elif (edges := graph.relations.get(kind)) and (
                _count_rows(store, attr) == len(edges.indices)
            ):
                self._attrs[FeatureKey("edge", kind, name)] = attr

    def read(self, ids: dict[tuple[str, Kind], Tensor]) -> dict[FeatureKey, Any]:
        """`ids` has the batch's ids by domain and type."""
        wanted = {k: _at(attr, ids[k[:2]]) for k, attr in self._attrs.items() if k[:2] in ids}
        return dict(zip(wanted, self._store.multi_get_tensor(list(wanted.values())), strict=True))


def _count_rows(store: Any, attr: Any) -> int:
    """Zero if the store does not tell."""
    size = store.get_tensor_size(_at(attr, None))
    return int(size[0]) if size else 0


def _at(attr: Any, index: Tensor | None) -> Any:
    attr = copy.copy(attr)  # A store may hand out the very objects that it keeps.
    attr.index = index
    return attr
