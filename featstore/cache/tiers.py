"""The memory of one table's caches, and the reads and writes that move rows through it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from featstore.cache.capacity import Capacity
from featstore.cache.counters import CPU, DISK, GPU, Counters
from featstore.cache.fetcher import Fetcher, HostRows
from featstore.cache.gpu_index import GpuIndex
from featstore.cache.residence import Residence
from featstore.cache.slots import Plan, SlotTable
from featstore.dtypes import Ids
from featstore.ids import first_of_each, sort_together
from featstore.storage.arrays import as_bytes
from featstore.storage.shard_mask import ShardMask
from featstore_kernels.gather import SegmentTable, gather, scatter
from featstore_kernels.slots import Slots

_LOADING_ROWS = 1 << 18
_LOADING_STAGING = 8 << 20
_SCAN_BYTES = 1 << 20
_TURNOVER_READS = 4


class Tiers:
    """One segment table over the shards, then the GPU's slots, then the CPU's.

    So a row's location is its id or `num_rows + slot`, and one gather serves every tier. Shards
    that are neither in reach nor held whole are absent from the table, and their rows are fetched.

    Every method waits for its work on the device, so leases and staging end with the call. Ids
    that come as a tensor are on the GPU, and only those that it cannot serve go to the host.
    """

    def __init__(
        self, residence: Residence, capacity: Capacity, hot_rows: Ids, counters: Counters
    ) -> None:
        self.residence, self.capacity, self._counters = residence, capacity, counters
        source, device = self.source, self.device = residence.source, residence.device
        self._host_rows: list[HostRows] = []

        held = np.zeros_like(residence.fetched)
        if capacity.whole_on_gpu or capacity.whole_on_cpu:
            held = ~residence.on_gpu if capacity.whole_on_gpu else residence.fetched
        self._holds_copies = bool(held.any())
        self._absent = residence.fetched & ~held
        on_disk = self._absent & np.array([shard.on_disk for shard in source.shards], np.bool_)
        on_gpu = residence.on_gpu | capacity.whole_on_gpu
        self._tier_of_shard = np.select([on_gpu, on_disk], [GPU, DISK], CPU)
        self._only_tier = (
            int(self._tier_of_shard[0]) if len(set(self._tier_of_shard)) == 1 else None
        )
        self._reads_users_gpu_memory = bool(residence.on_gpu.any())

        segments: list[Tensor | int] = [
            shard.num_rows if segment is None else segment
            for shard, segment in zip(source.shards, residence.segments, strict=True)
        ]
        for i in np.flatnonzero(held):
            segments[i] = self._allocate(source.shards[i].num_rows, capacity.whole_on_gpu)
        self._cpu_cache = self._allocate(capacity.cpu_slots, on_gpu=False)
        caches = [self._allocate(capacity.gpu_slots, on_gpu=True), self._cpu_cache]
        self._table = self._segment_table([*segments, *caches])
        self._load_whole(np.flatnonzero(held))

        far_shards = ~on_gpu if device.is_gpu else self._absent
        far = [*far_shards, False, device.is_gpu and capacity.cpu_slots > 0]
        slot_bounds = self._locations(np.array([capacity.gpu_slots, capacity.slots]))
        self._far = ShardMask(np.append(source.bounds, slot_bounds), np.array(far))
        """The locations that are not in the device's own memory."""
        self._near = [
            len(segment) if is_far and isinstance(segment, Tensor) else segment
            for segment, is_far in zip(self._table.segments, far, strict=True)
        ]

        self._gpu_index: GpuIndex | None = None
        if device.is_gpu:
            shards, hot = ShardMask(source.bounds, on_gpu), hot_rows[: capacity.gpu_slots]
            self._gpu_index = GpuIndex(device, shards, hot, self._table.num_rows)

        self.fetcher: Fetcher | None = None
        if self._absent.any():
            self.fetcher = Fetcher(source, device, capacity.staging_bytes, counters)
        self.slots: SlotTable | None = None
        if self.fetcher or capacity.gpu_slots:
            self.slots = SlotTable(
                source.num_rows, capacity.gpu_slots, capacity.cpu_slots, hot_rows
            )

    @property
    def pinned_bytes(self) -> int:
        own = sum(rows.tensor.nbytes for rows in self._host_rows) if self.device.is_gpu else 0
        return (
            own + self.residence.pinned_bytes + (self.fetcher.pinned_bytes if self.fetcher else 0)
        )

    def read(self, ids: Ids | Tensor, out: Tensor) -> None:
        """`out[:] = table[ids]`: plan, gather, fetch, admit, release."""
        if self._reads_users_gpu_memory:
            self.device.follow_caller()
        if isinstance(ids, Tensor):
            self._read_by_gpu(ids, out)
            return
        if self.slots is None:
            self._run(gather, ids, out)
            self._count_uncached(ids)
            return
        if out.nbytes >= _SCAN_BYTES and self._absent.all() and self.slots.is_no_help_to(ids):
            self._fetch(ids, np.arange(len(ids)), out)
            self._count_uncached(ids)
            return
        plan = self.slots.plan(ids)
        try:
            self._run(gather, plan.locations, out)
        finally:
            self.slots.release(plan.leased)
        rows = ids[plan.missed]
        self._serve_misses(self.slots, rows, plan.missed, out, len(ids))
        self._count_planned(plan, rows)

    @contextlib.contextmanager
    def lend(
        self, ids: Ids | Tensor, allocate: Callable[[int], Tensor]
    ) -> Iterator[tuple[SegmentTable, Ids | Tensor]]:
        """A table in the device's own memory, and the location of each id in it.

        Rows that are there already stay in place. The others are brought once, into a buffer from
        `allocate(count)`. Work on the table must be done before the block ends.
        """
        if self._reads_users_gpu_memory:
            self.device.follow_caller()
        if isinstance(ids, Tensor):
            yield self._locate_by_gpu(ids, allocate)
            return
        if self.slots is None:
            table, locations, _ = self._bring_near(ids, allocate)
            self._count_uncached(ids)
            yield table, locations
            return
        plan = self.slots.plan(ids)
        try:
            table, locations, brought = self._bring_near(plan.locations, allocate)
            rows, positions = ids[plan.missed], locations[plan.missed] - self._table.num_rows
            self._serve_misses(self.slots, rows, positions, brought, len(ids))
            self._count_planned(plan, rows)
            yield table, locations
        finally:
            self.slots.release(plan.leased)

    def hold(self, rows: Ids) -> Slots:
        """Caches sorted, distinct rows ahead of their use. Returns leased slots, -1 for no room."""
        assert self.slots is not None
        slots, unfilled = self.slots.assign(rows, len(rows), urgent=True)
        try:
            self._fill(rows[unfilled], slots[unfilled].astype(np.int64))
            self.slots.publish(rows[unfilled], slots[unfilled], used=False)
        except BaseException:
            self.slots.release(slots)
            raise
        self._counters.count_prefetched(len(unfilled))
        return slots

    def refresh(self, rows: Ids, values: Tensor) -> None:
        """Rewrites every copy of the distinct `rows`. Nothing else may be using the tiers."""
        locations = rows[:0] if self.slots is None else self.slots.peek(rows).locations
        cached = np.flatnonzero(locations >= self.source.num_rows)
        if self._holds_copies or len(cached):
            values = self.device.upload(values)
            self._run(scatter, locations[cached], values, cached)
            if self._holds_copies:
                self._run(scatter, rows, values)

    @property
    def _has_hot_rows(self) -> bool:
        return self.slots is not None and not self.slots.awaits_hot_rows

    def _read_by_gpu(self, ids: Tensor, out: Tensor) -> None:
        assert self._gpu_index is not None
        if self._only_tier == GPU or not self._gpu_index.can_hit(self._has_hot_rows):
            self._read_unsplit(ids, out)
            return
        table, locations = self._locate_by_gpu(ids, lambda count: self._allocate(count, True))
        try:
            self.device.launch(gather, table, locations, out)
        finally:
            self.device.wait()

    def _locate_by_gpu(
        self, ids: Tensor, allocate: Callable[[int], Tensor]
    ) -> tuple[SegmentTable, Tensor]:
        """`lend`, with no lease: the GPU's index has only rows that never move."""
        assert self._gpu_index is not None
        if self._only_tier == GPU:
            self._count(GPU, len(ids))
            return self._table, ids
        locations, far = self._gpu_index.split(ids, self._has_hot_rows)
        brought = allocate(len(far))
        if len(far):
            self._read_unsplit(far, brought)
        self._count(GPU, len(ids) - len(far))
        return self._segment_table([*self._near, brought]), locations

    def _read_unsplit(self, ids: Tensor, out: Tensor) -> None:
        """Reads in place, unless the host has rows to fetch or slots to look up or fill."""
        if self.slots and (self.fetcher or self.slots.ring.size or self.slots.awaits_hot_rows):
            self.read(self.device.for_ids.to_host(ids), out)
        else:
            self._run(gather, ids, out)
            self._count(GPU if self._only_tier == GPU else CPU, len(ids))

    def _bring_near(
        self, locations: Ids, allocate: Callable[[int], Tensor]
    ) -> tuple[SegmentTable, Ids, Tensor]:
        """Gives the far rows a new, last segment. Those that need fetching are left unfilled."""
        far = np.flatnonzero(self._far.covers(locations))
        brought = allocate(len(far))
        if len(far):
            self._run(gather, locations[far], brought)
            locations = locations.copy()
            locations[far] = self._table.num_rows + np.arange(len(far))
        return self._segment_table([*self._near, brought]), locations, brought

    def _serve_misses(
        self, slots: SlotTable, rows: Ids, positions: Ids, out: Tensor, asked: int
    ) -> None:
        """Completes `out[positions] = table[rows]`, for the misses of a read of `asked` ids."""
        if not (len(rows) and (self.fetcher or self.capacity.slots)):
            return
        if not self.residence.cacheable.chosen.all():
            cacheable = self.residence.cacheable.covers(rows)
            rows, positions = rows[cacheable], positions[cacheable]
        rows, positions = sort_together(rows, positions)
        self._fetch(rows, positions, out)
        if self.capacity.slots and len(rows):
            self._admit(slots, rows, positions, out, asked)

    def _fetch(self, rows: Ids, positions: Ids, out: Tensor) -> None:
        if self.fetcher is not None and len(rows):
            out_rows = as_bytes(out, self.source.row_bytes)
            if self.device.is_gpu:
                self.fetcher.to_device(rows, self._segment_table([out_rows]), positions)
            else:
                self.fetcher.to_host(rows, out_rows, positions)

    def _admit(self, slots: SlotTable, rows: Ids, positions: Ids, out: Tensor, asked: int) -> None:
        """Copies sorted rows that have just been served from the output into slots."""
        span = rows[-1] - rows[0]
        is_scan = span < asked and span * self.source.row_bytes >= _SCAN_BYTES
        # One read replaces only part of the ring, so that the rest has time to prove its use.
        room = max(slots.ring.never_used, 0 if is_scan else -(-slots.ring.size // _TURNOVER_READS))
        most = None if slots.awaits_hot_rows else room  # Any row may be a hot one that never came.
        if most == 0:
            return
        first = np.flatnonzero(first_of_each(rows))[:most]
        rows, positions = rows[first], positions[first]
        assigned, unfilled = slots.assign(rows, room, urgent=False)
        try:
            self._run(scatter, self._locations(assigned[unfilled]), out, positions[unfilled])
            slots.publish(rows[unfilled], assigned[unfilled], used=True)
        finally:
            slots.release(assigned)

    def _fill(self, rows: Ids, slots: Ids) -> None:
        gpu_slots = self.capacity.gpu_slots
        if self.fetcher is None:
            self._copy_within_table(rows, self._locations(slots))
        elif slots.min(initial=gpu_slots) >= gpu_slots:
            self.fetcher.to_host(rows, self._cpu_cache, slots - gpu_slots)
        else:
            self.fetcher.to_device(rows, self._table, self._locations(slots))

    def _copy_within_table(self, rows: Ids, locations: Ids) -> None:
        step = _LOADING_STAGING // self.source.row_bytes + 1
        moving = self.device.empty((min(step, len(rows)), self.source.row_bytes), torch.uint8)
        for start in range(0, len(rows), step):
            self._run(gather, rows[start : start + step], moving)
            self._run(scatter, locations[start : start + step], moving)

    def _load_whole(self, shards: Ids) -> None:
        if not (len(shards) and self.source.row_bytes):
            return
        staging = min(_LOADING_STAGING, sum(self.capacity.used))
        fetcher = Fetcher(self.source, self.device, staging, self._counters)
        for shard in shards:
            first, stop = self.source.bounds[shard : shard + 2]
            for start in range(first, stop, _LOADING_ROWS):
                rows = np.arange(start, min(start + _LOADING_ROWS, stop))
                if self.capacity.whole_on_gpu:
                    fetcher.to_device(rows, self._table, rows)
                else:
                    copy = self._table.segments[shard]
                    assert isinstance(copy, Tensor)
                    fetcher.to_host(rows, copy, rows - first)

    def _run(
        self,
        kernel: Callable[..., None],
        rows: Ids | Tensor,
        batch: Tensor,
        positions: Ids | None = None,
    ) -> None:
        device = self.device
        try:
            places = None if positions is None else device.to_device(positions)
            device.launch(kernel, self._table, device.to_device(rows), batch, places)
        finally:
            device.wait()

    def _allocate(self, count: int, on_gpu: bool) -> Tensor:
        if on_gpu:
            return self.device.empty((count, self.source.row_bytes), torch.uint8)
        self._host_rows.append(HostRows(count, self.source.row_bytes, self.device))
        return self._host_rows[-1].tensor

    def _segment_table(self, segments: Sequence[Tensor | int]) -> SegmentTable:
        return self.device.segment_table(segments, self.source.row_bytes)

    def _locations(self, slots: Slots | Ids) -> Ids:
        return slots.astype(np.int64) + self.source.num_rows

    def _count(self, tier: int, rows: int) -> None:
        self._counters.count_hits(tier, rows, self.source.row_bytes)

    def _count_planned(self, plan: Plan, missed_rows: Ids) -> None:
        self._count(GPU, plan.gpu_hits)
        self._count(CPU, len(plan.locations) - len(missed_rows) - plan.gpu_hits)
        self._count_uncached(missed_rows)

    def _count_uncached(self, rows: Ids) -> None:
        if self._only_tier is not None:
            self._count(self._only_tier, len(rows))
            return
        for tier in (GPU, CPU, DISK):
            shards = ShardMask(self.source.bounds, self._tier_of_shard == tier)
            self._count(tier, int(shards.covers(rows).sum()))
