"""Uniform neighbour sampling in short passes: find, count, pick, load, number.

Separate passes keep each loop short enough for its prefetches to run far ahead.
"""

from featstore_kernels.sample.numba_kernel import (
    count_picks,
    find_spans,
    load_neighbors,
    number_nodes,
    number_seeds,
    pick_edges,
    take_picks,
)

__all__ = [
    "count_picks",
    "find_spans",
    "load_neighbors",
    "number_nodes",
    "number_seeds",
    "pick_edges",
    "take_picks",
]
