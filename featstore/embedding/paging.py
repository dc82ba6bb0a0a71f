"""A write-back cache of whole rows, with their optimizer state, in front of a working file."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from featstore.cache.capacity import STAGING_FLOOR
from featstore.cache.counters import DISK, Counters
from featstore.cache.ring import INDEX_BYTES_PER_SLOT, Ring
from featstore.cache.slots import MOST_SLOTS
from featstore.cache.table import ClosedError
from featstore.dtypes import Ids
from featstore.embedding.start import WEIGHT, Filler, Shapes, Tables
from featstore.embedding.working_file import WorkingFile
from featstore.ids import sorted_distinct
from featstore.memory import pages
from featstore.stats import Stats, TierStats
from featstore.storage.shard import MemoryShard
from featstore_kernels.gather import SegmentTable, gather, scatter
from featstore_kernels.slots import Slots

_CLEAN = -1
_LARGEST_BUFFER = 8 << 20
_LARGEST_PIECE = 1 << 18


class Pager:
    """Threads may share it. One at a time goes to the disk, and hits do not wait for it.

    Half of the slots are enough for the one at the disk. The other half may be held ahead of use.
    """

    def __init__(
        self,
        folder: Path,
        num_rows: int,
        shapes: Shapes,
        budget: int,
        unwritten: Filler,
    ) -> None:
        self.num_rows, self.counters, self._budget = num_rows, Counters(), budget
        self._weight_bytes = 4 * math.prod(shapes[WEIGHT])
        buffer = min(max(budget // 128, STAGING_FLOOR // 4), _LARGEST_BUFFER)
        self._file: WorkingFile | None = WorkingFile(
            folder, num_rows, shapes, buffer, budget // 2, unwritten, self.counters.count_requests
        )
        per_slot = 4 * sum(map(math.prod, shapes.values())) + INDEX_BYTES_PER_SLOT + 8
        afforded = (budget - budget // 128 - self._file.memory_bytes) // per_slot
        floor = max(min(STAGING_FLOOR // per_slot, num_rows // 8), 2)
        size = min(max(afforded, floor), MOST_SLOTS)
        self._memory_bytes = self._file.memory_bytes + size * per_slot
        self.tables = {name: pages.zeros((size, *row), np.float32) for name, row in shapes.items()}
        for table in self.tables.values():
            torch.from_numpy(table).zero_()  # So that later "auto" budgets see it as taken.
        self._ring = Ring(num_rows, size)
        self._dirty = np.full(size, _CLEAN)
        """Each slot's row, if the file does not have it as it is."""
        self.room_ahead = size // 2
        self._held_ahead, self._holding = 0, threading.Lock()
        self._at_disk, self._pid = threading.Lock(), os.getpid()

    def visit(self, rows: Ids, use: Callable[[slice, Ids], None], writes: bool) -> None:
        """Calls `use` with consecutive pieces of `rows`, and their slots in `tables`.

        A visit that only reads counts as a use of the rows, and its misses are counted.
        """
        step = min(self.room_ahead, _LARGEST_PIECE)
        for start in range(0, len(rows), step):
            piece = slice(start, min(start + step, len(rows)))
            slots, missed = self._lease(rows[piece], used=not writes)
            try:
                if writes:
                    self._dirty[slots] = rows[piece]
                else:
                    self.counters.count_hits(DISK, len(missed), self._weight_bytes)
                use(piece, slots.astype(np.int64))
            finally:
                self._ring.add_leases(slots, -1)

    def hold(self, rows: Ids) -> Slots:
        """Caches distinct rows ahead of use, as far as there is room, until `release`."""
        with self._holding:
            rows = rows[: min(self.room_ahead - self._held_ahead, _LARGEST_PIECE)]
            self._held_ahead += len(rows)
        try:
            slots, missed = self._lease(rows, used=False)
        except BaseException:
            self.release(np.full(len(rows), -1, np.int32))
            raise
        self.counters.count_prefetched(len(missed))
        return slots

    def release(self, slots: Slots) -> None:
        self._ring.add_leases(slots, -1)
        with self._holding:
            self._held_ahead -= len(slots)

    def get(self, rows: Ids) -> Tables:
        """For scans, which should not displace the cached rows."""
        with self._disk() as file:
            values = {
                name: np.empty((len(rows), *table.shape[1:]), np.float32)
                for name, table in self.tables.items()
            }
            slots = self._peek(rows)
            cached, missed = np.flatnonzero(slots >= 0), np.flatnonzero(slots < 0)
            file.read(rows[missed], values, missed)
            for name, table in self.tables.items():
                values[name][cached] = table[slots[cached]]
            return values

    def set(self, rows: Ids, values: Tables) -> None:
        """Likewise. Whole rows need no read."""
        with self._disk() as file:
            slots = self._peek(rows)
            cached, missed = np.flatnonzero(slots >= 0), np.flatnonzero(slots < 0)
            self._dirty[slots[cached]] = rows[cached]
            for name, table in self.tables.items():
                table[slots[cached]] = values[name][cached]
            file.write(rows[missed], values, missed)

    def stats(self) -> Stats:
        """To add to those of the features on its shards, which count every row as a CPU hit."""
        counters, paid = self.counters, min(self._memory_bytes, self._budget)
        misses, missed_bytes = counters.hits[DISK], counters.bytes_served[DISK]
        return Stats(
            cpu=TierStats(-misses, -missed_bytes, paid, self._budget),
            disk=TierStats(misses, missed_bytes),
            prefetched_rows=counters.prefetched_rows,
            disk_requests=counters.disk_requests,
            disk_bytes_read=counters.disk_bytes_read,
            staging_floor_bytes=self._memory_bytes - paid,
        )

    def close(self) -> None:
        with self._at_disk if os.getpid() == self._pid else contextlib.nullcontext():
            file, self._file, self.tables = self._file, None, {}
            self._memory_bytes = self._budget = 0
            if file is not None:
                file.close()

    def _lease(self, rows: Ids, used: bool) -> tuple[Slots, Ids]:
        """A leased slot for each row, and the positions of those that had to be read."""
        self._check_process()
        ring = self._ring
        slots = ring.lease_rows(rows, used)
        if len(missed := np.flatnonzero(slots < 0)) == 0:
            return slots, missed
        ring.add_leases(slots, -1)  # Whoever is at the disk may need them.
        with self._disk() as file:
            slots = ring.lease_rows(rows, used=False)
            missed = np.flatnonzero(slots < 0)
            try:
                absent = sorted_distinct(rows[missed])
                with self._vacated(file, len(absent)) as vacant:
                    file.read(absent, self.tables, vacant.astype(np.int64))
                    ring.publish(absent, vacant, used)
                    slots[missed] = ring.lease_rows(rows[missed], used=False)
            except BaseException:
                ring.add_leases(slots, -1)
                raise
        return slots, missed

    @contextlib.contextmanager
    def _vacated(self, file: WorkingFile, count: int) -> Iterator[Slots]:
        """So many slots whose rows are safe in the file. If that fails, the rows stay cached."""
        ring, slots = self._ring, np.empty(0, np.int32)
        try:
            try:
                while len(slots) < count:  # Other threads' hits soon give up their leases.
                    slots = np.append(slots, ring.reserve(count - len(slots), urgent=True))
                dirty = slots[self._dirty[slots] != _CLEAN].astype(np.int64)
                file.write(self._dirty[dirty], self.tables, dirty)
                self._dirty[dirty] = _CLEAN
            except BaseException:
                dirty = np.flatnonzero(self._dirty != _CLEAN)
                ring.publish(self._dirty[dirty], dirty.astype(np.int32), used=False)
                raise
            yield slots
        finally:
            ring.add_leases(slots, -1)

    def _peek(self, rows: Ids) -> Slots:
        """For the thread at the disk, as no other moves a row."""
        slots = self._ring.lease_rows(rows, used=False)
        self._ring.add_leases(slots, -1)
        return slots

    @contextlib.contextmanager
    def _disk(self) -> Iterator[WorkingFile]:
        self._check_process()
        with self._at_disk:
            if self._file is None:
                raise ClosedError("the embedding is closed")
            yield self._file

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "a forked process cannot use an embedding on disk, as its parent moves the rows"
            )


class PagedShard(MemoryShard):
    """One of a pager's tables, for a feature to read and a GPU to cache."""

    def __init__(self, pager: Pager, name: str) -> None:
        slots = torch.from_numpy(pager.tables[name])
        super().__init__(name, (pager.num_rows, *slots.shape[1:]), slots.dtype, None)
        self._pager, self._slots = pager, SegmentTable([slots], self.row_bytes)

    def fetch(self, rows: Ids, out: Tensor, positions: Ids) -> None:
        def copy(piece: slice, slots: Ids) -> None:
            gather(self._slots, torch.from_numpy(slots), out, torch.from_numpy(positions[piece]))

        self._pager.visit(rows, copy, writes=False)

    def write(self, rows: Ids, values: Tensor) -> None:
        def copy(piece: slice, slots: Ids) -> None:
            scatter(self._slots, torch.from_numpy(slots), values[piece])

        self._pager.visit(rows, copy, writes=True)
