"""Reads the rows that coming batches will miss, in a cycle over the file.

Batches are announced in groups. Each turn takes in one group and reads one stripe of the file for
every group in the window, so a group is complete after one cycle. A row waits half a cycle on
average, which lets the ring serve twice the batches that a fixed window of its size could.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featstore.cache.placement import MOST_STRIPES, group_rows, stripes_for
from featstore.cache.slots import SlotTable
from featstore.cache.table import Table
from featstore.cache.tiers import Tiers
from featstore.dtypes import Ids, index_dtype
from featstore.ids import first_of_each
from featstore_kernels.slots import Slots

Rows = NDArray[np.integer[Any]]


class Outdated(Exception):
    """A table's caches have been rebuilt since the sweep began, or another sweep has joined it."""


class Track:
    """One table's part in a sweep."""

    def __init__(self, key: Any, table: Table, tiers: Tiers) -> None:
        assert tiers.slots is not None
        self.key = key
        # Not the tiers themselves: a paused sweep must not keep replaced caches alive.
        self.table, self.slots, self._cacheable = table, tiers.slots, tiers.residence.cacheable
        self.num_rows = tiers.source.num_rows
        self.reads_ahead = tiers.fetcher is not None

    @property
    def ring(self) -> float:
        return self.slots.ring.size / max(len(self.slots.sweeps), 1)

    def cold(self, ids: Ids) -> Rows:
        """The ids that a batch would have to wait for."""
        rows = self._cacheable.select(ids if self.reads_ahead else ids[:0])
        return self.slots.cold(rows).astype(index_dtype(self.num_rows))

    def hold(self, requests: Sequence[Rows]) -> list[Slots]:
        """Brings all the rows into the cache in one pass, and leases their slots per request."""
        rows, inverse = np.unique(np.concatenate(requests).astype(np.int64), return_inverse=True)
        with self.table.lock:
            tiers = self.table.tiers
            if tiers is None or tiers.slots is not self.slots:
                raise Outdated
            distinct = tiers.hold(rows)
        slots = distinct[inverse]
        self.slots.lease(slots)
        self.slots.release(distinct)
        parts = np.split(slots, np.cumsum([len(request) for request in requests[:-1]], dtype=int))
        return [part.copy() for part in parts]  # A view would keep the other groups' slots alive.


@dataclass
class Group:
    stop: int
    """The number of the batch after its last."""
    rows: list[Rows]
    """For each track, sorted and distinct."""
    first_turn: int
    leases: list[tuple[SlotTable, Slots]] = field(default_factory=list)
    held: Counter[Track] = field(default_factory=Counter)

    def release(self) -> None:
        self.held.clear()
        while self.leases:
            table, slots = self.leases.pop()
            table.release(slots)


class Sweep:
    """The state of the cycle. One thread drives it, and it can be paused between epochs."""

    def __init__(self, tracks: list[Track], sample: Sequence[Rows], start: int, ahead: int) -> None:
        """`sample` is a typical batch's cold rows, and `ahead` the most batches in the window."""
        affordable = [
            int(stripes_for(track.ring, len(cold)))
            for track, cold in zip(tracks, sample, strict=True)
        ]
        for track, stripes in zip(tracks, affordable, strict=True):
            track.reads_ahead &= stripes > 0
        self.tracks = tracks
        self._rings = [track.ring for track in tracks]
        self.stripes = min(ahead, MOST_STRIPES, *filter(None, affordable))
        self.announced = start
        """The number of the first batch that is in no group."""
        self.completed = start
        """The number of the first batch whose rows have not all been read."""
        self.window: deque[Group] = deque()
        self.complete: deque[Group] = deque()
        self._turn = 0
        self._most_batches = ahead // self.stripes
        self._forming: list[Sequence[Rows]] = []
        self._surplus = [0.0] * len(tracks)

    def announce(self, cold: Sequence[Rows]) -> bool:
        """Adds the next batch to the forming group, and says whether that is now due."""
        self._forming.append(cold)
        due = len(self._forming) >= self._most_batches
        for i, track in enumerate(self.tracks):
            rows = self._surplus[i] + sum(len(batch[i]) for batch in self._forming)
            due |= track.reads_ahead and rows >= self._quota(track)
        return due

    def turn(self) -> None:
        """Takes in the forming group, reads a stripe, and perhaps completes the oldest group."""
        if any(t.ring < ring for t, ring in zip(self.tracks, self._rings, strict=True)):
            raise Outdated
        if self._forming:
            self._close_group()
        for i, track in enumerate(self.tracks):
            wanted = [self._stripe(group.rows[i], track, self._turn) for group in self.window]
            # The first cycle picks up the hot rows on its way.
            hot = [track.slots.expected_rows(*self._bounds(track, self._turn))] * (not self.is_warm)
            self._hold(track, list(self.window), wanted + hot)
        self._turn += 1
        if self.window and self._turn - self.window[0].first_turn == self.stripes:
            self.completed = self.window[0].stop
            self.complete.append(self.window.popleft())

    @property
    def is_warm(self) -> bool:
        return self._turn >= self.stripes

    @property
    def is_idle(self) -> bool:
        return self.is_warm and not (self.window or self._forming)

    def pause(self) -> None:
        """Lets go of every slot. The rows stay cached until someone else needs the room."""
        self._forming.clear()
        for group in (*self.complete, *self.window):
            group.release()

    def resume(self) -> None:
        """Takes back what `pause` let go, and reads again whatever was evicted meanwhile."""
        groups = [*self.complete, *self.window]
        for i, track in enumerate(self.tracks):
            self._hold(track, groups, [self._swept(group, i) for group in groups])

    def _quota(self, track: Track) -> float:
        """The rows per group that fill the ring. Groups that want the same row share its slot."""
        held = sum(group.held[track] for group in (*self.complete, *self.window))
        sharing = max(held / max(track.slots.ring.leased, 1), 1)
        return float(sharing * group_rows(track.ring, self.stripes))

    def _close_group(self) -> None:
        rows = []
        for i, track in enumerate(self.tracks):
            joined = np.sort(np.concatenate([batch[i] for batch in self._forming]))
            rows.append(joined[first_of_each(joined)])
            # Groups are whole batches, so one that overshoots makes the next one smaller.
            quota = self._quota(track)
            self._surplus[i] = min(max(self._surplus[i] + len(rows[i]) - quota, 0), quota)
        self.announced += len(self._forming)
        self._forming.clear()
        self.window.append(Group(self.announced, rows, self._turn))

    def _hold(self, track: Track, groups: list[Group], requests: list[Rows]) -> None:
        for group, slots in zip(groups, track.hold(requests) if requests else (), strict=False):
            group.leases.append((track.slots, slots))
            group.held[track] += np.count_nonzero(slots >= 0)

    def _swept(self, group: Group, i: int) -> Rows:
        turns = range(group.first_turn, min(self._turn, group.first_turn + self.stripes))
        parts = [self._stripe(group.rows[i], self.tracks[i], turn) for turn in turns]
        return np.concatenate([group.rows[i][:0], *parts])

    def _stripe(self, rows: Rows, track: Track, turn: int) -> Rows:
        start, stop = rows.searchsorted(np.array(self._bounds(track, turn), rows.dtype))
        return rows[start:stop]

    def _bounds(self, track: Track, turn: int) -> tuple[int, int]:
        stripe = turn % self.stripes
        return track.num_rows * stripe // self.stripes, track.num_rows * (
            stripe + 1
        ) // self.stripes
