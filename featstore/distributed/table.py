"""A rank's caches in front of its reader group."""

from __future__ import annotations

from typing import Any

import numpy as np

from featstore.cache.capacity import STAGING_FLOOR, Share, capacity_of
from featstore.cache.placement import Profile, place
from featstore.cache.shared_rows import SharedRows
from featstore.cache.table import Table
from featstore.cache.track import Rows, Track
from featstore.distributed.cached_share import LOCAL_PART, CachedShare
from featstore.distributed.exchange import Exchange
from featstore.distributed.shards import OwnedShard
from featstore.distributed.track import GroupTrack
from featstore.runtime.device import CPU
from featstore.storage.source import RowSource

_LENT_PART = 7 / 8
"""Of the local cache, which in a pool has neither hot rows to keep nor rows to read ahead."""


class GroupTable(Table):
    """If the shares that are not held whole are all on this host, training makes them one pool.

    Each owner then keeps its hot rows where all can map them, and reads its other rows ahead for
    all. So the group has the hits and the disk traffic of one cache with all its memory.
    """

    def __init__(self, source: RowSource, exchange: Exchange) -> None:
        super().__init__(source)
        self._exchange, self.reserved = exchange, exchange.share.reserved

    def local_part(self, room: int | None) -> int:
        """What the local cache may take of `room`, this rank's `cpu_cache`; None is "auto"."""
        useful = int(LOCAL_PART * sum(shard.size for shard in self._asked))
        return useful if room is None else min(max(room - self.reserved, 0), useful)

    def grant(self, share: Share) -> None:
        lent = int(_LENT_PART * share.cpu) if self.shared else 0
        super().grant(share._replace(cpu=share.cpu - lent))
        if isinstance(own := self._exchange.share, CachedShare):
            own.borrow(lent)

    def learn(self, profile: Profile) -> None:
        if profile.is_training and self.residence and not self.shared and self._can_pool:
            self.share_rows(self._have_held(profile.ranking[: self._count_hot(profile)]))
            self.grant(self.share)
        super().learn(profile)

    def tracks(self, key: Any) -> list[Track]:
        local, own = super().tracks(key), self._exchange.share
        if not (self.shared and local and local[0].reads_ahead and isinstance(own, CachedShare)):
            return local
        (home := own.home.account(CPU)).open()
        if (tiers := home.table.tiers) is None or tiers.slots is None:
            return local  # Its source is in memory, or it has just been resized.
        return [*local, GroupTrack(local[0], own, tiers, self._asked)]

    @property
    def _asked(self) -> list[OwnedShard]:
        return [s for s in self.source.shards if isinstance(s, OwnedShard) and s.segment is None]

    @property
    def _can_pool(self) -> bool:
        is_cached = isinstance(self._exchange.share, CachedShare)
        return is_cached and all(shard.hot for shard in self._asked)

    def _count_hot(self, profile: Profile) -> int:
        """As many as one cache would keep, if it had the memory of the whole pool."""
        assert self.residence is not None
        need, home = self.residence.need, self._exchange.share.home._table
        if reader := home.source.open_reader(STAGING_FLOOR, home.counters.count_requests):
            self.disk_cost = reader.cost
        lent = int(_LENT_PART * self.share.cpu)
        pooled = sum(s.hot.size_of(s.hot.capacity) + lent for s in self._asked if s.hot)
        capacity = capacity_of(self.source, Share(min(pooled, need.cpu - 1), 0), need)
        return place(profile, capacity, self.source.row_bytes, self.disk_cost).hot_rows

    def _have_held(self, ranking: Rows) -> SharedRows:
        layout = self._exchange.layout
        # Each rank starts with its own share, so that all are loaded at once.
        for shard in sorted(self._asked, key=lambda s: (s.owner - layout.rank) % layout.group_size):
            shard.hold(ranking)
        held = [shard.hot for shard in self._asked if shard.hot]
        ids = np.concatenate([hot.ids for hot in held])
        return SharedRows(self.source.num_rows, ids, [hot.values[: len(hot.ids)] for hot in held])
