"""Serves a table's rows from the nearest tier that has them, and decides what is kept."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from featstore.cache.capacity import Capacity
from featstore.cache.counters import CPU, GPU, Counters
from featstore.cache.gpu_index import GpuIndex
from featstore.cache.in_place import InPlace
from featstore.cache.outputs import Outputs
from featstore.cache.residence import Residence
from featstore.cache.row_memory import RowMemory, Work
from featstore.cache.shared_rows import SlotsAndSharedRows
from featstore.cache.slots import SlotTable
from featstore.cache.tally import Tally
from featstore.dtypes import Ids
from featstore.ids import first_of_each, sort_together
from featstore.storage.shard_mask import ShardMask
from featstore_kernels.gather import SegmentTable, gather, scatter
from featstore_kernels.slots import Slots

_SCAN_BYTES = 1 << 20
_TURNOVER_READS = 4


class Tiers:
    """Every method waits for its work on the device, so leases and staging end with the call.

    Ids that come as a tensor are on the GPU, and only those that it cannot serve go to the host.
    """

    def __init__(
        self,
        residence: Residence,
        capacity: Capacity,
        hot_rows: Ids,
        counters: Counters,
        outputs: Outputs,
    ) -> None:
        self.residence, self.capacity, self._counters = residence, capacity, counters
        source, device = self.source, self.device = residence.source, residence.device
        memory = self.memory = RowMemory(residence, capacity, counters)
        self.fetcher = memory.fetcher
        self._tally = Tally(source, memory.on_gpu, memory.absent, counters)
        self._absent = ShardMask(source.bounds, memory.absent)
        self._is_all_absent = bool(memory.absent.all())
        self._reads_users_gpu_memory = bool(residence.on_gpu.any())

        self._gpu_index: GpuIndex | None = None
        if device.is_gpu:
            shards, hot = ShardMask(source.bounds, memory.on_gpu), hot_rows[: capacity.gpu_slots]
            self._gpu_index = GpuIndex(device, shards, hot, memory.table.num_rows)

        self.slots: SlotTable | None = None
        if self.fetcher or capacity.gpu_slots:
            layout = source.num_rows, capacity.gpu_slots, capacity.cpu_slots, hot_rows
            shared = residence.shared
            self.slots = SlotsAndSharedRows(*layout, shared) if shared else SlotTable(*layout)
        is_in_place = self.slots is None and not device.is_gpu and source.row_bytes
        self.in_place = InPlace(source, memory.table, outputs) if is_in_place else None

    @property
    def pinned_bytes(self) -> int:
        return self.residence.pinned_bytes + self.memory.pinned_bytes

    def read(self, ids: Ids | Tensor, out: Tensor) -> None:
        """`out[:] = table[ids]`: plan, gather, fetch, admit, release."""
        if self._reads_users_gpu_memory:
            self.device.follow_caller()
        if isinstance(ids, Tensor):
            self._read_by_gpu(ids, out)
            return
        if self.slots is None:
            self.memory.move(gather, ids, out)
            self._tally.uncached(ids)
            return
        if out.nbytes >= _SCAN_BYTES and self._is_all_absent and self.slots.is_no_help_to(ids):
            self.memory.fetch(ids, np.arange(len(ids)), out)
            self._tally.uncached(ids)
            return
        plan = self.slots.plan(ids)
        try:
            if len(plan.missed) < len(ids) or not self._is_all_absent:
                self.memory.move(gather, plan.locations, out)
        finally:
            self.slots.release(plan.leased)
        rows = ids[plan.missed]
        self._serve_misses(self.slots, rows, plan.missed, out, len(ids))
        self._tally.planned(plan, rows)

    def work_on(self, ids: Ids | Tensor, allocate: Callable[[int], Tensor], work: Work) -> None:
        """Runs `work` on a table in the device's own memory that has the rows `ids`.

        Rows that are there already stay in place. The others are brought once, into a buffer from
        `allocate(count)`.
        """
        memory = self.memory
        if self._reads_users_gpu_memory:
            self.device.follow_caller()
        if isinstance(ids, Tensor):
            memory.run(work, *self._locate_by_gpu(ids, allocate))
        elif self.slots is None:
            near = (memory.table, ids) if self.in_place else memory.bring_near(ids, allocate)[:2]
            memory.run(work, *near)
            self._tally.uncached(ids)
        else:
            plan = self.slots.plan(ids)
            try:
                table, locations, brought = memory.bring_near(plan.locations, allocate)
                rows, positions = ids[plan.missed], locations[plan.missed] - memory.table.num_rows
                self._serve_misses(self.slots, rows, positions, brought, len(ids))
                memory.run(work, table, locations)
            finally:
                self.slots.release(plan.leased)
            self._tally.planned(plan, rows)

    def hold(self, rows: Ids) -> Slots:
        """Caches sorted, distinct rows ahead of their use. Returns leased slots, -1 for no room."""
        assert self.slots is not None
        slots, unfilled = self.slots.assign(rows, len(rows), urgent=True)
        try:
            self.memory.fill(rows[unfilled], slots[unfilled].astype(np.int64))
            self.slots.publish(rows[unfilled], slots[unfilled], used=False)
        except BaseException:
            self.slots.release(slots)
            raise
        self._counters.count_prefetched(len(unfilled))
        return slots

    def refresh(self, rows: Ids, values: Tensor) -> None:
        """Rewrites every copy of the distinct `rows`. Nothing else may be using the tiers."""
        locations = (
            self.slots.peek(rows).locations if self.slots and self.capacity.slots else rows[:0]
        )
        # Beyond the slots are shared rows, which their owners rewrite.
        slots = locations - self.source.num_rows
        cached = np.flatnonzero((slots >= 0) & (slots < self.capacity.slots))
        if self.memory.holds_copies or len(cached):
            values = self.device.upload(values)
            self.memory.move(scatter, locations[cached], values, cached)
            if self.memory.holds_copies:
                self.memory.move(scatter, rows, values)

    @property
    def _has_hot_rows(self) -> bool:
        return self.slots is not None and not self.slots.awaits_hot_rows

    def _read_by_gpu(self, ids: Tensor, out: Tensor) -> None:
        assert self._gpu_index is not None
        if self._tally.only_tier == GPU or not self._gpu_index.can_hit(self._has_hot_rows):
            self._read_unsplit(ids, out)
            return
        table, locations = self._locate_by_gpu(ids, partial(self.memory.allocate, on_gpu=True))
        self.memory.run(lambda *found: self.device.launch(gather, *found, out), table, locations)

    def _locate_by_gpu(
        self, ids: Tensor, allocate: Callable[[int], Tensor]
    ) -> tuple[SegmentTable, Tensor]:
        """A table for `work_on`, with no lease: the GPU's index has only rows that never move."""
        assert self._gpu_index is not None
        if self._tally.only_tier == GPU:
            self._tally.hits(GPU, len(ids))
            return self.memory.table, ids
        locations, far = self._gpu_index.split(ids, self._has_hot_rows)
        brought = allocate(len(far))
        if len(far):
            self._read_unsplit(far, brought)
        self._tally.hits(GPU, len(ids) - len(far))
        return self.memory.near_table(brought), locations

    def _read_unsplit(self, ids: Tensor, out: Tensor) -> None:
        """Reads in place, unless the host has rows to fetch or slots to look up or fill."""
        if self.slots and (self.fetcher or self.slots.ring.size or self.slots.awaits_hot_rows):
            self.read(self.device.for_ids.to_host(ids), out)
        else:
            self.memory.move(gather, ids, out)
            self._tally.hits(GPU if self._tally.only_tier == GPU else CPU, len(ids))

    def _serve_misses(
        self, slots: SlotTable, rows: Ids, positions: Ids, out: Tensor, asked: int
    ) -> None:
        """Completes `out[positions] = table[rows]`, for the misses of a read of `asked` ids."""
        if not (len(rows) and (self.fetcher or self.capacity.slots)):
            return
        cacheable = self.residence.cacheable
        if self.fetcher:
            rows, positions = sort_together(*self._absent.select_with(rows, positions))
            self.memory.fetch(rows, positions, out)
        if not self.capacity.slots:
            return
        rows, positions = sort_together(*cacheable.select_with(rows, positions))
        if len(rows):
            self._admit(slots, rows, positions, out, asked)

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
            self.memory.move(
                scatter, self.memory.locations(assigned[unfilled]), out, positions[unfilled]
            )
            slots.publish(rows[unfilled], assigned[unfilled], used=True)
        finally:
            slots.release(assigned)
