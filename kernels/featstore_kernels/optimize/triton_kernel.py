"""The sparse optimizer step on a GPU."""

import triton.language as tl

from featstore_kernels.triton_common import gpu_kernel


@gpu_kernel(do_not_specialize=["rows", "starts", "order", "count"])
def update_rows(  # type: ignore[no-untyped-def]
    weights,
    state,
    rows,
    starts,
    order,
    gradients,
    count,
    step_size,
    eps,
    first_rate,
    second_rate,
    MOMENTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    """Each program owns a tile of distinct rows by columns, so it needs no atomics."""
    tiles_across: tl.constexpr = (WIDTH + TILE_COLUMNS - 1) // TILE_COLUMNS
    program = tl.program_id(0).to(tl.int64)
    index = program // tiles_across * TILE_ROWS + tl.arange(0, TILE_ROWS)
    column = (program % tiles_across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    wanted = index < count
    start = tl.load(starts + index, mask=wanted, other=0)
    repeats = tl.load(starts + index + 1, mask=wanted, other=0) - start

    total = tl.zeros([TILE_ROWS, TILE_COLUMNS], tl.float32)
    left = tl.max(repeats, axis=0)
    while left > 0:
        more = repeats > 0
        source = tl.load(order + start, mask=more, other=0)[:, None] * WIDTH + column
        total += tl.load(gradients + source, mask=more[:, None] & (column < WIDTH), other=0)
        start, repeats, left = start + 1, repeats - 1, left - 1

    row = tl.load(rows + index, mask=wanted, other=0)[:, None]
    mask = wanted[:, None] & (column < WIDTH)
    first_at = state + row * (MOMENTS * WIDTH) + column
    if MOMENTS == 1:
        squares = tl.load(first_at, mask=mask, other=1) + total * total
        tl.store(first_at, squares, mask=mask)
        total = total / (tl.sqrt_rn(squares) + eps)
    if MOMENTS == 2:
        mean = tl.load(first_at, mask=mask, other=0)
        squares = tl.load(first_at + WIDTH, mask=mask, other=1)
        mean += (total - mean) * first_rate
        squares += (total * total - squares) * second_rate
        tl.store(first_at, mean, mask=mask)
        tl.store(first_at + WIDTH, squares, mask=mask)
        total = mean / (tl.sqrt_rn(squares) + eps)
    weight_at = weights + row * WIDTH + column
    tl.store(weight_at, tl.load(weight_at, mask=mask) - step_size * total, mask=mask)
