"""Sums neighbours' rows for a block of destinations, while the sources go by in chunks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint64

from featstore_kernels.copying import LINE
from featstore_kernels.intrinsics import Integers, address, inlined, kernel, prefetch

_EDGES_AHEAD = 8
_MOST_PREFETCHED_BYTES = 1024


@kernel
def group_edges(
    indptr: Integers, indices: Integers, shift: int, cursors: Integers, edges: Integers
) -> None:
    """Sorts the edges of `indptr` by their source's chunk, which is `source >> shift`.

    `cursors` `[chunks]` says where each chunk starts in `edges` `[n, 2]`, and afterwards where it
    ends. An edge becomes its source's place in the chunk and its destination's in `indptr`.
    """
    for target in range(len(indptr) - 1):
        for edge in range(indptr[target], indptr[target + 1]):
            source = np.int64(indices[edge])
            chunk = source >> shift
            at = cursors[chunk]
            edges[at, 0], edges[at, 1] = source - (chunk << shift), target
            cursors[chunk] = at + 1


@inlined
def _prefetch_rows(edges: Integers, edge: int, rows: Any, sums: Any) -> None:
    """Asks for the two rows of an edge that comes soon after `edge`."""
    soon, row_bytes = min(edge + _EDGES_AHEAD, len(edges) - 1), rows.strides[0]
    for offset in range(0, min(row_bytes, _MOST_PREFETCHED_BYTES), LINE):
        prefetch(address(rows) + edges[soon, 0] * row_bytes + offset)
        prefetch(address(sums) + edges[soon, 1] * row_bytes + offset)


@kernel
def add_chunk(edges: Integers, rows: Any, sums: Any) -> None:
    """`sums[target] += rows[source]` for each of `edges`. Both are contiguous matrices."""
    for edge in range(len(edges)):
        _prefetch_rows(edges, edge, rows, sums)
        source, target = uint64(edges[edge, 0]), uint64(edges[edge, 1])
        for column in range(uint64(rows.shape[1])):
            sums[target, column] += rows[source, column]


@kernel
def attend_chunk(
    edges: Integers, rows: Any, scores: Any, slope: float, loop: int, sums: Any, softmax: Any
) -> None:
    """As `add_chunk`, with each head's weights from a softmax over a destination's edges.

    `rows` and `sums` are `[n, heads, width]`, and the sources' `scores` `[n, heads]`. `softmax`
    `[destinations, heads, 3]` has a destination's own score, the largest logit so far, and the
    total of the weights. Sums and totals are relative to that logit, so nothing overflows. An edge
    whose source minus its destination equals `loop` is skipped.
    """
    real = rows.dtype.type
    for edge in range(len(edges)):
        _prefetch_rows(edges, edge, rows, sums)
        soon = edges[min(edge + _EDGES_AHEAD, len(edges) - 1), 1]
        prefetch(address(softmax) + soon * softmax.strides[0])
        if edges[edge, 0] - edges[edge, 1] == loop:
            continue
        source, target = uint64(edges[edge, 0]), uint64(edges[edge, 1])
        for head in range(uint64(rows.shape[1])):
            logit = scores[source, head] + softmax[target, head, 0]
            logit *= real(1) if logit > 0 else real(slope)
            largest = softmax[target, head, 1]
            ratio = np.exp(-abs(logit - largest))
            kept, weight = (ratio, real(1)) if logit > largest else (real(1), ratio)
            softmax[target, head, 1] = max(logit, largest)
            softmax[target, head, 2] = kept * softmax[target, head, 2] + weight
            for column in range(uint64(rows.shape[2])):
                earlier = sums[target, head, column]
                sums[target, head, column] = kept * earlier + weight * rows[source, head, column]


@kernel
def count_loops(indptr: Integers, indices: Integers, loops: Any) -> None:
    """Adds each node's number of edges from itself to `loops`."""
    for node in range(len(loops)):
        for edge in range(indptr[node], indptr[node + 1]):
            loops[node] += indices[edge] == node
