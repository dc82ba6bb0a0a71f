"""Edge weights and masks, in the form that samplers draw from."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from featstore.dtypes import Ids
from featstore.ids import checked_ids, first_outside
from featstore.sampling.adjacency import Adjacency
from featstore.sampling.sorting import copied, taken

_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


class Weighted(NamedTuple):
    """A relation without its edges of weight zero, so that a mask costs nothing to sample."""

    edges: Adjacency
    weights: NDArray[np.float32] | None = None
    """A weight for each entry of `edges.indices`. None stands for ones."""


def weigh(edges: Adjacency, values: Any, by_position: bool, name: str) -> Weighted:
    """`values` has a number for each edge id, or `by_position` for each entry of `indices`."""
    given, lowest = _numbers(values, name)
    if edges.edge_ids is not None and not by_position:
        check_entry_per_id(edges.edge_ids, len(given), name)
        weights = taken(given, edges.edge_ids)
    elif len(given) == len(edges.indices):
        weights = copied(given, np.float32)
    else:
        raise ValueError(f"{name} has {len(given)} entries, for {len(edges.indices)} edges")
    if not lowest and not weights.all():
        kept = np.flatnonzero(weights)
        edges, weights = edges.only(kept), taken(weights, kept)
    is_mask = not len(weights) or (weights[0] == 1 and (weights == 1).all())
    return Weighted(edges, None if is_mask else weights)


def is_current(weighted: Weighted, edges: Adjacency, nodes: Ids, at: Ids, values: Any) -> bool:
    """Whether `weigh` would still give this for `nodes`, whose edges lie `at` and have `values`."""
    numbers, before = _as_array(values).reshape(-1), weighted.edges
    if before is not edges:
        nonzero, kept = np.flatnonzero(numbers != 0), before.positions_into(nodes)
        numbers, now, at = numbers[nonzero], at[nonzero], kept
        # An edge and its added reverse share an id, but not a source.
        has_same_ids = np.array_equal(edges.ids_at(now), before.ids_at(kept))
        if not (has_same_ids and (taken(edges.indices, now) == taken(before.indices, kept)).all()):
            return False
    weights = 1 if weighted.weights is None else taken(weighted.weights, at)
    rounded = np.maximum(numbers.astype(np.float32, copy=False), np.float32(_TINY))
    return bool((numbers > 0).all() and (rounded == weights).all())


def check_entry_per_id(ids: Any, length: int, name: str) -> None:
    """Ids with gaps are a part of a larger graph's, so only they may leave entries over."""
    if first_outside(ids, length) >= 0:
        checked_ids(ids, length, name, "entries")
    if (count := int(ids.max(initial=-1)) + 1) < length and len(np.unique(ids)) == count > 0:
        raise ValueError(f"{name} has {length} entries, for {count} edges")


def version_of(values: Any) -> object:
    """A value that changes with `values`, unless a tensor is written to through NumPy."""
    if isinstance(values, torch.Tensor) and not values.is_inference():
        return values._version
    if hasattr(values, "version"):  # A feature counts its updates.
        return values.version
    return checksum_of(values)


def checksum_of(values: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(_as_array(values)).data)


def _as_array(values: Any) -> NDArray[Any]:
    values = values[:]  # For a feature, this reads its rows.
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _numbers(values: Any, name: str) -> tuple[NDArray[np.float32], float]:
    """The values as float32, with no positive one rounded to zero, and the lowest of them."""
    array = _as_array(values)
    if array.dtype.kind not in "biuf" or array.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} needs one number per edge, but is {array.dtype} {array.shape}")
    array = array.reshape(-1)
    lowest, highest = float(array.min(initial=1)), float(array.max(initial=1))
    if not 0 <= lowest <= highest <= _HUGE:
        bad = np.argmin((array >= 0) & (array <= np.float32(_HUGE)) & np.isfinite(array))
        raise ValueError(f"{name} must be finite and not negative, but entry {bad} is {array[bad]}")
    numbers = array.astype(np.float32, copy=False)
    if lowest < _TINY and array.dtype.kind == "f":
        numbers = np.maximum(numbers, np.float32(_TINY)) * (array > 0)
    return numbers, lowest
