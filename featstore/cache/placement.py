"""What a budget buys for one table, and how its slots are best divided."""

from __future__ import annotations

import bisect
import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featstore.cache.slots import INDEX_BYTES_PER_SLOT, MOST_SLOTS, bitmap_bytes
from featstore.cache.sweep import group_rows, stripes_for
from featstore.dtypes import Ids
from featstore.ids import index_dtype
from featstore.storage.reader import DiskCost
from featstore.storage.shard import ShardMask
from featstore.storage.source import RowSource
from featstore_kernels.slots import count_batch

MOST_PROFILED_BATCHES = 64
MOST_BATCHES_AHEAD = 256
_CANDIDATES = 65
_BITMAP_FLOOR = 64 << 10  # A smaller bitmap is not charged to the budget.
_MOST_STAGING = 16 << 20
_AMPLE_STAGING = 4 << 20  # With less, requests are too short for a fast disk.


class CacheBytes(NamedTuple):
    """Bytes in host memory, and in a GPU's."""

    cpu: int
    gpu: int


NOTHING = CacheBytes(0, 0)


@dataclass(frozen=True)
class Capacity:
    """What a table's bytes buy: a copy of all its rows in one tier, or else slots."""

    whole_on_gpu: bool = False
    whole_on_cpu: bool = False
    gpu_slots: int = 0
    cpu_slots: int = 0
    staging_bytes: int = 0
    """What the budget pays towards staging. Less than `STAGING_FLOOR` is topped up."""
    used: CacheBytes = NOTHING
    slot_bytes: int = 1
    """A slot's row, its entry in the index, and its part of the ranking and the sweep's lists."""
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


def capacity_of(source: RowSource, size: CacheBytes, need: CacheBytes) -> Capacity:
    """What `size` buys. `need` is what each tier would take to hold all rows of slower tiers."""
    if 0 < need.gpu <= size.gpu:
        return Capacity(whole_on_gpu=True, used=CacheBytes(0, need.gpu))
    id_bytes = np.dtype(index_dtype(source.num_rows)).itemsize
    per_slot = source.row_bytes + INDEX_BYTES_PER_SLOT + 3 * id_bytes + 4
    whole_on_cpu = need.cpu <= size.cpu
    # Planning makes short-lived arrays, which the budget must leave room for.
    planning = 0 if whole_on_cpu else min(size.cpu // 64, _MOST_STAGING)
    staging = min(2 * planning, max(planning, _AMPLE_STAGING))
    overhead = planning + staging
    gpu_slots = min(size.gpu // per_slot, MOST_SLOTS // 2) if need.gpu else 0
    cpu_slots = min((size.cpu - overhead) // per_slot, MOST_SLOTS - gpu_slots)
    return Capacity(
        whole_on_cpu=whole_on_cpu,
        gpu_slots=gpu_slots,
        cpu_slots=0 if whole_on_cpu else cpu_slots,
        staging_bytes=staging,
        used=CacheBytes(
            need.cpu if whole_on_cpu else overhead + cpu_slots * per_slot, gpu_slots * per_slot
        ),
        slot_bytes=per_slot,
        hot_slot_bytes=source.row_bytes + 2 * id_bytes + 4,
        bitmap_bytes=max(bitmap_bytes(source.num_rows) - _BITMAP_FLOOR, 0),
    )


@dataclass(frozen=True)
class Profile:
    """How often batches ask for each row of a table."""

    num_rows: int
    ranking: NDArray[np.integer[Any]]
    """The rows that were seen, most frequent first."""
    hot_counts: NDArray[np.int64]
    miss_counts: NDArray[np.float64]
    """A new batch misses `miss_counts[i]` rows if the first `hot_counts[i]` are cached."""
    is_training: bool

    def misses(self, hot: Any) -> Any:
        return np.interp(hot, self.hot_counts, self.miss_counts)


class FrequencyCounter:
    """Counts how often batches ask for each row."""

    def __init__(self, counted: ShardMask) -> None:
        self._counted = counted
        self._counts = np.zeros(counted.num_rows, np.uint8)
        self.batches = 0

    def add(self, ids: Ids) -> None:
        count_batch(self._counted.select(ids), self._counts)
        self.batches += 1

    def profile(self, is_training: bool) -> Profile:
        batches = max(self.batches, 1)
        seen: NDArray[Any] = np.flatnonzero(self._counts).astype(index_dtype(len(self._counts)))
        counts = self._counts[seen]
        rows_seen = np.bincount(np.minimum(counts, min(batches, 255)), minlength=batches + 2)
        level = np.arange(batches + 1)
        # Holding the rows seen more than c times, the sample itself misses those seen up to c
        # times. A fresh batch also misses about as much as those seen c + 1 times (Good-Turing).
        uses = np.cumsum(rows_seen * np.arange(len(rows_seen))) / batches
        misses = np.where(2 * level < batches, uses[level + 1], uses[level])
        hot = len(seen) - np.cumsum(rows_seen)[level]
        hot, first = np.unique(hot, return_index=True)
        ranking = seen[np.argsort(~counts, kind="stable")]
        return Profile(len(self._counts), ranking, hot, misses[first], is_training)


class Placement(NamedTuple):
    hot_rows: int
    misses: float
    """Rows per batch that are not hot."""
    batches_per_sweep: float
    disk_seconds: float
    """Per batch."""


def place(profile: Profile, capacity: Capacity, row_bytes: int, cost: DiskCost) -> Placement:
    """Divides the slots between hot rows and the clock cache, for the least time on the disk.

    A hot row is never read again. A clock slot lets the sweep see further, so that one pass
    over the file serves more batches and more of its requests merge.
    """
    num_rows, seen = profile.num_rows, len(profile.ranking)
    hot = np.linspace(_most_hot(capacity, seen), 0, _CANDIDATES).astype(np.int64)
    hot = np.maximum(hot, min(capacity.gpu_slots, hot[0]))  # The GPU's slots are for hot rows.
    hot = np.where(hot <= capacity.slots_with(hot), hot, 0)  # Too few to pay for their index.
    misses, clock = np.maximum(profile.misses(hot), 1e-3), capacity.slots_with(hot) - hot
    stripes = stripes_for(clock, misses)
    ahead = np.clip(stripes * group_rows(clock, stripes) / misses, 1, MOST_BATCHES_AHEAD)
    cold = np.maximum(num_rows - hot, 1)
    distinct = np.maximum(-cold * np.expm1(-ahead * misses / cold), misses)
    seconds = cost.pass_seconds(distinct, row_bytes, num_rows * row_bytes) / ahead
    best = int(np.argmin(seconds))
    figures = (float(values[best]) for values in (misses, ahead, seconds))
    return Placement(int(hot[best]), *figures)


def _most_hot(capacity: Capacity, seen: int) -> int:
    most = seen if capacity.cpu_slots else min(seen, capacity.gpu_slots)
    return bisect.bisect(range(1, most + 1), False, key=lambda n: n > capacity.slots_with(n))
