"""What a fused or widened read returns, and the checks on what it is given."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from featstore.ids import as_integers, flat_ids
from featstore_kernels.aggregate import WIDENED
from featstore_kernels.bounds import first_outside
from featstore_kernels.csc import first_fall

Reduction = Literal["mean", "sum"]
_REDUCTIONS = get_args(Reduction)


class Aggregated(NamedTuple):
    """A row of each for every destination node of a layer."""

    own: Tensor
    neighbors: Tensor
    """The mean or sum of its neighbours' rows. Zeros if it has none."""

    def to(self, *args: Any, **options: Any) -> Aggregated:
        return Aggregated(*(rows.to(*args, **options) for rows in self))


class Edges(NamedTuple):
    """A layer that kernels can trust: contiguous int64, on the host or on a GPU."""

    indptr: Tensor
    indices: Tensor


def checked_edges(indptr: Any, indices: Any, sources: int) -> Edges:
    given = as_integers(indptr, "indptr"), as_integers(indices, "indices")
    if any(part.ndim != 1 for part in given):
        shapes = " and ".join(str(part.shape) for part in given)
        raise ValueError(f"indptr and indices have one dimension, but these have shapes {shapes}")
    starts, ends = map(flat_ids, given)
    if not 1 <= len(starts) <= sources + 1:
        raise ValueError(
            f"the destinations are the first of the {sources} ids, so indptr needs from 1 to "
            f"{sources + 1} entries, not {len(starts)}"
        )
    if starts[0] != 0 or starts[-1] != len(ends) or first_fall(starts) >= 0:
        raise ValueError(f"indptr must rise from 0 to {len(ends)}, the length of indices")
    if (edge := first_outside(ends, sources)) >= 0:
        raise IndexError(f"edge {edge} comes from source {ends[edge]}, but there are {sources} ids")
    return Edges(torch.from_numpy(starts), torch.from_numpy(ends))


def check_reduction(reduce: object) -> None:
    if reduce not in _REDUCTIONS:
        raise ValueError(f'neighbours are aggregated by "mean" or "sum", not by {reduce!r}')


def check_widening(name: str, stored: torch.dtype, wanted: torch.dtype | None) -> None:
    """That rows of `stored` can be summed, and that the sums are of `wanted` if it is given."""
    if stored not in WIDENED:
        raise TypeError(
            f"{name} holds {stored}, but only float16, bfloat16, float32 and float64 can be "
            "widened or aggregated; read it without dtype= and aggregate="
        )
    if wanted not in (None, WIDENED[stored]):
        raise TypeError(
            f"{name} holds {stored}, which is widened and aggregated to {WIDENED[stored]}, "
            f"not to {wanted!r}"
        )
