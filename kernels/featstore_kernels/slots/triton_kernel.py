"""Splits ids on a GPU into *near* ones, whose rows are in its own memory, and *far* ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from featstore_kernels.triton_common import gpu_kernel, last_at_most

_TILE = 512


def split_ids(
    ids: Tensor,
    changes: Tensor,
    hot_rows: Tensor,
    first_slot: int,
    first_far: int,
    locations: Tensor,
    far_ids: Tensor,
    far_count: Tensor,
) -> None:
    """Lists the far ids in order, and fills every id's location.

    That is `first_slot + i` for `hot_rows[i]`, `first_far + i` for `far_ids[i]`, or else the id.

    Args:
        ids: int64 `[n]`, not empty.
        changes: int64, ascending from 0. Rows are far from entry 0 on, near from entry 1 on, far
            again from entry 2 on, and so forth.
        hot_rows: int64, ascending. These are near wherever they lie.
        locations: int64 `[n]`, to be filled.
        far_ids: int64 `[n]`, of which the first `far_count` are filled.
        far_count: int64 `[1]`, to be filled.
    """
    grid, ranks = (triton.cdiv(len(ids), _TILE),), torch.empty_like(ids)
    tables = changes, len(changes), hot_rows if len(hot_rows) else changes, len(hot_rows)
    _locate[grid](ids, len(ids), *tables, first_slot, locations, ranks, TILE=_TILE)
    ranks.cumsum_(0)
    _list_far[grid](ids, len(ids), ranks, first_far, locations, far_ids, TILE=_TILE)
    far_count.copy_(ranks[-1:])


@gpu_kernel(do_not_specialize=["ids", "count", "num_changes", "num_hot", "first_slot"])
def _locate(  # type: ignore[no-untyped-def]
    ids,
    count,
    changes,
    num_changes,
    hot_rows,
    num_hot,
    first_slot,
    locations,
    is_far,
    TILE: tl.constexpr,
):
    place = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    wanted = place < count
    row = tl.load(ids + place, mask=wanted, other=0)
    is_near = last_at_most(changes, num_changes, row, wanted) % 2 == 1
    slot = last_at_most(hot_rows, num_hot, row, wanted)
    is_hot = tl.load(hot_rows + slot, mask=slot < num_hot, other=-1) == row
    location = tl.where(is_hot, first_slot + slot, tl.where(is_near, row, -1))
    tl.store(locations + place, location, mask=wanted)
    tl.store(is_far + place, (location < 0).to(tl.int64), mask=wanted)


@gpu_kernel(do_not_specialize=["ids", "count", "first_far"])
def _list_far(ids, count, ranks, first_far, locations, far_ids, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    place = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    is_far = tl.load(locations + place, mask=place < count, other=0) < 0
    number = tl.load(ranks + place, mask=is_far, other=0) - 1
    tl.store(far_ids + number, tl.load(ids + place, mask=is_far, other=0), mask=is_far)
    tl.store(locations + place, first_far + number, mask=is_far)
