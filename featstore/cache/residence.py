"""How a device reaches each shard of a source when nothing is cached."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from featstore.cache.capacity import Share
from featstore.cache.shared_rows import SharedRows
from featstore.runtime.device import Device
from featstore.storage.shard import Shard
from featstore.storage.shard_mask import ShardMask
from featstore.storage.source import Source


class Residence:
    """Page-locks the shards in host memory, for a GPU, for as long as it lives."""

    def __init__(self, source: Source, device: Device, shared: SharedRows | None = None) -> None:
        self.source, self.device = source, device
        self.locks: list[object] = []
        self.pinned_bytes = 0
        self.segments = [self._reach(shard) for shard in source.shards]
        """The shards that kernels read in place, and None for those that must be fetched."""
        self.shared = shared if shared and self._lock(shared.segments, shared.size) else None

        self.fetched = np.array([segment is None for segment in self.segments], np.bool_)
        self.on_gpu = ~self.fetched & np.array([s.on_gpu for s in source.shards], np.bool_)
        may_be_cached = np.array([shard.may_be_cached for shard in source.shards], np.bool_)
        self.for_cpu, self.for_gpu = self.fetched & may_be_cached, ~self.on_gpu & may_be_cached
        """The shards of which each tier may hold copies."""
        # Slots go to the slowest shards. Locked ones gain only from the GPU's.
        slowest = self.for_cpu if self.for_cpu.any() else self.for_gpu
        self.cacheable = ShardMask(source.bounds, slowest)
        sizes = np.array([shard.size for shard in source.shards], np.int64)
        self.need = Share(
            cpu=int(sizes[self.for_cpu].sum()),
            gpu=int(sizes[self.for_gpu].sum()) if device.is_gpu else 0,
        )

    def _reach(self, shard: Shard) -> Tensor | None:
        segment = shard.segment
        if segment is None or segment.is_cuda:
            here = segment is not None and segment.device == self.device.torch_device
            return segment if here else None
        if self.device.is_gpu:
            memory = shard.lockable_memory()
            if memory is None or not self._lock([memory], shard.size):
                return None
        return segment

    def _lock(self, memories: list[Tensor], size: int) -> bool:
        locks = [self.device.page_lock(memory) for memory in memories]
        if any(lock is None for lock in locks):
            return False
        self.locks += locks
        self.pinned_bytes += size * self.device.is_gpu
        return True
