"""Gather and scatter on a GPU."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from featstore_kernels.gather.segments import WIDEST_ACCESS, SegmentTable
from featstore_kernels.programs import programs_for

_WORDS_PER_THREAD = 16
_WARPS = 4
_TILE_WORDS = _WORDS_PER_THREAD * 32 * _WARPS
_WIDEST_TILE = 512
_WORD_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def launch(
    table: SegmentTable, rows: Tensor, batch: Tensor, positions: Tensor | None, into_table: bool
) -> None:
    # A false alignment hint faults, so it comes from the real addresses.
    alignment = math.gcd(table.alignment, batch.data_ptr())
    word_bytes = min(alignment, 4)
    row_words = table.row_bytes // word_bytes
    tile_words = min(triton.next_power_of_2(row_words), _WIDEST_TILE)
    # Narrow accesses each need registers for an address, and a full tile of them spills.
    most_words = _TILE_WORDS if alignment == WIDEST_ACCESS else _TILE_WORDS // 2
    tile_rows = min(most_words // tile_words, 32 * _WARPS * 2)
    tiles = triton.cdiv(rows.numel(), tile_rows) * triton.cdiv(row_words, tile_words)
    move_rows[(programs_for(tiles, table.reaches_host or batch.is_cpu),)](
        table.entries,
        table.num_segments,
        rows,
        rows if positions is None else positions,
        rows.numel(),
        batch.view(-1).view(torch.uint8).view(_WORD_TYPES[word_bytes]),
        WORD_BYTES=word_bytes,
        ALIGNMENT=alignment,
        ROW_WORDS=row_words,
        SEARCH_STEPS=table.search_steps,
        HAS_POSITIONS=positions is not None,
        INTO_TABLE=into_table,
        TILE_ROWS=tile_rows,
        TILE_WORDS=tile_words,
        num_warps=_WARPS,
    )


@triton.jit(do_not_specialize=["num_segments", "rows", "positions", "count"])  # type: ignore[untyped-decorator]
def move_rows(  # type: ignore[no-untyped-def]
    entries,
    num_segments,
    rows,
    positions,
    count,
    batch,
    WORD_BYTES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    SEARCH_STEPS: tl.constexpr,
    HAS_POSITIONS: tl.constexpr,
    INTO_TABLE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WORDS: tl.constexpr,
):
    """Programs take turns at tiles of rows by words, so they write disjoint addresses."""
    tiles_across: tl.constexpr = (ROW_WORDS + TILE_WORDS - 1) // TILE_WORDS
    tile = tl.program_id(0).to(tl.int64)
    while tile // tiles_across * TILE_ROWS < count:
        index = tile // tiles_across * TILE_ROWS + tl.arange(0, TILE_ROWS)
        word = tile % tiles_across * TILE_WORDS + tl.arange(0, TILE_WORDS)
        wanted = index < count
        row = tl.load(rows + index, mask=wanted, other=0)
        position = tl.load(positions + index, mask=wanted, other=0) if HAS_POSITIONS else index
        address, present = locate(entries, num_segments, row, ROW_WORDS * WORD_BYTES, SEARCH_STEPS)

        in_table = tl.multiple_of(address.to(batch.dtype), ALIGNMENT)[:, None] + word[None, :]
        in_batch = batch + position[:, None] * ROW_WORDS + word[None, :]
        mask = (wanted & present)[:, None] & (word < ROW_WORDS)[None, :]
        if INTO_TABLE:
            tl.store(in_table, tl.load(in_batch, mask=mask), mask=mask)
        else:
            tl.store(in_batch, tl.load(in_table, mask=mask), mask=mask)
        tile += tl.num_programs(0)


@triton.jit  # type: ignore[untyped-decorator]
def locate(entries, num_segments, row, ROW_BYTES: tl.constexpr, SEARCH_STEPS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Each row's address, and whether its segment is present."""
    segment = tl.full(row.shape, 0, tl.int32)
    for step in tl.static_range(SEARCH_STEPS):
        later = tl.minimum(segment + (1 << (SEARCH_STEPS - 1 - step)), num_segments - 1)
        segment = tl.where(tl.load(entries + later) <= row, later, segment)
    base = tl.load(entries + num_segments + segment)
    return base + (row - tl.load(entries + segment)) * ROW_BYTES, base != 0
