"""The rows that one rank owns, and serves to the others."""

from __future__ import annotations

import dataclasses
import secrets

import torch
from torch import Tensor

from featstore.cache.fetcher import load_rows
from featstore.distributed.communicator import Communicator
from featstore.dtypes import Ids
from featstore.feature import Feature
from featstore.runtime import registry
from featstore.runtime.shared_memory import SharedMemory
from featstore.stats import Stats, TierStats
from featstore.storage.arrays import as_bytes
from featstore.storage.file_watch import SIGNATURES
from featstore.storage.source import Source


class Share:
    """Rows `span` of `home`, numbered from zero. Nothing here ever waits for another rank.

    Args:
        memory: all of those rows, if they are held whole.
    """

    hot_memory: SharedMemory | None = None
    """Room for the `HotRows` of one that is not held whole."""

    def __init__(self, home: Feature, span: range, memory: SharedMemory | None) -> None:
        self.home, self.span, self.memory = home, span, memory
        self.reserved = memory.handle.size if memory else 0
        """The bytes of its rank's `cpu_cache` that it takes."""
        self.row_bytes = home.size().numel() * home.dtype.itemsize
        self._held: Feature | None = None
        if memory is not None:
            self._held = Feature(memory.bytes.reshape(len(span), self.row_bytes), 0, 0)
            registry.features.discard(self._held)
        registry.features.discard(home)  # Monitors see it as part of the whole table.

    def read(self, rows: Ids) -> Tensor:
        if self._held is not None:
            self.check_source()
            return self._held.read(torch.from_numpy(rows))
        return as_bytes(self.home.read(rows + self.span.start), self.row_bytes)

    def check_source(self) -> None:
        """Raises `OSError` if the table has been changed from outside."""
        self.home._table.follow_source()

    def write(self, rows: Ids, values: Tensor) -> None:
        typed = values.view(self.home.dtype).view(len(rows), *self.home.size())
        self.home.update(typed, torch.from_numpy(rows + self.span.start))
        if self._held is not None:
            self._held.update(values, rows)

    def warm(self, rows: Ids) -> None:
        """Brings rows into the cache ahead of their use."""
        if self._held is None:
            self.read(rows)

    def stats(self) -> Stats:
        """The requests of the whole reader group for these rows."""
        if self._held is None or self.memory is None:
            return self.home.stats()
        return self.home.stats() + self._held.stats() + holding(self.memory.handle.size)

    def close(self) -> None:
        self._held = self.memory = None
        self.home.close()


def agree_on_writes(channel: Communicator, source: Source, writable: bool) -> None:
    """Collective. From now on, a change that no rank made with `update` is an error.

    Ranks sign the files that they write, which tells their updates from an outsider's.
    """
    own = secrets.choice(SIGNATURES[1:]), not writable or source.can_sign()
    signatures, can_sign = zip(*channel.gather("Feature", own), strict=True)
    accepted = signatures[:1] if all(can_sign) else SIGNATURES
    source.join_group(signatures[0], accepted if writable else ())


def whole_share(home: Feature, span: range) -> Share:
    table = home._table
    home.resize(0, 0)
    memory = SharedMemory(len(span) * table.source.row_bytes)
    rows = torch.from_numpy(memory.bytes.reshape(len(span), table.source.row_bytes))
    load_rows(table.source, {span.start: rows}, table.counters)
    return Share(home, span, memory)


def holding(size: int) -> Stats:
    return Stats(cpu=TierStats(0, 0, size, size))


def without_hits(stats: Stats) -> Stats:
    """Memory and disk traffic alone, to add to a table that has counted the same rows already."""
    idle = {
        name: dataclasses.replace(tier, hits=0, bytes_served=0)
        for name, tier in stats.tiers.items()
    }
    return dataclasses.replace(stats, gpu=idle["gpu"], cpu=idle["cpu"], disk=idle["disk"])
