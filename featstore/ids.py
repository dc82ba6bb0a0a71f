"""Turns users' ids into the validated arrays that kernels trust."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from featstore.dtypes import Ids
from featstore.runtime.tracing import refuse_tracers
from featstore_kernels.compiling import kernel
from featstore_kernels.intrinsics import Integers

_INT64 = np.dtype(np.int64)
POSITION_BITS = 24
MOST_ROWS = 1 << (63 - POSITION_BITS)


def index_dtype(largest: int) -> type[np.int32 | np.int64]:
    return np.int32 if largest < 2**31 else np.int64


def as_integers(values: Any, name: str) -> NDArray[np.integer[Any]]:
    """A tensor, array or sequence as an integer array, without a copy where possible."""
    if isinstance(values, torch.Tensor):
        refuse_tracers()
    return as_untraced_integers(values, name)


def as_untraced_integers(values: Any, name: str) -> NDArray[np.integer[Any]]:
    """`as_integers`, for a caller that has refused tracers already."""
    if isinstance(values, torch.Tensor):
        if values.is_floating_point():
            raise TypeError(f"{name} must be integers, not {values.dtype}")
        # Autograd's lazy zeros have no memory, and old torch would give garbage for them.
        tensor = values.clone() if values._is_zerotensor() else values
        array = tensor.numpy() if tensor.is_cpu else tensor.numpy(force=True)
    else:
        array = np.asarray(values)
    if array.dtype.kind in "iu":
        return array
    if array.size == 0:
        return array.astype(np.int64)
    raise TypeError(f"{name} must be integers, not {array.dtype}")


def flat_ids(values: NDArray[np.integer[Any]]) -> Ids:
    ids: Any = values.ravel()
    return ids if ids.dtype == _INT64 and ids.flags.carray else ids.astype(np.int64)  # type: ignore[no-any-return]


@kernel
def first_outside(ids: Integers, stop: int) -> int:
    """The position of the first id outside `range(stop)`, or -1."""
    largest = np.uint64(0)
    for i in range(len(ids)):  # With no early exit, this vectorises. Negative ids become huge.
        largest = max(largest, np.uint64(ids[i]))
    if largest < np.uint64(stop):
        return -1
    for i in range(len(ids)):
        if ids[i] < 0 or ids[i] >= stop:
            return i
    return -1


def checked_ids(values: NDArray[np.integer[Any]], stop: int, name: str, unit: str) -> Ids:
    """Flat, contiguous int64 ids, each in `range(stop)`."""
    ids = flat_ids(values)
    if (position := first_outside(ids, stop)) >= 0:
        raise IndexError(
            f"id {values.flat[position]} at position {position} is out of range: "
            f"{name} has {stop} {unit}"
        )
    return ids


def first_of_each(sorted_ids: NDArray[Any]) -> NDArray[np.bool_]:
    """Marks the start of each run of equal ids."""
    starts = np.ones(len(sorted_ids), np.bool_)
    np.not_equal(sorted_ids[1:], sorted_ids[:-1], out=starts[1:])
    return starts


def sorted_distinct(ids: NDArray[Any]) -> NDArray[Any]:
    """`np.unique`, which in some NumPy releases is many times slower."""
    ids = np.sort(ids)
    return ids[first_of_each(ids)]


def sort_together(rows: Ids, positions: Ids) -> tuple[Ids, Ids]:
    """Sorts by row. Sorting the two packed into one integer is several times an argsort's speed."""
    if len(rows) < 2 or (rows[:-1] <= rows[1:]).all():
        return rows, positions
    if positions.max() >> POSITION_BITS:
        order = np.argsort(rows, kind="stable")
        return rows[order], positions[order]
    packed = rows << POSITION_BITS
    packed |= positions
    packed.sort()
    rows = packed >> POSITION_BITS
    packed &= (1 << POSITION_BITS) - 1
    return rows, packed


def last_of_each(ids: Ids) -> tuple[Ids, Ids]:
    """A sorted copy of the distinct ids, and where each occurs last."""
    positions = np.arange(len(ids))
    if len(ids) < 2 or (ids[:-1] < ids[1:]).all():
        return ids.copy(), positions
    rows, positions = sort_together(ids, positions)
    is_last = first_of_each(rows[::-1])[::-1]
    return (rows, positions) if is_last.all() else (rows[is_last], positions[is_last])


class ShardMask:
    """Some of a table's shards. Shard `i` has the rows from `bounds[i]` up to `bounds[i + 1]`."""

    def __init__(self, bounds: Ids, chosen: NDArray[np.bool_]) -> None:
        self.bounds, self.chosen, self.num_rows = bounds, chosen, int(bounds[-1])
        self.is_all, self.is_none = bool(chosen.all()), not chosen.any()

    def covers(self, rows: Ids) -> NDArray[np.bool_]:
        """Which of the valid `rows` lie in a chosen shard."""
        if self.is_all or self.is_none:
            return np.full(len(rows), self.is_all)
        return self.chosen[np.searchsorted(self.bounds, rows, side="right") - 1]

    def select_with(self, rows: Ids, positions: Ids) -> tuple[Ids, Ids]:
        """Those of the valid `rows` that lie in a chosen shard, and their `positions`."""
        if self.is_all:
            return rows, positions
        covered = self.covers(rows)
        return rows[covered], positions[covered]

    def select(self, ids: Ids) -> Ids:
        """Those of any `ids` that are rows of a chosen shard."""
        if first_outside(ids, self.num_rows) >= 0:
            ids = ids[(ids >= 0) & (ids < self.num_rows)]
        return ids if self.is_all else ids[self.covers(ids)]
