"""Uniform neighbour sampling on a GPU, which gives the same batches as the CPU.

The fanouts bound every size. So all layers of several batches are queued into padded matrices,
with one set of launches, and the host learns only afterwards where to cut them.
"""

from __future__ import annotations

import functools
import mmap
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from featstore.dtypes import Ids
from featstore.runtime import pages
from featstore.runtime.devices import Device, Gpu
from featstore.sampling.adjacency import Adjacency, for_random_reads
from featstore.sampling.neighbor import Draw, NeighborSampler
from featstore.sampling.subgraph import CSCFormatBase, SampledSubgraph, TypedIds
from featstore.sampling.topology import Topology
from featstore.sampling.types import Kind, as_given
from featstore_kernels.intrinsics import Integers
from featstore_kernels.sample import triton_kernel as kernels

Seeds = Mapping[Kind, Ids]
"""One batch's seeds, as `checked_seeds` gives them."""

_MOST_BATCHES = 8
_MOST_PADDED_EDGES = 1 << 22  # For a larger layer, the host waits to learn its true size.
_MOST_TOGETHER = 18 << 20  # Padded nodes and edges, each with about 28 bytes of scratch memory.
_placing = threading.Lock()


class GpuEdges(NamedTuple):
    """An `Adjacency` as tensors, which a GPU's kernels may read while this object lives."""

    indptr: Tensor
    indices: Tensor
    edge_ids: Tensor | None
    locks: list[object]


class Sample(NamedTuple):
    layers: list[SampledSubgraph]
    tensors: list[Tensor]
    """All that the layers hold."""


class GpuNeighborSampler:
    """A `NeighborSampler` whose graph a GPU can read.

    Args:
        loads_edge_ids: Whether every batch's edge ids will be used. If not, they are looked up
            only for a batch that is asked for them.
    """

    def __init__(
        self,
        sampler: NeighborSampler,
        relations: Mapping[Kind, GpuEdges],
        device: Gpu,
        loads_edge_ids: bool,
    ) -> None:
        self.graph, self.sampler, self.relations = sampler.graph, sampler, relations
        self.device, self.loads_edge_ids = device, loads_edge_ids
        self.has_edge_ids = any(edges.edge_ids is not None for edges in relations.values())

    @classmethod
    def like(
        cls, sampler: NeighborSampler, device: Gpu, loads_edge_ids: bool
    ) -> GpuNeighborSampler | None:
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
        return cls(sampler, relations, device, loads_edge_ids)

    def batches_together(self, seeds: Seeds) -> int:
        """How many batches like this one to sample at once."""
        nodes, edges = {kind: len(ids) for kind, ids in seeds.items()}, 1
        for draws, _ in self.sampler.outwards(0):
            for draw, room in [(draw, nodes[draw.target] * draw.fanout) for draw in draws]:
                if draw.fanout < 0 or room > _MOST_PADDED_EDGES:
                    return 1
                for kind in draw.relations:
                    source, _ = self.sampler.picker.ends[kind]
                    nodes[source] += self.most_new_nodes(source, room)
                    edges += room
        return min(max(_MOST_TOGETHER // (edges + sum(nodes.values())), 1), _MOST_BATCHES)

    def queue(self, seeds: Sequence[Seeds], keys: Sequence[int], device: Gpu) -> PaddedSamples:
        """Begins `NeighborSampler.sample` for some batches, in one of the GPU's queues."""
        return PaddedSamples(self, seeds, keys, device)

    def most_new_nodes(self, kind: Kind, edges: int) -> int:
        return min(edges, self.graph.node_counts[kind]) if self.sampler.deduplicate else edges

    def edge_ids(self, edges: Sequence[Mapping[Kind, Tensor]]) -> list[TypedIds]:
        """The graph's ids for the finished positions of each layer's edges, with one wait."""
        device = self.device.for_ids
        try:
            layers = [{k: self.load_edge_ids(device, k, own[k]) for k in own} for own in edges]
        finally:
            device.wait()
        for layer in layers:
            device.hand_over(*layer.values())
        return list(map(as_given, layers))

    def load_edge_ids(self, device: Gpu, kind: Kind, edges: Tensor) -> Tensor:
        if (known := self.relations[kind].edge_ids) is None:
            return edges
        ids = device.empty(edges.shape, torch.int64)
        device.launch(kernels.load_edge_ids, known, edges, ids)
        return ids


class _Padded(NamedTuple):
    """A list for each batch, as the rows of a matrix."""

    matrix: Tensor
    lengths: int
    """Which row of the sizes has their lengths. The seeds' come first, and then the kernels'."""


class _PaddedEdges(NamedTuple):
    indptr: Tensor
    sources: _Padded
    edges: Tensor


_Nodes = dict[Kind, _Padded]


class PaddedSamples:
    """Some batches that `device` is sampling. Once it has finished, call `cut`."""

    def __init__(
        self, owner: GpuNeighborSampler, seeds: Sequence[Seeds], keys: Sequence[int], device: Gpu
    ) -> None:
        self._owner, self._device, self._batches = owner, device, len(seeds)
        self._matrix_bytes = self._passing_bytes = 0
        sampler, kinds = owner.sampler, list(owner.graph.node_counts)
        plans = [list(sampler.outwards(key)) for key in keys]
        draw_keys = [
            [sampler.picker.key_of(i, key) for draws, key in plan for i in range(len(draws))]
            for plan in plans
        ]
        self._keys = iter(device.to_device(np.array(draw_keys, np.int64).T.copy()))
        self._seed_counts = [[len(own[kind]) for own in seeds] for kind in kinds]
        self._counts = self._empty(2 * len(plans[0]) * len(owner.relations), len(seeds))
        self._lists = 0
        """How many rows of `_counts` have been given out."""
        self._nodes: list[_Nodes] = [
            {
                kind: _Padded(self._upload([own[kind] for own in seeds]), i)
                for i, kind in enumerate(kinds)
            }
        ]
        self._edges: list[dict[Kind, _PaddedEdges]] = []
        for draws, _ in plans[0]:
            picks = {kind: own for draw in draws for kind, own in self._pick(draw).items()}
            self._nodes.append(dict(self._nodes[-1]))
            self._edges.append({kind: self._number(kind, picks[kind]) for kind in owner.relations})
        self._counts = device.download(self._counts)
        owner.graph.scratch.count_on_gpu(self)

    @property
    def scratch_bytes(self) -> int:
        """The padded matrices, and the largest of the tables that number a layer's nodes."""
        return self._matrix_bytes + self._passing_bytes

    def cut(self) -> list[Sample]:
        """Queues the copying of each batch's lists to tensors of their own."""
        owner, sizes = self._owner, self._seed_counts + self._counts.tolist()
        lists: list[list[Tensor]] = []

        def cut(matrix: Tensor, lengths: list[int]) -> list[Tensor]:
            lists.append(self._device.cut_rows(matrix, lengths))
            return lists[-1]

        distinct = {own.lengths: own.matrix for typed in self._nodes for own in typed.values()}
        node_lists = {row: cut(matrix, sizes[row]) for row, matrix in distinct.items()}
        nodes = [
            self._by_batch({kind: node_lists[own.lengths] for kind, own in typed.items()})
            for typed in self._nodes
        ]
        columns, edges = [], []
        for targets, typed in zip(self._nodes, self._edges, strict=False):
            own_columns, own_edges = {}, {}
            for kind, (indptr, (sources, row), positions) in typed.items():
                counts = sizes[targets[owner.sampler.picker.ends[kind][1]].lengths]
                arrays = cut(indptr, [count + 1 for count in counts]), cut(sources, sizes[row])
                own_columns[kind] = list(map(CSCFormatBase, *arrays))
                own_edges[kind] = cut(positions, sizes[row])
            columns.append(self._by_batch(own_columns))
            edges.append(own_edges)
        samples = []
        for batch, tensors in enumerate(zip(*lists, strict=True)):
            ids = self._edge_ids([{kind: own[kind][batch] for kind in own} for own in edges])
            layers = [
                SampledSubgraph(csc[batch], nodes[i][batch], nodes[i + 1][batch], ids[i])
                for i, csc in enumerate(columns)
            ]
            samples.append(Sample(layers[::-1], list(tensors)))
        return samples

    def _pick(self, draw: Draw) -> dict[Kind, _PaddedEdges]:
        device, owner, nodes = self._device, self._owner, self._nodes[-1][draw.target].matrix
        (batches, count), replace = nodes.shape, owner.sampler.picker.replaces(draw.fanout)
        graphs = [owner.relations[kind] for kind in draw.relations]
        spans = [self._empty(batches, count, 3) for _ in graphs]
        offsets, indptrs = self._empty(batches, count + 1), [graph.indptr for graph in graphs]
        device.launch(kernels.count_picks, indptrs, nodes, draw.fanout, replace, spans, offsets)
        if not 0 <= (room := count * draw.fanout) <= _MOST_PADDED_EDGES:
            room = int(np.diff(device.to_host(offsets[:, -1]), prepend=0).max())
        shapes = (batches, count + 1), (batches, room), (batches, room)
        picks = [kernels.Picks(*(self._empty(*shape) for shape in shapes)) for _ in graphs]
        row, counts = self._take_counts(len(graphs))
        indices, keys = [graph.indices for graph in graphs], next(self._keys)
        device.launch(kernels.pick_edges, indices, spans, offsets, replace, keys, picks, counts)
        return {
            kind: _PaddedEdges(own.indptr, _Padded(own.sources, row + i), own.edges)
            for i, (kind, own) in enumerate(zip(draw.relations, picks, strict=True))
        }

    def _number(self, kind: Kind, picks: _PaddedEdges) -> _PaddedEdges:
        """Adds the picks' sources to the newest nodes, and replaces them by their positions."""
        owner, batches, nodes = self._owner, self._batches, self._nodes[-1]
        source, _ = owner.sampler.picker.ends[kind]
        known, (ids, edge_counts) = nodes[source].matrix, picks.sources
        if known.numel() + ids.numel() + batches > (most := kernels.MOST_PLACES):
            raise ValueError(f"on a GPU, a layer can have at most {most:,} nodes and edges")
        longer = self._empty(batches, known.shape[1] + owner.most_new_nodes(source, ids.shape[1]))
        numbers, (row, counts) = self._empty(*ids.shape), self._take_counts(1)
        arguments = known, ids, owner.sampler.deduplicate, longer, numbers, counts
        self._device.launch(kernels.number_nodes, *arguments)
        self._passing_bytes = max(self._passing_bytes, kernels.numbering_bytes(*arguments[:4]))
        nodes[source], edges = _Padded(longer, row), picks.edges
        if owner.loads_edge_ids:
            edges = owner.load_edge_ids(self._device, kind, edges)
            self._matrix_bytes += 0 if edges is picks.edges else edges.nbytes
        return _PaddedEdges(picks.indptr, _Padded(numbers, edge_counts), edges)

    def _take_counts(self, lists: int) -> tuple[int, Tensor]:
        """Rows for kernels to put lengths in, and where the first of them is among the sizes."""
        first, self._lists = self._lists, self._lists + lists
        return len(self._seed_counts) + first, self._counts[first : self._lists]

    def _edge_ids(self, edges: list[dict[Kind, Tensor]]) -> list[Any]:
        """Each layer's `original_edge_ids`, or a function that looks them up."""
        owner = self._owner
        if owner.loads_edge_ids or not owner.has_edge_ids:
            return list(map(as_given, edges))
        lazy = _LazyEdgeIds(owner, edges)
        return [functools.partial(lazy.of_layer, i) for i in range(len(edges))]

    def _by_batch(self, typed: Mapping[Kind, list[Any]]) -> list[Any]:
        if None in typed:
            return typed[None]
        return [{kind: own[i] for kind, own in typed.items()} for i in range(self._batches)]

    def _upload(self, seeds: list[Ids]) -> Tensor:
        padded = np.full((len(seeds), max(map(len, seeds))), -1)
        for row, ids in zip(padded, seeds, strict=True):
            row[: ids.size] = ids
        self._matrix_bytes += padded.nbytes
        return self._device.to_device(padded)

    def _empty(self, *shape: int) -> Tensor:
        matrix = self._device.empty(shape, torch.int64)
        self._matrix_bytes += matrix.nbytes
        return matrix


class _LazyEdgeIds:
    """Looks up all layers' edge ids together, when the first is asked for."""

    def __init__(self, owner: GpuNeighborSampler, edges: list[dict[Kind, Tensor]]) -> None:
        self._owner, self._edges = owner, edges
        self._ids: list[TypedIds] = []

    def of_layer(self, number: int) -> TypedIds:
        self._ids = self._ids or self._owner.edge_ids(self._edges)
        return self._ids[number]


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
