"""Gather and scatter on a GPU."""

import triton
import triton.language as tl

from featstore_kernels.triton_common import gpu_kernel


@gpu_kernel(do_not_specialize=["num_segments", "rows", "positions", "count", "bus_programs"])
def move_rows(  # type: ignore[no-untyped-def]
    entries,
    num_segments,
    rows,
    positions,
    count,
    batch,
    bus_programs,
    WORD_BYTES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    SEARCH_STEPS: tl.constexpr,
    HAS_POSITIONS: tl.constexpr,
    INTO_TABLE: tl.constexpr,
    SCANNED_ROWS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WORDS: tl.constexpr,
):
    """Each tile of rows by words belongs to one program, so no two write the same address.

    If there are `bus_programs`, those first few move the rows in host memory, and the others the
    rest. A program then fills its tiles with the rows of its own kind among `SCANNED_ROWS`, so the
    bus stays busy even where host rows are rare. Otherwise both numbers are 0.
    """
    tiles_across: tl.constexpr = (ROW_WORDS + TILE_WORDS - 1) // TILE_WORDS
    span: tl.constexpr = SCANNED_ROWS if SCANNED_ROWS else TILE_ROWS
    program = tl.program_id(0).to(tl.int64)
    is_for_bus = program < bus_programs
    tile = tl.where(is_for_bus, program, program - bus_programs)
    step = tl.where(is_for_bus, bus_programs, tl.num_programs(0) - bus_programs)
    while tile // tiles_across * span < count:
        first = tile // tiles_across * span
        word = tile % tiles_across * TILE_WORDS + tl.arange(0, TILE_WORDS)
        if SCANNED_ROWS:
            scanned = first + tl.arange(0, SCANNED_ROWS)
            exists = scanned < count
            candidate = tl.load(rows + scanned, mask=exists, other=0)
            segment = _segment(entries, num_segments, candidate, SEARCH_STEPS)
            is_own = exists & ((tl.load(entries + 2 * num_segments + segment) != 0) == is_for_bus)
            own_so_far, num_own = tl.cumsum(is_own.to(tl.int32), 0), tl.sum(is_own.to(tl.int32), 0)
        else:
            num_own = tl.minimum(count - first, TILE_ROWS)
        done = tl.full([], 0, tl.int32)
        while done < num_own:
            number = done + tl.arange(0, TILE_ROWS)
            index, wanted = first + number, number < num_own
            if SCANNED_ROWS:  # Row `n` of ours follows all those up to which at most `n` are ours.
                index = first + tl.sum((own_so_far[:, None] <= number[None, :]).to(tl.int32), 0)
            row = tl.load(rows + index, mask=wanted, other=0)
            position = tl.load(positions + index, mask=wanted, other=0) if HAS_POSITIONS else index
            address, present = locate(
                entries, num_segments, row, ROW_WORDS * WORD_BYTES, SEARCH_STEPS
            )

            in_table = tl.multiple_of(address.to(batch.dtype), ALIGNMENT)[:, None] + word[None, :]
            in_batch = batch + position[:, None] * ROW_WORDS + word[None, :]
            mask = (wanted & present)[:, None] & (word < ROW_WORDS)[None, :]
            if INTO_TABLE:
                tl.store(in_table, tl.load(in_batch, mask=mask), mask=mask)
            else:
                tl.store(in_batch, tl.load(in_table, mask=mask), mask=mask)
            done += TILE_ROWS
        tile += step


@triton.jit  # type: ignore[untyped-decorator]
def locate(entries, num_segments, row, ROW_BYTES: tl.constexpr, SEARCH_STEPS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Each row's address, and whether its segment is present."""
    segment = _segment(entries, num_segments, row, SEARCH_STEPS)
    base = tl.load(entries + num_segments + segment)
    return base + (row - tl.load(entries + segment)) * ROW_BYTES, base != 0


@triton.jit  # type: ignore[untyped-decorator]
def _segment(entries, num_segments, row, SEARCH_STEPS: tl.constexpr):  # type: ignore[no-untyped-def]
    segment = tl.full(row.shape, 0, tl.int32)
    for step in tl.static_range(SEARCH_STEPS):
        later = tl.minimum(segment + (1 << (SEARCH_STEPS - 1 - step)), num_segments - 1)
        segment = tl.where(tl.load(entries + later) <= row, later, segment)
    return segment
