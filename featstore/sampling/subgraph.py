"""One layer of a minibatch, and its forms for PyG's and DGL's layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from featstore.sampling.types import as_given, by_type, endpoints, etype_str_to_tuple

TypedIds = Tensor | dict[str, Tensor]


@dataclass
class CSCFormatBase:
    """The edges into destination `v` come from the sources `indices[indptr[v] : indptr[v + 1]]`."""

    indptr: Tensor
    indices: Tensor

    def edge_index(self) -> Tensor:
        targets = torch.repeat_interleave(self.indptr.diff(), output_size=self.indices.size(0))
        return torch.stack([self.indices.long(), targets.long()])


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
            self._edge_ids = as_given({k: ids.to(columns[k].indices.device) for k, ids in typed})
        return self._edge_ids

    @original_edge_ids.setter
    def original_edge_ids(self, ids: TypedIds | None) -> None:
        self._edge_ids = ids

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
        import dgl

        def named(typed: Any, untyped: str) -> dict[str, Any]:
            return {kind or untyped: value for kind, value in by_type(typed).items()}

        columns = named(self.sampled_csc, "_N:_E:_N")
        sources = named(self.original_row_node_ids, "_N")
        targets = named(self.original_column_node_ids, "_N")
        block = dgl.create_block(
            {
                etype_str_to_tuple(kind): ("csc", (csc.indptr, csc.indices, csc.indices[:0]))
                for kind, csc in columns.items()
            },
            num_src_nodes={kind: len(ids) for kind, ids in sources.items()},
            num_dst_nodes={kind: len(ids) for kind, ids in targets.items()},
        )
        for nodes, typed in ((block.srcnodes, sources), (block.dstnodes, targets)):
            for kind, ids in typed.items():
                nodes[kind].data[dgl.NID] = ids
        if self.original_edge_ids is not None:
            for kind, ids in named(self.original_edge_ids, "_N:_E:_N").items():
                block.edges[etype_str_to_tuple(kind)].data[dgl.EID] = ids
        return block

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_edge_ids": self.original_edge_ids}  # Or the graph would go along.

    def __repr__(self) -> str:
        edges = as_given(
            {kind: len(csc.indices) for kind, csc in by_type(self.sampled_csc).items()}
        )
        return f"SampledSubgraph(num_edges={edges})"
