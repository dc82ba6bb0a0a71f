"""The cache in front of a row source, and the plan that every read from it follows."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from featstore.aggregation import Aggregated, Edges, checked_edges, converted_dtype
from featstore.cache.budget import Amount, Budget, Demand
from featstore.cache.gpu_index import InvalidIdError, Lookup, ReadyGpuIds, can_look_up, flattened
from featstore.cache.placement import Profile, place
from featstore.cache.slots import SharedRows, SlotIndex
from featstore.cache.sweep import Outdated, SlotTarget, SourceTarget, SweepTarget
from featstore.cache.tiers import NOTHING, CacheBytes, Capacity, ShardAccess, Tiers, capacity_of
from featstore.dtypes import Ids
from featstore.ids import (
    ShardMask,
    as_untraced_integers,
    checked_ids,
    first_of_each,
    index_dtype,
    last_of_each,
    sort_together,
)
from featstore.runtime.devices import CPU, HOST, Device, Gpu, open_device
from featstore.runtime.pages import BufferPool
from featstore.runtime.registry import Registry, keep_forever, reset_in_children
from featstore.runtime.threads import SharedLock
from featstore.runtime.tracing import check_has_memory
from featstore.stats import Counters, Stats, TierStats
from featstore.storage.arrays import as_bytes
from featstore.storage.files import FileShard
from featstore.storage.packed import Zones
from featstore.storage.reader import DiskCost
from featstore.storage.source import STAGING_FLOOR, RowSource
from featstore_kernels.aggregate import aggregate
from featstore_kernels.gather import (
    SegmentTable,
    assign,
    can_assign,
    gather,
    roughly_sorted,
    scatter,
)
from featstore_kernels.slots.numba_kernel import Slots

T = TypeVar("T")
_ROWS_PER_PLAN = 1 << 24  # A longer read has several plans, which bounds their scratch memory.
_IDLE_OUTPUTS = 6
_SMALLEST_POOLED = 1 << 20  # For less, malloc is quicker than the pool's bookkeeping.
_SCAN_BYTES = 1 << 20
_TURNOVER_READS = 4  # One read replaces at most a quarter of the clock cache.
_NO_IDS, _NO_SLOTS = np.empty(0, np.int64), np.empty(0, np.int32)


class ClosedError(ValueError):
    pass


class Borrower(Protocol):
    """Holds GPU memory within a cache's budget."""

    memory_bytes: int

    def clear(self) -> None: ...


class ReadPlan:
    """Where each row of one read is. Its slots stay leased until the `with` block ends.

    Args:
        ids: At least one row number. An array is on the host, and valid. A tensor is on the GPU,
            and `InvalidIdError` is raised, now or later, if it is not valid.
        queue: The device's queue in which the ids may be read, and the output was allocated.
        ready: What is known of ids that our own sampler made.
    """

    _lookup: Lookup | None = None
    _far_positions: Ids | None = None
    """If the host has located the far rows of a lookup, where they are among its ids."""
    _missed_rows = _missed_positions = _NO_IDS
    _leased = _NO_SLOTS
    _gpu_hits = _disk_hits = 0
    _is_unchecked = False
    """Whether the host has yet to learn what the lookup found."""

    def __init__(
        self,
        tiers: Tiers,
        ids: Ids | Tensor,
        buffers: BufferPool,
        queue: Device,
        ready: ReadyGpuIds | None = None,
    ) -> None:
        self._tiers, self._count, self._buffers, self._queue = tiers, ids.shape[0], buffers, queue
        if tiers.reads_users_gpu_memory:
            queue.follow_caller()
        self._locations = (
            self._locate_on_gpu(ids, ready)
            if isinstance(ids, Tensor)
            else self._locate_on_host(ids)
        )
        """The locations in `Tiers.table` of the rows to copy."""

    def __enter__(self) -> ReadPlan:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        tiers = self._tiers
        if error is not None and self._lookup:
            self._queue.wait()  # A kernel may still be using the lookup's memory.
        if tiers.slot_index:
            tiers.slot_index.release(self._leased)
        if error is None:
            row_bytes = tiers.source.row_bytes
            tiers.counters.count_read(self._count, row_bytes, self._gpu_hits, self._disk_hits)

    def gather(self, out: Tensor) -> None:
        """`out[:] = source[ids]`."""
        if self._lookup and (positions := self._far_positions) is not None:
            if len(self._missed_rows) < len(positions):
                found = map(self._queue.to_device, (positions, self._locations))
                self._queue.launch(Tensor.index_copy_, self._lookup.locations, 0, *found)
            self._locations = self._lookup.locations
            self._missed_positions = positions[self._missed_positions]
        self._copy_to(out)
        self._check_lookup()

    def run(self, kernels: Callable[[SegmentTable, Tensor], None]) -> None:
        """Calls `kernels` with a table in the device's own memory, and each id's location in it.

        Rows that are in that memory stay in place. The far ones are copied there first.
        """
        tiers, device = self._tiers, self._tiers.device
        table, locations = tiers.table, self._locations
        if isinstance(locations, Tensor) and not (self._lookup or tiers.far.is_none):
            self._look_up(locations)
        if self._is_unchecked:
            self._queue.wait()
            self._check_lookup()
        self._queue = device
        try:
            if not tiers.far.is_none:
                locations = self._set_far_rows_apart()
                shape = len(self._locations), tiers.source.row_bytes
                self._copy_to(brought := _empty(self._buffers, device, shape, torch.uint8))
                table = tiers.near_table(brought)
            kernels(table, device.to_device(locations))
        finally:
            device.wait()

    def _locate_on_gpu(self, ids: Tensor, ready: ReadyGpuIds | None) -> Ids | Tensor:
        """Returns every id's location, or as an array the far ones' if the host has found them."""
        tiers, (_, stop, lookup) = self._tiers, ready or (ids, None, None)
        is_valid = stop is not None and stop <= tiers.source.num_rows
        if is_valid and not tiers.slot_index and (tiers.on_gpu.is_all or tiers.on_gpu.is_none):
            self._gpu_hits = self._count * tiers.on_gpu.is_all
            return ids
        if lookup and lookup.index is tiers.gpu_index:
            self._lookup, self._is_unchecked = lookup, True
        else:
            lookup = self._look_up(ids)
            if lookup.lists_far:
                self._queue.wait()
        if not lookup.lists_far:
            return lookup.locations
        self._check_lookup()
        self._queue, (rows, self._far_positions) = tiers.device, lookup.far_rows()
        return self._locate_on_host(rows)

    def _look_up(self, ids: Tensor) -> Lookup:
        assert isinstance(self._queue, Gpu)
        self._lookup, self._is_unchecked = self._tiers.look_up(self._queue, ids), True
        return self._lookup

    def _check_lookup(self) -> None:
        """Call it once the queue has been waited for."""
        if self._lookup and self._is_unchecked:
            self._gpu_hits, self._is_unchecked = self._count - self._lookup.count_far(), False

    def _locate_on_host(self, ids: Ids) -> Ids:
        tiers, locations, uncached = self._tiers, ids, ids
        if tiers.slot_index:
            locations, self._missed_positions, gpu_hits, self._leased = tiers.slot_index.find(ids)
            uncached = self._missed_rows = ids[self._missed_positions]
            self._gpu_hits += gpu_hits
        if not tiers.on_gpu.is_none:
            self._gpu_hits += int(tiers.on_gpu.covers(uncached).sum())
        return locations

    def _set_far_rows_apart(self) -> Ids | Tensor:
        """Keeps only far rows in `_locations`. Returns each id's location in the near table."""
        tiers, locations = self._tiers, self._locations
        if self._lookup:
            near, far_ids = self._lookup.set_apart(tiers.table.num_rows)
            self._locations = far_ids if self._far_positions is None else locations
            return near
        assert not isinstance(locations, Tensor)
        far, first = np.flatnonzero(tiers.far.covers(locations)), tiers.table.num_rows
        self._locations, locations = locations[far], locations.copy()
        locations[far] = first + np.arange(len(far))
        self._missed_positions = locations[self._missed_positions] - first
        return locations

    def _copy_to(self, out: Tensor) -> None:
        """Gathers the rows that have an address, fetches the others, and caches some of those."""
        tiers, rows, positions = self._tiers, self._missed_rows, self._missed_positions
        (count,) = self._locations.shape
        if count and not (tiers.absent.is_all and len(rows) == count):
            locations, places = self._locations, None
            if not isinstance(locations, Tensor) and tiers.table.gains_from_order(count):
                locations, places = roughly_sorted(tiers.table, locations)
            self._queue.move_rows(gather, tiers.table, locations, out, places)
        if len(rows) and tiers.fetcher:
            # Several large reads may wait for the disk at once, so each keeps few lists.
            self._locations = self._missed_rows = self._missed_positions = _NO_IDS
            rows, positions = sort_together(*tiers.absent.select_with(rows, positions))
            self._disk_hits = tiers.fetcher.fetch(rows, out, positions) if len(rows) else 0
        if len(rows) and tiers.slot_index and tiers.capacity.slots:
            rows, positions = sort_together(*tiers.access.cacheable.select_with(rows, positions))
            if len(rows):
                self._admit(tiers.slot_index, rows, positions, out)

    def _admit(self, slots: SlotIndex, rows: Ids, positions: Ids, out: Tensor) -> None:
        """Copies sorted rows that have just missed from `out` into slots."""
        tiers, clock, span = self._tiers, slots.clock, rows[-1] - rows[0]
        # A scan evicts nothing. Any other read replaces only a part of the cached rows, so that
        # the rest have time to be used again.
        is_scan = span < self._count and span * tiers.source.row_bytes >= _SCAN_BYTES
        room = max(clock.never_used, 0 if is_scan else -(-clock.size // _TURNOVER_READS))
        most = None if slots.awaits_hot_rows else room  # A hot row needs no room: it has its slot.
        if most == 0:
            return
        first = np.flatnonzero(first_of_each(rows))[:most]
        rows, positions = rows[first], positions[first]
        assigned, new = slots.assign(rows, room, urgent=False)
        try:
            locations = tiers.locations(assigned[new])
            tiers.device.move_rows(scatter, tiers.table, locations, out, positions[new])
            slots.publish(rows[new], assigned[new], used=True)
        finally:
            slots.release(assigned)


class RowCache:
    """A row source with its GPU and CPU tiers. Threads may share it.

    The tiers are built at the first read, and again after any change of the budget, the hot rows
    or the source. Reads share `lock`. A write, or a change of the tiers, holds it alone.

    Args:
        budget: The cache's own budget. Once the cache joins a store's, this is only a cap.
    """

    def __init__(self, source: RowSource, budget: Budget, name: str = "the feature") -> None:
        self.source, self.name = source, name
        self.budget = self.own_budget = budget
        self.lock, self.counters = SharedLock(), Counters()
        self.version = 0
        self.is_closed = False
        self.granted = NOTHING
        self.capacity = Capacity()
        self.profile: Profile | None = None
        self.disk_cost, self.windows = DiskCost(), SweepTarget.windows
        self.access: ShardAccess | None = None
        self.tiers: Tiers | None = None
        self.shared: SharedRows | None = None
        self.borrowers: Registry[Borrower] = Registry()
        """Those that share `capacity.lent_bytes`."""
        self._lends, self._appending = False, threading.Lock()
        self._outputs = BufferPool(_IDLE_OUTPUTS)
        reset_in_children(self)

    # Reading and writing.

    def read(
        self,
        ids: Any,
        device: torch.device,
        dtype: torch.dtype | None = None,
        as_bytes: bool = False,
    ) -> Tensor:
        """See `Feature.read`. With `as_bytes`, each row is its stored bytes, for another cache."""

        def read_rows(
            tiers: Tiers, queue: Device, flat: Ids | Tensor, shape: tuple[int, ...]
        ) -> Tensor:
            source, outputs = self.source, self._outputs
            held, row_shape, converts = source.row_type
            if as_bytes:
                held, row_shape, converts = torch.uint8, torch.Size([source.row_bytes]), False
            if converts := converts or dtype not in (None, held):
                held = converted_dtype(self.name, held, dtype)
            out = _empty(outputs, queue, (*shape, *row_shape), held)
            for part_ids, part in _in_parts(flat, out) if out.numel() else ():
                with ReadPlan(tiers, part_ids, outputs, queue, ready) as plan:
                    if converts:
                        plan.run(partial(_convert, tiers, part))
                    else:
                        plan.gather(part)
            return _delivered(out, tiers.device, device)

        ready = ids if isinstance(ids, ReadyGpuIds) else None
        return self._with_tiers(read_rows, ids, device)

    def aggregate(
        self,
        ids: Any,
        edges: Edges,
        mean: bool,
        device: torch.device,
        dtype: torch.dtype | None,
    ) -> Aggregated:
        """See `Feature.aggregate`."""

        def read_layer(
            tiers: Tiers, queue: Device, flat: Ids | Tensor, shape: tuple[int, ...]
        ) -> Aggregated:
            source, here = self.source, tiers.device
            wanted = converted_dtype(self.name, source.row_type.dtype, dtype)
            if len(shape) != 1:
                raise ValueError(f"a layer's ids have one dimension, but these have shape {shape}")
            is_ours = ready and isinstance(flat, Tensor)
            layer = edges if is_ours else checked_edges(*edges, len(flat))
            shape = len(layer.indptr) - 1, *source.row_type.shape
            own, neighbors = (_empty(self._outputs, here, shape, wanted) for _ in range(2))

            def add_up(table: SegmentTable, rows: Tensor) -> None:
                indptr, indices = (t if here.holds(t) else here.upload(t) for t in layer)
                summing = neighbors, indptr, indices, mean, own
                here.launch(aggregate, table, source.dtype, rows, *summing)

            if own.numel():
                with ReadPlan(tiers, flat, self._outputs, queue, ready) as plan:
                    plan.run(add_up)
            elif not ready:
                self._checked(flat)
            return Aggregated(_delivered(own, here, device), _delivered(neighbors, here, device))

        ready = ids if isinstance(ids, ReadyGpuIds) else None
        return self._with_tiers(read_layer, ids, device)

    def look_up(self, queue: Gpu, ids: Tensor) -> Lookup | None:
        """Begins the lookup for a later read of our sampler's ids, if that would wait for it."""
        with self.lock:
            tiers = self.tiers
            is_there = tiers and tiers.fetcher and tiers.device.for_ids is queue
            fits = 0 < ids.numel() <= _ROWS_PER_PLAN
            return tiers.look_up(queue, ids) if tiers and is_there and fits else None

    def write(self, ids: Any, value: Any) -> None:
        """Writes rows to the source and to every cached copy. Of repeated ids the last wins."""
        with self.lock.turn:
            self.lock.await_readers()
            self.check_open()
            flat, shape = self._checked(ids)
            values = self._checked_value(value, shape)
            self._catch_up()
            source, tiers = self.source, self.tiers
            has_copies = tiers and tiers.may_have_copies
            if not has_copies and source.flat and can_assign(source.flat, flat, values):
                self.version += 1
                assign(source.flat, flat, values)
                source.announce_write()
            else:
                self._write_through(flat, values)

    def append(self, value: Any) -> int:
        """See `Feature.append`. Readers wait only while the rows, once written, are taken in."""
        with self._appending:
            self.follow_source()
            with self.lock:
                self.check_open()
                last, version, first = self.source.last_file(), self.version, self.source.num_rows
                rows = value if isinstance(value, Tensor) else torch.as_tensor(value)
                rows = self._checked_value(rows, (len(rows) if rows.ndim else 1,)).detach()
                if not len(rows):
                    return first
                last.stage(rows := as_bytes(rows, last.row_bytes))
            with self.lock.turn:
                self.lock.await_readers()
                self.check_open()
                self._catch_up()
                if self.version != version:  # Another writer may have overwritten the staged rows.
                    (last := self.source.last_file()).stage(rows)
                needs_more = self._take_in(last, len(rows))
        if self.access is None:
            self.budget.release(self)
        elif needs_more:
            self.budget.divide_again()
        return first

    def replace(self, value: Tensor) -> None:
        """Makes `value` the source."""
        with self.lock.turn:
            self.lock.await_readers()
            self.check_open()
            if self.writes_to_a_file:
                raise ValueError(
                    f"update(value) without ids would cut {self.name} from its file, and nothing "
                    "more would be saved. To write every row, pass ids=torch.arange(len(feature)); "
                    "to replace the table, make a new feature"
                )
            new = RowSource(value, writable=False)
            self._drop_all()  # First, so that no Ctrl-C or fork can pair it with the old tiers.
            self.version += 1
            old, self.source = self.source, new
            old.close()
        self.budget.release(self)

    @property
    def writes_to_a_file(self) -> bool:
        return any(shard.writes_to_a_file for shard in self.source.shards)

    def follow_source(self, ids: Any = None) -> None:
        """Drops the copies of a source that someone else has changed. Do not hold `lock`."""
        if self.source.has_changed(ids):
            with self.lock.turn:
                self.lock.await_readers()
                self._catch_up()

    @property
    def table_cache(self) -> RowCache:
        """The cache whose source is the table as it is stored."""
        return self

    @property
    def table_slots(self) -> int:
        """About how many rows of the table can be cached, on all the ranks that share it."""
        return self.capacity.slots

    def packed_zones(self) -> Zones | None:
        """Each row's zone, if rows are read from a packed copy."""
        if (tiers := self.tiers) and tiers.fetcher and tiers.fetcher.packed:
            return tiers.fetcher.packed.zones
        copy = self.source.packed if self.capacity.reads_packed else None
        return rows.zones if copy and (rows := copy.open()) else None

    def reopen(self) -> None:
        """Starts afresh at its next use, and so finds a new packed copy."""
        with self.lock.turn:
            self.lock.await_readers()
            self._drop_all()
        self.budget.release(self)

    def flush(self) -> None:
        with self.lock:
            self.source.flush()

    def close(self) -> None:
        with self.lock.turn:
            self.lock.await_readers()
            self.is_closed, self.shared = True, None
            self._drop_all()
            self.source.close()
        self.budget.release(self)

    def check_open(self) -> None:
        if self.is_closed:
            raise ClosedError("the feature is closed")

    def stats(self) -> Stats:
        tiers = self.tiers
        used = tiers.capacity.used if tiers else NOTHING
        staging = tiers.fetcher.memory_bytes if tiers and tiers.fetcher else 0
        return self.counters.stats() + Stats(
            gpu=TierStats(memory_bytes=used.gpu, budget_bytes=self.granted.gpu),
            cpu=TierStats(memory_bytes=used.cpu, budget_bytes=self.granted.cpu),
            pinned_bytes=tiers.pinned_bytes if tiers else 0,
            staging_floor_bytes=max(staging - tiers.capacity.staging_bytes, 0) if tiers else 0,
            output_bytes=self._outputs.memory_bytes,
        )

    # Drawing on a budget.

    def claim_bytes(self, device: Device) -> None:
        """Claims bytes of the budget, now that `device` wants rows. It allocates nothing yet."""
        self.follow_source()
        self.budget.claim_bytes(self, device)

    def open(self, device: Device) -> None:
        """`claim_bytes`, and builds the tiers. A table that fits is loaded here."""
        self.claim_bytes(device)
        if self.tiers is None:
            with self.lock.turn:
                self.lock.await_readers()
                # Another thread may have built them, or released the cache, meanwhile.
                if self.access and not self.tiers and self in self.budget.members.alive():
                    self.tiers = self._build_tiers(self.access)

    def join(self, budget: Budget) -> None:
        """Draws on `budget` from now on."""
        if budget is not self.budget:
            previous, self.budget = self.budget, budget
            previous.release(self)

    def resize(self, cpu: Amount | None, gpu: Amount | None) -> None:
        self.own_budget.resize(cpu, gpu)
        self.budget.release(self)

    def demand(self) -> Demand | None:
        if (access := self.access) is None:
            return None
        most = self.own_budget.cpu, self.own_budget.gpu
        source, device = access.source, access.device
        return Demand(source, device, access.need, most, 0, self.profile, self.disk_cost)

    def serve_device(self, device: Device) -> bool:
        """Makes the cache serve `device`, unless it serves a GPU. Returns whether it changed."""
        if (access := self.access) and (access.device.is_gpu or not device.is_gpu):
            return False
        with self.lock.turn:
            self.lock.await_readers()
            self.check_open()
            self._open_access(device)
        return True

    def learn(self, profile: Profile | None) -> None:
        """The tiers are rebuilt around the profile's hot rows at their next use."""
        with self.lock.turn:
            self.lock.await_readers()
            # The cache may have been closed or replaced while the batches were counted.
            is_valid = profile and self.access and profile.num_rows == self.source.num_rows
            if is_valid or profile is None:
                self.profile, self.tiers = profile, None
            if is_valid:
                self.measure_disk()

    def measure_disk(self) -> None:
        staging = max(self.capacity.staging_bytes, STAGING_FLOOR)
        if reader := self.source.open_reader(staging, self.counters.count_requests):
            self.disk_cost = reader.cost

    def grant(self, size: CacheBytes) -> None:
        """The tiers are rebuilt within `size` at their next use."""
        with self.lock.turn:
            self.lock.await_readers()
            for borrower in self.borrowers.alive():
                borrower.clear()
            self.granted = size
            self._drop_tiers()

    @property
    def filled(self) -> CacheBytes:
        """A lower bound on the memory in use. CPU slots take memory only as they fill."""
        if (tiers := self.tiers) is None:
            return NOTHING
        capacity, slots = tiers.capacity, tiers.slot_index
        if slots is None or capacity.whole_on_cpu:
            return capacity.used
        empty = slots.clock.never_used + slots.num_hot * slots.awaits_hot_rows
        return capacity.used._replace(
            cpu=max(capacity.cpu_slots - empty, 0) * self.source.row_bytes
        )

    # Reading ahead.

    def use_shared_rows(self, shared: SharedRows) -> None:
        """Reads hot rows from the ranks' shared memory from now on, and not from CPU slots."""
        with self.lock.turn:
            self.lock.await_readers()
            self.shared = shared
            if self.access:
                self._open_access(self.access.device)

    def lend_gpu_bytes(self) -> None:
        """From now on, leaves `capacity.lent_bytes` of the budget to `borrowers`."""
        with self.lock.turn:
            if not self._lends:
                self.lock.await_readers()
                self._lends = True
                self._drop_tiers()

    def prefetch_targets(self, key: Any) -> list[SweepTarget]:
        """Where a prefetcher is to put the coming rows of this open cache."""
        if self.source.room_ahead:
            return [SourceTarget(key, self.source, self._hold_in_source)]
        if (tiers := self.tiers) is None or tiers.slot_index is None:
            return []
        if not ((fetches := tiers.fetcher is not None) or tiers.slot_index.awaits_hot_rows):
            return []
        target = SlotTarget(key, tiers.slot_index, tiers.access.cacheable, self._hold, fetches)
        if tiers.fetcher and tiers.fetcher.packed:
            target.zones, target.windows = tiers.fetcher.packed.zones, self.windows
        return [target]

    def reset_after_fork(self) -> None:
        """The parent keeps the disk queues and the GPU, and its threads may hold any lock."""
        self.lock, self.counters.lock = SharedLock(), threading.Lock()
        self._appending = threading.Lock()
        if self.access and self.access.device.is_gpu:
            # Freeing a GPU's memory takes a lock of torch's, which no thread here would release.
            keep_forever(self.tiers, self.access)
            self._drop_all()
        elif self.tiers and self.tiers.slot_index:
            self.tiers = None

    def _with_tiers(
        self,
        read: Callable[[Tiers, Device, Ids | Tensor, tuple[int, ...]], T],
        ids: Any,
        device: torch.device,
    ) -> T:
        """Calls `read` under the lock, with up-to-date tiers, a queue, flat ids and their shape."""
        if is_ready := isinstance(ids, ReadyGpuIds):
            ids = ids.ids
        self.follow_source(ids)
        while True:
            with self.lock:
                tiers, count = self.tiers, self.source.num_rows
                gpu = tiers.device if tiers and count and self.source.row_bytes else None
                if tiers and isinstance(gpu, Gpu) and can_look_up(ids, gpu):
                    # The loader's gathers must not be held up by what the caller has queued.
                    queue = gpu if is_ready else gpu.for_ids
                    try:
                        with queue.queueing():
                            if not is_ready:
                                queue.follow_caller()
                            return read(tiers, queue, flattened(ids, queue), ids.shape)
                    except InvalidIdError:
                        pass  # The host finds it again, and names it.
                if tiers and (tiers.device.is_gpu or device is CPU or device.type == "cpu"):
                    checked = self._checked(np.arange(count) if ids is None else ids)
                    return read(tiers, tiers.device, *checked)
                if not (is_ready or ids is None):
                    self._checked(ids)  # Bad ids should not cost the loading of a table.
            self.open(open_device(device))

    def _checked(self, ids: Any) -> tuple[Ids, tuple[int, ...]]:
        given = as_untraced_integers(ids, "ids")
        return checked_ids(given, self.source.num_rows, self.name, "rows"), given.shape

    def _checked_value(self, value: Any, ids_shape: tuple[int, ...]) -> Tensor:
        """`value` as a contiguous tensor on the host."""
        source, rows = self.source, value if isinstance(value, Tensor) else torch.as_tensor(value)
        if source.row_type.is_scaled:
            raise PermissionError(
                f"cannot update {self.name}: it holds int8 with scales, which would round the new "
                "rows; convert the changed table again"
            )
        check_has_memory(rows, "the value")
        if rows.dtype is not source.dtype:
            raise TypeError(f"{self.name} holds {source.dtype}, but the value is {rows.dtype}")
        if rows.shape != (expected := (*ids_shape, *source.row_shape)):
            raise ValueError(
                f"these ids of {self.name} need a value of shape {expected}, "
                f"not {tuple(rows.shape)}"
            )
        return rows.cpu().resolve_conj().resolve_neg().contiguous()

    def _write_through(self, ids: Ids, given: Tensor) -> None:
        source, (rows, positions) = self.source, last_of_each(ids)
        source.check_writable(rows)
        if not given.numel():
            return
        # The values are always copied, as they may be the source's own memory.
        values = _empty(self._outputs, HOST, (len(rows), source.row_bytes), torch.uint8)
        given = as_bytes(given.detach(), source.row_bytes)
        torch.index_select(given, 0, torch.from_numpy(positions), out=values)
        self.version += 1
        try:
            source.write(rows, values)
            if self.tiers:
                self.tiers.refresh(rows, values)
        except BaseException:
            self.tiers = None  # Some copies may now differ from the source.
            raise
        finally:
            source.announce_write()
            self._forget_discarded_copy()

    def _forget_discarded_copy(self) -> None:
        """Once a packed copy is gone, its index and the plans for its zones only do harm."""
        if self.capacity.reads_packed and not self.source.packed:
            self.profile = None
            self._drop_tiers()

    def _take_in(self, last: FileShard, count: int) -> bool:
        """Commits staged rows. Returns whether the budget has yet to agree to the bytes in use."""
        source, before = self.source, self.source.num_rows
        # A table that has more than doubled needs another division of its bytes.
        is_alike = count <= last.num_rows and index_dtype(before) == index_dtype(before + count)
        try:
            self.version += 1
            source.commit(last, count)
            if not (is_alike and (access := self.access)):
                self._drop_all()
                return False
            access.measure()
            if self.profile:
                self.profile = dataclasses.replace(self.profile, num_rows=source.num_rows)
            capacity, need = self.capacity, access.need
            if capacity.whole_on_gpu:
                self.granted = self.granted._replace(gpu=need.gpu)
            elif capacity.whole_on_cpu:
                self.granted = self.granted._replace(cpu=need.cpu)
            self.capacity = capacity.holding(need)
            if self.tiers:
                self.tiers.grow(count)
            return capacity.whole_on_gpu or capacity.whole_on_cpu
        except BaseException:
            self._drop_all()
            raise

    def _hold(self, slots: SlotIndex, rows: Ids) -> Slots:
        """Calls `Tiers.hold`. Raises `Outdated` if the tiers of `slots` have been dropped."""
        with self.lock:
            if (tiers := self.tiers) is None or tiers.slot_index is not slots:
                raise Outdated
            return tiers.hold(rows)

    def _hold_in_source(self, rows: Ids) -> contextlib.ExitStack:
        with self.lock, contextlib.suppress(OSError):  # The read that needs the rows will raise it.
            self.check_open()
            return self.source.hold(rows)
        return contextlib.ExitStack()

    def _build_tiers(self, access: ShardAccess) -> Tiers:
        profile, capacity, hot_rows = self.profile, self.capacity, _NO_IDS
        if profile and capacity.slots:
            placement = place(profile, capacity, self.source.row_bytes, self.disk_cost)
            hot_rows, self.windows = (
                placement.choose_rows(profile, capacity.gpu_slots),
                placement.windows,
            )
            hot_rows = hot_rows[: capacity.gpu_slots] if access.shared else hot_rows
            capacity = capacity.with_hot(len(hot_rows))
            if placement.holds_a_run:
                capacity = dataclasses.replace(capacity, reads_packed=False)
            if capacity.whole_on_cpu and len(hot_rows):
                # With a single clock slot left, every read would ask the host about its far ids.
                hot_rows = _filled_up(hot_rows, capacity.gpu_slots, access.cacheable)
                capacity = dataclasses.replace(capacity, gpu_slots=len(hot_rows))
            kept = profile.ranking[: capacity.slots].copy()  # The budget pays for no more.
            self.profile = dataclasses.replace(profile, ranking=kept)
        return Tiers(access, capacity, hot_rows, self.counters)

    def _open_access(self, device: Device) -> None:
        self.tiers = self.access = None  # First, so that their page locks are free again.
        self.source.find_packed()
        self.access = ShardAccess(self.source, device, self.shared)
        self._drop_tiers()

    def _drop_tiers(self) -> None:
        access, self.tiers = self.access, None
        self.capacity = (
            capacity_of(self.source, self.granted, access.need) if access else Capacity()
        )
        if self._lends:
            self.capacity = self.capacity.lending()

    def _catch_up(self) -> None:
        source, tiers = self.source, self.tiers
        if not source.has_changed():
            return
        self.version += 1
        if source.has_moved:
            self._drop_all()
        elif tiers and tiers.may_have_copies:
            self.tiers = None
        source.catch_up()
        self._forget_discarded_copy()

    def _drop_all(self) -> None:
        """Drops all that was built on the source's present memory."""
        self.tiers = self.access = self.profile = None
        self.granted, self.capacity = NOTHING, Capacity()
        self._outputs.clear()


def _filled_up(rows: Ids, count: int, shards: ShardMask) -> Ids:
    """The distinct `rows`, and after them the first other rows of the shards, up to `count`."""
    spans = zip(shards.bounds[:-1][shards.chosen], shards.bounds[1:][shards.chosen], strict=True)
    for start, stop in spans:
        if len(rows) < count:
            others = np.setdiff1d(np.arange(start, min(stop, start + count)), rows, True)
            rows = np.concatenate([rows, others[: count - len(rows)]])
    return rows


def _in_parts(ids: Ids | Tensor, out: Tensor) -> list[tuple[Ids | Tensor, Tensor]]:
    if (count := ids.shape[0]) <= _ROWS_PER_PLAN:
        return [(ids, out)] if count else []
    parts = (slice(start, start + _ROWS_PER_PLAN) for start in range(0, count, _ROWS_PER_PLAN))
    return [(ids[part], out.view(count, -1)[part]) for part in parts]


def _convert(tiers: Tiers, out: Tensor, table: SegmentTable, rows: Tensor) -> None:
    """Copies rows to `out`, in its dtype."""
    tiers.device.launch(aggregate, table, tiers.source.dtype, rows, out)


def _empty(pool: BufferPool, device: Device, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if device.is_gpu or math.prod(shape) * dtype.itemsize < _SMALLEST_POOLED:
        return device.empty(shape, dtype)
    in_bytes = *shape[:-1], shape[-1] * dtype.itemsize
    return torch.from_numpy(pool.empty(in_bytes, np.dtype(np.uint8))).view(dtype)


def _delivered(rows: Tensor, holder: Device, wanted: torch.device) -> Tensor:
    """Returns the rows on `wanted`. A cache that serves a GPU always gathers to that GPU first."""
    if holder.is_gpu:
        holder.hand_over(rows)
        if wanted != holder.torch_device and (other := open_device(wanted)) is not holder:
            rows = rows.to(other.torch_device)
            other.follow_caller()
            other.wait()
    return rows
