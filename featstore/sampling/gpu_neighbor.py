"""Uniform neighbour sampling on a GPU, which gives the same batches as the CPU.

The fanouts bound every size, so all layers are queued into padded buffers, and the host waits once
to learn where to cut them.
"""

from __future__ import annotations

import mmap
import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from featstore.runtime import pages
from featstore.runtime.devices import Device
from featstore.sampling.adjacency import Adjacency, for_random_reads
from featstore.sampling.neighbor import Draw, NeighborSampler, checked_seeds
from featstore.sampling.subgraph import CSCFormatBase, SampledSubgraph, TypedIds
from featstore.sampling.topology import Topology
from featstore.sampling.types import Kind, as_given, endpoints
from featstore_kernels.intrinsics import Integers
from featstore_kernels.sample import triton_kernel as kernels

_MOST_PADDED_EDGES = 1 << 22  # For a larger layer, the host waits to learn its true size.
_placing = threading.Lock()


class GpuEdges(NamedTuple):
    """An `Adjacency` as tensors, which a GPU's kernels may read while this object lives."""

    indptr: Tensor
    indices: Tensor
    edge_ids: Tensor | None
    locks: list[object]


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
        """`sampler` on `device`, or None if it is not uniform or the GPU cannot read its graph."""
        graph, picker = sampler.graph, sampler.picker
        if not picker.is_uniform or graph.total_num_nodes > kernels.MOST_NODES:
            return None
        graph.check_files()
        relations = {}
        for kind, edges in picker.relations.items():
            if (reached := _place(graph, edges, device)) is None:
                return None
            relations[kind] = reached
        return cls(sampler, relations, device.for_ids)

    def sample(self, seeds: Any, key: int) -> list[SampledSubgraph]:
        """As `NeighborSampler.sample`. The layers are in the GPU's memory, and ready for use."""
        checked = checked_seeds(self.graph, seeds)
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
        spans = self._empty(len(draw.relations), len(nodes), 2)
        offsets = self._empty(len(nodes) + 1)
        for kind, span in zip(draw.relations, spans, strict=True):
            launch(kernels.find_spans, self._relations[kind].indptr, nodes, span)
        joined = spans[0] if len(spans) == 1 else self._empty(len(nodes), 2)
        if len(spans) > 1:
            launch(kernels.join_spans, spans, joined)
        launch(kernels.count_picks, joined, draw.fanout, replace, offsets)
        room = len(nodes) * draw.fanout
        if not 0 <= room <= _MOST_PADDED_EDGES:
            (room,) = self.device.to_host(offsets[-1:]).tolist()
        edges = self._empty(room)
        launch(kernels.pick_edges, joined, offsets, replace, key, edges)
        if len(spans) == 1:
            return {draw.relations[0]: self._load(draw.relations[0], offsets, edges)}
        picks = {}
        for kind, span in zip(draw.relations, spans, strict=True):
            own = self._empty(len(offsets)), self._empty(room)
            launch(kernels.take_picks, span, offsets, edges, *own)
            picks[kind] = self._load(kind, *own)
        return picks

    def _load(self, kind: Kind, offsets: Tensor, edges: Tensor) -> _Picks:
        graph, count = self._relations[kind], self.device.download(offsets[-1:])

        def load(values: Tensor) -> _Padded:
            loaded = self._empty(len(edges))
            self.device.launch(kernels.load_neighbors, values, edges, loaded)
            return _Padded(loaded, count)

        ids = _Padded(edges, count) if graph.edge_ids is None else load(graph.edge_ids)
        return _Picks(offsets, load(graph.indices), ids)

    def _extend(self, targets: _Nodes, picks: Mapping[Kind, _Picks]) -> _Nodes:
        """Returns the layer's sources, and replaces the picks' sources by positions in them."""
        device, deduplicate, nodes = self.device, self._sampler.deduplicate, dict(targets)
        for kind, own in picks.items():
            source, _ = endpoints(kind)
            known, ids = nodes[source].buffer, own.sources.buffer
            if len(known) + len(ids) > (most := kernels.MOST_PLACES):
                raise ValueError(f"on a GPU, a layer can have at most {most:,} nodes and edges")
            new = min(len(ids), self.graph.node_counts[source]) if deduplicate else len(ids)
            longer, count = self._empty(len(known) + new), self._empty(1)
            device.launch(kernels.number_nodes, known, ids, deduplicate, longer, count)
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


def _place(graph: Topology, edges: Adjacency, device: Device) -> GpuEdges | None:
    """Puts `edges` where `Graph.to` said, at their first use. None if `device` cannot read them."""
    if graph.gpu_memory is None and edges.files:
        return None
    with _placing:
        placed: dict[Device, GpuEdges | None] = graph.gpu_edges.setdefault(edges, {})
        if device not in placed:
            tensors = [torch.from_numpy(_lockable(array)) for array in edges.arrays]
            placed[device] = (_upload if graph.gpu_memory == "cuda" else _lock)(tensors, device)
        return placed[device]


def _upload(tensors: list[Tensor], device: Device) -> GpuEdges:
    try:
        indptr, indices, *ids = map(device.upload, tensors)
    finally:
        device.wait()
    return GpuEdges(indptr, indices, ids[0] if ids else None, [])


def _lock(tensors: list[Tensor], device: Device) -> GpuEdges | None:
    locks = [device.page_lock(tensor) for tensor in tensors]
    indptr, indices, *ids = tensors
    is_locked = all(lock is not None for lock in locks)
    return GpuEdges(indptr, indices, ids[0] if ids else None, locks) if is_locked else None


def _lockable(array: Integers) -> Integers:
    """The array if it has pages of its own in RAM, which can be locked, and otherwise a copy."""
    whole = pages.memmap_of(array)
    if whole is None and array.nbytes >= pages.HUGE_PAGE:
        return array
    copy = pages.zeros(len(array), np.int32 if np.can_cast(array.dtype, np.int32) else np.int64)
    if whole is not None:
        whole.base.madvise(mmap.MADV_SEQUENTIAL)
    copy[:] = array
    if whole is not None:
        for_random_reads(array)
    return copy
