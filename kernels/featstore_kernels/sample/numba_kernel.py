"""Neighbour sampling on the CPU. Indices are cast to unsigned to skip Numba's wraparound test."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from featstore_kernels.compiling import inlined, kernel
from featstore_kernels.csc import expand_columns
from featstore_kernels.intrinsics import Integers, address_of, prefetch
from featstore_kernels.random import random_below, random_bits

_AHEAD, _HASHES_AHEAD, _SPANS_AHEAD = 64, 16, 8
_MASK_BITS = 64
LONGEST_SCAN = 48


@kernel
def find_spans(indptr: Integers, nodes: Integers, spans: Integers) -> None:
    """Fills `spans` `[n, 2]` with each node's first edge and degree."""
    for i in range(len(nodes)):
        prefetch(address_of(indptr, nodes[uint64(min(i + _AHEAD, len(nodes) - 1))]))
        node = uint64(nodes[i])
        spans[i, 0], spans[i, 1] = indptr[node], indptr[node + uint64(1)] - indptr[node]


@kernel
def count_picks(spans: Integers, fanout: int, replace: bool, offsets: Integers) -> int:
    """Fills `offsets` `[n + 1]`, the sample's indptr, and returns its number of edges."""
    total = offsets[0] = 0
    for i in range(len(spans)):
        degree = spans[i, 1]
        if fanout < 0:
            total += degree
        elif replace:
            total += fanout if degree else 0
        else:
            total += min(degree, fanout)
        offsets[i + 1] = total
    return total


@kernel
def pick_edges(
    spans: Integers, offsets: Integers, replace: bool, key: int, taken: Integers, edges: Integers
) -> None:
    """Fills `edges` `[offsets[-1]]` with the picks' positions in the graph.

    Node `i` draws from `(key, i)`. If a node makes more than `LONGEST_SCAN` picks, the work array
    `taken` needs four entries for each.
    """
    for i in range(len(spans)):
        first, degree = spans[i, 0], spans[i, 1]
        picks = edges[uint64(offsets[i]) : uint64(offsets[i + 1])]
        stream = random_bits(key, i)
        if replace:
            for j in range(len(picks)):
                picks[j] = first + random_below(stream, j, degree)
        elif len(picks) == degree:
            for j in range(len(picks)):
                picks[j] = first + j
        elif degree <= _MASK_BITS:
            _floyd_by_mask(stream, first, degree - len(picks), picks)
        elif len(picks) <= LONGEST_SCAN:
            _floyd_by_scan(stream, first, degree - len(picks), picks)
        else:
            _floyd_by_hash(stream, first, degree - len(picks), picks, taken)


# Floyd's method: pick `j` is a draw from `range(spare + j + 1)`, or `spare + j` if that is taken.
# The three forms give the same picks, and differ in how they remember what is taken.


@inlined
def _floyd_by_mask(stream: Any, first: int, spare: int, picks: Integers) -> None:
    taken = 0
    for j in range(len(picks)):
        pick = random_below(stream, j, spare + j + 1)
        pick += (spare + j - pick) & -((taken >> pick) & 1)
        taken |= 1 << pick
        picks[j] = first + pick


@inlined
def _floyd_by_scan(stream: Any, first: int, spare: int, picks: Integers) -> None:
    for j in range(len(picks)):
        pick = random_below(stream, j, spare + j + 1)
        for earlier in range(j):
            if picks[earlier] == first + pick:
                pick = spare + j
                break
        picks[j] = first + pick


@inlined
def _floyd_by_hash(stream: Any, first: int, spare: int, picks: Integers, taken: Integers) -> None:
    taken[:] = -1
    for j in range(len(picks)):
        for pick in (random_below(stream, j, spare + j + 1), spare + j):
            cell = random_below(0, pick, len(taken))
            while taken[cell] != -1 and taken[cell] != pick:
                cell = (cell + 1) % len(taken)
            if taken[cell] == -1:
                taken[cell], picks[j] = pick, first + pick
                break


@kernel
def take_picks(
    spans: Integers, offsets: Integers, picks: Integers, own_offsets: Integers, edges: Integers
) -> int:
    """Takes the first relation's share of picks among several relations' edges, laid end to end.

    It fills `own_offsets` `[n + 1]` and `edges`, and returns the number of edges. `picks` are
    lowered by this relation's degrees, so that the next relation comes first.
    """
    count = own_offsets[0] = 0
    for i in range(len(spans)):
        for j in range(offsets[i], offsets[i + 1]):
            if 0 <= picks[j] < spans[i, 1]:
                edges[count] = spans[i, 0] + picks[j]
                count += 1
            picks[j] -= spans[i, 1]
        own_offsets[i + 1] = count
    return count


@kernel
def load_neighbors(indices: Integers, edges: Integers, neighbors: Integers) -> None:
    """`neighbors[:] = indices[edges]`."""
    for i in range(len(edges)):
        prefetch(address_of(indices, edges[uint64(min(i + _AHEAD, len(edges) - 1))]))
        neighbors[i] = indices[uint64(edges[i])]


@kernel
def number_seeds(seeds: Integers, numbers: NDArray[np.uint32], base: int) -> None:
    """Numbers `seeds` by position; a repeated seed keeps its first. See `number_nodes`."""
    for i in range(len(seeds) - 1, -1, -1):
        numbers[seeds[i]] = base + i


@kernel
def number_nodes(
    ids: Integers, numbers: NDArray[np.uint32], base: int, nodes: Integers, count: int
) -> int:
    """Replaces `ids` by their positions in `nodes[:count]`, appending new ones as they occur.

    `numbers[id] - base` is a known node's position. Entries below `base` are left from earlier
    batches, so the table needs no clearing. `nodes` needs one spare element. Returns the new count.
    """
    for i in range(len(ids)):
        prefetch(address_of(numbers, ids[uint64(min(i + _AHEAD, len(ids) - 1))]))
        node = ids[i]
        known = np.int64(numbers[uint64(node)]) - base
        is_new: Any = known >> 63  # A mask, as a branch would be mispredicted half the time.
        position = known + ((count - known) & is_new)
        numbers[uint64(node)] = base + position
        nodes[uint64(count)] = node
        ids[i] = position
        count -= is_new
    return count


@kernel
def keep_known_sources(
    indices: Integers,
    spans: Integers,
    numbers: NDArray[np.uint32],
    base: int,
    offsets: Integers,
    edges: Integers,
) -> int:
    """Lists the edges in `spans` `[n, 2]` whose sources have a number; see `number_nodes`.

    It fills `offsets` `[n + 1]` and the start of `edges`, which needs room for every edge of the
    spans. Returns how many it kept.
    """
    count = offsets[0] = 0
    for i in range(len(spans)):
        prefetch(address_of(indices, spans[uint64(min(i + _SPANS_AHEAD, len(spans) - 1)), 0]))
        for edge in range(spans[i, 0], spans[i, 0] + spans[i, 1]):
            edges[uint64(count)] = edge
            count += numbers[uint64(indices[uint64(edge)])] >= base
        offsets[i + 1] = count
    return count


@kernel
def number_in_trees(
    ids: Integers, owners: Integers, cells: Integers, nodes: Integers, trees: Integers, count: int
) -> int:
    """Like `number_nodes`, but numbers a node once for each seed's tree that it occurs in.

    `owners[i]` is the tree of `ids[i]`, and `trees[i]` that of `nodes[i]`. `cells` is a work array
    for a hash table, and must be longer than `nodes`.
    """
    cells[:] = -1
    for known in range(count):
        cells[_cell(cells, nodes, trees, nodes[known], trees[known])] = known
    for i in range(len(ids)):
        soon = uint64(min(i + _HASHES_AHEAD, len(ids) - 1))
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
