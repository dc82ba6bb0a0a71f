"""The sparse optimizer step on the CPU."""

from __future__ import annotations

from array import array

import numpy as np
from torch import Tensor

from featstore_kernels.copying import LINE
from featstore_kernels.intrinsics import (
    fetch_add,
    float32_pointer,
    inlined,
    int64_pointer,
    prefetch,
    stack_float32,
)
from featstore_kernels.openmp import TeamKernel

_ROWS_AHEAD = 4
_MOST_PREFETCHED = 1024  # The hardware follows a longer row by itself.
_BLOCK_ROWS = 64
_COLUMNS = 1024
_BYTES_PER_THREAD = 16 << 10


def launch(
    weights: Tensor,
    state: Tensor,
    moments: int,
    rows: Tensor,
    starts: Tensor,
    order: Tensor,
    gradients: Tensor,
    scalars: tuple[float, ...],
) -> None:
    count, width, coefficients = rows.numel(), weights.shape[1], array("f", scalars)
    threads = count * max(4 * width, LINE) * (1 + moments) // _BYTES_PER_THREAD
    addresses = [tensor.data_ptr() for tensor in (weights, state, gradients, rows, starts, order)]
    _update_rows(threads, 0, *addresses, coefficients.buffer_info()[0], count, width, moments)


@TeamKernel
def _update_rows(arguments_at: int) -> None:
    arguments = int64_pointer(arguments_at)  # The first counts the rows that have been claimed.
    weights, state, gradients = arguments[1], arguments[2], arguments[3]
    rows, starts = int64_pointer(arguments[4]), int64_pointer(arguments[5])
    order, coefficients = int64_pointer(arguments[6]), float32_pointer(arguments[7])
    count, width, moments = arguments[8], arguments[9], arguments[10]
    step_size, eps = coefficients[0], coefficients[1]
    first_rate, second_rate = coefficients[2], coefficients[3]
    row_bytes, last, total = 4 * width, starts[count] - 1, stack_float32(_COLUMNS)

    while True:
        first = fetch_add(arguments_at, _BLOCK_ROWS)
        if first >= count:
            break
        for i in range(first, min(first + _BLOCK_ROWS, count)):
            upcoming = rows[min(i + _ROWS_AHEAD, count - 1)]
            _prefetch_row(weights, upcoming, row_bytes)
            _prefetch_row(state, upcoming, moments * row_bytes)
            for column in range(0, width, _COLUMNS):
                columns, offset = min(width - column, _COLUMNS), 4 * column
                for k in range(starts[i], starts[i + 1]):
                    _prefetch_row(gradients, order[min(k + _ROWS_AHEAD, last)], row_bytes)
                    gradient = float32_pointer(gradients + order[k] * row_bytes + offset)
                    if k == starts[i]:
                        for j in range(columns):
                            total[j] = gradient[j]
                    else:
                        for j in range(columns):
                            total[j] += gradient[j]

                weight = float32_pointer(weights + rows[i] * row_bytes + offset)
                state_at = state + rows[i] * moments * row_bytes + offset
                if moments == 0:
                    for j in range(columns):
                        weight[j] -= step_size * total[j]
                elif moments == 1:
                    squares = float32_pointer(state_at)
                    for j in range(columns):
                        squares[j] += total[j] * total[j]
                        weight[j] -= step_size * (total[j] / (np.sqrt(squares[j]) + eps))
                else:
                    mean, squares = float32_pointer(state_at), float32_pointer(state_at + row_bytes)
                    for j in range(columns):
                        mean[j] += (total[j] - mean[j]) * first_rate
                        squares[j] += (total[j] * total[j] - squares[j]) * second_rate
                    for j in range(columns):
                        weight[j] -= step_size * (mean[j] / (np.sqrt(squares[j]) + eps))


@inlined
def _prefetch_row(table: int, row: int, row_bytes: int) -> None:
    for offset in range(0, min(row_bytes, _MOST_PREFETCHED), LINE):
        prefetch(table + row * row_bytes + offset)
