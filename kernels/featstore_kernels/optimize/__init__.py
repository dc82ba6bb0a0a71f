"""A sparse optimizer step: one pass sums each row's gradients and updates it and its state."""

from __future__ import annotations

from array import array
from typing import NamedTuple

from torch import Tensor

from featstore_kernels.copying import LINE
from featstore_kernels.gather import Backend
from featstore_kernels.optimize import numba_kernel

_BYTES_PER_THREAD = 16 << 10
_WARPS = 4
_TILE_VALUES = 8 * 32 * _WARPS
_WIDEST_TILE = 256
_TALLEST_TILE = 32 * _WARPS


class Coefficients(NamedTuple):
    step_size: float
    """The learning rate, with any decay or bias correction."""
    eps: float = 0.0
    first_rate: float = 0.0
    """Adam's `1 - beta1`."""
    second_rate: float = 0.0
    """Adam's `1 - beta2`."""


def optimize(
    weights: Tensor,
    state: Tensor | None,
    rows: Tensor,
    starts: Tensor,
    order: Tensor,
    gradients: Tensor,
    coefficients: Coefficients,
    backend: Backend,
) -> None:
    """Updates row `rows[i]` with the sum of `gradients[order[starts[i] : starts[i + 1]]]`.

    All tensors are contiguous. Sums run in the order given, so results are repeatable.

    Args:
        weights: float32 `[n, width]`.
        state: float32 `[n, k, width]`, which picks the rule. With None it is SGD; with `k = 1`,
            Adagrad and its sum of squares; with 2, Adam and its two moments.
        rows: int64 `[u]`, distinct, each in `range(n)`.
        starts: int64 `[u + 1]`, increasing.
        order: int64, each in `range(m)`.
        gradients: float32 `[m, width]`.
    """
    if not (rows.numel() and weights.numel()):
        return
    state, moments = (weights, 0) if state is None else (state, state.shape[1])
    launch = _launch_on_cpu if backend == "numba" else _launch_on_gpu
    launch(weights, state, moments, rows, starts, order, gradients, tuple(map(float, coefficients)))


def _launch_on_cpu(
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
    numba_kernel.update_rows(
        threads, *addresses, coefficients.buffer_info()[0], count, width, moments
    )


def _launch_on_gpu(
    weights: Tensor,
    state: Tensor,
    moments: int,
    rows: Tensor,
    starts: Tensor,
    order: Tensor,
    gradients: Tensor,
    scalars: tuple[float, ...],
) -> None:
    from triton import cdiv, next_power_of_2  # Triton is optional.

    from featstore_kernels.optimize.triton_kernel import update_rows

    width = weights.shape[1]
    tile_columns = min(next_power_of_2(width), _WIDEST_TILE)
    tile_rows = min(_TILE_VALUES // tile_columns, _TALLEST_TILE)
    programs = cdiv(len(rows), tile_rows) * cdiv(width, tile_columns)
    update_rows[(programs,)](
        weights,
        state,
        rows,
        starts,
        order,
        gradients,
        len(rows),
        *scalars,
        MOMENTS=moments,
        WIDTH=width,
        TILE_ROWS=tile_rows,
        TILE_COLUMNS=tile_columns,
        num_warps=_WARPS,
    )
