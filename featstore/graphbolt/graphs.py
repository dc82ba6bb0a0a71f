"""GraphBolt's ways to build a graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featstore.sampling.foreign import read_dgl, read_fused
from featstore.sampling.graph import Graph
from featstore.sampling.subgraph import indptr_for_kernel
from featstore_kernels.csc import expand_columns


def fused_csc_sampling_graph(
    csc_indptr: Tensor,
    indices: Tensor,
    node_type_offset: Tensor | None = None,
    type_per_edge: Tensor | None = None,
    node_type_to_id: Mapping[str, int] | None = None,
    edge_type_to_id: Mapping[str, int] | None = None,
    node_attributes: Mapping[str, Tensor] | None = None,
    edge_attributes: Mapping[str, Tensor] | None = None,
) -> Graph:
    """`edge_attributes` are in the order of `indices`. No sampler here reads `node_attributes`."""
    types = node_type_offset, type_per_edge, node_type_to_id, edge_type_to_id
    return Graph(*read_fused(csc_indptr, indices, *types, edge_attributes))


def from_dglgraph(
    g: Any, is_homogeneous: bool = False, include_original_edge_id: bool = False
) -> Graph:
    """Edge ids are always those of `g`."""
    return Graph(*read_dgl(g, typed=not is_homogeneous))


def expand_indptr(
    indptr: Tensor,
    dtype: torch.dtype | None = None,
    node_ids: Tensor | None = None,
    output_size: int | None = None,
) -> Tensor:
    """Each edge's column, or that column's entry in `node_ids`."""
    if (plain := indptr_for_kernel(indptr, output_size)) is None:
        columns = torch.repeat_interleave(indptr.diff(), output_size=output_size)
    else:
        expanded = np.empty(plain[-1], np.int32 if plain.dtype == np.int32 else np.int64)
        expand_columns(plain, 0, expanded)
        columns = torch.from_numpy(expanded)
    return (columns if node_ids is None else node_ids[columns]).to(dtype=dtype)
