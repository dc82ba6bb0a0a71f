"""One layer of a minibatch, and its forms for PyG's and DGL's layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from featstore.dtypes import Ids
from featstore.ids import as_integers, flat_ids
from featstore.sampling.dgl_block import create_block
from featstore.sampling.types import Kind, as_given, by_type, endpoints, etype_str_to_tuple
from featstore_kernels.bounds import first_outside
from featstore_kernels.csc import Integers, expand_columns, first_fall
from featstore_kernels.sample.pairs import drop_pairs

TypedIds = Tensor | dict[str, Tensor]
_is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling  # 2.2


def as_tensors(typed: Mapping[Kind, Any]) -> TypedIds:
    return as_given({kind: torch.from_numpy(array) for kind, array in typed.items()})


def as_pairs(values: Any, name: str) -> Ids:
    pairs = as_integers(values, name)
    if pairs.shape[1:] != (2,):
        advice = "; transpose them" if pairs.ndim == 2 and len(pairs) == 2 else ""
        raise ValueError(
            f"{name} must be pairs, of shape (n, 2), but have shape {pairs.shape}{advice}"
        )
    return flat_ids(pairs).reshape(-1, 2)


def plain_indptr(indptr: Tensor, edges: int | None) -> Integers | None:
    """Checked, for a kernel on the CPU. None if it is elsewhere, or being traced."""
    if _is_traced() or type(indptr) is not Tensor or not indptr.is_cpu:
        return None
    array = as_integers(indptr, "indptr")
    if array.ndim != 1 or not len(array) or array[0] < 0 or first_fall(array) >= 0:
        raise ValueError("indptr must be a list of places that never decrease")
    array = array - array[0] if array[0] else array
    if edges is not None and array[-1] != edges:
        raise ValueError(f"indptr spans {array[-1]} edges, but there are {edges}")
    return array


def _is_traced() -> bool:
    """By `compile`, `jit`, `func` or `make_fx`, none of which can follow NumPy or a kernel."""
    return bool(
        _is_compiling()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
    )


@dataclass
class CSCFormatBase:
    """The edges into destination `v` come from the sources `indices[indptr[v] : indptr[v + 1]]`."""

    indptr: Tensor
    indices: Tensor

    def edge_index(self) -> Tensor:
        if (indptr := plain_indptr(self.indptr, self.indices.size(0))) is None:
            targets = torch.repeat_interleave(self.indptr.diff(), output_size=self.indices.size(0))
            return torch.stack([self.indices.long(), targets.long()])
        edges = np.empty((2, indptr[-1]), np.int64)
        edges[0] = self.indices.numpy()
        expand_columns(indptr, 0, edges[1])
        return torch.from_numpy(edges)


class PyGLayerData(NamedTuple):
    x: Any
    edge_index: Any
    size: Any


class SampledSubgraph:
    """A bipartite layer. Its destination nodes are the first of its source nodes.

    `sampled_csc` numbers nodes within the layer, and the `original_*` ids are the graph's: rows are
    sources and columns destinations. On a typed graph each attribute is a dict by type.
    """

    def __init__(
        self,
        sampled_csc: CSCFormatBase | dict[str, CSCFormatBase],
        original_column_node_ids: TypedIds | None = None,
        original_row_node_ids: TypedIds | None = None,
        original_edge_ids: TypedIds | Callable[[], TypedIds] | None = None,
    ) -> None:
        self.sampled_csc = sampled_csc
        self.original_column_node_ids = original_column_node_ids
        self.original_row_node_ids = original_row_node_ids
        self._edge_ids = original_edge_ids

    @property
    def original_edge_ids(self) -> TypedIds | None:
        """Looked up when first asked for, because most models never do."""
        if callable(self._edge_ids):
            columns = by_type(self.sampled_csc)
            typed = by_type(self._edge_ids()).items()
            self._edge_ids = as_given({k: _sent(ids, columns[k].indices) for k, ids in typed})
        return self._edge_ids

    @original_edge_ids.setter
    def original_edge_ids(self, ids: TypedIds | None) -> None:
        self._edge_ids = ids

    def exclude_edges(self, edges: TypedIds) -> SampledSubgraph:
        """A layer with the same nodes, less the edges between these `[n, 2]` pairs of them."""
        return self.without(edges)[0]

    def without(self, edges: TypedIds) -> tuple[SampledSubgraph, dict[Kind, Tensor]]:
        """`exclude_edges`, and for each relation that lost edges, a mask of those that it kept."""
        columns, kept = by_type(self.sampled_csc), {}
        if isinstance(edges, Mapping) == (None in columns):
            raise ValueError("give edges as a dict by type for a typed layer, else as a tensor")
        for kind, given in by_type(edges).items():
            pairs = as_pairs(given, "the edges to exclude")
            if (csc := columns.get(kind)) is None:
                continue
            source, target = endpoints(kind)
            indptr, keep = _drop(
                csc,
                by_type(self.original_row_node_ids).get(source),
                by_type(self.original_column_node_ids).get(target),
                pairs,
            )
            if indptr[-1] < len(keep):
                kept[kind] = torch.from_numpy(keep)
                indices = _masked(csc.indices, kept[kind])
                columns[kind] = CSCFormatBase(torch.from_numpy(indptr).to(csc.indptr), indices)
        ids = None if self._edge_ids is None else partial(_kept_ids, self._edge_ids, kept)
        nodes = self.original_column_node_ids, self.original_row_node_ids
        return SampledSubgraph(as_given(columns), *nodes, ids), kept

    def to_pyg(self, x: Tensor | Mapping[str, Tensor]) -> PyGLayerData:
        """`((x, x_dst), edge_index, size)` for a PyG layer, given the source nodes' `x`.

        On a typed graph, each of the three is a dict by `(src, rel, dst)`.
        """
        layers = {}
        features = by_type(x)
        for kind, csc in by_type(self.sampled_csc).items():
            source, target = (features[end] for end in endpoints(kind))
            size = (source.size(0), csc.indptr.size(0) - 1)
            layer = PyGLayerData((source, target[: size[1]]), csc.edge_index(), size)
            if kind is None:
                return layer
            layers[etype_str_to_tuple(kind)] = layer
        return PyGLayerData(*({key: layer[i] for key, layer in layers.items()} for i in range(3)))

    def to_dgl(self) -> Any:
        """A DGL block, with the graph's ids as its `dgl.NID` and `dgl.EID`."""

        def named(typed: Any, untyped: str) -> dict[str, Any]:
            return {kind or untyped: value for kind, value in by_type(typed).items()}

        edge_ids = self.original_edge_ids
        return create_block(
            named(self.sampled_csc, "_N:_E:_N"),
            named(self.original_row_node_ids, "_N"),
            named(self.original_column_node_ids, "_N"),
            {} if edge_ids is None else named(edge_ids, "_N:_E:_N"),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_edge_ids": self.original_edge_ids}  # Or the graph would go along.

    def __repr__(self) -> str:
        edges = as_given(
            {kind: len(csc.indices) for kind, csc in by_type(self.sampled_csc).items()}
        )
        return f"SampledSubgraph(num_edges={edges})"


def _drop(csc: CSCFormatBase, sources: Any, targets: Any, pairs: Ids) -> tuple[Ids, Any]:
    """The new indptr, and which edges stay. Without original ids, positions are the ids."""
    indptr, indices = (flat_ids(as_integers(part, "a layer")) for part in (csc.indptr, csc.indices))
    sources = np.arange(indices.max(initial=-1) + 1) if sources is None else sources
    targets = np.arange(len(indptr) - 1) if targets is None else targets
    sources, targets = (flat_ids(as_integers(ids, "node ids")) for ids in (sources, targets))
    if (
        len(targets) != len(indptr) - 1
        or first_outside(indptr, len(indices) + 1) >= 0
        or first_outside(indices, len(sources)) >= 0
    ):
        raise ValueError("the layer's edges do not fit its nodes")
    suspects = np.zeros(32 << len(pairs).bit_length(), np.bool_)
    suspects[pairs[:, 1] & (len(suspects) - 1)] = True
    keep, new_indptr = np.ones(len(indices), np.bool_), np.empty_like(indptr)
    ordered = pairs[np.lexsort(pairs.T)]
    drop_pairs(indptr, indices, sources, targets, ordered, suspects, keep, new_indptr)
    return new_indptr, keep


def _sent(ids: Tensor, beside: Tensor) -> Tensor:
    if ids.is_cpu and beside.is_cuda:  # From pageable memory, the copy would wait for training.
        return ids.pin_memory().to(beside.device, non_blocking=True)
    return ids.to(beside.device)


def _masked(values: Tensor, keep: Tensor) -> Tensor:
    if values.is_cpu:  # NumPy copies whole runs, which is many times quicker.
        return torch.from_numpy(values.numpy()[keep.numpy()])
    return values[keep.to(values.device)]


def _kept_ids(ids: TypedIds | Callable[[], TypedIds], kept: Mapping[Kind, Tensor]) -> TypedIds:
    typed = by_type(ids() if callable(ids) else ids)
    return as_given({k: _masked(own, kept[k]) if k in kept else own for k, own in typed.items()})
