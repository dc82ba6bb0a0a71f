"""The sparse optimizer step on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from featstore_kernels.intrinsics import address_of, claim, inlined, kernel, prefetch
from featstore_kernels.threads import run_together

_LINE = 64
_ROWS_AHEAD = 4
_MOST_PREFETCHED = 1024  # The hardware follows a longer row by itself.
_BLOCK_ROWS = 256
_BYTES_PER_THREAD = 1 << 19


def launch(
    weights: Tensor,
    state: Tensor,
    rows: Tensor,
    starts: Tensor,
    order: Tensor,
    gradients: Tensor,
    scalars: tuple[float, ...],
) -> None:
    arrays: Any = [tensor.numpy() for tensor in (weights, state, rows, starts, order, gradients)]
    coefficients, claimed = np.array(scalars, np.float32), np.zeros(1, np.int64)

    def work() -> None:
        arguments = [*arrays, coefficients, np.empty(weights.shape[1], np.float32), claimed]
        _update_rows(*arguments)

    threads = len(rows) * weights[0].nbytes // _BYTES_PER_THREAD
    run_together(work, max(min(threads, torch.get_num_threads()), 1))


@kernel
def _update_rows(
    weights: Any,
    state: Any,
    rows: Any,
    starts: Any,
    order: Any,
    gradients: Any,
    coefficients: Any,
    total: Any,
    claimed: Any,
) -> None:
    step_size, scale, eps = coefficients[0], coefficients[1], coefficients[2]
    first_rate, second_rate = coefficients[3], coefficients[4]
    moments, width = state.shape[1], len(total)

    while True:
        first = claim(claimed, _BLOCK_ROWS)
        if first >= len(rows):
            break
        for i in range(first, min(first + _BLOCK_ROWS, len(rows))):
            upcoming = min(i + _ROWS_AHEAD, len(rows) - 1)
            _prefetch_row(weights, rows[upcoming], width)
            _prefetch_row(state, rows[upcoming], moments * width)
            _prefetch_row(gradients, order[starts[upcoming]], width)

            gradient = gradients[order[starts[i]]]
            for j in range(width):
                total[j] = gradient[j] * scale
            for k in range(starts[i] + 1, starts[i + 1]):
                gradient = gradients[order[k]]
                for j in range(width):
                    total[j] += gradient[j] * scale

            weight = weights[rows[i]]
            if moments == 0:
                for j in range(width):
                    weight[j] -= step_size * total[j]
            elif moments == 1:
                squares = state[rows[i], 0]
                for j in range(width):
                    squares[j] += total[j] * total[j]
                    weight[j] -= step_size * (total[j] / (np.sqrt(squares[j]) + eps))
            else:
                mean, squares = state[rows[i], 0], state[rows[i], 1]
                for j in range(width):
                    mean[j] += (total[j] - mean[j]) * first_rate
                    squares[j] += (total[j] * total[j] - squares[j]) * second_rate
                for j in range(width):
                    weight[j] -= step_size * (mean[j] / (np.sqrt(squares[j]) + eps))


@inlined
def _prefetch_row(table: Any, row: int, width: int) -> None:
    start = address_of(table, row * width)
    for offset in range(0, min(4 * width, _MOST_PREFETCHED), _LINE):
        prefetch(start + offset)
