"""What a pair of budgets buys for one table."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from featstore.cache.slots import INDEX_BYTES_PER_SLOT, MOST_SLOTS
from featstore.dtypes import index_dtype
from featstore.storage.source import Source

STAGING_FLOOR = 1 << 20
_MOST_STAGING = 8 << 20
_STAGING_SHARE = 1 / 32


class Share(NamedTuple):
    """Bytes of each budget."""

    cpu: int
    gpu: int


NOTHING = Share(0, 0)


@dataclass(frozen=True)
class Capacity:
    whole_on_gpu: bool = False
    whole_on_cpu: bool = False
    gpu_slots: int = 0
    cpu_slots: int = 0
    staging_bytes: int = 0
    """What the budget pays towards staging. Less than `STAGING_FLOOR` is topped up."""
    used: Share = NOTHING

    @property
    def slots(self) -> int:
        return self.gpu_slots + self.cpu_slots


def slot_bytes(source: Source) -> int:
    """A row, its index entry, and its part of the hot list and of the lookahead's lists."""
    id_bytes = np.dtype(index_dtype(source.num_rows)).itemsize
    return source.row_bytes + INDEX_BYTES_PER_SLOT + 3 * id_bytes + 4


def capacity_of(source: Source, share: Share, need: Share) -> Capacity:
    """`need` is what each tier would take to hold every row that is not in it or above it."""
    if 0 < need.gpu <= share.gpu:
        return Capacity(whole_on_gpu=True, used=Share(0, need.gpu))
    per_slot = slot_bytes(source)
    gpu_slots = min(share.gpu // per_slot, MOST_SLOTS // 2) if need.gpu else 0
    if need.cpu <= share.cpu:
        used = Share(need.cpu, gpu_slots * per_slot)
        return Capacity(whole_on_cpu=True, gpu_slots=gpu_slots, used=used)
    staging = min(int(share.cpu * _STAGING_SHARE), _MOST_STAGING)
    cpu_slots = min((share.cpu - staging) // per_slot, MOST_SLOTS - gpu_slots)
    used = Share(staging + cpu_slots * per_slot, gpu_slots * per_slot)
    return Capacity(gpu_slots=gpu_slots, cpu_slots=cpu_slots, staging_bytes=staging, used=used)
