"""A rank's cache in front of its reader group: what `Feature(..., group=...)` reads from."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from featstore.cache.budget import Amount, Budget, Demand, parse_amount
from featstore.cache.placement import Profile, place
from featstore.cache.row_cache import RowCache
from featstore.cache.sweep import Rows, SlotTarget, SweepTarget
from featstore.cache.tiers import CacheBytes, capacity_of
from featstore.distributed.communicator import Communicator, connecting
from featstore.distributed.group_source import GroupSource, MemberShard, RequestKind
from featstore.distributed.local_partition import (
    LOCAL_PART,
    CachedPartition,
    LocalPartition,
    shared_rows,
)
from featstore.distributed.partition import Partition, agree_on_partition
from featstore.dtypes import Ids
from featstore.ids import sorted_distinct
from featstore.runtime.devices import HOST
from featstore.runtime.limits import format_bytes
from featstore.runtime.registry import Registry
from featstore.stats import Stats, without_hits
from featstore.storage.packed import Zones
from featstore.storage.source import RowSource
from featstore.storage.watches import SIGNATURES

# In a pool a `GroupCache` needs few slots, so it lends this part of its bytes to its share's cache.
_LENT_PART = 7 / 8
# For each reader, a group of batches takes this many lists of announced rows. With one, an owner
# that is behind would never catch up; with many, the lists would overflow its cache.
_LISTS_PER_READER = 2
_caches: Registry[GroupCache] = Registry()


class GroupCache(RowCache):
    """A row cache whose source is the reader group. Creating one is a collective call.

    A rank has two caches. Its share's cache answers the group, and never waits for another rank.
    This one waits for the owners. If the two had one lock, two ranks could deadlock.

    If the shares that are not held whole are all on this host, training makes them one pool. Each
    owner then keeps its hot rows where all can map them, and reads its other rows ahead for all. So
    the group has the hits and the disk traffic of one cache with all its memory.

    Args:
        open_table: Opens the whole table on this rank. If it fails anywhere, every rank raises.
    """

    def __init__(
        self,
        open_table: Callable[[], RowCache],
        writable: bool,
        group: dist.ProcessGroup,
        partition: Partition,
        read_group_size: int | None,
    ) -> None:
        def describe() -> dict[str, Any]:
            self._table_cache = open_table()
            source = self._table_cache.source
            shape = source.num_rows, *source.row_type.shape
            return {
                "the shape": shape,
                "the dtype": source.dtype,
                "scales": source.row_type.is_scaled,
                "writable": writable,
            }

        def take_share() -> None:
            span = range(0) if is_alone else groups.rows
            size = len(span) * table.source.row_bytes
            budget.reserve(self, HOST, min(size, room))  # Other caches make room first.
            fits = size <= room
            self.share = (
                LocalPartition.load_whole(table, span)
                if fits
                else CachedPartition(table, span, room)
            )

        with connecting(group) as communicator:
            communicator.agree("Feature", describe)
            table = self._table_cache
            budget = Budget(*table.budget.amounts)
            room, count = budget.most(HOST), table.source.num_rows
            groups = agree_on_partition(communicator, count, partition, read_group_size, room)
            # Such a rank needs nothing from the others, and reads the table as if it had no group.
            is_alone = groups.group_size == 1 and not writable
            if not is_alone:
                _agree_on_writes(communicator, table.source, writable)
            communicator.together("Feature", take_share)
        self.group_source = GroupSource(communicator, groups, self.share, writable)
        source = RowSource(table.source.parts, writable) if is_alone else self.group_source
        super().__init__(source, budget, table.name)
        self._writable, self._has_written = writable, False
        self._reserve_share()
        _caches.add(self)

    def write(self, ids: Any, value: Any) -> None:
        if not self._writable:  # Even a tensor in memory: no other rank would see the write.
            raise PermissionError(f"cannot update {self.name}: it was opened without writable=True")
        self._has_written = True
        super().write(ids, value)

    def append(self, value: Any) -> int:
        raise ValueError(
            f"{self.name} is shared among ranks, whose shares cannot grow; close it, append in one "
            "process, and build it again"
        )

    def replace(self, value: Tensor) -> None:
        raise ValueError(f"{self.name} is shared among ranks, so update() needs ids")

    @property
    def writes_to_a_file(self) -> bool:
        return self._table_cache.writes_to_a_file

    @property
    def table_cache(self) -> RowCache:
        return self._table_cache if self.source is self.group_source else self

    @property
    def table_slots(self) -> int:
        return self.capacity.slots + self.share.cache.capacity.slots * len(self._unmapped_shards)

    def packed_zones(self) -> Zones | None:
        return (
            super().packed_zones() if self.table_cache is self else self.table_cache.packed_zones()
        )

    def sync(self) -> None:
        """Collective. Empties this cache if any other rank has written since the last call."""
        self.check_open()
        has_written, self._has_written = self._has_written, False
        if sum(self.group_source.communicator.gather("sync", has_written)) > has_written:
            with self.lock.turn:
                self.lock.await_readers()
                self.tiers, self.version = None, self.version + 1

    def stats(self) -> Stats:
        return super().stats() + self.group_source.stats() + without_hits(self.share.stats())

    def close(self) -> None:
        super().close()
        self.group_source.close()
        self.budget.reserve(self, HOST, 0)
        self.group_source.leave()

    def join(self, budget: Budget) -> None:
        others = (c for c in _caches.alive() if c.budget is budget and c is not self)
        taken = sum(other.share.reserved for other in others if not other.is_closed)
        self._check_room(None if budget.cpu is None else max(budget.cpu - taken, 0))
        super().join(budget)
        self._reserve_share()

    def resize(self, cpu: Amount | None, gpu: Amount | None) -> None:
        """The share keeps the memory that it has."""
        if cpu is not None:
            self._check_room(parse_amount(cpu, "cpu_cache"))
        super().resize(cpu, gpu)
        self._reserve_share()

    def demand(self) -> Demand | None:
        if (demand := super().demand()) is None or self.source is not self.group_source:
            return demand
        room, reserved = self.own_budget.cpu, self.share.reserved
        most = int(LOCAL_PART * sum(shard.size for shard in self._unmapped_shards))
        most = most if room is None else min(max(room - reserved, 0), most)
        return demand._replace(most=(most, self.own_budget.gpu), reserved=reserved)

    def grant(self, size: CacheBytes) -> None:
        lent = int(_LENT_PART * size.cpu) if self.shared else 0
        super().grant(size._replace(cpu=size.cpu - lent))
        if isinstance(self.share, CachedPartition) and not self.is_closed:
            self.share.borrow(lent)

    def learn(self, profile: Profile | None) -> None:
        can_pool = isinstance(self.share, CachedPartition) and all(
            s.hot_rows for s in self._unmapped_shards
        )
        if can_pool and profile and profile.is_training and not self.shared:
            self._form_pool(profile)
        super().learn(profile)

    def prefetch_targets(self, key: Any) -> list[SweepTarget]:
        local, share = super().prefetch_targets(key), self.share
        if not (self.shared and local and local[0].reads_ahead):
            return local
        share.cache.open(HOST)
        # The share has no slots if its source is in memory, or if it has just been resized.
        return [
            *local,
            *(PoolTarget(self, local[0], own) for own in share.cache.prefetch_targets(key)),
        ]

    @property
    def _unmapped_shards(self) -> list[MemberShard]:
        """The shares that cannot be mapped whole."""
        return [
            s for s in self.group_source.shards if isinstance(s, MemberShard) and s.segment is None
        ]

    def _form_pool(self, profile: Profile) -> None:
        """The owners share as many hot rows as one cache would keep, with the pool's memory."""
        with self.lock:
            if self.access is None:  # It has been closed meanwhile.
                return
            self._table_cache.measure_disk()
            need, lent = self.access.need, int(_LENT_PART * self.granted.cpu)
            buffers = [shard.hot_rows for shard in self._unmapped_shards if shard.hot_rows]
            pooled = sum(buffer.size_of(buffer.capacity) + lent for buffer in buffers)
            capacity = capacity_of(self.source, CacheBytes(min(pooled, need.cpu - 1), 0), need)
            self.disk_cost = self._table_cache.disk_cost
            placement = place(profile, capacity, self.source.row_bytes, self.disk_cost)
            self._table_cache.windows, hot = placement.windows, placement.hot_rows
            buffers = self.group_source.request_hot_rows(profile.ranking[:hot].astype(np.int64))
        self.use_shared_rows(shared_rows(self.source.num_rows, buffers))
        self.grant(self.granted)

    def _reserve_share(self) -> None:
        self.budget.reserve(self, HOST, self.share.reserved)

    def _check_room(self, room: int | None) -> None:
        if room is not None and room < (taken := self.share.reserved):
            raise ValueError(
                f"this rank's share of {self.name} has taken {format_bytes(taken)}, more "
                f"than the {format_bytes(room)} that cpu_cache has for it; build the feature with "
                "the smaller budget"
            )


class PoolTarget(SlotTarget):
    """A rank's part in a pool's reading ahead: it sweeps its own share, for the batches of all.

    The rows that others announce join whichever group of this rank's batches is formed next, so
    ranks that train in step find them cached. Nobody waits for another rank's prefetcher. A rank
    that is early, late or alone only has its rows read when it asks for them.

    Args:
        local: The target for `cache`'s own slots. From now on it loads only the GPU's hot rows.
        own: The target for the slots of this rank's share.
    """

    def __init__(self, cache: GroupCache, local: SweepTarget, own: SweepTarget) -> None:
        assert isinstance(local, SlotTarget)
        assert isinstance(own, SlotTarget)
        assert isinstance(cache.share, CachedPartition)
        super().__init__(own.key, own.slots, own.cacheable, own.load, own.reads_ahead)
        self.span, self._announced = cache.share.span, cache.share.announced
        self.zones, self.windows = own.zones, own.windows
        self._cache, self._local, self._lingering = cache, local, list[Rows]()
        self._owned_rows = [shard.num_rows for shard in cache._unmapped_shards]
        local.reads_ahead = False

    @property
    def room(self) -> float:
        """As if all shares were equal, so that all ranks look equally far ahead."""
        return super().room * float(np.mean(self._owned_rows)) / len(self.span)

    def cold(self, ids: Ids) -> Rows:
        return self._local.not_hot(ids if self.reads_ahead else ids[:0])

    def to_sweep(self, cold: Rows) -> Rows:
        if not self.reads_ahead:
            return cold
        with self._cache.lock:
            self._cache.check_open()
            self._cache.group_source.send(RequestKind.ANNOUNCE, cold.astype(np.int64))
        announced = self._announced.take(_LISTS_PER_READER * len(self._owned_rows))
        rows = np.concatenate([cold[:0], *announced], dtype=cold.dtype)
        return sorted_distinct(rows + self.span.start)

    def release(self, leases: list[Rows]) -> None:
        """Ends the leases one group late, for the ranks that are a little behind."""
        self.pause()
        self._lingering += leases
        leases.clear()

    def pause(self) -> None:
        super().release(self._lingering)


def _agree_on_writes(communicator: Communicator, source: RowSource, writable: bool) -> None:
    """Collective. From now on, a change that no rank made with `update` is an error.

    Ranks sign the files that they write, which tells their updates from an outsider's.
    """
    own = secrets.choice(SIGNATURES[1:]), not writable or source.can_sign()
    signatures, can_sign = zip(*communicator.gather("Feature", own), strict=True)
    accepted = signatures[:1] if all(can_sign) else SIGNATURES
    source.join_group(signatures[0], accepted if writable else ())
