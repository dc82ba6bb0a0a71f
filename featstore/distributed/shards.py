"""Owners as shards, so that the caches and the lookahead serve them as they do any other."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from featstore.cache.track import Rows
from featstore.distributed.exchange import Exchange, Verb
from featstore.distributed.hot_rows import HotRows
from featstore.distributed.share import Share
from featstore.dtypes import Bytes, Ids
from featstore.ids import first_of_each
from featstore.runtime import shared_memory
from featstore.storage.shard import FetchingShard, Watch
from featstore_kernels.gather import SegmentTable, gather


class _SourceWatch(Watch):
    """Every rank has the whole source open, so each sees for itself that it has changed."""

    def __init__(self, share: Share) -> None:
        self._share = share

    def has_changed(self) -> bool:
        self._share.check_source()
        return False


class OwnedShard(FetchingShard):
    """The share of one member of this rank's reader group. Its rows are asked for."""

    hot: HotRows | None = None
    """If the owner has room for hot rows, and is on this host."""

    def __init__(self, exchange: Exchange, member: int, on_disk: bool) -> None:
        layout, home = exchange.layout, exchange.share.home
        self._exchange, self.owner = exchange, layout.readers[member]
        self._first_owner, self._first_row = member, layout.bounds[member]
        self._written = False
        self.on_disk = on_disk
        if member == next((i for i, count in enumerate(layout.counts) if count), None):
            self.watch = _SourceWatch(exchange.share)  # One shard asks on behalf of all.
        super().__init__(
            f"rank {exchange.channel.names[self.owner]}'s share of {home.name}",
            (layout.counts[member], *home.size()),
            home.dtype,
            None if exchange.writable else "it was opened without writable=True",
        )

    def fetch(self, rows: Ids, out: Tensor, positions: Ids) -> None:
        is_first = first_of_each(rows)
        starts = np.append(np.flatnonzero(is_first), len(rows))
        distinct, places = rows[is_first], np.cumsum(is_first) - 1
        for part in self._requests(len(distinct)):
            reply = self._exchange.ask(self.owner, Verb.READ, distinct[part])
            span = slice(starts[part.start], starts[part.stop])
            within = torch.from_numpy(places[span] - part.start)
            table = SegmentTable([reply], self.row_bytes)
            gather(table, within, out, torch.from_numpy(positions[span]))

    def write(self, rows: Ids, values: Tensor) -> None:
        self._written = True
        for part in self._requests(len(rows)):
            self._exchange.ask(self._first_owner, Verb.WRITE, rows[part], values[part])

    def warm(self, rows: Ids) -> None:
        """Has the owner cache rows ahead of their use."""
        for part in self._requests(len(rows) if self.on_disk else 0):
            self._exchange.ask(self.owner, Verb.WARM, rows[part])

    def hold(self, ranking: Rows) -> None:
        """Has the owner fill `hot` with its part of the table's hottest rows, unless it has."""
        assert self.hot is not None
        self._exchange.ask(self.owner, Verb.HOLD, self._own(ranking)[: self.hot.capacity])

    def foretell(self, rows: Rows) -> None:
        """Tells the owner's lookahead its part of the table's `rows`, which a batch will read."""
        self._exchange.ask(self.owner, Verb.FORETELL, self._own(rows))

    def flush(self) -> None:
        if self._written:
            self._exchange.ask(self._first_owner, Verb.FLUSH, np.empty(0, np.int64))
            self._written = False

    def close(self) -> None:
        """Owners flush their own rows as they close."""
        self.hot = None

    def _own(self, rows: Rows) -> Ids:
        within = rows.astype(np.int64) - self._first_row
        return within[(within >= 0) & (within < self.num_rows)]

    def _requests(self, count: int) -> list[slice]:
        step = self._exchange.rows_per_request
        return [slice(start, min(start + step, count)) for start in range(0, count, step)]


class MappedShard(OwnedShard):
    """A share that is held whole on this host. Kernels read it in place."""

    segment: Tensor

    def __init__(self, exchange: Exchange, member: int, memory: Bytes) -> None:
        super().__init__(exchange, member, on_disk=False)
        self.segment = torch.from_numpy(memory.reshape(self.num_rows, self.row_bytes))
        self._table = SegmentTable([self.segment], self.row_bytes)

    def fetch(self, rows: Ids, out: Tensor, positions: Ids) -> None:
        gather(self._table, torch.from_numpy(rows), out, torch.from_numpy(positions))

    def lockable_memory(self) -> Tensor:
        return self.segment


def open_shards(exchange: Exchange) -> list[OwnedShard]:
    """Collective. A shard for each member of this rank's reader group."""
    share, layout = exchange.share, exchange.layout
    own = share.memory or share.hot_memory
    offers = exchange.channel.gather("open", (own.handle if own else None, bool(share.memory)))
    shards: list[OwnedShard] = []

    def open_one(member: int) -> OwnedShard:
        handle, is_whole = offers[layout.readers[member]]
        memory = (
            own.bytes
            if own and member == layout.member
            else handle and shared_memory.attach(handle)
        )
        if is_whole and memory is not None:
            return MappedShard(exchange, member, memory)
        shard = OwnedShard(exchange, member, on_disk=not is_whole)
        if memory is not None:
            shard.hot = HotRows(memory, share.row_bytes)
        return shard

    members = range(layout.group_size)
    try:
        exchange.channel.together("open", lambda: shards.extend(map(open_one, members)))
    except BaseException:
        exchange.channel.leave()
        exchange.close()
        raise
    return shards
