"""Ways to build a graph. Each contender ends with columns that its sampler can read."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

import featstore as fs
import featstore.graphbolt as ours
from bench.calls._cases import OURS, Contenders, Trial, case
from bench.calls._topology import Topology

EDGES = (100, 10_000, 4_000_000)


def _topology(trial: Trial, relations: int = 1) -> Topology:
    edges = -(-trial.size // relations)
    return Topology(trial, edges // 10 + 1, edges, relations)


def _dgl_columns(src: Any, dst: Any, nodes: int) -> Any:
    import dgl

    return dgl.graph((src, dst), num_nodes=nodes).adj_tensors("csc")


@case("Graph.from_edges", EDGES, "edges", "dgl")
def from_edges(trial: Trial) -> Contenders:
    topology = _topology(trial)
    ((src, dst),) = topology.edge_lists.values()
    return {
        OURS: partial(fs.Graph.from_edges, src, dst, topology.nodes),
        "DGL": partial(_dgl_columns, src, dst, topology.nodes),
    }


@case("Graph.from_edges, undirected", EDGES, "edges", "dgl")
def from_undirected_edges(trial: Trial) -> Contenders:
    topology = _topology(trial)
    ((src, dst),) = topology.edge_lists.values()
    return {
        OURS: partial(fs.Graph.from_edges, src, dst, topology.nodes, undirected=True),
        "DGL": lambda: _dgl_columns(torch.cat([src, dst]), torch.cat([dst, src]), topology.nodes),
    }


# GraphBolt and DGL keep the arrays as they are, unchecked. We check them and keep a copy.
@case("Graph.from_csc", EDGES, "edges", "dgl", at_least=0.5)
def from_csc(trial: Trial) -> Contenders:
    indptr, indices, _ = _topology(trial).dgl().adj_tensors("csc")

    def check_and_copy() -> object:
        return indptr.diff().min(), indices.aminmax(), indptr.int(), indices.int()

    return {OURS: partial(fs.Graph.from_csc, indptr, indices), "torch's checks": check_and_copy}


# The rival checks nothing, and leaves out the edges' ids.
@case("fused_csc_sampling_graph, 32 relations", EDGES, "edges", "dgl", at_least=0.5)
def from_fused(trial: Trial) -> Contenders:
    import dgl.graphbolt as gb

    graph = gb.from_dglgraph(_topology(trial, 32).dgl())
    arrays = graph.csc_indptr, graph.indices, graph.node_type_offset, graph.type_per_edge
    types = graph.node_type_to_id, graph.edge_type_to_id

    def split() -> object:
        """GraphBolt keeps the arrays as they are. We keep columns for each relation."""
        places = graph.type_per_edge.argsort(stable=True)
        parts = places.split(graph.type_per_edge.bincount().tolist())
        starts = graph.csc_indptr[: graph.node_type_offset[1] + 1].long()
        return [(torch.searchsorted(own, starts), graph.indices[own] - 1) for own in parts]

    return {OURS: partial(ours.fused_csc_sampling_graph, *arrays, *types), "torch's split": split}


def _from_dgl(relations: int, trial: Trial) -> Contenders:
    import dgl.graphbolt as gb

    topology = _topology(trial, relations)  # A new graph each time, as DGL keeps its columns.
    return {
        OURS: lambda: fs.Graph.from_dgl(topology.dgl()),
        "GraphBolt": lambda: gb.from_dglgraph(topology.dgl(), relations == 1, True),
    }


def _from_pyg(relations: int, trial: Trial) -> Contenders:
    from torch_geometric.sampler.utils import to_csc, to_hetero_csc

    data = _topology(trial, relations).pyg()
    return {
        OURS: partial(fs.Graph.from_pyg, data),
        "PyG": partial(to_csc if relations == 1 else to_hetero_csc, data),
    }


CONVERSIONS = [
    case(f"Graph.from_{peer}{name}", EDGES, "edges", peer)(partial(prepare, relations))
    for peer, prepare in (("dgl", _from_dgl), ("pyg", _from_pyg))
    for name, relations in (("", 1), (", 32 relations", 32))
]


# The rival builds no sampler, which is most of the time on a tiny graph.
@case("add_edge_weights, and a sampler that names them", EDGES, "edges", "dgl", at_least=0.25)
def add_edge_weights(trial: Trial) -> Contenders:
    theirs = _topology(trial).dgl()
    graph, order = fs.Graph.from_dgl(theirs), theirs.adj_tensors("csc")[2]
    weights, items = torch.rand(trial.size) + 0.5, fs.ItemSampler(fs.ItemSet(1), 1)

    def weigh() -> object:
        return items.sample_neighbor(graph.add_edge_weights("w", weights), [5], prob_name="w")

    return {OURS: weigh, "torch's checks and order": lambda: (weights.aminmax(), weights[order])}
