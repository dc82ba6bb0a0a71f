"""How a rank reads an embedding: from its own rows alone, or from its reader group."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from featstore.distributed.communicator import Communicator
from featstore.distributed.exchange import Exchange
from featstore.distributed.partition import ReaderGroups
from featstore.distributed.shards import open_shards
from featstore.distributed.share import Share, without_hits
from featstore.dtypes import Ids
from featstore.embedding.paging import Pager
from featstore.embedding.rows import OwnRows
from featstore.embedding.start import WEIGHT
from featstore.feature import Feature
from featstore.ids import as_integers, flat_ids, sorted_distinct
from featstore.runtime import registry
from featstore.runtime.cuda import callers_device
from featstore.runtime.threads import OrderedMap
from featstore.stats import Stats
from featstore_kernels.slots import Slots

T = TypeVar("T")


class Reader:
    """For a rank that owns every row."""

    def __init__(self, rows: OwnRows, channel: Communicator, layout: ReaderGroups) -> None:
        self._rows, self._channel = rows, channel
        self.feature: Feature = rows.store[WEIGHT]

    def prefetch(self, batches: Iterable[T], ids: Callable[[T], Any], ahead: int) -> Iterator[T]:
        rows = self._rows
        if rows.pager is not None and ahead:
            return _held_ahead(rows.pager, iter(batches), ids, ahead)
        if rows.is_cached_by_gpu:
            return rows.store.prefetch(batches, ids, lookahead=ahead)
        return (batch for batch in batches)

    def stats(self) -> Stats:
        return self._rows.stats()

    def close(self) -> None:
        self._channel.leave()
        self._rows.close()


class GroupReader(Reader):
    """Nothing is cached in front of the owners, as every step would make it stale."""

    def __init__(self, rows: OwnRows, channel: Communicator, layout: ReaderGroups) -> None:
        super().__init__(rows, channel, layout)
        self._exchange = Exchange(channel, layout, _TrainedShare(rows), writable=False)
        self._shards, self._bounds = open_shards(self._exchange), layout.bounds
        self.feature = Feature(self._shards, cpu_cache=0, gpu_cache=0)
        registry.features.discard(self.feature)

    def prefetch(self, batches: Iterable[T], ids: Callable[[T], Any], ahead: int) -> Iterator[T]:
        def warm(batch: T) -> T:
            rows = _distinct(ids(batch), self._bounds[-1])
            parts = np.split(rows, rows.searchsorted(self._bounds))[1:-1]
            with contextlib.suppress(OSError):  # The read that needs the rows will raise it.
                for shard, first, part in zip(self._shards, self._bounds, parts, strict=False):
                    shard.warm(part - first)
            return batch

        if ahead and any(shard.on_disk for shard in self._shards):
            return _in_background(warm, batches, ahead)
        return (batch for batch in batches)

    def stats(self) -> Stats:
        return self.feature.stats() + without_hits(self._rows.stats()) + self._exchange.stats()

    def close(self) -> None:
        self.feature.close()
        self._shards = []
        try:
            self._exchange.close()
        finally:
            self._rows.close()


class _TrainedShare(Share):
    def __init__(self, rows: OwnRows) -> None:
        super().__init__(rows.store[WEIGHT], range(len(rows.span)), rows.memory)
        self._pager = rows.pager

    def warm(self, rows: Ids) -> None:
        if self._pager is not None:
            self._pager.release(self._pager.hold(rows))


def _held_ahead(
    pager: Pager, batches: Iterator[T], ids: Callable[[T], Any], ahead: int
) -> Iterator[T]:
    """Each batch's rows stay cached until the next batch is asked for."""
    held: deque[Slots] = deque()

    def hold(batch: T) -> T:
        try:
            held.append(pager.hold(_distinct(ids(batch), pager.num_rows)))
        except OSError:  # The read that needs the rows will raise it.
            held.append(np.empty(0, np.int32))
        return batch

    first = list(itertools.islice(batches, 1))
    size = sum(len(_distinct(ids(batch), pager.num_rows)) for batch in first)
    ahead = max(min(ahead, pager.room_ahead // max(size, 1) - 1), 1)
    try:
        with contextlib.closing(
            _in_background(hold, itertools.chain(first, batches), ahead)
        ) as ready:
            for batch in ready:
                yield batch
                pager.release(held.popleft())
    finally:
        while held:
            pager.release(held.pop())


def _in_background(
    warm: Callable[[T], T], batches: Iterable[T], ahead: int
) -> Generator[T, None, None]:
    def pulled() -> Iterator[T]:
        device.adopt_thread()  # To a new thread, "cuda" means the first card on every rank.
        yield from batches

    device = callers_device()
    with contextlib.closing(OrderedMap(warm, pulled(), threads=1, depth=ahead)) as warmed:
        yield from warmed


def _distinct(ids: Any, stop: int) -> Ids:
    """Sorted. Those that are out of range are left for `forward` to name."""
    rows = sorted_distinct(flat_ids(as_integers(ids, "ids")))
    return rows[slice(*rows.searchsorted([0, stop]))]
