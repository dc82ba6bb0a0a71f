"""An embedding that does not fit in memory, as a row source with a write-back cache of its own."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from featstore.cache.row_cache import ClosedError
from featstore.cache.slots import INDEX_BYTES_PER_SLOT, MOST_SLOTS, ClockCache
from featstore.dtypes import Ids
from featstore.embedding.initial_values import Filler, Shapes, Tables
from featstore.embedding.working_file import WorkingFile
from featstore.ids import sorted_distinct
from featstore.runtime import pages
from featstore.stats import Counters, Stats, TierStats
from featstore.storage.shard import Shard
from featstore.storage.source import STAGING_FLOOR
from featstore_kernels.gather import SegmentTable, gather, scatter
from featstore_kernels.slots.numba_kernel import Slots

_CLEAN = -1
_LARGEST_BUFFER = 8 << 20
_LARGEST_PIECE = 1 << 18


class WriteBackCache:
    """Whole rows, with their optimizer state, in front of a working file. Threads may share it.

    One thread at a time goes to the disk, and hits do not wait for it. That thread needs half of
    the slots at most. The other half may be held ahead of use.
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
        self._clock = ClockCache(num_rows, size, self.counters)
        self._dirty = np.full(size, _CLEAN)
        """Each slot's row if that has changed since it was read, and otherwise `_CLEAN`."""
        self.room_ahead = size // 2
        self._held: dict[int, Slots] = {}
        self._is_unsettled = False
        """Whether an error or Ctrl-C has cut short a change of rows."""
        self._disk_lock, self._pid = threading.Lock(), os.getpid()
        self._slots_lock = (
            threading.RLock()
        )  # The garbage collector may end a `hold` inside `visit`.

    def visit(self, rows: Ids, use: Callable[[slice, Ids], None], writes: bool) -> int:
        """Calls `use` with consecutive pieces of `rows`, and their slots in `tables`.

        Returns how many rows were not cached. Only a visit that reads counts as a use of its rows.
        """

        def use_slots(piece: slice, slots: Slots) -> None:
            if writes:
                self._dirty[slots] = rows[piece]
            use(piece, slots.astype(np.int64))

        step, misses = min(self.room_ahead, _LARGEST_PIECE), 0
        for start in range(0, len(rows), step):
            piece = slice(start, min(start + step, len(rows)))
            misses += self._with_slots(rows[piece], partial(use_slots, piece), used=not writes)
        return misses

    @contextlib.contextmanager
    def hold(self, rows: Ids) -> Iterator[None]:
        """Keeps distinct rows cached for the `with` block, as far as there is room."""

        def lease(slots: Slots) -> None:
            self._clock.add_leases(slots, 1)
            held[:] = slots

        self._check_process()
        with self._slots_lock:
            rows = rows[: min(self.room_ahead - sum(map(len, self._held.values())), _LARGEST_PIECE)]
            held = np.full(len(rows), -1, np.int32)
            self._held[id(held)] = held
        try:
            self.counters.count_prefetched(self._with_slots(rows, lease, used=False))
            yield
        finally:
            with self._slots_lock:
                self._clock.add_leases(held, -1)
                del self._held[id(held)]

    def get(self, rows: Ids) -> Tables:
        """Reads rows without caching them, so that a scan displaces none."""
        self._check_process()
        with self._disk_lock:
            file, slots = self._settled_file(), self._clock.find(rows, used=False)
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
        """Writes whole rows without caching them."""
        self._check_process()
        with self._disk_lock:
            file, slots = self._settled_file(), self._clock.find(rows, used=False)
            cached, missed = np.flatnonzero(slots >= 0), np.flatnonzero(slots < 0)
            self._dirty[slots[cached]] = rows[cached]
            for name, table in self.tables.items():
                table[slots[cached]] = values[name][cached]
            file.write(rows[missed], values, missed)

    def stats(self) -> Stats:
        """Its memory and disk traffic. Hits are counted by the row cache that reads its shards."""
        paid = min(self._memory_bytes, self._budget)
        memory = TierStats(memory_bytes=paid, budget_bytes=self._budget)
        floor = self._memory_bytes - paid
        return self.counters.stats() + Stats(cpu=memory, staging_floor_bytes=floor)

    def close(self) -> None:
        with self._disk_lock if os.getpid() == self._pid else contextlib.nullcontext():
            file, self._file, self.tables = self._file, None, {}
            self._memory_bytes = self._budget = 0
            if file is not None:
                file.close()

    def _with_slots(self, rows: Ids, use: Callable[[Slots], None], used: bool) -> int:
        """Calls `use` with the rows' slots, and returns how many of the rows were missing."""
        self._check_process()
        with self._slots_lock:
            if (slots := self._clock.find(rows, used)).min(initial=0) >= 0:
                use(slots)
                return 0
        with self._disk_lock:  # No other thread moves a row.
            file, slots = self._settled_file(), self._clock.find(rows, used=False)
            missed = np.flatnonzero(slots < 0)
            self._load(file, sorted_distinct(rows[missed]), slots, used)
            slots[missed] = self._clock.find(rows[missed], used=False)
            with self._slots_lock:
                use(slots)
        return len(missed)

    def _load(self, file: WorkingFile, rows: Ids, spared: Slots, used: bool) -> None:
        """Reads `rows` into slots other than `spared`, once those slots' rows are in the file."""
        clock, vacant = self._clock, np.empty(0, np.int32)
        self._is_unsettled = True
        clock.add_leases(spared, 1)
        with self._slots_lock:
            while len(vacant) < len(rows):
                vacant = np.append(vacant, clock.reserve(len(rows) - len(vacant), urgent=True))
        dirty = vacant[self._dirty[vacant] != _CLEAN].astype(np.int64)
        file.write(self._dirty[dirty], self.tables, dirty)
        self._dirty[dirty] = _CLEAN
        file.read(rows, self.tables, vacant.astype(np.int64))
        clock.publish(rows, vacant, used)
        clock.add_leases(np.append(spared, vacant), -1)
        self._is_unsettled = False

    def _settled_file(self) -> WorkingFile:
        """Returns the file, after repairing the slots if an error interrupted `_load`."""
        if self._file is None:
            raise ClosedError("the embedding is closed")
        if self._is_unsettled:
            with self._slots_lock:
                dirty = np.flatnonzero(self._dirty != _CLEAN)
                self._clock.publish(self._dirty[dirty], dirty.astype(np.int32), used=False)
                self._clock.end_all_leases()
                for held in self._held.values():
                    self._clock.add_leases(held, 1)
            self._is_unsettled = False
        return self._file

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "a forked process cannot use an embedding on disk, as its parent moves the rows"
            )


class WorkingShard(Shard):
    """The weights or the optimizer state in a `WriteBackCache`, for a row cache to read."""

    def __init__(self, cache: WriteBackCache, name: str) -> None:
        slots = torch.from_numpy(cache.tables[name])
        super().__init__(name, (cache.num_rows, *slots.shape[1:]), slots.dtype, None)
        self._cache, self._slots = cache, SegmentTable([slots], self.row_bytes)
        self.room_ahead = cache.room_ahead

    def hold(self, rows: Ids) -> contextlib.AbstractContextManager[object]:
        return self._cache.hold(rows)

    def fetch(self, rows: Ids, out: Tensor, positions: Ids) -> int:
        def copy(piece: slice, slots: Ids) -> None:
            gather(self._slots, torch.from_numpy(slots), out, torch.from_numpy(positions[piece]))

        return self._cache.visit(rows, copy, writes=False)

    def write(self, rows: Ids, values: Tensor) -> None:
        def copy(piece: slice, slots: Ids) -> None:
            scatter(self._slots, torch.from_numpy(slots), values[piece])

        self._cache.visit(rows, copy, writes=True)
