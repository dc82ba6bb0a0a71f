"""Uniform neighbour sampling on a GPU, with the batches of the CPU's.

The fanouts bound every size, so all layers are queued into padded buffers, and the host waits once
to learn where to cut them.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from featstore.runtime.device import Device
from featstore.sampling.gpu_graph import GpuEdges
from featstore.sampling.neighbor import NeighborSampler
from featstore.sampling.picks import Draw
from featstore.sampling.seeds import checked_nodes
from featstore.sampling.subgraph import CSCFormatBase, SampledSubgraph, TypedIds
from featstore.sampling.types import Kind, as_given, endpoints
from featstore_kernels.sample import triton_numbering, triton_picks

_MOST_PADDED_EDGES = 1 << 22  # For more, the true number is worth a wait.


class _Padded:
    """A list on the GPU whose length is on its way to the host."""

    def __init__(self, buffer: Tensor, length: Tensor) -> None:
        self.buffer, self.length = buffer, length

    @cached_property
    def cut(self) -> Tensor:
        return self.buffer[: int(self.length)]


class _Picks(NamedTuple):
    offsets: Tensor
    sources: _Padded
    edge_ids: _Padded


_Nodes = dict[Kind, _Padded]


class GpuNeighborSampler:
    def __init__(
        self, sampler: NeighborSampler, relations: Mapping[Kind, GpuEdges], device: Device
    ) -> None:
        self.graph, self.device = sampler.graph, device
        self._sampler, self._relations = sampler, relations

    @classmethod
    def like(cls, sampler: NeighborSampler, device: Device) -> GpuNeighborSampler | None:
        """None where there is no kernel for the sampler, or the graph is out of reach."""
        graph, picker = sampler.graph, sampler.picker
        if not picker.is_uniform or graph.total_num_nodes > triton_numbering.MOST_NODES:
            return None
        graph.check_files()
        relations = {}
        for kind, edges in picker.relations.items():
            if (reached := graph.gpu.reach(edges, device)) is None:
                return None
            relations[kind] = reached
        return cls(sampler, relations, device.for_ids)

    def sample(self, seeds: Any, key: int) -> list[SampledSubgraph]:
        """`NeighborSampler.sample`, finished and in the GPU's memory."""
        self.graph.check_files()
        checked = checked_nodes(self.graph, seeds)
        layers = []
        try:
            nodes = {
                kind: _Padded(self.device.upload(torch.from_numpy(ids)), torch.tensor(len(ids)))
                for kind, ids in checked.items()
            }
            for draws, own_key in self._sampler.outwards(key):
                targets, picks = nodes, self._pick_all(draws, nodes, own_key)
                nodes = self._extend(targets, picks)
                layers.append((targets, picks, nodes))
        finally:
            self.device.wait()
        return [_as_layer(*layer) for layer in reversed(layers)]

    def _pick_all(self, draws: list[Draw], targets: _Nodes, key: int) -> dict[Kind, _Picks]:
        picks: dict[Kind, _Picks] = {}
        for number, draw in enumerate(draws):
            own_key = self._sampler.picker.key_of(number, key)
            picks |= self._pick(draw, targets[draw.target].buffer, own_key)
        return {kind: picks[kind] for kind in self._relations}

    def _pick(self, draw: Draw, nodes: Tensor, key: int) -> dict[Kind, _Picks]:
        launch, replace = self.device.launch, self._sampler.picker.replaces(draw.fanout)
        spans, offsets = (
            self._empty(len(draw.relations), len(nodes), 2),
            self._empty(len(nodes) + 1),
        )
        for kind, span in zip(draw.relations, spans, strict=True):
            launch(triton_picks.find_spans, self._relations[kind].indptr, nodes, span)
        joined = spans[0] if len(spans) == 1 else self._empty(len(nodes), 2)
        if len(spans) > 1:
            launch(triton_picks.join_spans, spans, joined)
        launch(triton_picks.count_picks, joined, draw.fanout, replace, offsets)
        room = len(nodes) * draw.fanout
        if not 0 <= room <= _MOST_PADDED_EDGES:
            (room,) = self.device.to_host(offsets[-1:]).tolist()
        edges = self._empty(room)
        launch(triton_picks.pick_edges, joined, offsets, replace, key, edges)
        if len(spans) == 1:
            return {draw.relations[0]: self._load(draw.relations[0], offsets, edges)}
        picks = {}
        for kind, span in zip(draw.relations, spans, strict=True):
            own = self._empty(len(offsets)), self._empty(room)
            launch(triton_picks.take_picks, span, offsets, edges, *own)
            picks[kind] = self._load(kind, *own)
        return picks

    def _load(self, kind: Kind, offsets: Tensor, edges: Tensor) -> _Picks:
        graph, count = self._relations[kind], self.device.download(offsets[-1:])

        def load(values: Tensor) -> _Padded:
            loaded = self._empty(len(edges))
            self.device.launch(triton_picks.load_neighbors, values, edges, loaded)
            return _Padded(loaded, count)

        ids = _Padded(edges, count) if graph.edge_ids is None else load(graph.edge_ids)
        return _Picks(offsets, load(graph.indices), ids)

    def _extend(self, targets: _Nodes, picks: Mapping[Kind, _Picks]) -> _Nodes:
        """The layer's source nodes. The picks' sources become places among them."""
        device, deduplicate, nodes = self.device, self._sampler.deduplicate, dict(targets)
        for kind, own in picks.items():
            source, _ = endpoints(kind)
            known, ids = nodes[source].buffer, own.sources.buffer
            if len(known) + len(ids) > (most := triton_numbering.MOST_PLACES):
                raise ValueError(f"on a GPU, a layer can have at most {most:,} nodes and edges")
            new = min(len(ids), self.graph.node_counts[source]) if deduplicate else len(ids)
            longer, count = self._empty(len(known) + new), self._empty(1)
            device.launch(triton_numbering.number_nodes, known, ids, deduplicate, longer, count)
            nodes[source] = _Padded(longer, device.download(count))
        return nodes

    def _empty(self, *shape: int) -> Tensor:
        return self.device.empty(shape, torch.int64)


def _as_layer(targets: _Nodes, picks: Mapping[Kind, _Picks], nodes: _Nodes) -> SampledSubgraph:
    def cut(typed: _Nodes) -> TypedIds:
        return as_given({kind: padded.cut for kind, padded in typed.items()})

    columns = {
        kind: CSCFormatBase(
            own.offsets[: len(targets[endpoints(kind)[1]].cut) + 1], own.sources.cut
        )
        for kind, own in picks.items()
    }
    edge_ids = {kind: own.edge_ids for kind, own in picks.items()}
    return SampledSubgraph(as_given(columns), cut(targets), cut(nodes), cut(edge_ids))
