"""Finds, on a GPU, the rows that stay in its memory: those of its shards, and its hot rows."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from featstore.dtypes import Ids
from featstore.ids import index_dtype
from featstore.runtime.device import Device
from featstore.storage.shard_mask import ShardMask


class GpuIndex:
    """It never changes, so it needs neither leases nor a lock.

    Args:
        near: the shards in the GPU's memory.
        hot_rows: those that own the GPU's first slots, which they take in ascending order.
        first_far: the location at which the rows that are brought from elsewhere start.
    """

    def __init__(self, device: Device, near: ShardMask, hot_rows: Ids, first_far: int) -> None:
        self._device, self._places = device.for_ids, (near.num_rows, first_far)
        self._has_shards = bool(near.chosen.any())
        changes = near.bounds[np.flatnonzero(np.diff(near.chosen, prepend=False))]
        arrays = np.append(0, changes), np.sort(hot_rows).astype(index_dtype(near.num_rows))
        try:
            self._changes, self._hot = (self._device.upload(torch.from_numpy(a)) for a in arrays)
        finally:
            self._device.wait()

    def can_hit(self, with_hot: bool) -> bool:
        return self._has_shards or (with_hot and len(self._hot) > 0)

    def split(self, ids: Tensor, with_hot: bool) -> tuple[Tensor, Tensor]:
        """Each id's location, and the far ids. Only the number of those comes to the host."""
        from featstore_kernels.slots.triton_kernel import split_ids  # Triton is optional.

        device, hot = self._device, self._hot if with_hot else self._hot[:0]
        locations, far, count = (device.empty((n,), torch.int64) for n in (len(ids), len(ids), 1))
        device.launch(split_ids, ids, self._changes, hot, *self._places, locations, far, count)
        return locations, far[: device.to_host(count)[0]]
