"""Uniform picks on a GPU, equal to the CPU's. Lists of nodes may be padded with -1."""

import triton
import triton.language as tl
from torch import Tensor

from featstore_kernels.programs import programs_for
from featstore_kernels.triton_search import last_at_most

_TILE = 512


def count_picks(
    indptr: Tensor, nodes: Tensor, fanout: int, replace: bool, spans: Tensor, offsets: Tensor
) -> None:
    """Fills `spans` `[n, 2]` with first edges and degrees, and `offsets` `[n + 1]`, the indptr."""
    programs = programs_for(triton.cdiv(len(offsets), _TILE), indptr.is_cpu)
    _count_picks[(programs,)](
        indptr, nodes, len(nodes), fanout, spans, offsets, REPLACE=replace, TILE=_TILE
    )
    offsets.cumsum_(0)


def pick_edges(
    indices: Tensor,
    edge_ids: Tensor | None,
    spans: Tensor,
    offsets: Tensor,
    replace: bool,
    key: int,
    sources: Tensor,
    edges: Tensor,
) -> None:
    """Fills the picks' `sources`, padded, and their ids. Node `i` draws from `(key, i)`.

    Both have one length, at least `offsets[-1]`. Without `edge_ids`, an id is a position.
    """
    if programs := programs_for(triton.cdiv(len(edges), _TILE), indices.is_cpu):
        _pick_edges[(programs,)](
            indices,
            indices if edge_ids is None else edge_ids,
            spans,
            offsets,
            len(spans),
            key,
            sources,
            edges,
            len(edges),
            HAS_EDGE_IDS=edge_ids is not None,
            REPLACE=replace,
            TILE=_TILE,
        )


@triton.jit(do_not_specialize=["count", "fanout"])  # type: ignore[untyped-decorator]
def _count_picks(  # type: ignore[no-untyped-def]
    indptr, nodes, count, fanout, spans, offsets, REPLACE: tl.constexpr, TILE: tl.constexpr
):
    start = tl.program_id(0).to(tl.int64) * TILE
    while start <= count:
        i = start + tl.arange(0, TILE) - 1  # No node comes before the first offset.
        listed = (i >= 0) & (i < count)
        node = tl.load(nodes + i, mask=listed, other=-1)
        first = tl.load(indptr + node, mask=node >= 0, other=0).to(tl.int64)
        degree = tl.load(indptr + node + 1, mask=node >= 0, other=0) - first
        tl.store(spans + 2 * i, first, mask=listed)
        tl.store(spans + 2 * i + 1, degree, mask=listed)
        if REPLACE:
            picks = tl.where(degree > 0, fanout, degree)
        else:
            picks = tl.where(fanout < 0, degree, tl.minimum(degree, fanout))
        tl.store(offsets + i + 1, picks, mask=i < count)
        start += tl.num_programs(0).to(tl.int64) * TILE


@triton.jit(do_not_specialize=["count", "key", "room"])  # type: ignore[untyped-decorator]
def _pick_edges(  # type: ignore[no-untyped-def]
    indices,
    edge_ids,
    spans,
    offsets,
    count,
    key,
    sources,
    edges,
    room,
    HAS_EDGE_IDS: tl.constexpr,
    REPLACE: tl.constexpr,
    TILE: tl.constexpr,
):
    """A lane makes one pick, so hubs cost no program more than others."""
    total = tl.load(offsets + count)
    start = tl.program_id(0).to(tl.int64) * TILE
    while start < room:
        place = start + tl.arange(0, TILE)
        wanted = place < total
        i = last_at_most(offsets, count, place, wanted)
        offset = tl.load(offsets + i, mask=wanted, other=0)
        degree = tl.load(spans + 2 * i + 1, mask=wanted, other=0)
        stream, j = _random_bits(key, i), place - offset
        if REPLACE:
            pick = _random_below(stream, j, degree)
        else:
            spare = degree - (tl.load(offsets + i + 1, mask=wanted, other=0) - offset)
            pick = tl.where(spare > 0, _floyd(stream, tl.where(spare > 0, j, 0), spare), j)
        edge = tl.load(spans + 2 * i, mask=wanted, other=0) + pick
        tl.store(sources + place, tl.load(indices + edge, mask=wanted, other=-1), mask=place < room)
        if HAS_EDGE_IDS:
            edge = tl.load(edge_ids + edge, mask=wanted, other=0).to(tl.int64)
        tl.store(edges + place, edge, mask=wanted)
        start += tl.num_programs(0).to(tl.int64) * TILE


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
