"""Seeds, which are nodes or rows of nodes such as pairs, held to the graph's nodes."""

from __future__ import annotations

from typing import Any

import numpy as np

from featstore.dtypes import Ids
from featstore.ids import as_integers, checked_ids
from featstore.sampling.graph import Graph
from featstore.sampling.subgraph import TypedIds, as_tensors
from featstore.sampling.types import Kind, by_type


def checked_nodes(graph: Graph, seeds: Any) -> dict[Kind, Ids]:
    """A copy of the seeds, with an entry for each of the graph's node types."""
    checked: dict[Kind, Ids] = {kind: np.empty(0, np.int64) for kind in graph.node_counts}
    for kind, given in seeds_by_type(seeds).items():
        if given.ndim != 1:
            raise ValueError(
                f"seeds must be a list of nodes or of pairs, but have shape {given.shape}"
            )
        checked[kind] = _checked(graph, kind, given)
    return checked


def compact(graph: Graph, seeds: Any) -> tuple[Any, TypedIds | None]:
    """The distinct nodes in rows of seeds, and the rows as positions among them.

    A plain list of nodes is returned as it is, with None.
    """
    if getattr(seeds, "ndim", None) == 1:
        return seeds, None
    typed = seeds_by_type(seeds)
    if any(rows.ndim != 2 for rows in typed.values()):
        return seeds, None
    compacted = {}
    with graph.scratch.numberings() as numberings:
        for kind, rows in typed.items():
            compacted[kind] = positions = np.empty(rows.shape, np.int64)
            for node_type, part in _parts(graph, kind, rows.shape[1]):
                ids = _checked(graph, node_type, rows[:, part])
                numberings[node_type].extend(ids)
                positions[:, part] = ids.reshape(positions[:, part].shape)
        nodes = {kind: numbering.nodes for kind, numbering in numberings.items()}
    return as_tensors(nodes), as_tensors(compacted)


def seeds_by_type(seeds: Any) -> dict[Kind, Any]:
    if seeds is None:
        raise ValueError('sampling needs items named "seeds"')
    return {kind: as_integers(ids, "seeds") for kind, ids in by_type(seeds).items()}


def count_of(graph: Graph, kind: Kind) -> int:
    if kind not in graph.node_counts:
        known = list(graph.node_counts)
        raise ValueError(f"the seeds' node type is {kind!r}; the graph has {known}")
    return graph.node_counts[kind]


def _checked(graph: Graph, kind: Kind, ids: Any) -> Ids:
    return checked_ids(ids, count_of(graph, kind), kind or "the graph", "nodes").copy()


def _parts(graph: Graph, kind: Kind, width: int) -> list[tuple[Kind, slice]]:
    """The columns of each node type. "a:b:c" names three columns' types, or a pair's relation."""
    if kind is None:
        return [(None, slice(None))]
    names = kind.split(":")
    if len(names) != width or (width == 3 and names[1] not in graph.node_counts):
        names = names[::2]
    if len(names) != width:
        raise ValueError(
            f"the seeds of {kind!r} have {width} columns, which that does not name among the node "
            f"types {list(graph.node_counts)}; pairs need the shape (n, 2), so transpose (2, n)"
        )
    return [(name, slice(i, i + 1)) for i, name in enumerate(names)]
