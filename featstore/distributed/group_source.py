"""A reader group as a row source: each member's share is a shard, and its rows are asked for."""

from __future__ import annotations

import contextlib
import enum
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featstore.distributed.communicator import Communicator
from featstore.distributed.local_partition import CachedPartition, HotRowsBuffer, LocalPartition
from featstore.distributed.partition import ReaderGroups
from featstore.distributed.requests import NO_ROWS, Request, RowRequests
from featstore.dtypes import Bytes, Ids
from featstore.ids import first_of_each
from featstore.runtime import shared_memory
from featstore.runtime.devices import HOST
from featstore.stats import Stats
from featstore.storage.reader import DiskReader
from featstore.storage.shard import Shard
from featstore.storage.source import RowSource
from featstore_kernels.gather import SegmentTable, gather

_REQUEST_BYTES = 4 << 20


class RequestKind(enum.IntEnum):
    """What a rank can ask of the owner of some rows."""

    READ = enum.auto()
    WRITE = enum.auto()
    FLUSH = enum.auto()
    READ_AHEAD = enum.auto()
    """To cache the rows now."""
    ANNOUNCE = enum.auto()
    """To have its prefetcher read the rows with its next group of batches."""
    SHARE_HOT_ROWS = enum.auto()


class MemberShard(Shard):
    """The share of one member of the reader group.

    Args:
        memory: The owner's shared memory, if it is on this host. That has all of the share if
            `is_whole`, and otherwise room for its hot rows.
    """

    def __init__(
        self, name: str, num_rows: int, like: RowSource, memory: Bytes | None, is_whole: bool
    ) -> None:
        super().__init__(name, (num_rows, *like.row_shape), like.dtype, read_only_reason=None)
        self.on_disk, self.row_type = not is_whole, like.row_type
        self.hot_rows: HotRowsBuffer | None = None
        if memory is not None and is_whole:
            self.segment = torch.from_numpy(memory.reshape(num_rows, self.row_bytes))
        elif memory is not None:
            self.hot_rows = HotRowsBuffer(memory, self.row_bytes)

    def lockable_memory(self) -> Tensor | None:
        return self.segment

    def close(self) -> None:
        self.segment = self.hot_rows = None


class GroupSource(RowSource):
    """Fetches rows from their owners, and serves this rank's until `leave`. Build it on all ranks.

    Args:
        reads_ahead: Whether the owners' sources have caches of their own, for `hold` to fill.
    """

    def __init__(
        self,
        communicator: Communicator,
        groups: ReaderGroups,
        share: LocalPartition,
        writable: bool,
        reads_ahead: bool = False,
    ) -> None:
        self.communicator, self.groups, self.share = communicator, groups, share
        self._rows_per_request = _REQUEST_BYTES // (share.row_bytes + 8) + 1
        self._writing = threading.Lock()
        self._is_flushed, self._has_left = True, False
        owners, askers = groups.owners(writable), groups.askers(writable)
        self._requests = RowRequests(communicator, owners, askers, share.row_bytes, self._answer)
        try:
            super().__init__(self._open_shards(), writable)
        except BaseException:
            communicator.leave()
            self.leave()
            raise
        if reads_ahead:
            self.room_ahead = sum(shard.num_rows for shard in self.shards if shard.on_disk)

    def has_changed(self, ids: Any = None) -> bool:
        """Returns False, or raises if the table, which every rank has open, was changed outside."""
        self.share.cache.follow_source()
        return False

    def fetch(self, rows: Ids, out: Tensor, positions: Ids, reader: DiskReader | None) -> int:
        """Asks for each row once. Rows of a share that is not held whole count as waited for."""
        is_asked, waited = np.ones(len(rows), np.bool_), 0
        for shard, first, span in self._split(rows):
            waited += len(rows[span]) * shard.on_disk
            if shard.segment is not None:  # It is mapped, and is being copied to a GPU.
                self._copy(shard.segment, rows[span] - first, out, positions[span])
                is_asked[span] = False
        rows, positions = rows[is_asked], positions[is_asked]
        is_first = first_of_each(rows)
        starts = np.append(np.flatnonzero(is_first), len(rows))
        distinct, places = rows[is_first], np.cumsum(is_first) - 1
        for part, reply in self._ask(RequestKind.READ, distinct):
            span = slice(starts[part.start], starts[part.stop])
            self._copy(reply, places[span] - part.start, out, positions[span])
        return waited

    def write(self, rows: Ids, values: Tensor) -> None:
        self._is_flushed = False
        self.send(RequestKind.WRITE, rows, values)

    def flush(self) -> None:
        if not self._is_flushed:
            request = Request(RequestKind.FLUSH, np.empty(0, np.int64))
            self._requests.ask_many(dict.fromkeys(range(self.groups.group_size), request))
            self._is_flushed = True

    def hold(self, rows: Ids) -> contextlib.ExitStack:
        """The owners cache the rows, but do not promise to keep them."""
        self.send(RequestKind.READ_AHEAD, rows)
        return contextlib.ExitStack()

    def send(self, kind: RequestKind, rows: Ids, values: Tensor = NO_ROWS) -> None:
        """Makes requests that return no rows, of the owners of the sorted `rows`."""
        for _ in self._ask(kind, rows, values):
            pass

    def request_hot_rows(self, ranking: Ids) -> list[HotRowsBuffer]:
        """Has each owner with a buffer fill it from `ranking`, the table's hottest rows."""
        requests, buffers = {}, []
        for owner, first, shard in zip(
            self.groups.readers, self.groups.bounds, self.parts, strict=False
        ):
            if shard.num_rows and shard.hot_rows:
                own = ranking[(ranking >= first) & (ranking < first + shard.num_rows)] - first
                requests[owner] = Request(
                    RequestKind.SHARE_HOT_ROWS, own[: shard.hot_rows.capacity]
                )
                buffers.append(shard.hot_rows)
        self._requests.ask_many(requests)
        return buffers

    def stats(self) -> Stats:
        """The traffic with other ranks."""
        return self._requests.stats()

    def close(self) -> None:
        self._is_flushed = True  # The owners flush their own rows as they leave.
        super().close()

    def leave(self) -> None:
        """Collective, unless the communicator has been severed."""
        if self._has_left:
            return
        self._has_left = True
        try:
            if not self.communicator.is_severed:
                self.communicator.await_close()
                try:
                    self.communicator.together("close", self.share.cache.flush)
                finally:
                    self.communicator.leave()
        finally:
            self._requests.close()
            self.share.close()

    def _copy(self, source: Tensor, rows: Ids, out: Tensor, positions: Ids) -> None:
        HOST.move_rows(gather, SegmentTable([source], self.row_bytes), rows, out, positions)

    def _open_shards(self) -> list[MemberShard]:
        share, groups, shards = self.share, self.groups, []
        own = share.memory or share.hot_memory
        offers = self.communicator.gather("open", (own.handle if own else None, bool(share.memory)))

        def attach() -> None:
            for owner, count in zip(groups.readers, groups.counts, strict=True):
                handle, is_whole = offers[owner]
                if owner == groups.rank:
                    count, memory = len(share.span), own.bytes if own else None
                else:
                    memory = handle and shared_memory.attach(handle)
                name = f"rank {self.communicator.names[owner]}'s share of {share.cache.name}"
                shards.append(MemberShard(name, count, share.cache.source, memory, is_whole))

        self.communicator.together("open", attach)
        return shards

    def _ask(
        self, kind: RequestKind, rows: Ids, values: Tensor = NO_ROWS
    ) -> Iterator[tuple[slice, Tensor]]:
        """Asks all owners at once. Yields each part of the sorted `rows` with its reply."""
        groups, step = self.groups, self._rows_per_request
        cuts = rows.searchsorted(groups.bounds).tolist()
        # Writes go to the first reader group, which passes them on in one order to every other.
        owners = range(groups.group_size) if kind == RequestKind.WRITE else groups.readers
        for done in range(0, max(np.diff(cuts)), step):
            parts, requests = [], {}
            for owner, first, low, high in zip(owners, groups.bounds, cuts, cuts[1:], strict=False):
                if low + done < high:
                    parts.append(part := slice(low + done, min(low + done + step, high)))
                    requests[owner] = Request(
                        kind, rows[part] - first, values[part], kind == RequestKind.READ
                    )
            yield from zip(parts, self._requests.ask_many(requests), strict=True)

    def _answer(self, kind: int, rows: Ids, values: Tensor) -> Tensor:
        match kind, self.share:
            case RequestKind.READ, share:
                return share.read(rows)
            case RequestKind.READ_AHEAD, share:
                share.cache.source.hold(rows + share.span.start).close()
            case RequestKind.ANNOUNCE, CachedPartition() as cached:
                cached.announced.put(rows)
            case RequestKind.SHARE_HOT_ROWS, CachedPartition() as cached:
                cached.share_hot_rows(rows)
            case RequestKind.WRITE | RequestKind.FLUSH, share:
                with self._writing:
                    if kind == RequestKind.WRITE:
                        share.write(rows, values)
                    else:
                        share.cache.flush()
                    request = Request(kind, rows, values)
                    self._requests.ask_many(dict.fromkeys(self.groups.followers, request))
        return NO_ROWS
