"""Sums neighbours' rows for a block of destinations, while the sources go by in chunks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint64

from featstore_kernels.compiling import inlined, kernel
from featstore_kernels.copying import LINE
from featstore_kernels.intrinsics import Integers, address, prefetch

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
    soon = min(edge + _EDGES_AHEAD, len(edges) - 1)
    for offset in range(0, min(rows.strides[0], _MOST_PREFETCHED_BYTES), LINE):
        prefetch(address(rows) + edges[soon, 0] * rows.strides[0] + offset)
    for offset in range(0, min(sums.strides[0], _MOST_PREFETCHED_BYTES), LINE):
        prefetch(address(sums) + edges[soon, 1] * sums.strides[0] + offset)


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
    edges: Integers,
    rows: Any,
    keys: Any,
    vector: Any,
    slope: float,
    loop: int,
    sums: Any,
    softmax: Any,
) -> None:
    """As `add_chunk`, with each head's weights from a softmax over a destination's edges.

    `rows` and `sums` are `[n, heads, width]`, and the sources' `keys` `[n, heads, k]`. A logit is
    `vector @ leaky_relu(key + query, slope)`, or `key @ query` if `vector` `[heads, k]` is empty.
    `softmax` `[destinations, heads, 2 + k]` has the largest logit so far, the total of the weights
    and the query. Sums and totals are relative to that logit, so nothing overflows. An edge is
    skipped if its source minus its destination equals `loop`.
    """
    real = rows.dtype.type
    for edge in range(len(edges)):
        _prefetch_rows(edges, edge, rows, sums)
        _prefetch_rows(edges, edge, keys, softmax)
        if edges[edge, 0] - edges[edge, 1] == loop:
            continue
        source, target = uint64(edges[edge, 0]), uint64(edges[edge, 1])
        for head in range(uint64(rows.shape[1])):
            logit = real(0)
            for i in range(uint64(keys.shape[2])):
                key, query = keys[source, head, i], softmax[target, head, i + uint64(2)]
                if len(vector):
                    both = key + query
                    key = max(both, real(0)) + real(slope) * min(both, real(0))
                    query = vector[head, i]
                logit += key * query
            largest = softmax[target, head, 0]
            ratio = np.exp(-abs(logit - largest))
            kept, weight = (ratio, real(1)) if logit > largest else (real(1), ratio)
            softmax[target, head, 0] = max(logit, largest)
            softmax[target, head, 1] = kept * softmax[target, head, 1] + weight
            for column in range(uint64(rows.shape[2])):
                earlier = sums[target, head, column]
                sums[target, head, column] = kept * earlier + weight * rows[source, head, column]


@kernel
def count_loops(indptr: Integers, indices: Integers, loops: Any) -> None:
    """Adds each node's number of edges from itself to `loops`."""
    for node in range(len(loops)):
        for edge in range(indptr[node], indptr[node + 1]):
            loops[node] += indices[edge] == node
