"""Builds a DGL block from its parts. `dgl.create_block` builds a whole graph for each relation."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from featstore.sampling.types import etype_str_to_tuple
from featstore_kernels.bounds import first_outside
from featstore_kernels.csc import Integers, first_fall

_FORMATS = ["coo", "csr", "csc"]


def create_block(
    columns: Mapping[str, Any],
    sources: Mapping[str, Tensor],
    targets: Mapping[str, Tensor],
    edge_ids: Mapping[str, Tensor],
) -> Any:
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
        if csc.indices.is_cpu and not _fits(csc.indptr.numpy(), csc.indices.numpy(), *size):
            raise ValueError("the layer's edges do not fit its nodes")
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


def _fits(indptr: Integers, indices: Integers, sources: int, targets: int) -> bool:
    """DGL's kernels trust these arrays, which a transform may have changed."""
    is_whole = len(indptr) == targets + 1 and indptr[0] == 0 and indptr[-1] == len(indices)
    return is_whole and first_fall(indptr) < 0 and first_outside(indices, sources) < 0


@functools.lru_cache
def _metagraph(
    sources: tuple[str, ...], targets: tuple[str, ...], relations: tuple[str, ...]
) -> tuple[Any, dict[str, tuple[str, str, str]]]:
    """The graph of types, and the relations in DGL's order."""
    from dgl.graph_index import from_coo

    kinds = {kind: etype_str_to_tuple(kind) for kind in sorted(relations, key=etype_str_to_tuple)}
    starts = [sources.index(source) for source, _, _ in kinds.values()]
    ends = [len(sources) + targets.index(target) for _, _, target in kinds.values()]
    return from_coo(len(sources) + len(targets), starts, ends, True), kinds
