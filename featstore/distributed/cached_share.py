"""A share that does not fit its rank's budget."""

from __future__ import annotations

import threading

import numpy as np
from torch import Tensor

from featstore.cache.counters import CPU
from featstore.cache.fetcher import LOADING_STAGING, Fetcher
from featstore.cache.hot_set import bitmap_bytes
from featstore.distributed.hot_rows import HotRows
from featstore.distributed.inbox import Inbox
from featstore.distributed.share import Share, holding
from featstore.dtypes import Ids
from featstore.feature import Feature
from featstore.runtime.device import HOST
from featstore.runtime.shared_memory import SharedMemory
from featstore.stats import Stats

LOCAL_PART = 1 / 4
"""The most of a tight budget, and of the rows that must be asked for, that is cached locally."""
_BUDGET_PER_FORETOLD_ROW = 512  # Their ids then fit in what a cache sets aside for planning.


class CachedShare(Share):
    """Its memory is a cache over `home`, until `hold` gives some or all of it to hot rows."""

    def __init__(self, home: Feature, span: range, room: int) -> None:
        super().__init__(home, span, None)
        self.reserved = int(room * (1 - LOCAL_PART))
        self.foretold = Inbox(self.reserved // _BUDGET_PER_FORETOLD_ROW)
        self._hot: HotRows | None = None
        self._hot_bytes = self._borrowed = 0
        self._changing = threading.Lock()  # Or a row could be loaded before a write, and kept.
        self._index_bytes = bitmap_bytes(len(home))
        if size := HotRows.size_within(self.reserved - self._index_bytes, self.row_bytes):
            self.hot_memory = SharedMemory(size)
        self._fit_cache()

    def read(self, rows: Ids) -> Tensor:
        if (hot := self._hot) is None:
            return super().read(rows)
        is_hot, ranks = hot.find(rows + self.span.start)
        if not len(ranks):
            return super().read(rows)
        out = hot.values.new_empty(len(rows), self.row_bytes)
        out.numpy()[is_hot] = hot.values.numpy()[ranks]
        out.numpy()[~is_hot] = super().read(rows[~is_hot]).numpy()
        self.home._table.counters.count_hits(CPU, len(ranks), self.row_bytes)
        return out

    def write(self, rows: Ids, values: Tensor) -> None:
        with self._changing:
            super().write(rows, values)
            if (hot := self._hot) is not None:
                is_hot, ranks = hot.find(rows + self.span.start)
                hot.values.numpy()[ranks] = values.numpy()[is_hot]

    def hold(self, rows: Ids) -> None:
        """Makes these the hot rows, unless it has some: it cannot tell who is still using those."""
        with self._changing:
            if self._hot is not None or self.hot_memory is None:
                return
            hot, table = HotRows(self.hot_memory.bytes, self.row_bytes), self.home._table
            ids = np.sort(rows) + self.span.start
            self._hot_bytes = hot.size_of(len(ids)) + self._index_bytes
            self._fit_cache()
            fetcher = Fetcher(table.source, HOST, LOADING_STAGING, table.counters)
            fetcher.to_host(ids, hot.values, np.arange(len(ids)))
            hot.ids = ids
            self._hot = hot

    def borrow(self, size: int) -> None:
        """From now on its cache has so many bytes of the local one's."""
        with self._changing:
            if size != self._borrowed:
                self._borrowed = size
                self._fit_cache()

    def stats(self) -> Stats:
        return super().stats() + holding(self._hot_bytes)

    def close(self) -> None:
        self._hot = self.hot_memory = None
        self._hot_bytes = 0
        super().close()

    def _fit_cache(self) -> None:
        self.home.resize(self.reserved + self._borrowed - self._hot_bytes, 0)
        self.home.read([])  # Claims the budget now, so that later "auto" budgets allow for it.
