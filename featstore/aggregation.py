"""What a fused read returns, and the checks on a layer's edges and on how its rows are summed."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from featstore.ids import as_integers, first_outside, flat_ids
from featstore_kernels.aggregate import OUTPUTS
from featstore_kernels.csc import first_fall
from featstore_kernels.intrinsics import Integers

Reduction = Literal["mean", "sum"]
_REDUCTIONS = get_args(Reduction)


class Aggregated(NamedTuple):
    """What a fused read returns: two tensors, each with a row for every destination node.

    Args:
        own: Each destination's own row.
        neighbors: The mean or sum of its neighbours' rows, or zeros if it has no neighbours.

    Example:
        >>> feature = fs.Feature(torch.tensor([[1.0], [2.0], [4.0]]))
        >>> own, neighbors = feature.aggregate([0, 1, 2], indptr=[0, 2], indices=[1, 2])
        >>> own, neighbors
        (tensor([[1.]]), tensor([[3.]]))
    """

    own: Tensor
    neighbors: Tensor

    def to(self, *args: Any, **options: Any) -> Aggregated:
        """Move or convert both tensors.

        Args:
            *args: As for `torch.Tensor.to`.
            **options: As for `torch.Tensor.to`.

        Returns:
            A new `Aggregated`.
        """
        return Aggregated(*(rows.to(*args, **options) for rows in self))


class Edges(NamedTuple):
    """A layer that kernels can trust: contiguous int64, on the host or on a GPU."""

    indptr: Tensor
    indices: Tensor


def checked_edges(indptr: Any, indices: Any, sources: int, targets: int | None = None) -> Edges:
    """Checks a layer's edges against its numbers of nodes, and returns them as kernels take them.

    If the number of `targets` is not given, they are the first of the sources.
    """
    given = as_integers(indptr, "indptr"), as_integers(indices, "indices")
    if any(part.ndim != 1 for part in given):
        shapes = " and ".join(str(part.shape) for part in given)
        raise ValueError(f"indptr and indices have one dimension, but these have shapes {shapes}")
    starts, ends = map(flat_ids, given)
    if targets is None and not 1 <= len(starts) <= sources + 1:
        raise ValueError(
            f"the destinations are the first of the {sources} ids, so indptr needs from 1 to "
            f"{sources + 1} entries, not {len(starts)}"
        )
    check_indptr(starts, len(ends), targets)
    if (edge := first_outside(ends, sources)) >= 0:
        raise IndexError(f"edge {edge} comes from source {ends[edge]}, but there are {sources} ids")
    return Edges(torch.from_numpy(starts), torch.from_numpy(ends))


def check_indptr(indptr: Integers, edges: int | None, targets: int | None = None) -> None:
    """Raises `ValueError` unless `indptr` rises from 0 to `edges`, in a step for each target.

    None stands for any number.
    """
    if targets is not None and indptr.size != targets + 1:
        raise ValueError(f"indptr needs {targets} + 1 entries, but has {indptr.size}")
    if indptr.ndim != 1 or not len(indptr):
        raise ValueError(f"indptr needs one dimension and an entry, but has shape {indptr.shape}")
    edges = int(indptr[-1]) if edges is None else edges
    if indptr[0] != 0 or indptr[-1] != edges:
        fault = f"runs from {indptr[0]} to {indptr[-1]}"
    elif (node := first_fall(indptr)) >= 0:
        fault = f"falls after node {node}"
    else:
        return
    raise ValueError(f"indptr must rise from 0 to {edges}, the number of edges, but {fault}")


def check_reduction(reduce: object) -> None:
    if reduce not in _REDUCTIONS:
        raise ValueError(f'neighbours are aggregated by "mean" or "sum", not by {reduce!r}')


def converted_dtype(name: str, held: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    """The dtype in which converted or summed rows come back. Raises `TypeError` if none can."""
    if held not in OUTPUTS:
        raise TypeError(
            f"{name} holds {held}, but only float16, bfloat16, float32 and float64 can be "
            "converted or aggregated; read it without dtype= and aggregate="
        )
    if wanted not in (None, *OUTPUTS[held]):
        choices = " or ".join(map(str, OUTPUTS[held]))
        raise TypeError(
            f"{name} holds {held}, which is converted and aggregated to {choices}, "
            f"not to {wanted!r}"
        )
    return wanted or OUTPUTS[held][0]
