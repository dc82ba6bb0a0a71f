"""Sums the neighbours of a block of destinations, in one pass over the sources' rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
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
_NO_LOOP = 1 << 40  # No two places in a pass are so far apart.


class _Chunk(NamedTuple):
    """Consecutive sources, their rows, and their edges into each thread's destinations."""

    sources: range
    rows: Tensor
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
        self._shape, self._softmax_shape = self._messages(one_row).shape[1:], (0, 0)
        if form.attention:
            messages, keys = self._messages_and_keys(one_row, form.attention)
            self._shape = messages.shape[1:]
            self._softmax_shape = keys.size(1), 2 + keys.size(2)  # See `attend_chunk`.
        sent = math.prod(self._shape) + math.prod(self._softmax_shape)
        widest = max(sent, math.prod(sources.size()), math.prod(targets.size()), 1)
        self._shift = max(chunk_bytes // (widest * self._wide.itemsize), 1).bit_length() - 1

    @property
    def node_bytes(self) -> int:
        """What a pass keeps for each node of its block."""
        return (math.prod(self._shape) + math.prod(self._softmax_shape)) * self._wide.itemsize

    def of(self, block: range) -> Tensor:
        """A row for each node of `block`: the weighted sum of its sources' messages."""
        sums = self._zeros(len(block), *self._shape)
        if self._form.attention:
            self._attend(block, self._form.attention, sums)
        else:
            self._add(block, sums.view(len(block), -1).numpy())
        return sums

    def _add(self, block: range, sums: np.ndarray) -> None:
        for sources, read, shares in self._chunks(block):
            rows = self._messages(read).view(len(sources), -1)
            if (scales := self._form.source_scales) is not None:
                rows *= scales[sources.start : sources.stop, None]
            _on_threads([partial(add_chunk, own, rows.numpy(), sums[at]) for own, at in shares])

    def _attend(self, block: range, attention: Attention, sums: Tensor) -> None:
        softmax = self._zeros(len(block), *self._softmax_shape)
        softmax[:, :, 0] = -math.inf
        vector = self._zeros(0, 0) if attention.vector is None else self._on_host(attention.vector)

        def attend(rows: Tensor, shares: list[tuple[np.ndarray, slice]], first: int | None) -> None:
            """Skips the graph's loops if it is told the number of the `first` row's node."""
            messages, keys = (own.numpy() for own in self._messages_and_keys(rows, attention))
            given, calls = (messages, keys, vector.detach().numpy(), attention.slope), []
            for edges, at in shares:
                loop = _NO_LOOP if first is None else block.start + at.start - first
                kept = sums[at].numpy(), softmax[at].numpy()
                calls.append(partial(attend_chunk, edges, *given, loop, *kept))
            _on_threads(calls)

        spans = in_spans(block, 1 << self._shift)
        for span, own in zip(spans, read_spans(self._targets, spans), strict=True):
            at = slice(span.start - block.start, span.stop - block.start)
            queries = attention.queries(own.to(self._device, self._dtype))
            softmax[at, :, 2:] = self._on_host(queries)
            if attention.adds_loops:  # They replace the graph's.
                loops = np.arange(len(span), dtype=np.int32).repeat(2).reshape(-1, 2)
                attend(own, [(loops, at)], None)
        for sources, rows, shares in self._chunks(block):
            attend(rows, shares, sources.start if attention.adds_loops else None)
        sums /= softmax[:, :, 1:2].clamp_(min=1)  # Only a node with no edge has a total below 1.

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
            yield _Chunk(span, read, shares)

    def _messages(self, rows: Tensor) -> Tensor:
        project = self._form.project
        return self._on_host(project(rows.to(self._device, self._dtype)) if project else rows)

    def _messages_and_keys(self, rows: Tensor, attention: Attention) -> tuple[Tensor, Tensor]:
        messages, keys = attention.messages_and_keys(rows.to(self._device, self._dtype))
        return self._on_host(messages), self._on_host(keys)

    def _on_host(self, rows: Tensor) -> Tensor:
        return rows.to("cpu", self._wide).contiguous()

    def _zeros(self, *shape: int) -> Tensor:
        """NumPy asks for huge pages, which scattered additions need."""
        dtype = torch.empty(0, dtype=self._wide, device="cpu").numpy().dtype
        return torch.from_numpy(np.zeros(shape, dtype))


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
