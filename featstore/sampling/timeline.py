"""A graph's edges in order of time, which is the form that temporal samplers draw from."""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from featstore.dtypes import Ids
from featstore.ids import as_integers, flat_ids, index_dtype
from featstore.sampling.adjacency import Adjacency
from featstore.sampling.attributes import Attributes
from featstore.sampling.sorting import copied, taken
from featstore.sampling.topology import Topology
from featstore.sampling.types import Kind, endpoints
from featstore.sampling.weights import Weighted, weigh
from featstore_kernels.csc import first_fall
from featstore_kernels.sample.temporal import sort_short_columns

LATEST = 2**63 - 1
_SHORT_COLUMN = 64  # Up to here, sorting by insertion is quicker than a call of NumPy's sort.


class Timeline(NamedTuple):
    """A relation whose columns are sorted by time. Edges of equal times keep their order."""

    weighted: Weighted
    times: Ids
    """For each edge, its own time or its source's, whichever is later."""


Timelines = dict[Kind, Timeline]
# Scripts build a new loader for every evaluation, which must not sort the graph again.
_built: WeakKeyDictionary[Topology, dict[Any, tuple[object, Timelines]]] = WeakKeyDictionary()


def timelines(
    graph: Topology, node_time: str | None, edge_time: str | None, prob_name: str | None
) -> Timelines:
    """The relations that have times, by the names of the graph's attributes."""
    nodes, edges = graph.node_attributes, graph.edge_attributes
    used = (nodes, node_time), (edges, edge_time), (edges, prob_name)
    for attributes, name in used:
        attributes.recheck(name)
    versions = [None if name is None else attributes.version(name) for attributes, name in used]
    built, names = _built.setdefault(graph, {}), (node_time, edge_time, prob_name)
    if names in built and built[names][0] == versions:
        return built[names][1]
    node_times, edge_times = times_by_type(nodes, node_time), times_by_type(edges, edge_time)
    weights = {} if prob_name is None else edges.typed(prob_name)
    found = {}
    for kind, relation in graph.relations.items():
        of_sources, of_edges = node_times.get(endpoints(kind)[0]), edge_times.get(kind)
        if of_sources is not None:
            times = taken(of_sources, relation.indices)
            if of_edges is not None:
                np.maximum(times, of_edges, out=times)
        elif of_edges is not None:
            times = copied(of_edges, np.int64)
        else:
            continue
        found[kind] = _sorted(relation, times, weights.get(kind), str(prob_name))
    built[names] = versions, found
    return found


def times_by_type(attributes: Attributes, name: str | None) -> dict[Kind, Ids]:
    if name is None:
        return {}
    if unclear := attributes.stored(name).unclear:
        raise ValueError(
            f"it is unclear whether {sorted(map(str, unclear))} have times in {name!r}, as their "
            "one value may be the filler of an attribute that left them out. Give the times as a "
            "dict by type"
        )
    return {kind: as_times(values, name) for kind, values in attributes.typed(name).items()}


def as_times(values: Any, name: str) -> Ids:
    """Flat int64 times. Floats are refused, as they cannot tell one nanosecond from the next."""
    times = as_integers(values, name)
    if times.shape[1:] not in ((), (1,)) or not times.ndim:
        raise ValueError(f"{name} must be a list of times, but has shape {times.shape}")
    if times.dtype == np.uint64 and int(times.max(initial=0)) > LATEST:
        raise ValueError(f"{name} has the time {times.max()}, which does not fit int64")
    return flat_ids(times)


def _sorted(edges: Adjacency, times: Ids, weights: Any, weights_name: str) -> Timeline:
    """Sorts `times` in place. Edges that are in order already are not copied."""
    order: Any = np.arange(len(times), dtype=index_dtype(len(times)))
    indptr = edges.indptr
    sort_short_columns(indptr, _SHORT_COLUMN, times, order)
    for column in np.flatnonzero(np.diff(indptr) > _SHORT_COLUMN):
        part = slice(indptr[column], indptr[column + 1])
        moves = times[part].argsort(kind="stable")
        times[part], order[part] = times[part][moves], order[part][moves]
    if first_fall(order) >= 0:
        ids = order if edges.edge_ids is None else taken(edges.edge_ids, order)
        edges = Adjacency(indptr, taken(edges.indices, order), ids)
    if weights is None:
        return Timeline(Weighted(edges), times)
    weights = weights[order]
    is_kept = (weights != 0).reshape(-1).numpy()
    return Timeline(weigh(edges, weights, True, weights_name), times[is_kept])
