"""Sums the neighbours of a block of destinations, in one pass over the sources' rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from featstore.feature import Feature
from featstore.sampling.adjacency import Adjacency
from featstore_kernels.accumulate import add_chunk, group_edges
from featstore_kernels.csc import count_keys
from featstore_kernels.threads import run_together, team_size

EDGE_BYTES = 8
"""What a pass keeps for each edge of its block."""
_EDGES_PER_THREAD = 1 << 16


def sum_neighbors(
    edges: Adjacency,
    block: range,
    feature: Feature,
    source_scales: Tensor | None,
    dtype: torch.dtype,
    chunk_bytes: int,
) -> Tensor:
    """A row for each node of `block`: the sum of its sources' rows, each times its scale."""
    width = math.prod(feature.size())
    shift = max(chunk_bytes // max(width * dtype.itemsize, 1), 1).bit_length() - 1
    indptr = np.asarray(edges.indptr[block.start : block.stop + 1])
    # NumPy asks for huge pages, which scattered additions need.
    sums = np.zeros((len(block), width), torch.empty(0, dtype=dtype).numpy().dtype)

    # Each thread takes destinations of its own, so no two add to one row.
    threads = min(team_size(), int(indptr[-1] - indptr[0]) // _EDGES_PER_THREAD + 1)
    shares = np.linspace(indptr[0], indptr[-1], threads + 1)[1:-1].astype(indptr.dtype)
    parts = [
        _Part(indptr[first : stop + 1], sums[first:stop], (len(feature) >> shift) + 1)
        for first, stop in itertools.pairwise([0, *indptr.searchsorted(shares), len(block)])
    ]
    _on_threads([partial(part.group, np.asarray(edges.indices), shift) for part in parts])
    wanted = np.flatnonzero(sum(part.counts for part in parts)).tolist()
    spans = [range(len(feature))[chunk << shift : chunk + 1 << shift] for chunk in wanted]
    for span, read in zip(spans, read_spans(feature, spans), strict=True):
        rows = read.to("cpu", dtype).reshape(len(span), width)
        if source_scales is not None:
            rows *= source_scales[span.start : span.stop, None]
        _on_threads([partial(part.add, span.start >> shift, rows.numpy()) for part in parts])
    return torch.from_numpy(sums).view(len(block), *feature.size())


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

    def __init__(self, indptr: np.ndarray, sums: np.ndarray, chunks: int) -> None:
        self._indptr, self._sums = indptr, sums
        self._edges = np.empty((indptr[-1] - indptr[0], 2), np.int32)
        self.counts = np.zeros(chunks, np.int64)

    def group(self, indices: np.ndarray, shift: int) -> None:
        count_keys(indices[self._indptr[0] : self._indptr[-1]], 0, shift, self.counts)
        self._ends = self.counts.cumsum() - self.counts
        group_edges(self._indptr, indices, shift, self._ends, self._edges)

    def add(self, chunk: int, rows: np.ndarray) -> None:
        end = self._ends[chunk]
        add_chunk(self._edges[end - self.counts[chunk] : end], rows, self._sums)


def _on_threads(calls: Sequence[Callable[[], None]]) -> None:
    unclaimed = iter(calls)
    run_together(lambda: [call() for call in unclaimed], len(calls))
