"""One step of a model over all nodes: a graph layer, and the row functions that follow it."""

from __future__ import annotations

import bisect
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from featstore.feature import Feature
from featstore.inference.neighbor_sums import EDGE_BYTES, NeighborSums, in_spans, read_spans
from featstore.inference.sum_forms import SumForm, averaged, sum_form
from featstore.sampling.neighbor import NeighborSampler, Picker
from featstore.sampling.topology import Topology
from featstore.sampling.types import Kind, as_given, by_type, endpoints, etype_str_to_tuple

Features = Mapping[Kind, Feature]
Pieces = Iterator[tuple[range, Tensor]]
"""Consecutive nodes of one type, and their output."""

_MOST_CHUNK_BYTES, _MOST_PIECE_BYTES, _MOST_BATCH_BYTES = 16 << 20, 4 << 20, 1 << 30
_CHUNKS_PER_BUDGET = 64
_CHUNKS_HELD = 4  # One is added while the next is read, and each may be converted.
_COPIES = 12  # The rows that a layer makes for each node, with those that allocators keep.
_MOST_BLOCK_NODES = 2**31 - 1


class Resources(NamedTuple):
    """Where the layers compute, in which type, and the bytes that a step may work in."""

    device: torch.device
    dtype: torch.dtype
    memory: int


@dataclass(frozen=True)
class Step:
    """A graph layer and the row functions after it. Only a first step may lack the layer."""

    layer: Any
    functions: tuple[Callable[[Tensor], Tensor], ...] = ()
    accumulates: bool = False
    """Whether it goes by the layer's sum form, and not batch by batch."""
    width: int = 0
    """The most values that it has in a row."""

    def copied_to(self, device: torch.device, dtype: torch.dtype | None = None) -> Step:
        """A copy in evaluation mode. The user's modules may be training or serving meanwhile."""
        copies: dict[int, Any] = {}  # This also gets the modules behind bound methods and partials.
        parts = copy.deepcopy([self.layer, *self.functions], copies)
        for module in copies.values():
            if isinstance(module, torch.nn.Module):
                module.eval().to(device=device, dtype=dtype)
                if hasattr(module, "_cached_edge_index"):  # PyG keeps the last graph there.
                    vars(module)["_cached_edge_index"] = None
        return replace(self, layer=parts[0], functions=tuple(parts[1:]))

    def run(
        self, graph: Topology, inputs: Features, kinds: Sequence[Kind], resources: Resources
    ) -> Iterator[tuple[Kind, range, Tensor]]:
        """Yields the output for all nodes of these types, piece by piece."""
        form = sum_form(self.layer, graph, inputs) if self.accumulates else None
        for kind in kinds:
            if form:
                pieces = self._accumulated(form, graph, inputs, kind, resources)
            else:
                pieces = self._in_batches(graph, inputs, kind, resources)
            for nodes, rows in pieces:
                for function in self.functions:
                    rows = function(rows)
                yield kind, nodes, rows

    def layer_output(
        self, graph: Topology, inputs: Features, nodes: Mapping[Kind, range], resources: Resources
    ) -> dict[Kind, Tensor]:
        """Calls the layer itself on these nodes and all their neighbours."""
        device, dtype, _ = resources
        seeds = {kind: torch.arange(own.start, own.stop) for kind, own in nodes.items()}
        if self.layer is None:
            return {k: inputs[k].read(seeds[k]).to(device, dtype) for k in inputs if k in seeds}
        (batch,) = NeighborSampler(Picker(graph), [-1]).sample(as_given(seeds), key=0)
        ids = by_type(batch.original_row_node_ids)
        x = as_given({kind: own.read(ids[kind]).to(device, dtype) for kind, own in inputs.items()})
        if _takes_graph_first(self.layer):
            out = self.layer(batch.to_dgl().to(device), x)
        else:
            edges = {
                k: csc.edge_index().to(device) for k, csc in by_type(batch.sampled_csc).items()
            }
            typed = {etype_str_to_tuple(kind): own for kind, own in edges.items() if kind}
            out = self.layer(x, typed or edges[None])
        return {
            kind: rows[: len(nodes[kind])]
            for kind, rows in by_type(out).items()
            if kind in nodes and rows is not None
        }

    def _in_batches(
        self, graph: Topology, inputs: Features, kind: Kind, resources: Resources
    ) -> Pieces:
        row_bytes = _COPIES * max(self.width, 16) * resources.dtype.itemsize
        relations = [k for k in graph.relations if self.layer and endpoints(k)[1] == kind]
        room = min(resources.memory, _MOST_BATCH_BYTES)
        # An edge has its messages, and may bring one more node.
        for nodes in _blocks(graph, kind, relations, row_bytes, 2 * row_bytes, room):
            yield nodes, self.layer_output(graph, inputs, {kind: nodes}, resources)[kind]

    def _accumulated(
        self, form: SumForm, graph: Topology, inputs: Features, kind: Kind, resources: Resources
    ) -> Pieces:
        device, dtype, memory = resources
        wide = torch.promote_types(dtype, torch.float32)
        relations = {k: own for k, own in form.relations.items() if endpoints(k)[1] == kind}
        chunk_bytes = min(memory // _CHUNKS_PER_BUDGET, _MOST_CHUNK_BYTES)
        piece_bytes = min(chunk_bytes // 2, _MOST_PIECE_BYTES)
        piece = max(piece_bytes // max(self.width * wide.itemsize, 1), 1)
        neighbors = {}
        for k, own in relations.items():
            ends = inputs[endpoints(k)[0]], inputs[kind]
            neighbors[k] = NeighborSums(graph.relations[k], own, *ends, device, dtype, chunk_bytes)
        sum_bytes = sum(own.node_bytes for own in neighbors.values())

        def one_pass(block: range) -> Pieces:
            graph.check_files()
            sums, spans = {k: own.of(block) for k, own in neighbors.items()}, in_spans(block, piece)
            for span, read in zip(spans, read_spans(inputs[kind], spans), strict=True):
                own, nodes, outputs = read.to(device, dtype), slice(span.start, span.stop), []
                for k, (finish, mean, *_) in relations.items():
                    rows = sums[k][span.start - block.start : span.stop - block.start]
                    rows = averaged(rows, graph.relations[k], nodes) if mean else rows
                    outputs.append(finish(own, rows.to(device, dtype), nodes))
                yield span, form.combine(outputs, kind)

        room = memory - _CHUNKS_HELD * chunk_bytes - _COPIES * piece_bytes
        for block in _blocks(graph, kind, list(relations), sum_bytes, EDGE_BYTES, room):
            yield from one_pass(block)  # Its sums are freed before the next block's are made.


def split_into_steps(layers: Sequence[Any]) -> list[Step]:
    steps: list[Step] = []
    for layer in layers:
        if not callable(layer):
            raise TypeError(f"layers must be modules or functions, not {type(layer).__name__}")
        if len(_arguments(layer)) > 1:
            steps.append(Step(layer))
        else:
            last = steps.pop() if steps else Step(None)
            steps.append(Step(last.layer, (*last.functions, layer)))
    if not steps:
        raise ValueError("layers is empty")
    return steps


def _arguments(layer: Any) -> list[str]:
    """The names of the arguments that a layer needs. Edges count even if they are optional."""
    try:
        parameters = inspect.signature(getattr(layer, "forward", layer)).parameters.values()
    except ValueError:  # Torch's built-in functions, such as `torch.relu`, have no signature.
        return ["input"]
    needed = (p for p in parameters if p.default is p.empty or p.name in ("edge_index", "adj_t"))
    names = [p.name for p in needed if p.kind < p.KEYWORD_ONLY]
    return ["x", "edge_index"] if names == ["args_dict"] else names  # That is `HeteroConv`.


def _takes_graph_first(layer: Any) -> bool:
    """Whether it is called as DGL's layers are, and not as PyG's."""
    return _arguments(layer)[0] in ("g", "graph", "block", "mfg")


def _blocks(
    graph: Topology,
    kind: Kind,
    relations: Sequence[Kind],
    node_bytes: int,
    edge_bytes: int,
    room: int,
) -> Iterator[range]:
    """Cuts a type's nodes into the longest runs that fit `room`. Each has at least one node."""
    count, start = graph.node_counts[kind], 0
    indptrs = [np.asarray(graph.relations[relation].indptr) for relation in relations]

    def bytes_before(node: int) -> int:
        return node * node_bytes + sum(int(indptr[node]) for indptr in indptrs) * edge_bytes

    while start < count:
        graph.check_files()
        stops = range(start + 1, min(start + _MOST_BLOCK_NODES, count) + 1)
        size = max(bisect.bisect_right(stops, bytes_before(start) + room, key=bytes_before), 1)
        yield range(start, start + size)
        start += size
