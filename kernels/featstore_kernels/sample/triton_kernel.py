"""Uniform neighbour sampling on a GPU, for several batches at once and with the CPU's results.

Every list is an int64 matrix with a row for each batch. No pass waits to learn a size, so rows are
padded with -1. Running totals go over a whole matrix, as one long scan is far quicker than a scan
for each row. The passes that read the graph loop over their tiles with few programs, as the graph
may be in host memory.

To number nodes, a hash table finds each node's first place in a list. A cell holds
`node << 31 | place`, and keeps the smaller of two entries while the larger moves on. So the table
ends up the same, in whatever order the programs run. Every other address has one writer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from featstore_kernels.threads import programs_for
from featstore_kernels.triton_common import gpu_kernel, last_at_most

MOST_NODES, MOST_PLACES = 2**32 - 1, 2**31 - 1
_EMPTY = 2**63 - 1
_TILE = 512
# Left to itself, the assembler spills a value in these kernels to save a register.
_WITH_REGISTERS = {"TILE": _TILE, "maxnreg": 96}


class Picks(NamedTuple):
    """One relation's sampled edges, for `n` nodes in each batch."""

    indptr: Tensor
    """`[batches, n + 1]`."""
    edges: Tensor
    """`[batches, room]`: their positions in the graph."""
    sources: Tensor
    """`[batches, room]`."""


def count_picks(
    indptrs: Sequence[Tensor],
    nodes: Tensor,
    fanout: int,
    replace: bool,
    spans: Sequence[Tensor],
    offsets: Tensor,
) -> None:
    """Counts each node's picks among the edges of some relations, which are laid end to end.

    Args:
        indptrs: One for each relation.
        nodes: `[batches, n]`.
        spans: For each relation, `[batches, n, 3]`. It is filled with each node's first edge, its
            degree, and its degree in the relations before.
        offsets: `[batches, n + 1]`, to be filled with the running total of the picks.
    """
    batches, count = nodes.shape
    tiles = batches * _tiles(count + 1)
    for number, indptr in enumerate(indptrs):
        own = spans[number], spans[number - 1], offsets
        _count_picks[(programs_for(tiles, indptr.is_cpu),)](
            indptr,
            nodes,
            count,
            fanout,
            *own,
            tiles,
            FIRST=not number,
            REPLACE=replace,
            **_WITH_REGISTERS,
        )
    offsets.view(-1).cumsum_(0)


def pick_edges(
    indices: Sequence[Tensor],
    spans: Sequence[Tensor],
    offsets: Tensor,
    replace: bool,
    keys: Tensor,
    picks: Sequence[Picks],
    counts: Tensor,
) -> None:
    """Makes the picks that `count_picks` counted. Node `i` of batch `b` draws from `(keys[b], i)`.

    Args:
        indices: One for each relation.
        picks: For each relation, to be filled. Each has room for the picks of all relations.
        counts: `[relations, batches]`, to be filled with the numbers of edges.
    """
    (batches, room), count = picks[0].edges.shape, offsets.shape[1] - 1
    is_shared, options = len(picks) > 1, {"REPLACE": replace, **_WITH_REGISTERS}
    tiles = batches * _tiles(max(room, count + 1))
    ranks = offsets.new_empty((batches, room + 1)) if is_shared else offsets
    for number, sources in enumerate(indices):
        draw = spans[number], spans[-1], offsets, count, keys, room, ranks
        if is_shared:
            _mark_own_picks[(batches * _tiles(room + 1),)](*draw, **options)
            ranks.view(-1).cumsum_(0)
        _pick_edges[(programs_for(tiles, sources.is_cpu),)](
            *draw, sources, *picks[number], counts[number], tiles, SHARED=is_shared, **options
        )


def number_nodes(
    known: Tensor, ids: Tensor, deduplicate: bool, nodes: Tensor, numbers: Tensor, counts: Tensor
) -> None:
    """Fills `nodes` with `known` and then the new `ids`, and `numbers` with the ids' places there.

    A node that `known` repeats stays repeated, and goes by its first place.

    Args:
        known: `[batches, k]`.
        ids: `[batches, n]`, where `batches * (k + n + 1)` is at most `MOST_PLACES`.
        nodes: `[batches, room]`, with room for them all, and at most `k + n`.
        numbers: `[batches, n]`. Its padding is left as it is.
        counts: `[batches]`, to be filled with the numbers of nodes.
    """
    batches, room = nodes.shape
    length, size = known.shape[1] + ids.shape[1], 2 * room + 1
    grid, listed = (batches * _tiles(length + 1),), (known, known.shape[1], ids, length)
    firsts = ids.new_empty((batches, length), dtype=torch.int32)
    ranks = ids.new_empty((batches, length + 1), dtype=torch.int32)
    cells = ids.new_full((batches, size), _EMPTY) if deduplicate else ids
    if deduplicate:
        _enter[grid](*listed, cells, size, EMPTY=_EMPTY, TILE=_TILE)
    _find_firsts[grid](*listed, cells, size, firsts, ranks, DEDUPLICATE=deduplicate, TILE=_TILE)
    ranks.view(-1).cumsum_(0)
    _renumber[grid](*listed, firsts, ranks, nodes, room, numbers, counts, TILE=_TILE)


def numbering_bytes(known: Tensor, ids: Tensor, deduplicate: bool, nodes: Tensor) -> int:
    """The memory that `number_nodes` takes for itself, and frees when it returns."""
    batches, room = nodes.shape
    cells = batches * (2 * room + 1) if deduplicate else 0
    return 4 * (2 * (known.numel() + ids.numel()) + batches) + ids.element_size() * cells


def load_edge_ids(edge_ids: Tensor, edges: Tensor, out: Tensor) -> None:
    """`out[:] = edge_ids[edges]`, for `edges` of any shape. Padding is left as it is."""
    if programs := programs_for(_tiles(count := edges.numel()), edge_ids.is_cpu):
        _load_edge_ids[(programs,)](edge_ids, edges, count, out, TILE=_TILE)


def _tiles(length: int) -> int:
    return -(-length // _TILE)


@triton.jit  # type: ignore[untyped-decorator]
def _tile(number, length, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    """A tile's batch, and its places in that batch's row of `length`."""
    across = (length - 1) // TILE + 1  # In 32 bits, as a GPU divides 64 by a long routine.
    first = (number % across).to(tl.int64) * TILE
    return (number // across).to(tl.int64), first + tl.arange(0, TILE)


@gpu_kernel(do_not_specialize=["nodes", "count", "fanout", "tiles"])
def _count_picks(  # type: ignore[no-untyped-def]
    indptr,
    nodes,
    count,
    fanout,
    spans,
    earlier_spans,
    counts,
    tiles,
    FIRST: tl.constexpr,
    REPLACE: tl.constexpr,
    TILE: tl.constexpr,
):
    """Place 0 of a batch's `counts` gets 0, and place `i + 1` the count of node `i`."""
    tile = tl.program_id(0)
    while tile < tiles:
        batch, place = _tile(tile, count + 1, TILE)
        i, is_node = batch * count + place - 1, (place > 0) & (place <= count)
        node = tl.load(nodes + i, mask=is_node, other=-1)
        first = tl.load(indptr + node, mask=node >= 0, other=0).to(tl.int64)
        degree = tl.load(indptr + node + 1, mask=node >= 0, other=0).to(tl.int64) - first
        before = tl.full([TILE], 0, tl.int64) if FIRST else _degree(earlier_spans, i, is_node)
        tl.store(spans + 3 * i, first, mask=is_node)
        tl.store(spans + 3 * i + 1, degree, mask=is_node)
        tl.store(spans + 3 * i + 2, before, mask=is_node)
        total = before + degree
        is_capped = total > 0 if REPLACE else (total > fanout) & (fanout >= 0)
        picks = tl.where(is_capped, fanout.to(tl.int64), total)
        tl.store(counts + batch * (count + 1) + place, picks, mask=place <= count)
        tile += tl.num_programs(0)


@triton.jit
def _degree(spans, i, wanted):  # type: ignore[no-untyped-def]
    """The degree in this relation and all before it."""
    own = tl.load(spans + 3 * i + 1, mask=wanted, other=0)
    return own + tl.load(spans + 3 * i + 2, mask=wanted, other=0)


@gpu_kernel(do_not_specialize=["count", "keys", "room"])
def _mark_own_picks(  # type: ignore[no-untyped-def]
    spans, last_spans, offsets, count, keys, room, is_own, REPLACE: tl.constexpr, TILE: tl.constexpr
):
    """Place `p + 1` of a batch's `is_own` tells whether pick `p` is an edge of this relation."""
    batch, place = _tile(tl.program_id(0), room + 1, TILE)
    edge = _pick(spans, last_spans, offsets, count, keys, batch, place - 1, REPLACE)
    tl.store(is_own + batch * (room + 1) + place, (edge >= 0).to(tl.int64), mask=place <= room)


@gpu_kernel(do_not_specialize=["count", "keys", "room", "totals", "tiles"])
def _pick_edges(  # type: ignore[no-untyped-def]
    spans,
    last_spans,
    offsets,
    count,
    keys,
    room,
    ranks,
    indices,
    indptr,
    edges,
    sources,
    totals,
    tiles,
    SHARED: tl.constexpr,
    REPLACE: tl.constexpr,
    TILE: tl.constexpr,
):
    """If the picks are `SHARED` among relations, `ranks` is the running total of this one's."""
    tile = tl.program_id(0)
    while tile < tiles:
        batch, place = _tile(tile, tl.maximum(room, count + 1), TILE)
        edge = _pick(spans, last_spans, offsets, count, keys, batch, place, REPLACE)
        own_offsets, slot = offsets + batch * (count + 1), place
        start = _since_start(own_offsets, place, place <= count)
        total = tl.load(own_offsets + count) - tl.load(own_offsets)
        if SHARED:
            own_ranks = ranks + batch * (room + 1)
            slot = _since_start(own_ranks, place, edge >= 0)
            start = _since_start(own_ranks, start, place <= count)
            total = tl.load(own_ranks + room) - tl.load(own_ranks)
        source = tl.load(indices + edge, mask=edge >= 0, other=0).to(tl.int64)
        tl.store(edges + batch * room + slot, edge, mask=edge >= 0)
        tl.store(sources + batch * room + slot, source, mask=edge >= 0)
        is_padding = (place >= total) & (place < room)
        tl.store(edges + batch * room + place, -1, mask=is_padding)
        tl.store(sources + batch * room + place, -1, mask=is_padding)
        tl.store(indptr + batch * (count + 1) + place, start, mask=place <= count)
        tl.store(totals + batch + place, total, mask=place == 0)
        tile += tl.num_programs(0)


@triton.jit
def _since_start(totals, place, wanted):  # type: ignore[no-untyped-def]
    """A batch's own running total, from its row of totals that run over all batches."""
    return tl.load(totals + place, mask=wanted, other=0) - tl.load(totals)


@triton.jit  # type: ignore[untyped-decorator]
def _pick(spans, last_spans, offsets, count, keys, batch, place, REPLACE: tl.constexpr):  # type: ignore[no-untyped-def]
    """The edge that is each pick, or -1 if there is no such pick or it is another relation's.

    Each element of a tile makes one pick, so a node of high degree slows no program down.
    """
    offsets += batch * (count + 1)
    overall = tl.load(offsets) + place
    wanted = (place >= 0) & (overall < tl.load(offsets + count))
    column = last_at_most(offsets, count, overall, wanted)
    i, offset = batch * count + column, tl.load(offsets + column, mask=wanted, other=0)
    degree = _degree(last_spans, i, wanted)
    stream, j = _random_bits(tl.load(keys + batch), column), overall - offset
    if REPLACE:
        pick = _random_below(stream, j, degree)
    else:
        spare = degree - (tl.load(offsets + column + 1, mask=wanted, other=0) - offset)
        pick = tl.where(spare > 0, _floyd(stream, tl.where(spare > 0, j, 0), spare), j)
    pick -= tl.load(spans + 3 * i + 2, mask=wanted, other=0)
    is_own = wanted & (pick >= 0) & (pick < tl.load(spans + 3 * i + 1, mask=wanted, other=0))
    return tl.where(is_own, tl.load(spans + 3 * i, mask=is_own, other=0) + pick, -1)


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
def _listed(known, num_known, ids, length, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's batch, its places in that batch's `known` and then `ids`, and their nodes."""
    batch, place = _tile(tl.program_id(0), length + 1, TILE)
    is_known, own_ids = place < num_known, ids + batch * (length - num_known)
    old = tl.load(known + batch * num_known + place, mask=is_known, other=-1)
    is_new = (place >= num_known) & (place < length)
    new = tl.load(own_ids + (place - num_known), mask=is_new, other=-1)
    return batch, place, tl.where(is_known, old, new)


@triton.jit
def _home(node, size):  # type: ignore[no-untyped-def]
    return ((node.to(tl.uint64) * 0x9E3779B97F4A7C15 >> 32) * size.to(tl.uint64) >> 32).to(tl.int64)


@triton.jit
def _after(cell, size):  # type: ignore[no-untyped-def]
    return tl.where(cell + 1 < size, cell + 1, 0)


@gpu_kernel(do_not_specialize=["known", "num_known", "length", "size"])
def _enter(known, num_known, ids, length, cells, size, EMPTY: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    batch, place, node = _listed(known, num_known, ids, length, TILE)
    entry, cell, moving = node << 31 | place, _home(node, size), node >= 0
    while tl.max(moving.to(tl.int32), 0) > 0:
        found = tl.atomic_min(cells + batch * size + cell, entry, mask=moving, sem="relaxed")
        moving &= (found != EMPTY) & (found >> 31 != entry >> 31)
        entry, cell = tl.maximum(entry, found), _after(cell, size)


@gpu_kernel(do_not_specialize=["known", "num_known", "length", "size"])
def _find_firsts(  # type: ignore[no-untyped-def]
    known,
    num_known,
    ids,
    length,
    cells,
    size,
    firsts,
    stays,
    DEDUPLICATE: tl.constexpr,
    TILE: tl.constexpr,
):
    """Place `p + 1` of a batch's `stays` tells whether the node at `p` gets a number of its own."""
    batch, place, node = _listed(known, num_known, ids, length, TILE)
    first = place
    if DEDUPLICATE:
        cell, seeking = _home(node, size), (node >= 0) & (place >= num_known)
        while tl.max(seeking.to(tl.int32), 0) > 0:
            found = tl.load(cells + batch * size + cell, mask=seeking, other=0)
            is_here = seeking & (found >> 31 == node)
            first = tl.where(is_here, found & 0x7FFFFFFF, first)
            seeking, cell = seeking ^ is_here, _after(cell, size)
    first = tl.where(node >= 0, first, -1)
    tl.store(firsts + batch * length + place, first.to(tl.int32), mask=place < length)
    flags = stays + batch * (length + 1) + _after(place, length + 1)
    tl.store(flags, (first == place).to(tl.int32), mask=place <= length)


@gpu_kernel(do_not_specialize=["known", "num_known", "length", "room", "counts"])
def _renumber(  # type: ignore[no-untyped-def]
    known, num_known, ids, length, firsts, ranks, nodes, room, numbers, counts, TILE: tl.constexpr
):
    batch, place, node = _listed(known, num_known, ids, length, TILE)
    own_ranks, own_nodes = ranks + batch * (length + 1), nodes + batch * room
    first = tl.load(firsts + batch * length + place, mask=place < length, other=-1)
    number = _since_start(own_ranks, first, first >= 0).to(tl.int64)
    own_numbers = numbers + batch * (length - num_known)
    tl.store(own_numbers + (place - num_known), number, mask=(first >= 0) & (place >= num_known))
    tl.store(own_nodes + number, node, mask=first == place)
    total = (tl.load(own_ranks + length) - tl.load(own_ranks)).to(tl.int64)
    tl.store(own_nodes + place, -1, mask=(place >= total) & (place < room))
    tl.store(counts + batch + place, total, mask=place == 0)


@gpu_kernel(do_not_specialize=["count"])
def _load_edge_ids(edge_ids, edges, count, out, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    start = tl.program_id(0).to(tl.int64) * TILE
    while start < count:
        i = start + tl.arange(0, TILE)
        edge = tl.load(edges + i, mask=i < count, other=-1)
        tl.store(out + i, tl.load(edge_ids + edge, mask=edge >= 0).to(tl.int64), mask=edge >= 0)
        start += tl.num_programs(0).to(tl.int64) * TILE
