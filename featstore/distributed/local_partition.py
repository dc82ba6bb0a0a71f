"""The rows that one rank owns and serves to its reader group: its share of the table."""

from __future__ import annotations

import threading
from collections import deque

import numpy as np
import torch
from torch import Tensor

from featstore.cache.budget import Budget
from featstore.cache.row_cache import RowCache
from featstore.cache.slots import HotSet, SharedRows, bitmap_bytes
from featstore.dtypes import Bytes, Ids
from featstore.runtime.devices import CPU, HOST
from featstore.runtime.shared_memory import SharedMemory
from featstore.stats import Stats, TierStats
from featstore.storage.source import LOADING_STAGING, Fetcher, RowSource, load_rows

LOCAL_PART = 1 / 4
"""The part of a tight budget that is left for a rank's cache of other ranks' rows."""
# An announced id takes 8 bytes, so the ids fit in the 64th of a budget that `capacity_of` spares.
_BUDGET_PER_ANNOUNCED_ROW = 512
_WORD = 8


class LocalPartition:
    """The rows `span` of `cache`. Its methods number them from zero, and wait for no other rank.

    Args:
        memory: A copy of all those rows, which the other ranks of the host can map.
    """

    hot_memory: SharedMemory | None = None
    """Room for a `HotRowsBuffer`, if the rows are not held whole."""

    def __init__(self, cache: RowCache, span: range, memory: SharedMemory | None) -> None:
        self.cache, self.span, self.memory = cache, span, memory
        self.row_bytes = cache.source.row_bytes
        self.reserved = self._held_bytes = memory.handle.size if memory else 0
        """The bytes of its rank's `cpu_cache` that it takes."""
        self._whole: RowCache | None = None
        if memory is not None:
            rows = memory.bytes.reshape(len(span), self.row_bytes)
            self._whole = RowCache(RowSource(rows, writable=True), Budget(0, 0))

    @classmethod
    def load_whole(cls, cache: RowCache, span: range) -> LocalPartition:
        cache.resize(0, 0)
        memory = SharedMemory(len(span) * cache.source.row_bytes)
        rows = torch.from_numpy(memory.bytes.reshape(len(span), cache.source.row_bytes))
        load_rows(cache.source, {span.start: rows}, cache.counters)
        return cls(cache, span, memory)

    def read(self, rows: Ids) -> Tensor:
        if self._whole is None:
            return self.cache.read(rows + self.span.start, CPU, as_bytes=True)
        self.cache.follow_source()
        return self._whole.read(rows, CPU)

    def write(self, rows: Ids, values: Tensor) -> None:
        source = self.cache.source
        typed = values.view(source.dtype).view(len(rows), *source.row_shape)
        self.cache.write(rows + self.span.start, typed)
        if self._whole is not None:
            self._whole.write(rows, values)

    def stats(self) -> Stats:
        """The requests of the whole reader group for these rows."""
        held = Stats(cpu=TierStats(memory_bytes=self._held_bytes, budget_bytes=self._held_bytes))
        return self.cache.stats() + held + (self._whole.stats() if self._whole else Stats())

    def close(self) -> None:
        self._whole = self.memory = self.hot_memory = None
        self._held_bytes = 0
        self.cache.close()


class CachedPartition(LocalPartition):
    """A share that does not fit `room`, its rank's budget, and so is read through the cache."""

    def __init__(self, cache: RowCache, span: range, room: int) -> None:
        super().__init__(cache, span, None)
        self.reserved = int(room * (1 - LOCAL_PART))
        self.announced = AnnouncedRows(self.reserved // _BUDGET_PER_ANNOUNCED_ROW)
        self._borrowed = 0
        self._changing = threading.Lock()  # Keeps a write from missing a hot row that is loading.
        # There are two bitmaps: one of this rank's hot rows, and one of the whole pool's.
        self._index_bytes = 2 * bitmap_bytes(cache.source.num_rows)
        size = (self.reserved - self._index_bytes) // _WORD * _WORD
        if size >= self.row_bytes + 2 * _WORD:
            self.hot_memory = SharedMemory(size)
        self._fit_cache()

    def write(self, rows: Ids, values: Tensor) -> None:
        with self._changing:
            super().write(rows, values)
            if shared := self.cache.shared:
                slots, _ = shared.hot_set.find(rows + self.span.start)
                shared.segments[0].numpy()[slots[slots >= 0]] = values.numpy()[slots >= 0]

    def share_hot_rows(self, rows: Ids) -> None:
        """Loads `rows` into `hot_memory`. Only the first call counts, as others may be reading."""
        with self._changing:
            if self.cache.shared or self.hot_memory is None:
                return
            cache, buffer = self.cache, HotRowsBuffer(self.hot_memory.bytes, self.row_bytes)
            ids = np.sort(rows) + self.span.start
            self._held_bytes = buffer.size_of(len(ids)) + self._index_bytes
            self._fit_cache()
            fetcher = Fetcher(cache.source, HOST, LOADING_STAGING, cache.counters)
            fetcher.to_host(ids, buffer.values, np.arange(len(ids)))
            buffer.ids = ids
            cache.use_shared_rows(shared_rows(cache.source.num_rows, [buffer]))

    def borrow(self, size: int) -> None:
        """From now on its cache also has so many bytes of the rank's local cache."""
        with self._changing:
            if size != self._borrowed:
                self._borrowed = size
                self._fit_cache()

    def _fit_cache(self) -> None:
        self.cache.resize(self.reserved + self._borrowed - self._held_bytes, 0)
        self.cache.open(HOST)  # Claims the bytes now, so that later "auto" budgets allow for them.


class HotRowsBuffer:
    """A view of shared memory that has the values of an owner's hot rows, their ids and a count.

    The owner fills it once, and from then on changes only the values.
    """

    def __init__(self, memory: Bytes, row_bytes: int) -> None:
        words, self._row_bytes = memory.view(np.int64), row_bytes
        self.capacity = count = (len(memory) - _WORD) // (row_bytes + _WORD)
        self.values = torch.from_numpy(memory[: count * row_bytes].reshape(count, row_bytes))
        self._ids, self._count = words[-1 - count : -1], words[-1:]

    def size_of(self, count: int) -> int:
        """What so many rows take of it. The rest is never written, and takes no memory."""
        return count * (self._row_bytes + _WORD) + _WORD

    @property
    def ids(self) -> Ids:
        """Sorted, and numbered within the whole table."""
        return self._ids[: self._count[0]]

    @ids.setter
    def ids(self, ids: Ids) -> None:
        self._ids[: len(ids)], self._count[0] = ids, len(ids)


def shared_rows(num_rows: int, buffers: list[HotRowsBuffer]) -> SharedRows:
    """The rows in the filled buffers of consecutive owners, for a cache to read in place."""
    index = HotSet(num_rows, np.concatenate([buffer.ids for buffer in buffers]), is_filled=True)
    return SharedRows(index, [buffer.values[: len(buffer.ids)] for buffer in buffers])


class AnnouncedRows:
    """Lists of rows that readers will soon ask for, until the owner's prefetcher takes them.

    Only the newest `most_rows` are kept, as the owner may have no loader running.
    """

    def __init__(self, most_rows: int) -> None:
        self._room = most_rows
        self._lists: deque[Ids] = deque()
        self._lock = threading.Lock()

    def put(self, rows: Ids) -> None:
        if not len(rows):  # Empty lists would take no room, so nothing would bound their number.
            return
        with self._lock:
            self._lists.append(rows)
            self._room -= len(rows)
            while self._room < 0:
                self._pop()

    def take(self, most_lists: int) -> list[Ids]:
        with self._lock:
            return [self._pop() for _ in range(min(most_lists, len(self._lists)))]

    def _pop(self) -> Ids:
        rows = self._lists.popleft()
        self._room += len(rows)
        return rows
