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
from featstore.sampling.weights import check_entry_per_id
from featstore.store import FeatureKey

_OF_NODES = "x", "y", "pos"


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
    attrs = features.get_all_tensor_attrs() if features is not None else []
    for attr in attrs:
        if isinstance(kind := _group(attr), str) and kind not in counts:
            counts[kind] = _count_rows(features, attr) or 0
    is_sized = None in counts
    sources, starts, ids = (by_type(part) for part in store.csc())
    arrays: dict[Any, list[Any]] = {}
    for key, own in sources.items():
        indptr, indices = as_integers(starts[key], "colptr"), as_integers(own, "row")
        arrays[our_type(key)] = [indptr, indices, ids.get(key)]
        source, target = endpoints(our_type(key))
        # With no size given, the edges tell only how many nodes there are at least.
        counts[source] = max(counts.get(source, 0), int(indices.max(initial=-1)) + 1)
        counts[target] = max(counts.get(target, 0), len(indptr) - 1)
    if None in arrays and not is_sized:
        counts[None] = _count_untyped_nodes(features, attrs, counts[None], len(arrays[None][1]))
    for kind, parts in arrays.items():
        parts[0] = np.pad(parts[0], (0, counts[endpoints(kind)[1]] + 1 - len(parts[0])), "edge")
    return Graph.from_csc(arrays, num_nodes=counts)


def _count_untyped_nodes(store: Any, attrs: list[Any], at_least: int, edges: int) -> int:
    """The attributes of nodes and of edges are in one group here, and only the former count."""
    own = [attr for attr in attrs if _group(attr) is None and "edge" not in attr.attr_name]
    rows = {attr.attr_name: _count_rows(store, attr) or 0 for attr in own}
    if of_nodes := [n for name, n in rows.items() if n and (n != edges or name in _OF_NODES)]:
        return max(at_least, of_nodes[0])
    if edges > at_least and (unclear := [name for name, n in rows.items() if n]):
        raise ValueError(
            f"{unclear[0]} has a row for each of the {edges} edges, or for as many nodes; give "
            "put_edge_index a size"
        )
    return at_least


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
    return [(_group(attr), holder.get_tensor(attr)) for attr in named]


class StoreReader:
    """Reads a batch's rows from another `FeatureStore` than ours, with one request."""

    def __init__(self, store: Any, graph: Graph) -> None:
        self._store = store
        self._attrs: dict[FeatureKey, Any] = {}
        for attr in store.get_all_tensor_attrs():
            kind, name = our_type(_group(attr)), attr.attr_name
            if (kind is None) != (None in graph.node_counts):
                raise ValueError(
                    f"{name} has the group_name {_group(attr)!r}, but the graph's node types are "
                    f"{list(graph.node_counts)}"
                )
            if kind is None:
                self._attrs[FeatureKey(_untyped_domain(store, attr, graph), None, name)] = attr
            elif kind in graph.node_counts:
                self._attrs[FeatureKey("node", kind, name)] = attr
            elif edges := graph.relations.get(kind):
                if (rows := _count_rows(store, attr)) not in (None, len(edges.indices)):
                    ids = (
                        np.arange(len(edges.indices)) if edges.edge_ids is None else edges.edge_ids
                    )
                    check_entry_per_id(ids, rows or 0, f"{name} of {kind}")
                self._attrs[FeatureKey("edge", kind, name)] = attr

    def read(self, ids: dict[tuple[str, Kind], Tensor]) -> dict[FeatureKey, Any]:
        """`ids` has the batch's ids by domain and type."""
        wanted = {k: _at(attr, ids[k[:2]]) for k, attr in self._attrs.items() if k[:2] in ids}
        return dict(zip(wanted, self._store.multi_get_tensor(list(wanted.values())), strict=True))


def _untyped_domain(store: Any, attr: Any, graph: Graph) -> str:
    name, rows = attr.attr_name, _count_rows(store, attr)
    if rows is None:
        if name in _OF_NODES or "edge" in name:
            return "node" if name in _OF_NODES else "edge"
        rows = len(store.get_tensor(_at(attr, None)))
    return domain_of(name, range(rows), graph.total_num_nodes, graph.total_num_edges)


def _group(attr: Any) -> Any:
    """PyG's type, or None. A `Data` leaves it unset."""
    return attr.group_name if isinstance(attr.group_name, str | tuple) else None


def _count_rows(store: Any, attr: Any) -> int | None:
    """None if the store does not tell."""
    size = store.get_tensor_size(_at(attr, None))
    return int(size[0]) if size else None


def _at(attr: Any, index: Tensor | None) -> Any:
    attr = copy.copy(attr)  # A store may hand out the very objects that it keeps.
    attr.group_name, attr.index = _group(attr), index
    return attr
