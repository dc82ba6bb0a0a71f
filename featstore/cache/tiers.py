"""The memory of one cache: what its budget buys, and how kernels reach each of its rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from featstore.cache.gpu_index import GpuIndex, Lookup
from featstore.cache.slots import (
    INDEX_BYTES_PER_SLOT,
    MOST_SLOTS,
    SharedRows,
    SlotIndex,
    bitmap_bytes,
)
from featstore.dtypes import Ids
from featstore.ids import ShardMask, index_dtype
from featstore.runtime.devices import HOST, Device, Gpu, PinnedRows
from featstore.stats import Counters
from featstore.storage import packed
from featstore.storage.shard import Shard
from featstore.storage.source import LOADING_STAGING, Fetcher, RowSource, load_rows
from featstore_kernels.gather import SegmentTable, gather, scatter
from featstore_kernels.slots.numba_kernel import Slots

_BITMAP_FLOOR = 64 << 10  # A smaller bitmap is not charged to the budget.
_LARGEST_INDEX = 1 / 4  # Of the budget. A larger one would cost more slots than packing is worth.
_LENT_PART = 1 / 8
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
    """The budget's bytes for staging. A fetcher takes `STAGING_FLOOR` even if this is less."""
    used: CacheBytes = NOTHING
    slot_bytes: int = 1
    """The bytes that a clock slot costs: its row, its index entry and the prefetcher's lists."""
    hot_slot_bytes: int = 1
    bitmap_bytes: int = 0
    """What the budget pays for the hot set's index, whose size follows the table's."""
    reads_packed: bool = False
    """Whether it also pays for the index of the source's packed copy."""
    lent_bytes: int = 0
    """The GPU's bytes that hold batches which were sampled ahead, in place of slots."""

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

    def lending(self) -> Capacity:
        """With some of the GPU's slots given up, if rows come from a disk and so are read ahead."""
        slots = 0 if self.whole_on_cpu else int(self.gpu_slots * _LENT_PART)
        return replace(self, gpu_slots=self.gpu_slots - slots, lent_bytes=slots * self.slot_bytes)

    def holding(self, need: CacheBytes) -> Capacity:
        """With the same slots, and any whole copy as large as the table has become."""
        cpu = need.cpu if self.whole_on_cpu else self.used.cpu
        return replace(self, used=CacheBytes(cpu, need.gpu if self.whole_on_gpu else self.used.gpu))

    def with_hot(self, hot: int) -> Capacity:
        slots = int(self.slots_with(hot))
        gpu_slots = min(self.gpu_slots, slots)
        return replace(self, gpu_slots=gpu_slots, cpu_slots=slots - gpu_slots)


class TableSize(Protocol):
    """What a budget goes by. A `RowSource` has it, and so has a table that is only planned."""

    @property
    def num_rows(self) -> int: ...
    @property
    def row_bytes(self) -> int: ...
    @property
    def packed(self) -> object:
        """True if the table has a packed copy."""


def capacity_of(source: TableSize, size: CacheBytes, need: CacheBytes) -> Capacity:
    """What `size` buys. `need` is what each tier would take to hold all rows of slower tiers."""
    if 0 < need.gpu <= size.gpu:
        return Capacity(whole_on_gpu=True, used=CacheBytes(0, need.gpu))
    id_bytes = np.dtype(index_dtype(source.num_rows)).itemsize
    per_slot = source.row_bytes + INDEX_BYTES_PER_SLOT + 3 * id_bytes + 4
    whole_on_cpu = need.cpu <= size.cpu
    # Planning makes short-lived arrays, which the budget must leave room for.
    planning = 0 if whole_on_cpu else min(size.cpu // 64, _MOST_STAGING)
    staging = min(2 * planning, max(planning, _AMPLE_STAGING))
    index = packed.index_bytes(source.num_rows)
    reads_packed = bool(source.packed) and not whole_on_cpu and index <= size.cpu * _LARGEST_INDEX
    overhead = planning + staging + index * reads_packed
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
        reads_packed=reads_packed,
    )


class ShardAccess:
    """How a device reaches each shard when nothing is cached.

    For a GPU it page-locks the shards in host memory. That is slow, so it outlives the `Tiers`.
    """

    def __init__(self, source: RowSource, device: Device, shared: SharedRows | None) -> None:
        self.source, self.device = source, device
        self._page_locks: list[object] = []
        self.pinned_bytes = 0
        self.segments = [self._reach(shard) for shard in source.shards]
        """The shards that kernels read in place, and None for those that must be fetched."""
        is_reached = shared and all(self._page_lock(rows, rows.nbytes) for rows in shared.segments)
        self.shared = shared if is_reached else None

        self.needs_fetch = np.array([segment is None for segment in self.segments], np.bool_)
        self.on_gpu = ~self.needs_fetch & np.array([s.on_gpu for s in source.shards], np.bool_)
        may_be_cached = np.array([shard.may_be_cached for shard in source.shards], np.bool_)
        self.for_cpu, self.for_gpu = self.needs_fetch & may_be_cached, ~self.on_gpu & may_be_cached
        """The shards of which each tier may hold copies."""
        self.measure()

    def measure(self) -> None:
        """Notes the shards' sizes, which an append changes."""
        source, device = self.source, self.device
        slowest = self.for_cpu if self.for_cpu.any() else self.for_gpu
        self.cacheable = ShardMask(source.bounds, slowest)
        """The shards whose rows get slots."""
        sizes = np.array([shard.size for shard in source.shards], np.int64)
        self.need = CacheBytes(
            cpu=int(sizes[self.for_cpu].sum()),
            gpu=int(sizes[self.for_gpu].sum()) if device.is_gpu else 0,
        )

    def _reach(self, shard: Shard) -> Tensor | None:
        segment = shard.segment
        if segment is None or segment.is_cuda:
            is_here = segment is not None and segment.device == self.device.torch_device
            return segment if is_here else None
        if self.device.is_gpu and not self._page_lock(shard.lockable_memory(), shard.size):
            return None
        return segment

    def _page_lock(self, memory: Tensor | None, size: int) -> bool:
        if memory is None or (lock := self.device.page_lock(memory)) is None:
            return False
        self._page_locks.append(lock)
        self.pinned_bytes += size * self.device.is_gpu
        return True


class Tiers:
    """The buffers of a cache within one budget. Every method waits for its work on the device.

    Attributes:
        table: The addresses of the shards, the GPU's slots, the CPU's slots and any shared rows.
            A row's location in it is its id, or `num_rows + slot` for a cached copy.
        absent: The shards that `table` has no address for. Their rows come from `fetcher`.
        on_gpu: The shards that are in the GPU's memory, or have been copied there whole.
        far: The locations that are not in the device's own memory.
        slot_index: None if every row is in `table` already, and the GPU has no slots.
    """

    def __init__(
        self, access: ShardAccess, capacity: Capacity, hot_rows: Ids, counters: Counters
    ) -> None:
        self.access, self.capacity, self.counters = access, capacity, counters
        source, self.source, self.device = access.source, access.source, access.device
        self.reads_users_gpu_memory = bool(access.on_gpu.any())
        self._pinned: list[PinnedRows] = []

        copied = np.zeros_like(access.needs_fetch)
        if capacity.whole_on_gpu or capacity.whole_on_cpu:
            copied = access.for_gpu if capacity.whole_on_gpu else access.for_cpu
        self.has_whole_copies = bool(copied.any())
        self._guards = source.guard(copied | (access.cacheable.chosen & bool(capacity.slots)))
        self._copied, self._gpu_hot_rows = copied, hot_rows[: capacity.gpu_slots].copy()
        self._copies = self._copy_shards(np.flatnonzero(copied).tolist())
        """The rows of each shard that is copied whole: one piece, and more after appends."""
        self._cpu_slots = self._allocate(capacity.cpu_slots, on_gpu=False)
        self._gpu_slots = self._allocate(capacity.gpu_slots, on_gpu=True)
        self._lay_out()
        self.slot_index: SlotIndex | None = None
        if self.fetcher or capacity.gpu_slots:
            sizes = source.num_rows, capacity.gpu_slots, capacity.cpu_slots
            self.slot_index = SlotIndex(*sizes, hot_rows, access.shared, counters)

    def grow(self, count: int) -> None:
        """Follows an append of `count` rows, and keeps every copy. Nothing else may use it now."""
        source, self.capacity = self.source, self.capacity.holding(self.access.need)
        if pieces := self._copies.get(len(source.shards) - 1):
            # Short pieces are joined as a binary counter carries, so that they stay few.
            while len(pieces) > 1 and len(pieces[-1]) <= count:
                count += len(short := pieces.pop())
                self._pinned = [rows for rows in self._pinned if rows.tensor is not short]
            pieces.append(self._allocate(count, self.capacity.whole_on_gpu))
            self._load({source.num_rows - count: pieces[-1]})
        self._lay_out()
        self.slot_index = self.slot_index and self.slot_index.grown(source.num_rows)

    @property
    def may_have_copies(self) -> bool:
        """False if every row is read from the source itself, so that a write can outdate none."""
        return self.slot_index is not None or self.has_whole_copies

    @property
    def pinned_bytes(self) -> int:
        own = sum(rows.tensor.nbytes for rows in self._pinned) if self.device.is_gpu else 0
        return own + self.access.pinned_bytes + (self.fetcher.pinned_bytes if self.fetcher else 0)

    def look_up(self, queue: Gpu, ids: Tensor) -> Lookup:
        """Queues a lookup on the GPU. It lists the far ids if the host has anything to add."""
        slots = self.slot_index
        has_hot_rows = slots is not None and not slots.awaits_hot_rows
        needs_host = slots is not None and (self.fetcher or slots.clock.size or not has_hot_rows)
        return self.gpu_index.look_up(queue, ids, has_hot_rows, bool(needs_host))

    def locations(self, slots: Slots | Ids) -> Ids:
        return slots.astype(np.int64) + self.source.num_rows

    def near_table(self, brought: Tensor) -> SegmentTable:
        """Returns `table` without its far segments, and with the copied far rows as a last one."""
        if not (len(brought) or self.device.is_gpu):
            return self.table
        near = [
            len(segment) if is_far and isinstance(segment, Tensor) else segment
            for segment, is_far in zip(self.table.segments, self.far.chosen, strict=True)
        ]
        return self.device.segment_table([*near, brought], self.source.row_bytes)

    def hold(self, rows: Ids) -> Slots:
        """Caches sorted, distinct rows ahead of their use. Returns leased slots, -1 for no room."""
        assert self.slot_index is not None
        slots, unfilled = self.slot_index.assign(rows, len(rows), urgent=True)
        try:
            self._fill(rows[unfilled], slots[unfilled].astype(np.int64))
            self.slot_index.publish(rows[unfilled], slots[unfilled], used=False)
        except BaseException:
            self.slot_index.release(slots)
            raise
        self.counters.count_prefetched(len(unfilled))
        return slots

    def refresh(self, rows: Ids, values: Tensor) -> None:
        """Rewrites every copy of the distinct `rows`. Nothing else may be using the tiers."""
        locations = rows
        if self.slot_index and self.capacity.slots:
            locations, _, _, leased = self.slot_index.find(rows, used=False)
            self.slot_index.release(leased)
        # Beyond the slots lie the shared rows, which their owners rewrite.
        slots = locations - self.source.num_rows
        cached = np.flatnonzero((slots >= 0) & (slots < self.capacity.slots))
        if self.has_whole_copies:
            values = self.device.upload(values)
            self.device.move_rows(scatter, self.table, rows, values)
        elif self.device.is_gpu and len(cached):  # Only the cached rows need cross the bus.
            values = self.device.upload(values[torch.from_numpy(cached)])
            locations, cached = locations[cached], np.arange(len(cached))
        if len(cached):
            self.device.move_rows(scatter, self.table, locations[cached], values, cached)

    def _lay_out(self) -> None:
        """Builds all that depends on the number of rows, apart from the index of the slots."""
        access, capacity, source, device = self.access, self.capacity, self.source, self.device
        copied = self._copied
        self.absent = ShardMask(source.bounds, access.needs_fetch & ~copied)
        self.on_gpu = ShardMask(source.bounds, access.on_gpu | (copied & capacity.whole_on_gpu))

        far_shards = ~self.on_gpu.chosen if device.is_gpu else self.absent.chosen
        parts: list[tuple[Tensor | int, bool]] = [
            (piece, far_shards[i])
            for i, (shard, segment) in enumerate(zip(source.shards, access.segments, strict=True))
            for piece in self._copies.get(i, [shard.num_rows if segment is None else segment])
        ]
        on_host = [self._cpu_slots, *(access.shared.segments if access.shared else [])]
        parts += [(self._gpu_slots, False), *((r, device.is_gpu and len(r) > 0) for r in on_host)]
        segments, is_far = zip(*parts, strict=True)
        self.table = device.segment_table(list(segments), source.row_bytes)
        lengths = [len(part) if isinstance(part, Tensor) else part for part in segments]
        self.far = ShardMask(np.cumsum([0, *lengths], dtype=np.int64), np.array(is_far))

        self.fetcher: Fetcher | None = None
        if not self.absent.is_none:
            copy = source.packed.open() if source.packed and capacity.reads_packed else None
            self.fetcher = Fetcher(source, device, capacity.staging_bytes, self.counters, copy)
        if isinstance(device, Gpu):
            self.gpu_index = GpuIndex(device, self.on_gpu, self._gpu_hot_rows)

    def _allocate(self, count: int, on_gpu: bool) -> Tensor:
        if on_gpu:
            return self.device.empty((count, self.source.row_bytes), torch.uint8)
        self._pinned.append(PinnedRows(count, self.source.row_bytes, self.device))
        return self._pinned[-1].tensor

    def _copy_shards(self, numbers: list[int]) -> dict[int, list[Tensor]]:
        """Loads shards whole. They share one buffer, so that small ones too are on huge pages."""
        source, on_gpu = self.source, self.capacity.whole_on_gpu
        counts = [source.shards[i].num_rows for i in numbers]
        copies = self._allocate(sum(counts), on_gpu).split(counts) if counts else ()
        self._load(dict(zip(source.bounds[numbers].tolist(), copies, strict=True)))
        return {i: [copy] for i, copy in zip(numbers, copies, strict=True)}

    def _load(self, parts: dict[int, Tensor]) -> None:
        holder = self.device if self.capacity.whole_on_gpu else HOST
        load_rows(self.source, parts, self.counters, holder, sum(self.capacity.used))

    def _fill(self, rows: Ids, slots: Ids) -> None:
        """Brings sorted rows into slots."""
        gpu_slots = self.capacity.gpu_slots
        if self.fetcher is None:  # The rows are in page-locked memory, and go to the GPU.
            step = LOADING_STAGING // self.source.row_bytes + 1
            moving = self._allocate(min(step, len(rows)), on_gpu=True)
            for start in range(0, len(rows), step):
                part = slice(start, start + step)
                self.device.move_rows(gather, self.table, rows[part], moving)
                self.device.move_rows(scatter, self.table, self.locations(slots[part]), moving)
        elif slots.min(initial=gpu_slots) >= gpu_slots:
            self.fetcher.to_host(rows, self._cpu_slots, slots - gpu_slots)
        else:
            self.fetcher.to_table(rows, self.table, self.locations(slots))
