"""Uniform neighbour sampling on a GPU, in the CPU's passes and with its results.

No pass waits to learn a size, so lists of nodes and edges may be padded with -1. The passes that
read the graph loop over their tiles with few programs, as the graph may be in host memory.

To number nodes, a hash table finds each node's first place in a list. A cell holds
`node << 31 | place`, and keeps the smaller of two entries while the larger moves on. So the table
ends up the same, in whatever order the programs run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from featstore_kernels.threads import programs_for
from featstore_kernels.triton_common import gpu_kernel, last_at_most

MOST_NODES, MOST_PLACES = 2**32 - 1, 2**31 - 1
_EMPTY = 2**63 - 1
_TILE = 512


def find_spans(indptr: Tensor, nodes: Tensor, spans: Tensor) -> None:
    """Fills `spans` `[n, 2]` with each node's first edge and degree."""
    if programs := programs_for(triton.cdiv(len(nodes), _TILE), indptr.is_cpu):
        _find_spans[(programs,)](indptr, nodes, len(nodes), spans, TILE=_TILE)


def join_spans(spans: Tensor, joined: Tensor) -> None:
    """Lays the edges of several relations, whose `spans` are `[r, n, 2]`, end to end from 0."""
    torch.sum(spans, 0, out=joined)[:, 0].zero_()


def count_picks(spans: Tensor, fanout: int, replace: bool, offsets: Tensor) -> None:
    """Fills `offsets` `[n + 1]`, the sample's indptr."""
    picks = spans[:, 1]
    if fanout >= 0:
        picks = (picks > 0) * fanout if replace else picks.clamp(max=fanout)
    _scan(picks, offsets)


def pick_edges(spans: Tensor, offsets: Tensor, replace: bool, key: int, edges: Tensor) -> None:
    """Fills `edges` with the picks' positions in the graph. Node `i` draws from `(key, i)`."""
    if programs := triton.cdiv(len(edges), _TILE):
        _pick_edges[(programs,)](
            spans, offsets, len(spans), key, edges, len(edges), REPLACE=replace, TILE=_TILE
        )


def take_picks(
    spans: Tensor, offsets: Tensor, picks: Tensor, own_offsets: Tensor, edges: Tensor
) -> None:
    """As `numba_kernel.take_picks`. `edges` is as long as `picks`, and is padded."""
    places = torch.arange(len(picks), device=picks.device)
    first, degree = spans[torch.searchsorted(offsets[1:-1], places, right=True)].unbind(1)
    is_own, ranks = (picks >= 0) & (picks < degree), picks.new_empty(len(picks) + 1)
    _scan(is_own, ranks)
    torch.index_select(ranks, 0, offsets, out=own_offsets)
    # The other picks go behind, so that every place is written once.
    behind = ranks[-1] + places - ranks[:-1]
    edges.scatter_(0, ranks[:-1].where(is_own, behind), torch.where(is_own, first + picks, -1))
    picks -= degree


def load_neighbors(indices: Tensor, edges: Tensor, neighbors: Tensor) -> None:
    """`neighbors[:] = indices[edges]`."""
    if programs := programs_for(triton.cdiv(len(edges), _TILE), indices.is_cpu):
        _load_neighbors[(programs,)](indices, edges, len(edges), neighbors, TILE=_TILE)


def number_nodes(
    known: Tensor, ids: Tensor, deduplicate: bool, nodes: Tensor, count: Tensor
) -> None:
    """Fills `nodes` with `known` and then the new `ids`, and replaces `ids` by their places there.

    `nodes` must have room for them, and is padded. `count` `[1]` receives their number. A node that
    `known` repeats stays repeated, and goes by its first place.
    """
    listed = torch.cat([known, ids])
    if not (length := len(listed)):
        count.zero_()
        return
    grid = (triton.cdiv(length, _TILE),)
    if deduplicate:
        cells = listed.new_full((triton.next_power_of_2(2 * len(nodes)),), _EMPTY)
        firsts, ranks = torch.empty_like(listed), torch.empty_like(listed)
        table = listed, length, cells, len(cells) - 1
        _enter[grid](*table, EMPTY=_EMPTY, TILE=_TILE)
        _find_firsts[grid](*table, len(known), firsts, ranks, TILE=_TILE)
    else:
        firsts, ranks = torch.arange(length, device=ids.device), (listed >= 0).long()
    ranks.cumsum_(0)
    _renumber[grid](
        listed, length, len(known), firsts, ranks, ids, nodes, len(nodes), count, TILE=_TILE
    )


def _scan(counts: Tensor, offsets: Tensor) -> None:
    offsets[:1].zero_()
    torch.cumsum(counts, 0, out=offsets[1:])


@gpu_kernel(do_not_specialize=["count", "spans"])
def _find_spans(indptr, nodes, count, spans, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    start = tl.program_id(0).to(tl.int64) * TILE
    while start < count:
        i = start + tl.arange(0, TILE)
        node = tl.load(nodes + i, mask=i < count, other=-1)
        first = tl.load(indptr + node, mask=node >= 0, other=0)
        stop = tl.load(indptr + node + 1, mask=node >= 0, other=0)
        tl.store(spans + 2 * i, first.to(tl.int64), mask=i < count)
        tl.store(spans + 2 * i + 1, (stop - first).to(tl.int64), mask=i < count)
        start += tl.num_programs(0).to(tl.int64) * TILE


@gpu_kernel(do_not_specialize=["count"])
def _load_neighbors(indices, edges, count, neighbors, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    start = tl.program_id(0).to(tl.int64) * TILE
    while start < count:
        i = start + tl.arange(0, TILE)
        edge = tl.load(edges + i, mask=i < count, other=-1)
        neighbor = tl.load(indices + edge, mask=edge >= 0, other=-1)
        tl.store(neighbors + i, neighbor.to(tl.int64), mask=i < count)
        start += tl.num_programs(0).to(tl.int64) * TILE


@gpu_kernel(do_not_specialize=["count", "key", "room"])
def _pick_edges(spans, offsets, count, key, edges, room, REPLACE: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Each element of a tile makes one pick, so a node of high degree slows no program down."""
    place = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    wanted = place < tl.load(offsets + count)
    i = last_at_most(offsets, count, place, wanted)
    offset = tl.load(offsets + i, mask=wanted, other=0)
    degree = tl.load(spans + 2 * i + 1, mask=wanted, other=0)
    stream, j = _random_bits(key, i), place - offset
    if REPLACE:
        pick = _random_below(stream, j, degree)
    else:
        spare = degree - (tl.load(offsets + i + 1, mask=wanted, other=0) - offset)
        pick = tl.where(spare > 0, _floyd(stream, tl.where(spare > 0, j, 0), spare), j)
    first = tl.load(spans + 2 * i, mask=wanted, other=0)
    tl.store(edges + place, tl.where(wanted, first + pick, -1), mask=place < room)


@triton.jit
def _floyd(stream, j, spare):  # type: ignore[no-untyped-def]
    """Pick `j` of Floyd's method, without the picks before it.

    A value is taken if an earlier step `k` drew it, or if it is `spare + k` and the draw of that
    step was taken. So one walk back over the draws decides.
    """
    draw = _random_below(stream, j, spare + j + 1)
    sought, is_taken = draw, j < 0
    k = tl.max(j, 0) - 1
    while k >= 0:
        earlier = _random_below(stream, k, spare + k + 1)
        is_taken |= (k < j) & (earlier == sought)
        sought = tl.where((k < j) & (sought == spare + k), earlier, sought)
        k -= 1
    return tl.where(is_taken, spare + j, draw)


@triton.jit
def _random_bits(key, counter):  # type: ignore[no-untyped-def]
    """`featstore_kernels.random.random_bits`."""
    bits = key.to(tl.uint64) + counter.to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def _random_below(key, counter, bound):  # type: ignore[no-untyped-def]
    return tl.umulhi(_random_bits(key, counter), bound.to(tl.uint64)).to(tl.int64)


@triton.jit  # type: ignore[untyped-decorator]
def _tile_of(listed, length, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    place = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    return place, tl.load(listed + place, mask=place < length, other=-1)


@triton.jit
def _home(node, last_cell):  # type: ignore[no-untyped-def]
    return (node.to(tl.uint64) * 0x9E3779B97F4A7C15 >> 32).to(tl.int64) & last_cell


@gpu_kernel(do_not_specialize=["length", "last_cell"])
def _enter(listed, length, cells, last_cell, EMPTY: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    place, node = _tile_of(listed, length, TILE)
    entry, cell, moving = node << 31 | place, _home(node, last_cell), node >= 0
    while tl.max(moving.to(tl.int32), 0) > 0:
        found = tl.atomic_min(cells + cell, entry, mask=moving, sem="relaxed")
        moving &= (found != EMPTY) & (found >> 31 != entry >> 31)
        entry, cell = tl.maximum(entry, found), (cell + 1) & last_cell


@gpu_kernel(do_not_specialize=["length", "last_cell", "known"])
def _find_firsts(listed, length, cells, last_cell, known, firsts, stays, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    place, node = _tile_of(listed, length, TILE)
    first, cell, seeking = place, _home(node, last_cell), (node >= 0) & (place >= known)
    while tl.max(seeking.to(tl.int32), 0) > 0:
        found = tl.load(cells + cell, mask=seeking, other=0)
        is_here = seeking & (found >> 31 == node)
        first = tl.where(is_here, found & 0x7FFFFFFF, first)
        seeking, cell = seeking ^ is_here, (cell + 1) & last_cell
    tl.store(firsts + place, first, mask=place < length)
    tl.store(stays + place, ((node >= 0) & (first == place)).to(tl.int64), mask=place < length)


@gpu_kernel(do_not_specialize=["length", "known", "room"])
def _renumber(listed, length, known, firsts, ranks, ids, nodes, room, count, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    place, node = _tile_of(listed, length, TILE)
    first = tl.load(firsts + place, mask=node >= 0, other=-1)
    number = tl.load(ranks + first, mask=node >= 0, other=0) - 1
    tl.store(ids + (place - known), number, mask=(node >= 0) & (place >= known))
    tl.store(nodes + number, node, mask=first == place)
    total = tl.load(ranks + (length - 1))
    tl.store(nodes + place, -1, mask=(place >= total) & (place < room))
    tl.store(count, total, mask=tl.program_id(0) == 0)
