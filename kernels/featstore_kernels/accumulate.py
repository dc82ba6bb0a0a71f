"""Sums neighbours' rows for a block of destinations, while the sources go by in chunks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint64

from featstore_kernels.copying import LINE
from featstore_kernels.intrinsics import Integers, address, kernel, prefetch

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


@kernel
def add_chunk(edges: Integers, rows: Any, sums: Any) -> None:
    """`sums[target] += rows[source]` for each of `edges`. Both are contiguous matrices."""
    width = rows.shape[1]
    row_bytes = width * rows.itemsize
    for edge in range(len(edges)):
        soon = min(edge + _EDGES_AHEAD, len(edges) - 1)
        for offset in range(0, min(row_bytes, _MOST_PREFETCHED_BYTES), LINE):
            prefetch(address(rows) + edges[soon, 0] * row_bytes + offset)
            prefetch(address(sums) + edges[soon, 1] * row_bytes + offset)
        source, target = uint64(edges[edge, 0]), uint64(edges[edge, 1])
        for column in range(uint64(width)):
            sums[target, column] += rows[source, column]


@kernel
def count_loops(indptr: Integers, indices: Integers, loops: Any) -> None:
    """Adds each node's number of edges from itself to `loops`."""
    for node in range(len(loops)):
        for edge in range(indptr[node], indptr[node + 1]):
            loops[node] += indices[edge] == node
