"""Items, and what is done with one batch."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch

import featstore as fs
import featstore.graphbolt as ours
from bench.calls._cases import OURS, Contenders, Trial, case
from bench.calls._topology import NODE_TYPES, Topology

SEEDS = (1, 32, 1024)


def _both(call: Any) -> Contenders:
    """`call(gb)` prepares one script for GraphBolt and for us."""
    import dgl.graphbolt as gb

    return {OURS: call(ours), "GraphBolt": call(gb)}


def _items(gb: Any, count: int, typed: bool) -> Any:
    items = gb.ItemSet((torch.arange(count), torch.arange(count)), names=("seeds", "labels"))
    return gb.ItemSetDict(dict.fromkeys(NODE_TYPES, items)) if typed else items


def _indexing(typed: bool, trial: Trial) -> Contenders:
    count = trial.scaled(100_000)
    index = slice(5, 5 + trial.size) if trial.size > 1 else 5
    return _both(lambda gb: partial(_items(gb, count, typed).__getitem__, index))


def _batching(typed: bool, trial: Trial) -> Contenders:
    count = 25 * trial.size
    return _both(
        lambda gb: partial(list, gb.ItemSampler(_items(gb, count, typed), trial.size, shuffle=True))
    )


ITEMS = [
    case(name, SEEDS, "items", "dgl", at_least)(partial(prepare, typed))
    for name, prepare, typed, at_least in [
        ("ItemSet[index]", _indexing, False, 0.35),  # GraphBolt gives views, and we give copies.
        ("HeteroItemSet[index]", _indexing, True, 1),
        ("ItemSampler, an epoch", _batching, False, 1),
        ("ItemSampler, an epoch of a HeteroItemSet", _batching, True, 1),
    ]
]


@case("iterating an ItemSet", (10, 1000), "items", "dgl")
def iterate_items(trial: Trial) -> Contenders:
    return _both(lambda gb: partial(list, _items(gb, trial.size, False)))


def _sampled(trial: Trial, relations: int = 1) -> fs.MiniBatch:
    nodes = trial.scaled(100_000)
    topology = Topology(trial, nodes, 12 * nodes // relations, relations)
    graph, seeds = fs.Graph.from_dgl(topology.dgl()), fs.ItemSet(trial.size)
    items = fs.HeteroItemSet({"a": seeds}) if topology.is_typed else seeds
    return next(iter(fs.ItemSampler(items, trial.size).sample_neighbor(graph, [10, 10])))


def _as_batch_of(gb: Any, batch: fs.MiniBatch) -> Any:
    def csc(own: Any) -> Any:
        if isinstance(own, dict):
            return {kind: csc(part) for kind, part in own.items()}
        return gb.CSCFormatBase(own.indptr, own.indices)

    layers = [
        gb.SampledSubgraphImpl(
            csc(layer.sampled_csc),
            layer.original_column_node_ids,
            layer.original_row_node_ids,
            layer.original_edge_ids,
        )
        for layer in batch.sampled_subgraphs
    ]
    return gb.MiniBatch(seeds=batch.seeds, sampled_subgraphs=layers, input_nodes=batch.input_nodes)


def _blocks(relations: int, trial: Trial) -> Contenders:
    batch = _sampled(trial, relations)
    return _both(lambda gb: partial(lambda own: copy.copy(own).blocks, _as_batch_of(gb, batch)))


BLOCKS = [
    case(f"MiniBatch.blocks{name}", SEEDS, "seeds", "dgl")(partial(_blocks, relations))
    for name, relations in (("", 1), (", 16 relations", 16))
]


@case("SampledSubgraph.to_pyg", SEEDS, "seeds", "dgl")
def to_pyg(trial: Trial) -> Contenders:
    import dgl.graphbolt as gb

    layer = _sampled(trial).sampled_subgraphs[0]
    x, csc = torch.ones(len(layer.original_row_node_ids), 8), layer.sampled_csc

    def as_in_graphbolts_examples() -> object:
        targets = gb.expand_indptr(csc.indptr, csc.indices.dtype, output_size=len(csc.indices))
        size = len(x), len(csc.indptr) - 1
        return (x, x[: size[1]]), torch.stack([csc.indices, targets]).long(), size

    return {OURS: partial(layer.to_pyg, x), "GraphBolt": as_in_graphbolts_examples}


@case("MiniBatch.to_pyg_data", SEEDS, "seeds")
def to_pyg_data(trial: Trial) -> Contenders:
    from torch_geometric.data import Data
    from torch_geometric.utils import coalesce

    nodes = trial.scaled(100_000)
    graph = fs.Graph.from_pyg(Topology(trial, nodes, 12 * nodes).pyg())
    pipe = fs.ItemSampler(fs.ItemSet(trial.size), trial.size).sample_neighbor(graph, [10, 10])
    (batch,) = pipe

    def with_pyg() -> Data:
        layers = [layer.sampled_csc for layer in batch.sampled_subgraphs]
        sources = torch.cat([csc.indices for csc in layers])
        targets = torch.cat([torch.repeat_interleave(csc.indptr.diff()) for csc in layers])
        edges = coalesce(torch.stack([sources, targets]), num_nodes=len(batch.input_nodes))
        return Data(edge_index=edges, n_id=batch.input_nodes, batch_size=len(batch.seeds))

    assert torch.equal(batch.to_pyg_data().edge_index, with_pyg().edge_index)
    return {OURS: batch.to_pyg_data, "PyG's coalesce": with_pyg}


@case("SampledSubgraph.exclude_edges", SEEDS, "seeds", "dgl")
def exclude_edges(trial: Trial) -> Contenders:
    batch = _sampled(trial)
    pairs = batch.input_nodes[batch.sampled_subgraphs[1].sampled_csc.edge_index().T[::5]]
    return _both(
        lambda gb: partial(_as_batch_of(gb, batch).sampled_subgraphs[0].exclude_edges, pairs)
    )


# Both make the same two calls into torch.
@case("add_reverse_edges", (1, 1000, 1_000_000), "pairs", "dgl", at_least=0.95)
def add_reverse_edges(trial: Trial) -> Contenders:
    pairs = torch.from_numpy(trial.rng.integers(1000, size=(trial.size, 2)))
    return _both(lambda gb: partial(gb.add_reverse_edges, pairs))


@case("expand_indptr", (1, 1000, 300_000), "nodes", "dgl")
def expand_indptr(trial: Trial) -> Contenders:
    indptr = torch.from_numpy(trial.rng.integers(1, 16, size=trial.size + 1).cumsum())
    return _both(lambda gb: partial(gb.expand_indptr, indptr - indptr[0], torch.int64))


@case("sample_uniform_negative, 10 batches", SEEDS, "pairs", "dgl")
def sample_negatives(trial: Trial) -> Contenders:
    graph = Topology(trial, 1000, 10 * trial.size).dgl()

    def negatives(gb: Any) -> Any:
        items = gb.ItemSampler(gb.ItemSet(torch.stack(graph.edges(), 1), "seeds"), trial.size)
        return partial(list, items.sample_uniform_negative(gb.from_dglgraph(graph, True), 5))

    return _both(negatives)
