"""One table's part in a sweep."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from featstore.cache.tiers import Tiers
from featstore.dtypes import Ids
from featstore.ids import index_dtype, sorted_distinct
from featstore_kernels.slots import Slots

if TYPE_CHECKING:
    from featstore.cache.table import Table

Rows = NDArray[np.integer[Any]]


class Outdated(Exception):
    """A table's caches have been rebuilt since the sweep began, or another sweep has joined it."""


class Track:
    def __init__(self, key: Any, table: Table, tiers: Tiers) -> None:
        assert tiers.slots is not None
        self.key = key
        # Not the tiers themselves: a paused sweep must not keep replaced caches alive.
        self.table, self.slots, self._cacheable = table, tiers.slots, tiers.residence.cacheable
        self.num_rows = tiers.source.num_rows
        self.span = range(self.num_rows)
        """The rows that it sweeps."""
        self.reads_ahead = tiers.fetcher is not None

    @property
    def ring(self) -> float:
        return self.slots.ring.size / max(len(self.slots.sweeps), 1)

    def cold(self, ids: Ids) -> Rows:
        """The ids that a batch would have to wait for."""
        return self.not_hot(ids if self.reads_ahead else ids[:0])

    def not_hot(self, ids: Ids) -> Rows:
        return self.slots.cold(self._cacheable.select(ids)).astype(index_dtype(self.num_rows))

    def to_sweep(self, cold: Rows) -> Rows:
        """Given the sorted, distinct rows of a group of batches, those to read for it."""
        return cold

    def hold(self, requests: Sequence[Rows], hot_rows: Ids) -> list[Slots]:
        """Brings all the rows into the cache in one pass, and leases each request's slots."""
        requested = np.concatenate([np.empty(0, index_dtype(self.num_rows)), *requests])
        rows = sorted_distinct(np.concatenate([requested, hot_rows.astype(requested.dtype)]))
        with self.table.lock:
            tiers = self.table.tiers
            if tiers is None or tiers.slots is not self.slots:
                raise Outdated
            held = tiers.hold(rows.astype(np.int64))
        slots, _ = self.slots.ring.lease(requested.astype(np.int64), used=False)
        self.slots.release(held)
        stops = itertools.accumulate(map(len, requests), initial=0)
        parts = (slots[start:stop] for start, stop in itertools.pairwise(stops))
        return [part[part >= 0] for part in parts]

    def release(self, leases: list[Slots]) -> None:
        if leases:
            self.slots.ring.add_leases(np.concatenate(leases), -1)
            leases.clear()

    def pause(self) -> None:
        """Lets go of any slots that `release` has not."""
