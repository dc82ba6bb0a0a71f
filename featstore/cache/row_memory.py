"""The buffers behind one table's tiers, and the moves of rows between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from featstore.cache.capacity import Capacity
from featstore.cache.counters import Counters
from featstore.cache.fetcher import LOADING_STAGING, Fetcher, HostRows, load_rows
from featstore.cache.residence import Residence
from featstore.dtypes import Ids
from featstore.runtime.device import HOST
from featstore.storage.arrays import as_bytes
from featstore.storage.shard_mask import ShardMask
from featstore_kernels.gather import SegmentTable, gather, scatter
from featstore_kernels.slots import Slots

Work = Callable[[SegmentTable, Tensor], None]
"""Queues kernels on a table, given the locations of the rows in it."""


class RowMemory:
    """One segment table over the shards, the GPU's slots, the CPU's, and any shared rows.

    So a row's location is its id or `num_rows + slot`, and one gather serves every tier. Shards
    that are neither in reach nor held whole are absent from the table, and their rows are fetched.
    Every method waits for its work on the device.
    """

    def __init__(self, residence: Residence, capacity: Capacity, counters: Counters) -> None:
        source, device = self._source, self._device = residence.source, residence.device
        self._capacity = capacity
        self._host_rows: list[HostRows] = []

        held = np.zeros_like(residence.fetched)
        if capacity.whole_on_gpu or capacity.whole_on_cpu:
            held = residence.for_gpu if capacity.whole_on_gpu else residence.for_cpu
        self.holds_copies = bool(held.any())
        self._guards = source.guard(held | (residence.cacheable.chosen & bool(capacity.slots)))
        self.absent = residence.fetched & ~held
        self.on_gpu = residence.on_gpu | (held & capacity.whole_on_gpu)

        segments: list[Tensor | int] = [
            shard.num_rows if segment is None else segment
            for shard, segment in zip(source.shards, residence.segments, strict=True)
        ]
        # One buffer, so that small shards too are on huge pages.
        counts = np.diff(source.bounds)[held].tolist()
        whole = self.allocate(sum(counts), capacity.whole_on_gpu).split(counts) if counts else ()
        copies = dict(zip(np.flatnonzero(held).tolist(), whole, strict=True))
        segments = [copies.get(i, segment) for i, segment in enumerate(segments)]
        self._cpu_cache = self.allocate(capacity.cpu_slots, on_gpu=False)
        caches = [self.allocate(capacity.gpu_slots, on_gpu=True), self._cpu_cache]
        caches += residence.shared.segments if residence.shared else []
        self.table = self._segment_table([*segments, *caches])
        parts = {int(source.bounds[i]): copy for i, copy in copies.items()}
        holder = device if capacity.whole_on_gpu else HOST
        load_rows(source, parts, counters, holder, sum(capacity.used))

        far_shards = ~self.on_gpu if device.is_gpu else self.absent
        far = [*far_shards, False, *(device.is_gpu and len(rows) > 0 for rows in caches[1:])]
        slot_bounds = self.locations(np.cumsum([len(rows) for rows in caches]))
        self._far = ShardMask(np.append(source.bounds, slot_bounds), np.array(far))
        """The locations that are not in the device's own memory."""
        self._near = [
            len(segment) if is_far and isinstance(segment, Tensor) else segment
            for segment, is_far in zip(self.table.segments, far, strict=True)
        ]

        self.fetcher: Fetcher | None = None
        if self.absent.any():
            self.fetcher = Fetcher(source, device, capacity.staging_bytes, counters)

    @property
    def pinned_bytes(self) -> int:
        own = sum(rows.tensor.nbytes for rows in self._host_rows) if self._device.is_gpu else 0
        return own + (self.fetcher.pinned_bytes if self.fetcher else 0)

    def allocate(self, count: int, on_gpu: bool) -> Tensor:
        if on_gpu:
            return self._device.empty((count, self._source.row_bytes), torch.uint8)
        self._host_rows.append(HostRows(count, self._source.row_bytes, self._device))
        return self._host_rows[-1].tensor

    def locations(self, slots: Slots | Ids) -> Ids:
        return slots.astype(np.int64) + self._source.num_rows

    def run(self, work: Work, table: SegmentTable, locations: Ids | Tensor) -> None:
        try:
            work(table, self._device.to_device(locations))
        finally:
            self._device.wait()

    def move(
        self,
        kernel: Callable[..., None],
        locations: Ids | Tensor,
        batch: Tensor,
        positions: Ids | None = None,
    ) -> None:
        """Runs `gather` or `scatter` on the table."""
        device = self._device

        def launch(table: SegmentTable, rows: Tensor) -> None:
            places = None if positions is None else device.to_device(positions)
            device.launch(kernel, table, rows, batch, places)

        self.run(launch, self.table, locations)

    def fetch(self, rows: Ids, positions: Ids, out: Tensor) -> None:
        """`out[positions] = table[rows]`, for sorted rows of absent shards."""
        if self.fetcher is not None and len(rows):
            out_rows = as_bytes(out, self._source.row_bytes)
            if self._device.is_gpu:
                self.fetcher.to_device(rows, self._segment_table([out_rows]), positions)
            else:
                self.fetcher.to_host(rows, out_rows, positions)

    def fill(self, rows: Ids, slots: Ids) -> None:
        """Brings sorted rows into slots."""
        gpu_slots = self._capacity.gpu_slots
        if self.fetcher is None:
            self._copy_within_table(rows, self.locations(slots))
        elif slots.min(initial=gpu_slots) >= gpu_slots:
            self.fetcher.to_host(rows, self._cpu_cache, slots - gpu_slots)
        else:
            self.fetcher.to_device(rows, self.table, self.locations(slots))

    def bring_near(
        self, locations: Ids, allocate: Callable[[int], Tensor]
    ) -> tuple[SegmentTable, Ids, Tensor]:
        """Gives the far rows a new, last segment. Those that need fetching are left unfilled."""
        far = np.flatnonzero(self._far.covers(locations))
        brought = allocate(len(far))
        if len(far):
            self.move(gather, locations[far], brought)
            locations = locations.copy()
            locations[far] = self.table.num_rows + np.arange(len(far))
        elif not self._device.is_gpu:
            return self.table, locations, brought
        return self.near_table(brought), locations, brought

    def near_table(self, brought: Tensor) -> SegmentTable:
        """The device's own memory, with one more segment."""
        return self._segment_table([*self._near, brought])

    def _copy_within_table(self, rows: Ids, locations: Ids) -> None:
        step = LOADING_STAGING // self._source.row_bytes + 1
        moving = self.allocate(min(step, len(rows)), on_gpu=True)
        for start in range(0, len(rows), step):
            self.move(gather, rows[start : start + step], moving)
            self.move(scatter, locations[start : start + step], moving)

    def _segment_table(self, segments: Sequence[Tensor | int]) -> SegmentTable:
        return self._device.segment_table(segments, self._source.row_bytes)
