"""A rank's part in a pool's lookahead: it sweeps its own share, for the batches of all."""

from __future__ import annotations

import numpy as np

from featstore.cache.tiers import Tiers
from featstore.cache.track import Rows, Track
from featstore.distributed.cached_share import CachedShare
from featstore.distributed.shards import OwnedShard
from featstore.dtypes import Ids
from featstore.ids import sorted_distinct
from featstore_kernels.slots import Slots

_LISTS_PER_READER = 2
"""That one group takes from the inbox: enough to catch up, too few to flood the ring."""


class GroupTrack(Track):
    """The others' rows join whichever group of this rank's batches is formed as they arrive.

    Ranks that train in step thus find them cached. Nobody waits for another rank's lookahead: one
    that is early, late or alone only has its rows read when it asks for them.

    Args:
        local: the track of this rank's own caches, which is left only its GPU's rows to load.
        tiers: those of its share.
    """

    def __init__(
        self, local: Track, share: CachedShare, tiers: Tiers, shards: list[OwnedShard]
    ) -> None:
        super().__init__(local.key, share.home._table, tiers)
        self.span, self._inbox = share.span, share.foretold
        self._local, self._shards = local, shards
        self._lingering: list[Slots] = []
        local.reads_ahead = False

    @property
    def ring(self) -> float:
        """In this rank's cold rows, which alone set its pace, or the ranks' windows would swing."""
        even_share = sum(shard.num_rows for shard in self._shards) / len(self._shards)
        return super().ring * even_share / len(self.span)

    def cold(self, ids: Ids) -> Rows:
        return self._local.not_hot(ids if self.reads_ahead else ids[:0])

    def to_sweep(self, cold: Rows) -> Rows:
        if not self.reads_ahead:
            return cold
        with self._local.table.lock:
            self._local.table.check_open()
            for shard in self._shards:
                shard.foretell(cold)
        foretold = self._inbox.take(_LISTS_PER_READER * len(self._shards))
        rows = np.concatenate([cold[:0], *foretold], dtype=cold.dtype)
        return sorted_distinct(rows + self.span.start)

    def release(self, leases: list[Slots]) -> None:
        """One group late, for the ranks that are a little behind."""
        self.pause()
        self._lingering += leases
        leases.clear()

    def pause(self) -> None:
        super().release(self._lingering)
