"""Gather and scatter on a GPU."""

import triton
import triton.language as tl

from featstore_kernels.triton_common import gpu_kernel


@gpu_kernel(do_not_specialize=["num_segments", "rows", "positions", "count"])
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
    """Each tile of rows by words belongs to one program, so no two write the same address."""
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
