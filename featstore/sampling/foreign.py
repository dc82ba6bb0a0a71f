"""Reads the graphs of DGL, GraphBolt and PyG, by their attributes and without importing them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from featstore.ids import as_integers, first_outside
from featstore.sampling.adjacency import Adjacency, two_rows, vector
from featstore.sampling.attributes import Attribute
from featstore.sampling.sorting import sort_by_column
from featstore.sampling.types import Kind, endpoints, etype_tuple_to_str
from featstore_kernels.csc import first_fall
from featstore_kernels.intrinsics import Integers

_UNTYPED_EDGES = "type_per_edge must give every edge a type from edge_type_to_id"


class Parts(NamedTuple):
    """The arguments of `Graph`."""

    relations: dict[Kind, Adjacency]
    node_counts: dict[Kind, int]
    attributes: dict[str, Attribute] | None = None
    memory: None = None
    node_attributes: dict[str, Attribute] | None = None
    fused_positions: dict[Kind, Integers] | None = None


def read_dgl(graph: Any, typed: bool) -> Parts:
    if not typed and not graph.is_homogeneous:
        raise ValueError("the graph has several types: convert it with dgl.to_homogeneous first")
    counts = {kind if typed else None: graph.num_nodes(kind) for kind in graph.ntypes}
    edges = {
        etype_tuple_to_str(kind) if typed else None: (
            graph.edges(etype=kind, order="eid"),
            graph.edges[kind].data,
        )
        for kind in graph.canonical_etypes
    }
    node_data = {kind if typed else None: graph.nodes[kind].data for kind in graph.ntypes}
    return _from_edge_lists(edges, counts, node_data)


def read_pyg(data: Any) -> Parts:
    typed = hasattr(data, "node_types")
    edges = {}
    for store in data.edge_stores:
        kind = etype_tuple_to_str(store._key) if typed else None
        if "edge_index" not in (held := store.to_dict()):
            raise ValueError(f"{kind or 'the data'} has no edge_index; adj_t is not supported")
        ends = as_integers(plain_tensor(held["edge_index"]), "edge_index")
        edges[kind] = two_rows(ends, f"the edge_index of {kind or 'the data'}"), held
    counts = {store._key if typed else None: count_pyg_nodes(store) for store in data.node_stores}
    node_data = {store._key if typed else None: store.to_dict() for store in data.node_stores}
    return _from_edge_lists(edges, counts, node_data)


def count_pyg_nodes(store: Any) -> int:
    if (count := count_by_features(store)) is None and (count := store.num_nodes) is None:
        raise ValueError(f"set num_nodes for {store._key or 'the data'}")
    return int(count)


def count_by_features(store: Any) -> int | None:
    """The number of nodes, where only a feature tells it. PyG would guess from the edges."""
    held = store._mapping
    if "num_nodes" in held:
        return None
    if "x" in held:
        return len(held["x"]) if hasattr(held["x"], "read") else None
    edges = held["edge_index"].shape[-1] if "edge_index" in held else None
    for key, value in held.items():
        is_candidate = hasattr(value, "read") and "edge" not in key
        # A feature with a row for each edge belongs to the nodes only if its name says so.
        if is_candidate and (len(value) != edges or key in ("feat", "pos") or "node" in key):
            return len(value)
    return None


def read_fused(
    csc_indptr: Any,
    indices: Any,
    ids: Any,
    node_type_offset: Any,
    type_per_edge: Any,
    node_type_to_id: Mapping[str, int] | None,
    edge_type_to_id: Mapping[str, int] | None,
) -> Parts:
    """GraphBolt's form: one set of columns, with the node types one after another."""
    total = len(csc_indptr) - 1
    whole = Adjacency.from_csc(csc_indptr, indices, ids, total, total)
    typing = node_type_offset, type_per_edge, node_type_to_id, edge_type_to_id
    if all(part is None for part in typing):
        return Parts({None: whole}, {None: total})
    if node_type_to_id is None or edge_type_to_id is None or any(p is None for p in typing):
        raise ValueError(
            "a typed graph needs node_type_offset, type_per_edge, node_type_to_id and "
            "edge_type_to_id"
        )
    offsets = vector(node_type_offset, "node_type_offset").tolist()
    edge_types = np.asarray(vector(type_per_edge, "type_per_edge"))
    ranges: dict[Kind, range] = {k: range(*offsets[i : i + 2]) for k, i in _by_id(node_type_to_id)}
    relations: dict[Kind, Adjacency] = {}
    given: dict[Kind, Integers] = {}
    # Sorting with each edge's type as its column groups the edges by relation.
    types = max(edge_type_to_id.values(), default=-1) + 1
    if len(edge_types) != len(whole.indices) or first_outside(edge_types, types) >= 0:
        raise ValueError(_UNTYPED_EDGES)
    starts, rows, places = sort_by_column(whole.indices, edge_types, total, types, False)
    for kind, number in _by_id(edge_type_to_id):
        sources, targets = (ranges[end] for end in endpoints(kind))
        own = slice(*starts[number : number + 2])
        given[kind] = positions = places[own]
        indptr = positions.searchsorted(whole.indptr[targets.start : targets.stop + 1])
        ids = positions if whole.edge_ids is None else whole.edge_ids.take(positions)
        relations[kind] = Adjacency.from_csc(
            indptr, rows[own] - sources.start, ids, len(sources), len(targets)
        )
    if sum(len(own.indices) for own in relations.values()) != len(whole.indices):
        raise ValueError(_UNTYPED_EDGES)
    counts = {kind: len(nodes) for kind, nodes in ranges.items()}
    falls = np.flatnonzero(edge_types[1:] < edge_types[:-1]) + 1
    is_by_relation = (whole.indptr[whole.indptr.searchsorted(falls)] == falls).all()
    return Parts(relations, counts, fused_positions=None if is_by_relation else given)


def _by_id(numbers: Mapping[str, int]) -> list[tuple[str, int]]:
    return sorted(numbers.items(), key=lambda item: item[1])


def _from_edge_lists(
    edges: Mapping[Kind, tuple[Any, Any]], counts: dict[Kind, int], node_data: Mapping[Kind, Any]
) -> Parts:
    relations = {}
    attributes: dict[str, Attribute] = {}
    for kind, ((src, dst), data) in edges.items():
        source, target = endpoints(kind)
        if missing := {source, target} - counts.keys():
            raise ValueError(f"{kind} names the node type {missing.pop()!r}, which has no nodes")
        own = Adjacency.from_edges(src, dst, counts[source], counts[target], False)
        in_order = own.edge_ids is not None and first_fall(own.edge_ids) < 0
        relations[kind] = Adjacency(own.indptr, own.indices, None) if in_order else own
        _collect(attributes, kind, data, len(src))
    node_attributes: dict[str, Attribute] = {}
    for kind, data in node_data.items():
        _collect(node_attributes, kind, data, counts[kind])
    return Parts(relations, counts, attributes, node_attributes=node_attributes)


def _collect(attributes: dict[str, Attribute], kind: Kind, data: Any, count: int) -> None:
    """Takes the data that is one number for each node or edge. Wider rows are features."""
    for name, values in data.items():
        if tuple(getattr(values, "shape", ())) in ((count,), (count, 1)):
            attributes.setdefault(name, Attribute({})).values[kind] = values


def plain_tensor(edges: torch.Tensor) -> torch.Tensor:
    """Unwraps a subclass, such as PyG's `EdgeIndex`."""
    return edges if type(edges) is torch.Tensor else edges.as_subclass(torch.Tensor)
