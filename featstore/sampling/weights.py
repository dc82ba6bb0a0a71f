"""Edge weights and masks, in the form that samplers draw from."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from featstore.ids import checked_ids
from featstore.memory import pages
from featstore.sampling.adjacency import Adjacency


class Weighted(NamedTuple):
    """A relation without its edges of weight zero, so that a mask costs nothing to sample."""

    edges: Adjacency
    weights: NDArray[np.float32] | None = None
    """By position. None stands for ones."""


def weigh(edges: Adjacency, values: Any, by_position: bool, name: str) -> Weighted:
    """`values` has a number for each edge id, or `by_position` for each entry of `indices`."""
    given = _numbers(values, name)
    if edges.edge_ids is not None and not by_position:
        given = given[checked_ids(edges.edge_ids, len(given), name, "entries")]
    elif len(given) != len(edges.indices):
        raise ValueError(f"{name} has {len(given)} entries, for {len(edges.indices)} edges")
    if not given.all():
        kept = np.flatnonzero(given)
        edges, given = edges.only(kept), given[kept]
    if (given == 1).all():
        return Weighted(edges)
    weights = pages.zeros(len(given), np.float32)
    weights[:] = given
    return Weighted(edges, np.maximum(weights, np.finfo(np.float32).tiny, out=weights))


def _numbers(values: Any, name: str) -> NDArray[Any]:
    values = values[:]  # Which reads a feature.
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or array.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} needs one number per edge, but is {array.dtype} {array.shape}")
    array = array.reshape(-1)
    if len(bad := np.flatnonzero(~((array >= 0) & (array <= np.finfo(np.float32).max)))):
        raise ValueError(
            f"{name} must be finite and not negative, but entry {bad[0]} is {array[bad[0]]}"
        )
    return array
