"""One layer of a minibatch, and its forms for PyG's and DGL's layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from featstore.aggregation import check_indptr, checked_edges
from featstore.dtypes import Ids
from featstore.ids import as_integers, flat_ids
from featstore.sampling.types import Kind, as_given, by_type, endpoints, etype_str_to_tuple
from featstore_kernels.csc import expand_columns
from featstore_kernels.intrinsics import Integers
from featstore_kernels.sample.pairs import drop_pairs

TypedIds = Tensor | dict[str, Tensor]
_FORMATS = ["coo", "csr", "csc"]
# Before 2.3, torch has only the private name.
_is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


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


def indptr_for_kernel(indptr: Tensor, edges: int | None) -> Integers | None:
    """`indptr` as a checked array that starts at 0, or None if a CPU kernel cannot read it."""
    if _is_traced() or type(indptr) is not Tensor or not indptr.is_cpu:
        return None
    array = as_integers(indptr, "indptr")
    if array.ndim == 1 and len(array) and 0 < array[0] <= array.min():
        array = array - array[0]
    check_indptr(array, edges)
    return array


def _is_traced() -> bool:
    """Whether `compile`, `jit`, `func` or `make_fx` is tracing. None can follow our kernels."""
    return bool(
        _is_compiling()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
    )


@dataclass
class CSCFormatBase:
    """A layer's edges as compressed columns. Nodes are numbered within the layer.

    Args:
        indptr: The edges into destination `v` are those from `indptr[v]` up to `indptr[v + 1]`.
        indices: The source of each edge.

    Example:
        >>> fs.CSCFormatBase(torch.tensor([0, 2, 3]), torch.tensor([1, 2, 0])).edge_index()
        tensor([[1, 2, 0],
                [0, 0, 1]])
    """

    indptr: Tensor
    indices: Tensor

    def edge_index(self) -> Tensor:
        """List the edges in PyG's form.

        Returns:
            An int64 tensor `[2, edges]` of the sources and the destinations.

        Raises:
            ValueError: If `indptr` is on the CPU and does not rise over the edges in `indices`.
        """
        if (indptr := indptr_for_kernel(self.indptr, self.indices.size(0))) is None:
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
    """One bipartite layer of a batch. Its destination nodes are the first of its source nodes.

    On a typed graph, each argument and attribute is a dict by node type or by edge type.

    Args:
        sampled_csc: The edges, with nodes numbered within the layer.
        original_column_node_ids: The graph's id of each destination node.
        original_row_node_ids: The graph's id of each source node.
        original_edge_ids: The graph's id of each edge, or a function that returns them.

    Example:
        >>> graph = fs.Graph.from_edges([1, 2, 3], [0, 0, 1])
        >>> (batch,) = fs.ItemSampler(fs.ItemSet(2), 2).sample_neighbor(graph, [-1])
        >>> layer = batch.sampled_subgraphs[0]
        >>> layer.original_column_node_ids, layer.original_row_node_ids
        (tensor([0, 1]), tensor([0, 1, 2, 3]))
        >>> layer.sampled_csc
        CSCFormatBase(indptr=tensor([0, 2, 3]), indices=tensor([1, 2, 3]))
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
        """The graph's id of each edge. They are looked up at first use, as few models need them."""
        if callable(self._edge_ids):
            columns = by_type(self.sampled_csc)
            typed = by_type(self._edge_ids()).items()
            self._edge_ids = as_given({k: _sent(ids, columns[k].indices) for k, ids in typed})
        return self._edge_ids

    @original_edge_ids.setter
    def original_edge_ids(self, ids: TypedIds | None) -> None:
        self._edge_ids = ids

    def exclude_edges(self, edges: TypedIds) -> SampledSubgraph:
        """Remove every edge between some pairs of nodes.

        Args:
            edges: `[n, 2]` pairs of a source and a destination, by the graph's ids. For a typed
                layer, a dict of them by edge type.

        Returns:
            A new layer with the same nodes.

        Raises:
            ValueError: If `edges` has the wrong form, or the layer's `indptr` is not valid.
            IndexError: If one of the layer's edges comes from a node that it lacks.
        """
        return self.without(edges)[0]

    def without(self, edges: TypedIds) -> tuple[SampledSubgraph, dict[Kind, Tensor]]:
        """Do as `exclude_edges` does, and also tell which edges stayed.

        Args:
            edges: As for `exclude_edges`.

        Returns:
            The new layer, and for each relation that lost edges, a mask of those that it kept.

        Raises:
            ValueError: If `edges` has the wrong form, or the layer's `indptr` is not valid.
            IndexError: If one of the layer's edges comes from a node that it lacks.
        """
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
        return type(self)(as_given(columns), *nodes, ids), kept

    def to_pyg(self, x: Tensor | Mapping[str, Tensor]) -> PyGLayerData:
        """Return the arguments for a PyG layer, as in `conv(*layer.to_pyg(x))`.

        Args:
            x: A row for each source node. On a typed graph, a dict of them by node type.

        Returns:
            `((x, x_dst), edge_index, size)`. On a typed graph, each of the three is a dict by
            `(src, rel, dst)`.

        Example:
            >>> edges = fs.CSCFormatBase(torch.tensor([0, 2]), torch.tensor([1, 2]))
            >>> (x, x_dst), edge_index, size = fs.SampledSubgraph(edges).to_pyg(torch.ones(3, 8))
            >>> x_dst.shape, edge_index.tolist(), size
            (torch.Size([1, 8]), [[1, 2], [0, 0]], (3, 1))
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
        """Convert the layer for DGL's layers.

        Returns:
            A DGL block, with the graph's ids as its `dgl.NID` and `dgl.EID`.

        Raises:
            ModuleNotFoundError: If DGL is not installed.
            ValueError: If the layer's `indptr` is not valid.
            IndexError: If one of its edges comes from a node that it lacks.
        """

        def named(typed: Any, untyped: str) -> dict[str, Any]:
            return {kind or untyped: value for kind, value in by_type(typed).items()}

        edge_ids = self.original_edge_ids
        return _create_block(
            named(self.sampled_csc, "_N:_E:_N"),
            named(self.original_row_node_ids, "_N"),
            named(self.original_column_node_ids, "_N"),
            {} if edge_ids is None else named(edge_ids, "_N:_E:_N"),
        )

    def __getstate__(self) -> dict[str, Any]:
        # The function that looks up the edge ids would bring the whole graph into the pickle.
        return {**vars(self), "_edge_ids": self.original_edge_ids}

    def __repr__(self) -> str:
        edges = as_given(
            {kind: len(csc.indices) for kind, csc in by_type(self.sampled_csc).items()}
        )
        return f"SampledSubgraph(num_edges={edges})"


def _drop(csc: CSCFormatBase, sources: Any, targets: Any, pairs: Ids) -> tuple[Ids, Any]:
    """The new indptr, and a mask of the edges that stay. Absent node ids stand for positions."""
    if sources is None:
        sources = np.arange(as_integers(csc.indices, "indices").max(initial=-1) + 1)
    targets = np.arange(len(csc.indptr) - 1) if targets is None else targets
    sources, targets = (flat_ids(as_integers(ids, "node ids")) for ids in (sources, targets))
    edges = checked_edges(csc.indptr, csc.indices, len(sources), len(targets))
    indptr, indices = edges.indptr.numpy(), edges.indices.numpy()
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


def _create_block(
    columns: Mapping[str, Any],
    sources: Mapping[str, Tensor],
    targets: Mapping[str, Tensor],
    edge_ids: Mapping[str, Tensor],
) -> Any:
    """Builds a DGL block from its parts, as `dgl.create_block` builds a graph for each relation."""
    try:
        import dgl
        from dgl.heterograph import DGLBlock
    except ModuleNotFoundError as error:
        advice = "blocks need DGL; for PyG's layers, use batch.sampled_subgraphs[i].to_pyg(x)"
        raise ModuleNotFoundError(f"{error}: {advice}", name=error.name) from error

    node_types = sorted(sources), sorted(targets)
    metagraph, edge_types = _metagraph(*map(tuple, node_types), tuple(columns))
    nodes = [sources[kind] for kind in node_types[0]] + [targets[kind] for kind in node_types[1]]
    relations, edge_frames = [], []
    for kind, (source, _, target) in edge_types.items():
        csc, size = columns[kind], (sources[source].size(0), targets[target].size(0))
        if csc.indices.is_cpu:  # DGL trusts these arrays, which a transform may have changed.
            checked_edges(csc.indptr, csc.indices, *size)
        arrays = csc.indptr, csc.indices, csc.indices[:0]
        relations.append(
            dgl.heterograph_index.create_unitgraph_from_csr(2, *size, *arrays, _FORMATS, True)
        )
        data = {dgl.EID: edge_ids[kind]} if kind in edge_ids else {}
        edge_frames.append(dgl.frame.Frame(data, csc.indices.size(0)))
    counts = dgl.utils.toindex([ids.size(0) for ids in nodes])
    index = dgl.heterograph_index.create_heterograph_from_relations(metagraph, relations, counts)
    node_frames = [dgl.frame.Frame({dgl.NID: ids}) for ids in nodes]
    names = [name for _, name, _ in edge_types.values()]
    return DGLBlock(index, node_types, names, node_frames, edge_frames)


@lru_cache
def _metagraph(
    sources: tuple[str, ...], targets: tuple[str, ...], relations: tuple[str, ...]
) -> tuple[Any, dict[str, tuple[str, str, str]]]:
    """The graph of types, and the relations in DGL's order."""
    from dgl.graph_index import from_coo

    kinds = {kind: etype_str_to_tuple(kind) for kind in sorted(relations, key=etype_str_to_tuple)}
    starts = [sources.index(source) for source, _, _ in kinds.values()]
    ends = [len(sources) + targets.index(target) for _, _, target in kinds.values()]
    return from_coo(len(sources) + len(targets), starts, ends, True), kinds
