"""Tells, on a GPU, the *near* ids, whose rows are in its own memory, from the *far* ones."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from featstore_kernels.triton_common import gpu_kernel, last_at_most

TILE = 1024
# Left to itself, the assembler spills values to save registers.
_OPTIONS = {"TILE": TILE, "num_warps": 8, "maxnreg": 96}


class NearRows(NamedTuple):
    """The near rows of a table with `num_rows`. Row `hot[i]` has the location `num_rows + i`."""

    num_rows: int
    changes: Tensor
    """int64, ascending from 0. Rows are far from entry 0 on, near from entry 1 on, and so forth."""
    num_changes: int
    hot: Tensor
    """Ascending and not empty. The first `num_hot` are near wherever they lie."""
    num_hot: int


def locate(
    near: NearRows, ids: Tensor, locations: Tensor, counts: Tensor, far: Tensor | None, bits: int
) -> None:
    """Fills each id's location, which is the id itself unless its row is hot.

    Args:
        ids: int32 or int64 `[n]`, with any stride, and not empty. Invalid ones get the location 0.
        locations: int64 `[n]`, to be filled.
        counts: int64, to be filled for each `TILE` ids with how many are far, or with a negative
            number if any is invalid.
        far: int64 `[n]`, or None. Each tile's part of it is to start with its far ids, in order,
            each as `id << bits | position`.
    """
    outputs = locations, counts, counts if far is None else far
    _locate[(counts.shape[0],)](
        *near,
        ids,
        ids.stride(0),
        ids.shape[0],
        *outputs,
        LISTS=far is not None,
        BITS=bits,
        **_OPTIONS,
    )


def set_apart(
    near: NearRows, ids: Tensor, starts: Tensor, first_far: int, locations: Tensor, far: Tensor
) -> None:
    """Lists the far ids in order, and fills each id's location, with `first_far + i` for `far[i]`.

    Args:
        ids: As for `locate`, and valid.
        starts: int64, for each `TILE` ids the number of far ids before them.
    """
    _set_apart[(starts.shape[0],)](
        *near, ids, ids.stride(0), ids.shape[0], starts, first_far, locations, far, **_OPTIONS
    )


_SIZES = ["num_rows", "num_changes", "hot", "num_hot", "ids", "stride", "count"]


@gpu_kernel(do_not_specialize=[*_SIZES, "counts", "far"])
def _locate(  # type: ignore[no-untyped-def]
    num_rows,
    changes,
    num_changes,
    hot,
    num_hot,
    ids,
    stride,
    count,
    locations,
    counts,
    far,
    LISTS: tl.constexpr,
    BITS: tl.constexpr,
    TILE: tl.constexpr,
):
    tile = tl.program_id(0).to(tl.int64)
    place = tile * TILE + tl.arange(0, TILE)
    row = tl.load(ids + place * stride, mask=place < count, other=0).to(tl.int64)
    is_invalid = (row < 0) | (row >= num_rows)
    row = tl.where(is_invalid, 0, row)
    location, is_far = _find(num_rows, changes, num_changes, hot, num_hot, row, place < count)
    tl.store(locations + place, location, mask=place < count)
    total = tl.sum(tl.where(is_invalid, -TILE, is_far.to(tl.int32)), 0)
    tl.store(counts + tile, total.to(tl.int64))
    if LISTS:
        number = tile * TILE + tl.cumsum(is_far.to(tl.int32), 0) - 1
        tl.store(far + number, row << BITS | place, mask=is_far)


@gpu_kernel(do_not_specialize=[*_SIZES, "first_far"])
def _set_apart(  # type: ignore[no-untyped-def]
    num_rows,
    changes,
    num_changes,
    hot,
    num_hot,
    ids,
    stride,
    count,
    starts,
    first_far,
    locations,
    far,
    TILE: tl.constexpr,
):
    tile = tl.program_id(0).to(tl.int64)
    place = tile * TILE + tl.arange(0, TILE)
    row = tl.load(ids + place * stride, mask=place < count, other=0).to(tl.int64)
    location, is_far = _find(num_rows, changes, num_changes, hot, num_hot, row, place < count)
    number = tl.load(starts + tile) + tl.cumsum(is_far.to(tl.int32), 0) - 1
    tl.store(far + number, row, mask=is_far)
    tl.store(locations + place, tl.where(is_far, first_far + number, location), mask=place < count)


@triton.jit
def _find(num_rows, changes, num_changes, hot, num_hot, row, wanted):  # type: ignore[no-untyped-def]
    """Each row's location, and whether it is wanted and far."""
    in_far_shard = last_at_most(changes, num_changes, row, wanted) % 2 == 0
    slot = last_at_most(hot, num_hot, row, wanted)
    is_cold = tl.load(hot + slot, mask=slot < num_hot, other=-1) != row
    return tl.where(is_cold, row, num_rows + slot), wanted & in_far_shard & is_cold
