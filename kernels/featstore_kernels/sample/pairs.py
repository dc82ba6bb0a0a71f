"""Kernels on pairs of nodes: negatives, edges to leave out, and nodes that belong to one seed."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from featstore_kernels.csc import expand_columns
from featstore_kernels.intrinsics import address_of, inlined, kernel, prefetch
from featstore_kernels.random import random_below, random_bits
from featstore_kernels.sample.numba_kernel import load_neighbors

Integers = NDArray[np.integer[Any]]
_AHEAD = 16


@kernel
def draw_negatives(
    given: Integers,
    num_targets: int,
    key: int,
    relation: int,
    pairs: Integers,
    labels: NDArray[np.float32],
    origins: Integers,
) -> None:
    """Fills `pairs` with `given` `[n, 2]`, and then as many of each one's source to anywhere."""
    stream, place = random_bits(key, relation), len(given)
    ratio = len(pairs) // max(len(given), 1) - 1
    for i in range(len(given)):
        pairs[i, 0], pairs[i, 1], labels[i], origins[i] = given[i, 0], given[i, 1], 1, i
        for _ in range(ratio):
            pairs[place, 0], pairs[place, 1] = given[i, 0], random_below(stream, place, num_targets)
            labels[place], origins[place] = 0, i
            place += 1


@kernel
def drop_pairs(
    indptr: Integers,
    indices: Integers,
    sources: Integers,
    targets: Integers,
    pairs: Integers,
    suspects: NDArray[np.bool_],
    keep: NDArray[np.bool_],
    new_indptr: Integers,
) -> None:
    """Clears `keep` for a layer's edges that are among `pairs`, and fills `new_indptr`.

    `pairs` `[n, 2]` is sorted by destination, then source. `suspects`, whose length is a power of
    two, is set at the low bits of every destination in it.
    """
    dropped = new_indptr[0] = 0
    for column in range(len(indptr) - 1):
        target = targets[column]
        if suspects[target & (len(suspects) - 1)]:
            low = _first_at_least(pairs, 1, target, 0, len(pairs))
            high = _first_at_least(pairs, 1, target + 1, low, len(pairs))
            for edge in range(indptr[column], indptr[column + 1] if low < high else 0):
                source = sources[indices[edge]]
                found = _first_at_least(pairs, 0, source, low, high)
                if found < high and pairs[found, 0] == source:
                    keep[edge] = False
                    dropped += 1
        new_indptr[column + 1] = indptr[column + 1] - dropped


@inlined
def _first_at_least(pairs: Integers, end: int, value: int, low: int, high: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        if pairs[middle, end] < value:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def number_in_trees(
    ids: Integers, owners: Integers, cells: Integers, nodes: Integers, trees: Integers, count: int
) -> int:
    """`number_nodes`, where `ids[i]` is a node of the tree `owners[i]`, and of no other.

    `trees` goes with `nodes`. `cells` is a hash table, longer than `nodes`, to be overwritten.
    """
    cells[:] = -1
    for known in range(count):
        cells[_cell(cells, nodes, trees, nodes[known], trees[known])] = known
    for i in range(len(ids)):
        soon = uint64(min(i + _AHEAD, len(ids) - 1))
        prefetch(address_of(cells, random_below(ids[soon], owners[soon], len(cells))))
        cell = _cell(cells, nodes, trees, ids[i], owners[i])
        if cells[cell] < 0:
            cells[cell], nodes[count], trees[count] = count, ids[i], owners[i]
            count += 1
        ids[i] = cells[cell]
    return count


@inlined
def _cell(cells: Integers, nodes: Integers, trees: Integers, node: int, tree: int) -> int:
    cell: int = random_below(node, tree, len(cells))
    while cells[cell] >= 0 and (nodes[cells[cell]] != node or trees[cells[cell]] != tree):
        cell = cell + 1 if cell + 1 < len(cells) else 0
    return cell


@kernel
def repeat_columns(offsets: Integers, values: Integers, repeated: Integers) -> None:
    """Gives each edge of column `i` the value `values[i]`."""
    for i in range(len(values)):
        for edge in range(offsets[i], offsets[i + 1]):
            repeated[uint64(edge)] = values[i]


@kernel
def append_hop(
    offsets: Integers,
    edges: Integers,
    sources: Integers,
    known_ids: Integers | None,
    first: int,
    start: int,
    ends: Integers,
    ids: Integers,
) -> int:
    """Writes the picks of the nodes from number `first` to `ends` `[2, n]` and `ids`, at `start`.

    `known_ids` has the graph's edge ids, where those are not positions. Returns where it stopped.
    """
    stop = start + len(edges)
    rows, own_ids = ends[0, start:stop], ids[start:stop]
    for i in range(len(edges)):
        rows[i], own_ids[i] = sources[i], edges[i]
    expand_columns(offsets, first, ends[1, start:stop])
    if known_ids is not None:
        load_neighbors(known_ids, edges, own_ids)
    return stop
