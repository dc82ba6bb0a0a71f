"""Looks up ids that are on a GPU there, so that only those of *far* rows need visit the host."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from featstore.dtypes import Ids
from featstore.ids import POSITION_BITS, ShardMask, index_dtype
from featstore.runtime.devices import Gpu

_INTEGERS = torch.int32, torch.int64


class ReadyGpuIds(NamedTuple):
    """Ids that our own sampler has made on a GPU, and has waited for.

    A read need not wait for the caller's stream, nor check the edges that came with them.
    """

    ids: Tensor
    stop: int | None = None
    """If it is known, they are all in `range(stop)`."""
    lookup: Lookup | None = None
    """A finished lookup of these ids, which one read may use."""


class InvalidIdError(IndexError):
    """A GPU has found one, and the host is to say which."""


def can_look_up(ids: Any, device: Gpu) -> bool:
    """Whether `ids` are integers in this GPU's memory. Any others are left to the host."""
    is_there = isinstance(ids, Tensor) and device.holds(ids)
    return is_there and ids.dtype in _INTEGERS and 0 not in ids.shape


def flattened(ids: Tensor, device: Gpu) -> Tensor:
    if ids.ndim == 1:
        return ids
    if not ids.is_contiguous():
        device.launch(Tensor.copy_, copy := device.empty(ids.shape, ids.dtype), ids)
        ids = copy
    return ids.view(-1)


class GpuIndex:
    """Finds, on a GPU, the rows that stay in its memory. Those never move, so need no lease.

    Args:
        near: The shards in the GPU's memory.
        hot_rows: The rows that own the GPU's first slots, which they take in ascending order.
    """

    def __init__(self, device: Gpu, near: ShardMask, hot_rows: Ids) -> None:
        self.device = device
        changes = np.append(0, near.bounds[np.flatnonzero(np.diff(near.chosen, prepend=False))])
        hot = np.sort(hot_rows).astype(index_dtype(near.num_rows)) if len(hot_rows) else changes
        try:
            there = [device.upload(torch.from_numpy(array)) for array in (changes, hot)]
        finally:
            device.wait()  # The tiers' table was queued before, and now either queue may read it.
        shards = near.num_rows, there[0], len(changes), there[1]
        self._without_hot = _kernels().NearRows(*shards, 0)
        self._with_hot = _kernels().NearRows(*shards, len(hot_rows))

    def look_up(self, queue: Gpu, ids: Tensor, with_hot: bool, lists_far: bool) -> Lookup:
        """Queues a lookup of at most `2 ** POSITION_BITS` flat ids. Keep it until that is done."""
        return Lookup(
            self, self._with_hot if with_hot else self._without_hot, queue, ids, lists_far
        )


class Lookup:
    """Checks and locates ids with one launch, which writes what the host needs into its memory.

    Kernels in the same queue may use `locations` at once. The methods need the launch to be done.
    """

    def __init__(
        self, index: GpuIndex, near: Any, queue: Gpu, ids: Tensor, lists_far: bool
    ) -> None:
        self.index, self._near, self._ids, self.lists_far = index, near, ids, lists_far
        kernels, (count,) = _kernels(), ids.shape
        tiles = -(count // -kernels.TILE)
        self.locations = queue.empty((count,), torch.int64)
        self._counts = queue.pinned((tiles,), torch.int64)
        self._far = queue.pinned((tiles, kernels.TILE), torch.int64) if lists_far else None
        outputs = self.locations, self._counts, self._far
        queue.launch(kernels.locate, near, ids, *outputs, POSITION_BITS)

    def count_far(self) -> int:
        """Raises `InvalidIdError` if any id is out of range."""
        if min(counts := self._counts.tolist()) < 0:
            raise InvalidIdError("an id is out of range")
        return sum(counts)

    def far_rows(self) -> tuple[Ids, Ids]:
        """With `lists_far`, the far ids in order, and their positions."""
        assert self._far is not None
        far = self._far.numpy()
        packed = far[np.arange(far.shape[1]) < self._counts.numpy()[:, None]]
        return packed >> POSITION_BITS, packed & ((1 << POSITION_BITS) - 1)

    def set_apart(self, first_far: int) -> tuple[Tensor, Tensor]:
        """Queues new locations, with `first_far + i` for far id number `i`, and a list of those."""
        device, counts = self.index.device, self._counts.numpy()
        starts = device.to_device(counts.cumsum() - counts)
        # The list has room for every id, so that a caller's later change cannot overrun it.
        locations, far = (device.empty(self._ids.shape, torch.int64) for _ in range(2))
        device.launch(
            _kernels().set_apart, self._near, self._ids, starts, first_far, locations, far
        )
        return locations, far[: int(counts.sum())]


@functools.cache
def _kernels() -> Any:
    from featstore_kernels.slots import triton_kernel  # Triton is optional.

    return triton_kernel
