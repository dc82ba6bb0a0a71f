"""Neighbour sampling in short passes: find spans, count, pick edges, load and number neighbours.

Separate passes keep each loop short enough for its prefetches to run far ahead. `numba_kernel` and
`triton_kernel` have the same passes, and give the same samples. A node's *span* is the position of
its first edge, and its degree.
"""
