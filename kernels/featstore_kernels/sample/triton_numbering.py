"""Numbers nodes by first occurrence on a GPU. Lists of nodes may be padded with -1.

A hash table finds each node's first place in a list. A cell holds `node << 31 | place`, and keeps
the smaller of two entries while the larger moves on. So the table ends up the same, in whatever
order the programs run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

MOST_NODES, MOST_PLACES = 2**32 - 1, 2**31 - 1
_EMPTY = 2**63 - 1
_TILE = 512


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


@triton.jit  # type: ignore[untyped-decorator]
def _tile_of(listed, length, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    place = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    return place, tl.load(listed + place, mask=place < length, other=-1)


@triton.jit
def _home(node, last_cell):  # type: ignore[no-untyped-def]
    return (node.to(tl.uint64) * 0x9E3779B97F4A7C15 >> 32).to(tl.int64) & last_cell


@triton.jit(do_not_specialize=["length", "last_cell"])  # type: ignore[untyped-decorator]
def _enter(listed, length, cells, last_cell, EMPTY: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    place, node = _tile_of(listed, length, TILE)
    entry, cell, moving = node << 31 | place, _home(node, last_cell), node >= 0
    while tl.max(moving.to(tl.int32), 0) > 0:
        found = tl.atomic_min(cells + cell, entry, mask=moving, sem="relaxed")
        moving &= (found != EMPTY) & (found >> 31 != entry >> 31)
        entry, cell = tl.maximum(entry, found), (cell + 1) & last_cell


@triton.jit(do_not_specialize=["length", "last_cell", "known"])  # type: ignore[untyped-decorator]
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


@triton.jit(do_not_specialize=["length", "known", "room"])  # type: ignore[untyped-decorator]
def _renumber(listed, length, known, firsts, ranks, ids, nodes, room, count, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    place, node = _tile_of(listed, length, TILE)
    first = tl.load(firsts + place, mask=node >= 0, other=-1)
    number = tl.load(ranks + first, mask=node >= 0, other=0) - 1
    tl.store(ids + (place - known), number, mask=(node >= 0) & (place >= known))
    tl.store(nodes + number, node, mask=first == place)
    total = tl.load(ranks + (length - 1))
    tl.store(nodes + place, -1, mask=(place >= total) & (place < room))
    tl.store(count, total, mask=tl.program_id(0) == 0)
