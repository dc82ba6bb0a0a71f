"""A sparse optimizer step: one pass sums each row's gradients and updates it and its state."""

from __future__ import annotations

from array import array
from typing import NamedTuple

from torch import Tensor

from featstore_kernels.copying import LINE
from featstore_kernels.gather import Backend
from featstore_kernels.optimize import numba_kernel

_BYTES_PER_THREAD = 16 << 10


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
    count, width = rows.numel(), weights.shape[1]
    tensors = weights, state, rows, starts, order, gradients
    if backend == "numba":
        threads = count * max(4 * width, LINE) * (1 + moments) // _BYTES_PER_THREAD
        floats = array("f", coefficients)
        addresses = *[tensor.data_ptr() for tensor in tensors], floats.buffer_info()[0]
        numba_kernel.update_rows(threads, *addresses, count, width, moments)
        return

    from featstore_kernels.optimize.triton_kernel import update_rows  # Triton is optional.
    from featstore_kernels.triton_common import tiles_for_sums

    grid, tiles = tiles_for_sums(count, width)
    scalars = map(float, coefficients)
    update_rows[grid](*tensors, count, *scalars, MOMENTS=moments, WIDTH=width, **tiles)
