"""What `Feature(..., group=...)` makes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from featstore.cache.budget import Amount, Budget, parse_amount
from featstore.distributed.cached_share import CachedShare
from featstore.distributed.communicator import connecting
from featstore.distributed.exchange import Exchange
from featstore.distributed.partition import Partition, agree_on_partition
from featstore.distributed.shards import open_shards
from featstore.distributed.share import agree_on_writes, whole_share, without_hits
from featstore.distributed.table import GroupTable
from featstore.feature import Feature
from featstore.runtime import registry
from featstore.runtime.device import HOST, DeviceLike
from featstore.runtime.limits import format_bytes
from featstore.stats import Stats
from featstore.storage import npy
from featstore.storage.source import SourceLike


class DistributedFeature(Feature):
    """A feature whose shards are the members of a reader group.

    It has two caches. The share's answers the whole group and never waits for a rank; the local
    one, in front of the owners, does. With one lock for both, two ranks could wait for each other.
    """

    def __init__(
        self,
        source: SourceLike,
        cpu_cache: Amount = "auto",
        gpu_cache: Amount = "auto",
        device: DeviceLike | None = None,
        writable: bool = False,
        metadata: Mapping[str, Any] | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        partition: Partition = None,
        read_group_size: int | None = None,
    ) -> None:
        def describe() -> dict[str, Any]:
            # All arguments are checked here, where a failure reaches every rank.
            self._home = home = Feature(source, cpu_cache, gpu_cache, device, writable, metadata)
            home.device = None  # Its rows are sent from the host.
            return {"the shape": tuple(home.shape), "the dtype": home.dtype, "writable": writable}

        def take() -> None:
            span = range(0) if is_alone else self._layout.rows
            size = len(span) * home._table.source.row_bytes
            home._own_budget.reserve(self, HOST, min(size, room))  # Other caches make room first.
            self._share = whole_share(home, span) if size <= room else CachedShare(home, span, room)

        with connecting(group) as channel:
            channel.agree("Feature", describe)
            home, room = self._home, self._home._own_budget.most(HOST)
            self._layout = agree_on_partition(channel, len(home), partition, read_group_size, room)
            is_alone = self._layout.group_size == 1 and not writable
            if not is_alone:
                agree_on_writes(channel, home._table.source, writable)
            channel.together("Feature", take)
        self._exchange = Exchange(channel, self._layout, self._share, writable)
        self._wrote = False
        if not is_alone:
            source = open_shards(self._exchange)
        super().__init__(source, cpu_cache, gpu_cache, device, writable, metadata)
        self.name = home.name
        if not is_alone:
            self._table = GroupTable(self._table.source, self._exchange)
        self._fit_local_cache()

    @classmethod
    def create(
        cls, path: str | os.PathLike[str], shape: Sequence[int], dtype: torch.dtype, **options: Any
    ) -> Feature:
        """Collective. The first rank creates the file, which all must be able to reach."""
        path = os.path.expanduser(path)
        with connecting(options["group"]) as channel:
            channel.agree("create", lambda: {"the shape": tuple(shape), "the dtype": dtype})
            channel.together("create", lambda: channel.rank or npy.create(path, shape, dtype))
        channel.leave()
        try:
            return cls(path, **{**options, "writable": True})
        except BaseException:
            if channel.rank == 0:
                os.unlink(path)
            raise

    @property
    def partition(self) -> list[int]:
        """The row count of each member of a reader group."""
        return list(self._layout.counts)

    @property
    def writes_to_a_file(self) -> bool:
        return self._home.writes_to_a_file

    def update(self, value: Tensor, ids: Any = None) -> None:
        """Writes rows to their owners. The other ranks see them after `sync`."""
        if ids is None:
            raise ValueError(f"{self.name} is shared among ranks, so update() needs ids")
        if not self._writable:  # Even a tensor in memory: no other rank would see the write.
            raise PermissionError(f"cannot update {self.name}: it was opened without writable=True")
        self._wrote = True
        super().update(value, ids)

    def sync(self) -> None:
        """Collective. Afterwards every rank reads what any rank has written."""
        table, channel = self._table, self._exchange.channel
        table.check_open()
        wrote, self._wrote = self._wrote, False
        writers = channel.gather("sync", wrote)
        if sum(writers) > wrote:
            with table.lock.alone():
                table.tiers, table.version = None, table.version + 1

    def stats(self) -> Stats:
        """This rank's reads, with the memory and the disk traffic of its share."""
        return super().stats() + without_hits(self.share_stats()) + self._exchange.stats()

    def share_stats(self) -> Stats:
        """What this rank's share has served when asked, for the whole reader group."""
        return self._share.stats()

    def resize(self, cpu_cache: Amount | None = None, gpu_cache: Amount | None = None) -> None:
        """Changes this rank's local caches. Its share keeps the memory that it has."""
        if cpu_cache is not None:
            self._check_room(parse_amount(cpu_cache, "cpu_cache"))
        super().resize(cpu_cache, gpu_cache)
        self._fit_local_cache()

    def join(self, budget: Budget) -> None:
        beside = sum(
            other._share.reserved
            for other in registry.features.alive()
            if isinstance(other, DistributedFeature) and other is not self
            if other._budget is budget and not other._table.closed
        )
        self._check_room(None if budget.cpu is None else max(budget.cpu - beside, 0))
        super().join(budget)
        budget.reserve(self, HOST, self._share.reserved)

    def close(self) -> None:
        """Collective. This rank goes on serving its share until all have called it."""
        super().close()
        self._budget.reserve(self, HOST, 0)
        self._exchange.close()

    def __exit__(self, *exception: object) -> None:
        if exception[0] is not None:  # The other ranks may never come to close it.
            self._exchange.channel.sever()
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self.name} belongs to a process group; build it on each rank instead")

    def _fit_local_cache(self) -> None:
        self._budget.reserve(self, HOST, self._share.reserved)
        if isinstance(table := self._table, GroupTable):
            table.limit = table.local_part(self._own_budget.cpu), self._own_budget.gpu

    def _check_room(self, room: int | None) -> None:
        if room is not None and room < (taken := self._share.reserved):
            raise ValueError(
                f"this rank's share of {self.name} has taken {format_bytes(taken)}, more "
                f"than the {format_bytes(room)} that cpu_cache has for it; build the feature with "
                "the smaller budget"
            )
