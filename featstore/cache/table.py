"""A source with its caches: keeps them consistent among threads, and rebuilds them on demand."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featstore.aggregation import Aggregated, Edges
from featstore.cache.capacity import STAGING_FLOOR, Capacity, Share, capacity_of
from featstore.cache.counters import CPU, DISK, GPU, Counters
from featstore.cache.outputs import Outputs
from featstore.cache.placement import Profile, place
from featstore.cache.residence import Residence
from featstore.cache.row_memory import Work
from featstore.cache.shared_lock import SharedLock
from featstore.cache.shared_rows import SharedRows
from featstore.cache.tiers import Tiers
from featstore.cache.track import Track
from featstore.dtypes import Ids
from featstore.ids import POSITION_BITS, last_of_each
from featstore.runtime.device import HOST, Device
from featstore.runtime.forks import reset_in_children
from featstore.stats import Stats, TierStats
from featstore.storage.arrays import as_bytes
from featstore.storage.cost import DiskCost
from featstore.storage.source import Source
from featstore_kernels.aggregate import WIDENED, aggregate
from featstore_kernels.gather import SegmentTable, assign, can_assign, gather

# Bounds a read's scratch, and the leases that one slot can have.
_ROWS_PER_PLAN = 1 << POSITION_BITS


class ClosedError(ValueError):
    pass


class Table:
    """Hold `lock` to read or to use `tiers`, and `lock.alone()` to change anything."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.lock = SharedLock()
        self.version = 0
        self.closed = False
        self.limit: tuple[int | None, int | None] = (None, None)
        """The most that the table takes of its budget's CPU and GPU bytes."""
        self.reserved = 0
        """CPU bytes of its budget that are held for it elsewhere: a rank's share of the rows."""
        self.shared: SharedRows | None = None
        self.residence: Residence | None = None
        self.share = Share(0, 0)
        self.profile: Profile | None = None
        self.disk_cost = DiskCost()
        self.tiers: Tiers | None = None
        self.counters = Counters()
        self._outputs = Outputs()
        reset_in_children(self)

    def read(self, tiers: Tiers, ids: Ids | Tensor, shape: tuple[int, ...]) -> Tensor:
        source, device = self.source, tiers.device
        out = self._outputs.tensor(device, (*shape, *source.row_shape), source.dtype)
        if len(ids) > _ROWS_PER_PLAN and source.row_bytes:
            parts = as_bytes(out, source.row_bytes).split(_ROWS_PER_PLAN)
            for i, part in enumerate(parts):
                tiers.read(ids[i * _ROWS_PER_PLAN : (i + 1) * _ROWS_PER_PLAN], part)
        elif len(ids) and source.row_bytes:
            tiers.read(ids, out)
        device.hand_over(out)
        return out

    def read_in_place(self, ids: Tensor, dtype: torch.dtype | None) -> Tensor | None:
        """A read that needs no lock: it is thrown away if a writer has come meanwhile."""
        stamp = self.lock.stamp
        tiers = None if stamp is None else self.tiers
        if tiers is None or tiers.in_place is None:
            return None
        rows = tiers.in_place.read(ids, dtype)
        if rows is None or self.lock.stamp is not stamp:
            return None
        self.counters.count_hits(CPU, ids.numel(), tiers.source.row_bytes)
        return rows

    def read_widened(self, tiers: Tiers, ids: Ids | Tensor, shape: tuple[int, ...]) -> Tensor:
        source, device = self.source, tiers.device
        out = self._outputs.tensor(device, (*shape, *source.row_shape), WIDENED[source.dtype])

        def widen(table: SegmentTable, rows: Tensor) -> None:
            device.launch(aggregate, table, source.dtype, rows, out)

        if out.numel():
            self._work_on(tiers, ids, widen)
        device.hand_over(out)
        return out

    def aggregate(self, tiers: Tiers, ids: Ids | Tensor, edges: Edges, mean: bool) -> Aggregated:
        device, dtype, count = tiers.device, self.source.dtype, edges.indptr.numel() - 1
        shape, wide = (count, *self.source.row_shape), WIDENED[dtype]
        own, neighbors = (
            self._outputs.tensor(device, shape, wide),
            self._outputs.tensor(device, shape, wide),
        )

        def add_up(table: SegmentTable, rows: Tensor) -> None:
            if wide is dtype:
                device.launch(gather, table, rows[:count], own)
            else:
                device.launch(aggregate, table, dtype, rows, own)
            indptr, indices = (t if device.holds(t) else device.upload(t) for t in edges)
            device.launch(aggregate, table, dtype, rows, neighbors, indptr, indices, mean)

        if own.numel():
            self._work_on(tiers, ids, add_up)
        device.hand_over(own)
        device.hand_over(neighbors)
        return Aggregated(own, neighbors)

    def write(self, ids: Ids, values: Tensor) -> None:
        """Writes contiguous host `values` through to the source. Of repeated ids the last wins."""
        self._catch_up()
        source, tiers = self.source, self.tiers
        is_only_copy = tiers is None or tiers.in_place is not None
        if is_only_copy and source.flat is not None and can_assign(source.flat, ids, values):
            self.version += 1
            assign(source.flat, ids, values)
            source.announce_write()
            return
        rows, positions = last_of_each(ids)
        source.check_writable(rows)
        if not values.numel():
            return
        # Always copies, as the ids and the values may be the source's own memory.
        given = as_bytes(values.detach(), source.row_bytes)
        values = self._outputs.tensor(HOST, (len(rows), source.row_bytes), torch.uint8)
        torch.index_select(given, 0, torch.from_numpy(positions), out=values)
        self.version += 1
        try:
            source.write(rows, values)
            if tiers is not None:
                tiers.refresh(rows, values)
        except BaseException:
            self.tiers = None  # Some copies may now differ from the source.
            raise
        finally:
            source.announce_write()

    @property
    def capacity(self) -> Capacity:
        residence = self.residence
        return (
            capacity_of(residence.source, self.share, residence.need) if residence else Capacity()
        )

    @property
    def filled(self) -> Share:
        """The least of its share that it has taken from the system. CPU slots fill slowly."""
        if (tiers := self.tiers) is None:
            return Share(0, 0)
        used, slots = tiers.capacity.used, tiers.slots
        if slots is None or tiers.capacity.whole_on_cpu:
            return used
        empty = slots.ring.never_used + slots.fixed * slots.awaits_hot_rows
        return Share(max(tiers.capacity.cpu_slots - empty, 0) * self.source.row_bytes, used.gpu)

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError("the feature is closed")

    def settle_on(self, device: Device) -> None:
        self.check_open()
        self.tiers = self.residence = None
        self.residence = Residence(self.source, device, self.shared)

    def grant(self, share: Share) -> None:
        """The caches are rebuilt within it at their next use."""
        self.share, self.tiers = share, None

    def share_rows(self, shared: SharedRows) -> None:
        """These take the place of hot rows in the CPU's slots."""
        self.shared = shared
        if self.residence is not None:
            self.settle_on(self.residence.device)

    def learn(self, profile: Profile) -> None:
        if self.residence is None or profile.num_rows != self.source.num_rows:
            return  # It was closed or rebound meanwhile.
        self.profile, self.tiers = profile, None
        staging = max(self.capacity.staging_bytes, STAGING_FLOOR)
        if reader := self.source.open_reader(staging, self.counters.count_requests):
            self.disk_cost = reader.cost

    def build_tiers(self) -> None:
        if self.residence is None or self.tiers is not None:
            return
        source, profile, capacity = self.source, self.profile, self.capacity
        hot_rows = np.empty(0, np.int64)
        if profile is not None and capacity.slots:
            hot = place(profile, capacity, source.row_bytes, self.disk_cost).hot_rows
            hot = min(hot, capacity.gpu_slots) if self.residence.shared else hot
            hot_rows, capacity = profile.ranking[:hot].astype(np.int64), capacity.with_hot(hot)
            kept = profile.ranking[: capacity.slots].copy()
            self.profile = dataclasses.replace(profile, ranking=kept)
        self.tiers = Tiers(self.residence, capacity, hot_rows, self.counters, self._outputs)

    def tracks(self, key: Any) -> list[Track]:
        """What a lookahead sweeps for this table."""
        return [Track(key, self, tiers)] if (tiers := self.tiers) and tiers.slots else []

    def follow_source(self, ids: Any = None) -> None:
        """Before a read, and without the lock: drops the copies of a source that has changed."""
        if self.source.has_changed(ids):
            with self.lock.alone():
                self._catch_up()

    def rebind(self, source: Source) -> None:
        self._forget()  # First, so that neither Ctrl-C nor a fork can pair it with the old tiers.
        self.version += 1
        old, self.source = self.source, source
        old.close()

    def close(self) -> None:
        self.closed, self.shared = True, None
        self._forget()
        self.source.close()

    def stats(self) -> Stats:
        counters, tiers = self.counters, self.tiers
        used = tiers.capacity.used if tiers else Share(0, 0)
        staging = tiers.fetcher.memory_bytes if tiers and tiers.fetcher else 0

        def tier(index: int, memory: int = 0, budget: int = 0) -> TierStats:
            return TierStats(counters.hits[index], counters.bytes_served[index], memory, budget)

        return Stats(
            gpu=tier(GPU, used.gpu, self.share.gpu),
            cpu=tier(CPU, used.cpu, self.share.cpu),
            disk=tier(DISK),
            prefetched_rows=counters.prefetched_rows,
            disk_requests=counters.disk_requests,
            disk_bytes_read=counters.disk_bytes_read,
            pinned_bytes=tiers.pinned_bytes if tiers else 0,
            staging_floor_bytes=max(staging - tiers.capacity.staging_bytes, 0) if tiers else 0,
            output_bytes=self._outputs.memory_bytes,
        )

    def reset_after_fork(self) -> None:
        """The parent keeps the disk queues and the GPU, and its threads may hold any lock."""
        self.lock, self.counters.lock = SharedLock(), threading.Lock()
        if self.residence is not None and self.residence.device.is_gpu:
            self._forget()
        elif self.tiers is not None and self.tiers.slots is not None:
            self.tiers = None

    def _work_on(self, tiers: Tiers, ids: Ids | Tensor, work: Work) -> None:
        """`Tiers.work_on` for any number of ids."""
        device, row_bytes = tiers.device, self.source.row_bytes
        if len(ids) > _ROWS_PER_PLAN:
            table = device.segment_table([self.read(tiers, ids, ids.shape)], row_bytes)
            tiers.memory.run(work, table, np.arange(len(ids)))
        else:
            tiers.work_on(
                ids, lambda n: self._outputs.tensor(device, (n, row_bytes), torch.uint8), work
            )

    def _catch_up(self) -> None:
        source, tiers = self.source, self.tiers
        if not source.has_changed():
            return
        self.version += 1
        if source.has_moved:
            self._forget()
        elif tiers and (tiers.slots or tiers.memory.holds_copies):
            self.tiers = None
        source.catch_up()

    def _forget(self) -> None:
        self.tiers = self.residence = self.profile = None
        self.share = Share(0, 0)
        self._outputs.clear()
