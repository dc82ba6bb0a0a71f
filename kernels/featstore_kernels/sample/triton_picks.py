"""Uniform picks on a GPU, in the CPU's passes and with its results.

No pass waits to learn a size, so lists of nodes and edges may be padded with -1. The passes that
read the graph take turns at their tiles, as it may be in host memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from featstore_kernels.threads import programs_for
from featstore_kernels.triton_search import last_at_most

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
    """Takes one relation's edges from picks over several, and rebases those on the next."""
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


def _scan(counts: Tensor, offsets: Tensor) -> None:
    offsets[:1].zero_()
    torch.cumsum(counts, 0, out=offsets[1:])


@triton.jit(do_not_specialize=["count", "spans"])  # type: ignore[untyped-decorator]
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


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def _load_neighbors(indices, edges, count, neighbors, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    start = tl.program_id(0).to(tl.int64) * TILE
    while start < count:
        i = start + tl.arange(0, TILE)
        edge = tl.load(edges + i, mask=i < count, other=-1)
        neighbor = tl.load(indices + edge, mask=edge >= 0, other=-1)
        tl.store(neighbors + i, neighbor.to(tl.int64), mask=i < count)
        start += tl.num_programs(0).to(tl.int64) * TILE


@triton.jit(do_not_specialize=["count", "key", "room"])  # type: ignore[untyped-decorator]
def _pick_edges(spans, offsets, count, key, edges, room, REPLACE: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    """A lane makes one pick, so hubs cost no program more than others."""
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
