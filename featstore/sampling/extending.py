"""Carries a graph's weights and attributes over to the graph that extends it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featstore.sampling.attributes import Attribute, Attributes, NodeAttributes
from featstore.sampling.fused import FusedLayout
from featstore.sampling.sorting import merged_columns
from featstore.sampling.topology import Topology
from featstore.sampling.types import Kind
from featstore_kernels.intrinsics import Integers


def extended_attributes(
    old: Topology,
    added: Topology,
    node_rows: Mapping[str, Any] | None,
    edge_rows: Mapping[str, Any] | None,
) -> tuple[dict[str, Attribute], dict[str, Attribute]]:
    """Returns the attributes of the nodes and of the edges. `added` has all nodes and new edges."""
    counts = {kind: old.node_counts.get(kind, 0) for kind in added.node_counts}
    gains = {kind: added.node_counts[kind] - count for kind, count in counts.items()}
    node_places = {kind: np.full(gains[kind], count) for kind, count in counts.items()}
    edge_places = {
        kind: merged_columns(own.indptr, edges.indptr)[1]
        if (own := old.relations.get(kind))
        else np.zeros(len(edges.indices), np.int64)
        for kind, edges in added.relations.items()
    }
    new_nodes = NodeAttributes(FusedLayout({}, gains, None), None)
    return (
        _merged(old.node_attributes, new_nodes, node_rows or {}, node_places),
        _merged(old.edge_attributes, added.edge_attributes, edge_rows or {}, edge_places),
    )


def _merged(
    old: Attributes, new: Attributes, given: Mapping[str, Any], places: Mapping[Kind, Integers]
) -> dict[str, Attribute]:
    """`new` checks and orders the given rows. `places` has the old row that each goes before."""
    for name in given.keys() - old.names:
        raise ValueError(f"no {old.domain} attribute {name!r}; the graph has {old.names}")
    merged = {}
    for name, stored in old.all_stored().items():
        if (rows := given.get(name, {})) is None:
            continue
        new.add(name, rows)
        before, after, values = old.typed(name), new.typed(name), {}
        for kind in before | after:
            at, of_type = places.get(kind, np.empty(0, np.int64)), f" of {kind}" * bool(kind)
            if kind not in after and len(at):
                raise ValueError(
                    f"the new {old.domain}s{of_type} need their {name!r}: give it in "
                    f"{old.domain}_attributes, or None there to leave it out"
                )
            if kind not in before and old.count(kind):
                raise ValueError(f"the old {old.domain}s{of_type} have no {name!r}")
            parts = [typed[kind] for typed in (before, after) if kind in typed]
            if parts[0].shape[1:] != parts[-1].shape[1:]:
                raise ValueError(f"the rows of {name} have the shape {tuple(parts[0].shape[1:])}")
            values[kind] = _interleaved(torch.cat(parts), at)
        merged[name] = Attribute(values, by_position=True, unclear=stored.unclear)
    return merged


def _interleaved(rows: Tensor, places: Integers) -> Tensor:
    """Moves the last rows, one for each of the `places`, in among the others."""
    old, new = np.split(np.arange(len(rows)), [len(rows) - len(places)])
    return rows[torch.from_numpy(np.insert(old, places, new))]
