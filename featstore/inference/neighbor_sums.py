"""Sums the neighbours of a block of destinations, in one pass over the sources' rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from featstore.feature import Feature
from featstore.inference.sum_forms import Attention, RelationForm
from featstore.sampling.adjacency import Adjacency
from featstore_kernels.accumulate import add_chunk, attend_chunk, group_edges
from featstore_kernels.csc import count_keys
from featstore_kernels.threads import run_together, team_size

EDGE_BYTES = 8
"""What a pass keeps for each edge of its block."""
_EDGES_PER_THREAD = 1 << 16
_SOFTMAX_VALUES = 3  # For each head of a destination; see `attend_chunk`.
_NO_LOOP = 1 << 40  # No two places in a pass are so far apart.


class _Chunk(NamedTuple):
    """Consecutive sources, their messages, and their edges into each thread's destinations."""

    sources: range
    messages: Tensor
    shares: list[tuple[np.ndarray, slice]]


class NeighborSums:
    """Sums the messages along one relation. A source's *message* is its row after any projection.

    Projections run on `device` in `dtype`. Sums are on the CPU, in float32 at least.
    """

    def __init__(
        self,
        edges: Adjacency,
        form: RelationForm,
        sources: Feature,
        targets: Feature,
        device: torch.device,
        dtype: torch.dtype,
        chunk_bytes: int,
    ) -> None:
        self._edges, self._form, self._sources, self._targets = edges, form, sources, targets
        self._device, self._dtype = device, dtype
        self._wide = torch.promote_types(dtype, torch.float32)
        one_row = torch.zeros(1, *sources.size(), device="cpu")
        self._shape = self._projected(one_row, form.project).shape[1:]
        widest = max(map(math.prod, [self._shape, sources.size(), targets.size(), [1]]))
        self._shift = max(chunk_bytes // (widest * self._wide.itemsize), 1).bit_length() - 1

    @property
    def node_bytes(self) -> int:
        """What a pass keeps for each node of its block."""
        softmax = self._shape[0] * _SOFTMAX_VALUES if self._form.attention else 0
        return (math.prod(self._shape) + softmax) * self._wide.itemsize

    def of(self, block: range) -> Tensor:
        """A row for each node of `block`: the weighted sum of its sources' messages."""
        # NumPy asks for huge pages, which scattered additions need.
        dtype = torch.empty(0, dtype=self._wide, device="cpu").numpy().dtype
        sums = torch.from_numpy(np.zeros((len(block), *self._shape), dtype))
        if self._form.attention:
            self._attend(block, self._form.attention, sums)
        else:
            self._add(block, sums.view(len(block), -1).numpy())
        return sums

    def _add(self, block: range, sums: np.ndarray) -> None:
        for sources, messages, shares in self._chunks(block):
            rows = messages.view(len(sources), -1)
            if (scales := self._form.source_scales) is not None:
                rows *= scales[sources.start : sources.stop, None]
            _on_threads([partial(add_chunk, own, rows.numpy(), sums[at]) for own, at in shares])

    def _attend(self, block: range, attention: Attention, sums: Tensor) -> None:
        softmax = self._begin_softmax(block, attention, sums)
        for sources, messages, shares in self._chunks(block):
            given = messages.numpy(), _scores(messages, attention.source_vector).numpy()
            calls = []
            for edges, at in shares:
                loop = block.start + at.start - sources.start if attention.adds_loops else _NO_LOOP
                kept = sums[at].numpy(), softmax[at].numpy()
                calls.append(partial(attend_chunk, edges, *given, attention.slope, loop, *kept))
            _on_threads(calls)
        sums /= softmax[:, :, 2:].clamp_(min=1)  # Only a node with no edge has a total below 1.

    def _begin_softmax(self, block: range, attention: Attention, sums: Tensor) -> Tensor:
        """Scores the destinations. A layer's own loops go in now, and replace the graph's."""
        softmax = sums.new_zeros(*sums.shape[:2], _SOFTMAX_VALUES)
        softmax[:, :, 1] = -math.inf
        spans = in_spans(block, 1 << self._shift)
        for span, read in zip(spans, read_spans(self._targets, spans), strict=True):
            at = slice(span.start - block.start, span.stop - block.start)
            own = self._projected(read, attention.project_target)
            softmax[at, :, 0] = _scores(own, attention.target_vector)
            if attention.adds_loops:
                logits = softmax[at, :, 0] + _scores(own, attention.source_vector)
                softmax[at, :, 1], softmax[at, :, 2] = F.leaky_relu(logits, attention.slope), 1
                sums[at] = own
        return softmax

    def _chunks(self, block: range) -> Iterator[_Chunk]:
        """Reads, in their order, the chunks of sources that have an edge into `block`."""
        indptr = np.asarray(self._edges.indptr[block.start : block.stop + 1])
        indices, shift, count = np.asarray(self._edges.indices), self._shift, len(self._sources)
        # Each thread takes destinations of its own, so no two add to one row.
        threads = min(team_size(), int(indptr[-1] - indptr[0]) // _EDGES_PER_THREAD + 1)
        cuts = np.linspace(indptr[0], indptr[-1], threads + 1)[1:-1].astype(indptr.dtype)
        parts = [
            _Part(indptr, slice(first, stop), (count >> shift) + 1)
            for first, stop in itertools.pairwise([0, *indptr.searchsorted(cuts), len(block)])
        ]
        _on_threads([partial(part.group, indices, shift) for part in parts])
        wanted = np.flatnonzero(sum(part.counts for part in parts)).tolist()
        spans = [range(count)[chunk << shift : chunk + 1 << shift] for chunk in wanted]
        for span, read in zip(spans, read_spans(self._sources, spans), strict=True):
            shares = [(part.edges_from(span.start >> shift), part.targets) for part in parts]
            yield _Chunk(span, self._projected(read, self._form.project), shares)

    def _projected(self, rows: Tensor, project: Callable[[Tensor], Tensor] | None) -> Tensor:
        rows = project(rows.to(self._device, self._dtype)) if project else rows
        return rows.to("cpu", self._wide).contiguous()


def _scores(messages: Tensor, vector: Tensor) -> Tensor:
    return (messages * vector.to(messages)).sum(-1)


def in_spans(nodes: range, length: int) -> list[range]:
    return [nodes[first : first + length] for first in range(0, len(nodes), length)]


def read_spans(feature: Feature, spans: Sequence[range]) -> Iterator[Tensor]:
    """Yields each span's rows, and reads the next span while the caller works on them."""
    reads = (next(feature.read_async(np.arange(span.start, span.stop))) for span in spans)
    upcoming = next(reads, None)
    while upcoming is not None:
        rows = upcoming.wait()
        upcoming = next(reads, None)
        yield rows


class _Part:
    """One thread's destinations, with their edges in the order of the sources' chunks."""

    def __init__(self, indptr: np.ndarray, targets: slice, chunks: int) -> None:
        self.targets, self._indptr = targets, indptr[targets.start : targets.stop + 1]
        self._edges = np.empty((self._indptr[-1] - self._indptr[0], 2), np.int32)
        self.counts = np.zeros(chunks, np.int64)

    def group(self, indices: np.ndarray, shift: int) -> None:
        count_keys(indices[self._indptr[0] : self._indptr[-1]], 0, shift, self.counts)
        self._ends = self.counts.cumsum() - self.counts
        group_edges(self._indptr, indices, shift, self._ends, self._edges)

    def edges_from(self, chunk: int) -> np.ndarray:
        end = self._ends[chunk]
        return self._edges[end - self.counts[chunk] : end]


def _on_threads(calls: Sequence[Callable[[], None]]) -> None:
    unclaimed = iter(calls)
    run_together(lambda: [call() for call in unclaimed], len(calls))
