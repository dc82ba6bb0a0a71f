"""What a pair of budgets buys for one table."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from featstore.cache.hot_set import bitmap_bytes
from featstore.cache.ring import INDEX_BYTES_PER_SLOT
from featstore.cache.slots import MOST_SLOTS
from featstore.ids import index_dtype
from featstore.storage.source import Source

STAGING_FLOOR = 1 << 20
_BITMAP_FLOOR = 64 << 10
_MOST_STAGING = 16 << 20
_AMPLE_STAGING = 4 << 20  # With less, requests are too short for a fast disk.


class Share(NamedTuple):
    """Bytes of each budget."""

    cpu: int
    gpu: int


NOTHING = Share(0, 0)


@dataclasses.dataclass(frozen=True)
class Capacity:
    whole_on_gpu: bool = False
    whole_on_cpu: bool = False
    gpu_slots: int = 0
    cpu_slots: int = 0
    staging_bytes: int = 0
    """What the budget pays towards staging. Less than `STAGING_FLOOR` is topped up."""
    used: Share = NOTHING
    slot_bytes: int = 1
    """A row, its entry in the ring's index, and its part of the ranking and the sweep's lists."""
    hot_slot_bytes: int = 1
    bitmap_bytes: int = 0
    """What the budget pays for the hot set's index, whose size follows the table's."""

    @property
    def slots(self) -> int:
        return self.gpu_slots + self.cpu_slots

    @property
    def affords_hot_rows(self) -> bool:
        return self.slots * self.slot_bytes > self.bitmap_bytes

    def slots_with(self, hot: Any) -> Any:
        """How many slots there are when `hot` of them are hot rows, which need less bookkeeping."""
        saving = self.slot_bytes - self.hot_slot_bytes
        unpaid = np.maximum(self.bitmap_bytes - saving * np.minimum(hot, self.gpu_slots), 0)
        spare = saving * np.maximum(hot - self.gpu_slots, 0) - unpaid
        return np.minimum(self.slots + (hot > 0) * (spare // self.slot_bytes), MOST_SLOTS)

    def with_hot(self, hot: int) -> Capacity:
        slots = int(self.slots_with(hot))
        gpu_slots = min(self.gpu_slots, slots)
        return dataclasses.replace(self, gpu_slots=gpu_slots, cpu_slots=slots - gpu_slots)


def capacity_of(source: Source, share: Share, need: Share) -> Capacity:
    """`need` is what each tier would take to hold every row that is not in it or above it."""
    if 0 < need.gpu <= share.gpu:
        return Capacity(whole_on_gpu=True, used=Share(0, need.gpu))
    id_bytes = np.dtype(index_dtype(source.num_rows)).itemsize
    per_slot = source.row_bytes + INDEX_BYTES_PER_SLOT + 3 * id_bytes + 4
    whole_on_cpu = need.cpu <= share.cpu
    # Planning makes short-lived arrays, which the budget must leave room for.
    planning = 0 if whole_on_cpu else min(share.cpu // 64, _MOST_STAGING)
    staging = min(2 * planning, max(planning, _AMPLE_STAGING))
    overhead = planning + staging
    gpu_slots = min(share.gpu // per_slot, MOST_SLOTS // 2) if need.gpu else 0
    cpu_slots = min((share.cpu - overhead) // per_slot, MOST_SLOTS - gpu_slots)
    return Capacity(
        whole_on_cpu=whole_on_cpu,
        gpu_slots=gpu_slots,
        cpu_slots=0 if whole_on_cpu else cpu_slots,
        staging_bytes=staging,
        used=Share(
            need.cpu if whole_on_cpu else overhead + cpu_slots * per_slot, gpu_slots * per_slot
        ),
        slot_bytes=per_slot,
        hot_slot_bytes=source.row_bytes + 2 * id_bytes + 4,
        bitmap_bytes=max(bitmap_bytes(source.num_rows) - _BITMAP_FLOOR, 0),
    )
