"""A write-back cache of whole rows, with their optimizer state, in front of a working file."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable
from functools import partial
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
from featstore.runtime import pages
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
        self._held: dict[int, Slots] = {}
        self._is_unsettled = False
        """Whether an error or Ctrl-C has cut short a change of rows."""
        self._at_disk, self._pid = threading.Lock(), os.getpid()
        self._at_slots = threading.RLock()  # The collector may end a prefetch during a visit.

    def visit(self, rows: Ids, use: Callable[[slice, Ids], None], writes: bool) -> None:
        """Calls `use` with consecutive pieces of `rows`, and their slots in `tables`.

        A visit that only reads counts as a use of the rows, and its misses are counted.
        """

        def use_slots(piece: slice, slots: Slots) -> None:
            if writes:
                self._dirty[slots] = rows[piece]
            use(piece, slots.astype(np.int64))

        step = min(self.room_ahead, _LARGEST_PIECE)
        for start in range(0, len(rows), step):
            piece = slice(start, min(start + step, len(rows)))
            misses = self._once_cached(rows[piece], partial(use_slots, piece), used=not writes)
            if not writes:
                self.counters.count_hits(DISK, misses, self._weight_bytes)

    def hold(self, rows: Ids) -> Slots:
        """Caches distinct rows ahead of use, as far as there is room, until `release`."""

        def lease(slots: Slots) -> None:
            self._ring.add_leases(slots, 1)
            held[:] = slots

        self._check_process()
        with self._at_slots:
            rows = rows[: min(self.room_ahead - sum(map(len, self._held.values())), _LARGEST_PIECE)]
            held = np.full(len(rows), -1, np.int32)
            self._held[id(held)] = held
        try:
            self.counters.count_prefetched(self._once_cached(rows, lease, used=False))
        except BaseException:
            self.release(held)
            raise
        return held

    def release(self, held: Slots) -> None:
        with self._at_slots:
            self._ring.add_leases(held, -1)
            self._held.pop(id(held), None)

    def get(self, rows: Ids) -> Tables:
        """For scans, which should not displace the cached rows."""
        self._check_process()
        with self._at_disk:
            file, slots = self._settled_file(), self._ring.find(rows, used=False)
            values = {
                name: np.empty((len(rows), *table.shape[1:]), np.float32)
                for name, table in self.tables.items()
            }
            cached, missed = np.flatnonzero(slots >= 0), np.flatnonzero(slots < 0)
            file.read(rows[missed], values, missed)
            for name, table in self.tables.items():
                values[name][cached] = table[slots[cached]]
            return values

    def set(self, rows: Ids, values: Tables) -> None:
        """Likewise. Whole rows need no read."""
        self._check_process()
        with self._at_disk:
            file, slots = self._settled_file(), self._ring.find(rows, used=False)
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

    def _once_cached(self, rows: Ids, use: Callable[[Slots], None], used: bool) -> int:
        """Calls `use` with the rows' slots, and returns how many of the rows were missing."""
        self._check_process()
        with self._at_slots:
            if (slots := self._ring.find(rows, used)).min(initial=0) >= 0:
                use(slots)
                return 0
        with self._at_disk:  # No other thread moves a row.
            file, slots = self._settled_file(), self._ring.find(rows, used=False)
            missed = np.flatnonzero(slots < 0)
            self._bring(file, sorted_distinct(rows[missed]), slots, used)
            slots[missed] = self._ring.find(rows[missed], used=False)
            with self._at_slots:
                use(slots)
        return len(missed)

    def _bring(self, file: WorkingFile, rows: Ids, spared: Slots, used: bool) -> None:
        """Reads `rows` into slots other than `spared`, once those slots' rows are in the file."""
        ring, vacant = self._ring, np.empty(0, np.int32)
        self._is_unsettled = True
        ring.add_leases(spared, 1)
        with self._at_slots:
            while len(vacant) < len(rows):
                vacant = np.append(vacant, ring.reserve(len(rows) - len(vacant), urgent=True))
        dirty = vacant[self._dirty[vacant] != _CLEAN].astype(np.int64)
        file.write(self._dirty[dirty], self.tables, dirty)
        self._dirty[dirty] = _CLEAN
        file.read(rows, self.tables, vacant.astype(np.int64))
        ring.publish(rows, vacant, used)
        ring.add_leases(np.append(spared, vacant), -1)
        self._is_unsettled = False

    def _settled_file(self) -> WorkingFile:
        """First undoes a `_bring` that was cut short, wherever that was."""
        if self._file is None:
            raise ClosedError("the embedding is closed")
        if self._is_unsettled:
            with self._at_slots:
                dirty = np.flatnonzero(self._dirty != _CLEAN)
                self._ring.publish(self._dirty[dirty], dirty.astype(np.int32), used=False)
                self._ring.end_all_leases()
                for held in self._held.values():
                    self._ring.add_leases(held, 1)
            self._is_unsettled = False
        return self._file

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
