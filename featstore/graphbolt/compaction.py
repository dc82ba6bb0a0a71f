"""Numbers nodes within a batch, for a user's own sampler. The results are on the CPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featstore.dtypes import Ids
from featstore.ids import as_integers, flat_ids
from featstore.sampling.subgraph import CSCFormatBase, TypedIds
from featstore.sampling.types import Kind, as_given, by_type, endpoints
from featstore_kernels.sample.numba_kernel import number_in_trees


def unique_and_compact(
    nodes: Sequence[Tensor] | Mapping[str, Sequence[Tensor]],
) -> tuple[TypedIds, Any, None]:
    """Finds the distinct nodes of several tensors, in the order in which they first occur.

    Args:
        nodes: A list of tensors of node ids, or a dict of such lists by node type.

    Returns:
        The distinct nodes, `nodes` as positions among them, and None for GraphBolt's offsets.

    Example:
        >>> import featstore.graphbolt as gb
        >>> gb.unique_and_compact([torch.tensor([7, 3]), torch.tensor([3, 9])])
        (tensor([7, 3, 9]), [tensor([0, 1]), tensor([1, 2])], None)
    """
    typed: dict[Kind, Sequence[Tensor]] = by_type(nodes)
    numbered = {kind: _number((), parts) for kind, parts in typed.items()}
    distinct = {kind: own for kind, (own, _) in numbered.items()}
    return as_given(distinct), as_given({kind: own for kind, (_, own) in numbered.items()}), None


def unique_and_compact_csc_formats(
    csc_formats: CSCFormatBase | Mapping[str, CSCFormatBase], unique_dst_nodes: TypedIds
) -> tuple[TypedIds, Any, None]:
    """Numbers the sources of edges that `Graph.sample_neighbors` has sampled, as a layer does.

    Args:
        csc_formats: The edges, with the graph's ids as sources, or a dict of them by edge type.
        unique_dst_nodes: The node of each column, or a dict of them by node type.

    Returns:
        The layer's source nodes, which begin with the destinations; the edges with their sources
        as positions among those; and None for GraphBolt's offsets.

    Raises:
        ValueError: If the number of columns is not that of the destinations.
    """
    columns: dict[Kind, CSCFormatBase] = by_type(csc_formats)
    targets = by_type(unique_dst_nodes)
    by_source: dict[Kind, list[Kind]] = {kind: [] for kind in targets}
    for kind, csc in columns.items():
        source, target = endpoints(kind)
        if len(csc.indptr) - 1 != (count := len(targets.get(target, ()))):
            raise ValueError(
                f"{kind or 'the layer'} has {len(csc.indptr) - 1} columns, for {count} destinations"
            )
        by_source.setdefault(source, []).append(kind)
    nodes = {}
    for source, kinds in by_source.items():
        parts = [columns[kind].indices for kind in kinds]
        nodes[source], positions = _number(targets.get(source, ()), parts)
        for kind, indices in zip(kinds, positions, strict=True):
            columns[kind] = CSCFormatBase(columns[kind].indptr.cpu(), indices)
    return as_given(nodes), as_given(columns), None


def _number(first: Any, parts: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The nodes `first` and then the new ones of `parts`, and `parts` as positions among them."""
    given: list[Ids] = [flat_ids(as_integers(ids, "nodes")) for ids in (first, *parts)]
    nodes, known = np.concatenate(given), len(given[0])
    ids, one_tree = nodes[known:].copy(), np.zeros(len(nodes), np.int64)
    cells = np.empty(2 * len(nodes) + 1, np.int64)
    count = number_in_trees(ids, one_tree, cells, nodes, one_tree, known)
    positions = torch.from_numpy(ids).split([len(own) for own in given[1:]]) if parts else ()
    shaped = [own.view(np.shape(part)) for own, part in zip(positions, parts, strict=True)]
    return torch.from_numpy(nodes[:count].copy()), shaped
