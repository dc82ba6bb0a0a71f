"""The sparse optimizer step on the CPU."""

from __future__ import annotations

from featstore_kernels.compiling import inlined
from featstore_kernels.copying import LINE
from featstore_kernels.intrinsics import pointer_address, prefetch, stack_int64
from featstore_kernels.threads import Float32Pointer, Int64Pointer, Team, TeamKernel, claim_next
from featstore_kernels.vectors import LANES, load, repeated, sqrt, store

Addresses = tuple[int, int, int]
"""The addresses of a row's weights, state and gradient."""
_ROWS_AHEAD = 4
_PIECE_WORDS = 512
_PIECE_BYTES = 8 * _PIECE_WORDS
_BLOCK_ROWS = 128


@TeamKernel
def update_rows(
    team: Team,
    weights: int,
    state: int,
    rows: Int64Pointer,
    starts: Int64Pointer,
    order: Int64Pointer,
    gradients: int,
    coefficients: Float32Pointer,
    count: int,
    width: int,
    moments: int,
) -> None:
    """`optimize` for `count` rows. `weights`, `state` and `gradients` are addresses."""
    rule = coefficients[0], coefficients[1], coefficients[2], coefficients[3]
    row_bytes, last = 4 * width, starts[count] - 1
    total = pointer_address(stack_int64(_PIECE_WORDS))

    while True:
        first = claim_next(team, _BLOCK_ROWS)
        if first >= count:
            break
        for i in range(first, min(first + _BLOCK_ROWS, count)):
            row, upcoming = rows[i], rows[min(i + _ROWS_AHEAD, count - 1)]
            for offset in range(0, row_bytes, _PIECE_BYTES):
                size = min(row_bytes - offset, _PIECE_BYTES)
                gradient = gradients + order[starts[i]] * row_bytes + offset
                for k in range(starts[i] + 1, starts[i + 1]):
                    later = gradients + order[min(k + _ROWS_AHEAD, last)] * row_bytes + offset
                    other = gradients + order[k] * row_bytes + offset
                    _add(total, gradient, other, size, later)
                    gradient = total
                now = (
                    weights + row * row_bytes + offset,
                    state + row * moments * row_bytes + offset,
                    gradient,
                )
                soon = (
                    weights + upcoming * row_bytes + offset,
                    state + upcoming * moments * row_bytes + offset,
                    gradients + order[min(starts[i] + _ROWS_AHEAD, last)] * row_bytes + offset,
                )
                whole = size - size % LINE
                for at in range(0, whole, LINE):
                    _update_line(now, soon, at, LANES, row_bytes, moments, rule)
                if whole < size:  # Such a row may reach into one more cache line.
                    prefetch(soon[0] + size - 1)
                    prefetch(soon[1] + moments * size - 1)
                    _update_line(now, soon, whole, size % LINE // 4, row_bytes, moments, rule)


@inlined
def _add(total: int, one: int, other: int, size: int, upcoming: int) -> None:
    for at in range(0, size, LINE):
        prefetch(upcoming + at)
        left = (size - at) // 4
        store(total + at, LANES, load(one + at, left) + load(other + at, left))


@inlined
def _update_line(
    now: Addresses,
    soon: Addresses,
    at: int,
    lanes: int,
    row_bytes: int,
    moments: int,
    rule: tuple[float, float, float, float],
) -> None:
    """Updates `lanes` values from byte `at` on, and prefetches the same part of a later row.

    Prefetching a whole row's worth at once would stall the core.
    """
    weight_at, state_at, change = now[0] + at, now[1] + at, load(now[2] + at, lanes)
    step_size, eps, first_rate, second_rate = rule
    prefetch(soon[0] + at)
    prefetch(soon[2] + at)
    if moments == 1:
        prefetch(soon[1] + at)
        squares = load(state_at, lanes) + change * change
        store(state_at, lanes, squares)
        change = change / (sqrt(squares) + repeated(eps))
    elif moments == 2:
        prefetch(soon[1] + 2 * at)
        prefetch(soon[1] + 2 * at + LINE)
        mean, squares = load(state_at, lanes), load(state_at + row_bytes, lanes)
        mean = mean + (change - mean) * repeated(first_rate)
        squares = squares + (change * change - squares) * repeated(second_rate)
        store(state_at, lanes, mean)
        store(state_at + row_bytes, lanes, squares)
        change = mean / (sqrt(squares) + repeated(eps))
    store(weight_at, lanes, load(weight_at, lanes) - repeated(step_size) * change)
