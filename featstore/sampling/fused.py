"""A graph's arrays in GraphBolt's *fused* form: one set of columns for all of its relations.

The node types follow one another, and a column lists its edges relation by relation. Samplers never
read this form, so each array is built when a user first asks for it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from featstore.dtypes import Ids
from featstore.ids import index_dtype
from featstore.sampling.adjacency import Adjacency
from featstore.sampling.types import Kind, endpoints
from featstore_kernels.intrinsics import Integers


class FusedLayout:
    """Says where each type's nodes and edges lie in the fused form, and joins their arrays."""

    def __init__(
        self,
        relations: Mapping[Kind, Adjacency],
        node_counts: Mapping[Kind, int],
        given_positions: Mapping[Kind, Integers] | None = None,
    ) -> None:
        self.relations, self.node_counts = relations, node_counts
        self.given_positions = given_positions
        """Where the edges were, if the graph came in a fused form whose columns mix relations."""
        self.is_typed = None not in node_counts

    def node_positions(self, kind: Kind) -> slice:
        number = list(self.node_counts).index(kind)
        return slice(*self._node_starts[number : number + 2])

    def edge_positions(self, kind: Kind) -> slice | Tensor:
        if not self.is_typed:
            return slice(None)
        return self.positions_into(kind, np.arange(self.node_counts[endpoints(kind)[1]]))

    def positions_into(self, kind: Kind, nodes: Ids) -> Tensor:
        """Where a relation's edges into `nodes` lie in the fused order."""
        own, target = self.relations[kind], endpoints(kind)[1]
        if not self.is_typed:
            return torch.from_numpy(own.positions_into(nodes))
        if self.given_positions:
            positions = self.given_positions[kind][own.positions_into(nodes)]
            return torch.from_numpy(positions.astype(np.int64))
        starts = self._indptr[self.node_positions(target)][nodes].astype(np.int64)
        for other, edges in self.relations.items():
            if other == kind:
                break
            if endpoints(other)[1] == target:
                starts += edges.degrees(nodes)
        return torch.from_numpy(own.positions_into(nodes, starts))

    @property
    def total_edges(self) -> int:
        return sum(len(edges.indices) for edges in self.relations.values())

    @cached_property
    def indptr(self) -> Tensor:
        return torch.from_numpy(self._indptr.copy()) if self.is_typed else self._untyped("indptr")

    @cached_property
    def indices(self) -> Tensor:
        if not self.is_typed:
            return self._untyped("indices")
        dtype = index_dtype(self._node_starts[-1])

        def sources(kind: Kind) -> Integers:
            first: int = self.node_positions(endpoints(kind)[0]).start
            shifted: Integers = np.add(self.relations[kind].indices, first, dtype=dtype)
            return shifted

        return self._join(sources, dtype)

    @cached_property
    def edge_ids(self) -> Tensor:
        if not self.is_typed:
            return self._untyped("edge_ids")

        def ids(kind: Kind) -> Integers:
            edges = self.relations[kind]
            return np.arange(len(edges.indices)) if edges.edge_ids is None else edges.edge_ids

        return self._join(ids, np.int64)

    @cached_property
    def type_per_edge(self) -> Tensor:
        numbers = {kind: np.array(number) for number, kind in enumerate(self.relations)}
        return self._join(numbers.__getitem__, np.uint8 if len(numbers) <= 256 else np.int32)

    @property
    def node_type_offset(self) -> Tensor:
        return torch.from_numpy(np.array(self._node_starts, index_dtype(self._node_starts[-1])))

    @property
    def _node_starts(self) -> list[int]:
        return list(accumulate(self.node_counts.values(), initial=0))

    @cached_property
    def _indptr(self) -> Integers:
        degrees = np.zeros(self._node_starts[-1] + 1, index_dtype(self.total_edges))
        for kind, edges in self.relations.items():
            columns = self.node_positions(endpoints(kind)[1])
            degrees[1:][columns] += np.diff(edges.indptr).astype(degrees.dtype)
        return np.cumsum(degrees, out=degrees)

    def _join(self, values_of: Callable[[Kind], Integers], dtype: np.typing.DTypeLike) -> Tensor:
        joined = np.empty(self.total_edges, dtype)
        for kind in self.relations:
            joined[np.asarray(self.edge_positions(kind))] = values_of(kind)
        return torch.from_numpy(joined)

    def _untyped(self, name: str) -> Tensor:
        """A copy of one array. Kernels trust the original, and a tensor cannot be read-only."""
        edges = self.relations[None]
        file = edges.files.get(name)
        return torch.from_numpy(file.copy_on_write() if file else getattr(edges, name).copy())
