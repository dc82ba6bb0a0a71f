"""Reads the rows that coming batches will miss, in a cycle over the file.

The batches are formed into groups, and the file is cut into stripes. Each turn takes in one new
group, and reads one stripe for every group that has not had it yet. So a group is complete after
one cycle. A row waits half a cycle on average, which lets the same slots serve twice as many
batches as they would if each set of batches had a pass over the file to itself.

In a packed copy, each zone has a cycle of its own length, which ends with the group's last turn.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featstore.cache.slots import SlotIndex
from featstore.dtypes import Ids
from featstore.ids import ShardMask, index_dtype, sorted_distinct
from featstore.storage.packed import Zones
from featstore.storage.source import RowSource
from featstore_kernels.slots.numba_kernel import Slots

Rows = NDArray[np.integer[Any]]
"""Row numbers, in 32 bits where they fit."""

_MOST_STRIPES = 64  # In a packed copy, this bounds the mean of the zones' cycles.
# Two more groups hold slots: the one in training, and the one whose first turn is being prepared.
_GROUPS_IN_USE = 2
_MOST_COMPLETE_GROUPS = 3
_ROWS_PER_TURN = 2048  # With fewer, planning a turn takes longer than reading it.
# Fewer stripes make larger groups, and those that wait for training would far exceed the lookahead.
_FEWEST_STRIPES = 16


def stripes_for(room: Any, misses: Any) -> Any:
    """The most stripes that `room` slots allow, if a group is one batch with so many misses."""
    affordable = 2 * _usable(room) / np.maximum(misses, 1) - 1 - 2 * _GROUPS_IN_USE
    return np.clip(np.floor(affordable), 0, _MOST_STRIPES)


def group_rows(room: Any, stripes: Any) -> Any:
    """The rows per group that fill `room` slots. The n-th newest group holds n of its stripes."""
    return _usable(room) / ((stripes + 1) / 2 + _GROUPS_IN_USE)


def _usable(room: Any) -> Any:
    """Leaves a margin, as batches vary, and a row without a slot is read while training waits."""
    return np.maximum(0.99 * room - 4 * np.sqrt(np.maximum(room, 0)), 0)


class Windows(NamedTuple):
    """How far ahead each zone of a packed copy is read, as parts of the sweep's whole cycle."""

    by_zone: NDArray[np.float64]
    mean: float
    """Over the rows that a batch misses."""


class Outdated(Exception):
    """A cache has been rebuilt since the sweep began, or another sweep has begun to use it."""


class SweepTarget(ABC):
    """Where a sweep puts the coming rows of one feature.

    Attributes:
        key: The feature's key.
        holder: What holds the rows. A paused sweep can go on only with the same one.
        span: The rows that it sweeps.
        reads_ahead: False if it only has hot rows to load.
        prefetchers: The prefetchers that divide its room among them just now.
        zones: Each row's zone, if the rows come from a packed copy.
    """

    key: Any
    holder: object
    span: range
    reads_ahead: bool
    prefetchers: set[object]
    gains_from_stripes = True
    zones: Zones | None = None
    windows = Windows(np.ones(1), 1)

    @abstractmethod
    def usage(self) -> tuple[int, int]:
        """How many rows it holds for all readers, and how many it can hold."""

    @abstractmethod
    def cold(self, ids: Ids) -> Rows:
        """Returns the batch's *cold* rows: those that are not hot, and so may need the disk."""

    @abstractmethod
    def hold(self, requests: Sequence[Rows], passed: range) -> list[Rows]:
        """Reads the requested rows, and the hot rows in `passed`. Returns each request's leases."""

    @abstractmethod
    def release(self, leases: list[Rows]) -> None:
        """Ends the leases, and empties the list."""

    @property
    def room(self) -> float:
        return self.usage()[1] / max(len(self.prefetchers), 1)

    def to_sweep(self, cold: Rows) -> Rows:
        """The rows to read for a group of batches, given its sorted, distinct cold rows."""
        return cold

    def pause(self) -> None:  # noqa: B027 (most have nothing to do)
        """Ends any leases that `release` has put off."""


class SlotTarget(SweepTarget):
    """The slots of a row cache.

    Args:
        load: Caches rows and leases their slots. It is given in place of the tiers, which a paused
            sweep must not keep alive once they have been replaced.
    """

    def __init__(
        self,
        key: Any,
        slots: SlotIndex,
        cacheable: ShardMask,
        load: Callable[[SlotIndex, Ids], Slots],
        reads_ahead: bool,
    ) -> None:
        self.key, self.holder, self.prefetchers = key, slots, slots.prefetchers
        self.span, self.reads_ahead = range(cacheable.num_rows), reads_ahead
        self.slots, self.cacheable, self.load = slots, cacheable, load
        self._dtype = index_dtype(cacheable.num_rows)

    def usage(self) -> tuple[int, int]:
        return self.slots.clock.leased, self.slots.clock.size

    def cold(self, ids: Ids) -> Rows:
        return self.not_hot(ids if self.reads_ahead else ids[:0])

    def not_hot(self, ids: Ids) -> Rows:
        return self.slots.not_hot(self.cacheable.select(ids)).astype(self._dtype)

    def hold(self, requests: Sequence[Rows], passed: range) -> list[Rows]:
        requested = np.concatenate([np.empty(0, self._dtype), *requests])
        hot_rows = self.slots.awaited_hot_rows(passed.start, passed.stop).astype(requested.dtype)
        rows = sorted_distinct(np.concatenate([requested, hot_rows]))
        held = self.load(self.slots, rows.astype(np.int64))
        slots, leased = self.slots.clock.lease(requested.astype(np.int64), used=False)
        self.slots.release(held)
        stops = np.array([0, *map(len, requests)]).cumsum()
        stops -= (slots < 0).nonzero()[0].searchsorted(stops)  # Some rows may have found no room.
        # A view would keep the leases of all the requests in memory until the last had ended.
        return [leased[start:stop].copy() for start, stop in itertools.pairwise(stops.tolist())]

    def release(self, leases: list[Rows]) -> None:
        if leases:
            self.slots.clock.add_leases(np.concatenate(leases), -1)
            leases.clear()


class SourceTarget(SweepTarget):
    """A source with a cache of its own, such as an embedding's working file or its owners."""

    gains_from_stripes = False  # Its rows are not stored in the order of their ids.

    def __init__(
        self, key: Any, source: RowSource, load: Callable[[Ids], contextlib.ExitStack]
    ) -> None:
        self.key, self.holder, self.prefetchers = key, source, set()
        self.span, self.reads_ahead = range(source.num_rows), True
        self._load, self._room = load, source.room_ahead
        self._held: dict[int, tuple[int, contextlib.ExitStack]] = {}

    def usage(self) -> tuple[int, int]:
        return sum(count for count, _ in self._held.copy().values()), self._room

    def cold(self, ids: Ids) -> Rows:
        return ids[(ids >= 0) & (ids < self.span.stop)]

    def hold(self, requests: Sequence[Rows], passed: range) -> list[Rows]:
        for rows in requests:
            self._held[id(rows)] = len(rows), self._load(rows.astype(np.int64))
        return list(requests)

    def release(self, leases: list[Rows]) -> None:
        while leases:
            self._held.pop(id(leases.pop()))[1].close()


class BatchGroup(NamedTuple):
    """Consecutive batches whose rows are read together."""

    stop: int
    """The number of the batch after its last."""
    turns: range
    rows: list[list[Rows]]
    """By target and stripe."""
    leases: list[list[Rows]]
    """By target."""
    lease_counts: list[int]
    """By target. They only size later groups, so the threads that add to them need no lock."""


class Sweep:
    """The state of the cycle. It can be paused between epochs.

    One thread at a time announces batches and begins turns. Any threads may `read` those turns.

    Args:
        sample: A typical batch's cold rows, for each target.
        start: The number of the first batch.
        ahead: The most batches in one cycle.
    """

    def __init__(
        self, targets: list[SweepTarget], sample: Sequence[Rows], start: int, ahead: int
    ) -> None:
        self.targets = targets
        self._rooms = [target.room for target in targets]
        if any(target.gains_from_stripes for target in targets):
            self.stripes = self._choose_stripes(sample, ahead)
            self._most_batches, self._most_complete = ahead // self.stripes, _MOST_COMPLETE_GROUPS
        else:  # Each batch is read by itself.
            self.stripes, self._most_batches, self._most_complete = 1, 1, ahead
        self.announced = start
        """The number of the first batch that is in no group."""
        self.groups: deque[BatchGroup] = deque()
        self._edges = [
            t.span.start + np.arange(self.stripes + 1) * len(t.span) // self.stripes
            for t in targets
        ]
        self._turn = 0
        self._unread: set[int] = set()
        """The turns that have begun, and have not been read to their end."""
        self._forming: list[Sequence[Rows]] = []
        self._credits = [self._quota(i) for i in range(len(targets))]
        """For each target, the rows that the next group may have. Each turn adds a quota."""

    @property
    def is_idle(self) -> bool:
        last_turn = self.groups[-1].turns.stop if self.groups else self.stripes
        return self._turn >= last_turn and not self._forming

    @property
    def is_overdrawn(self) -> bool:
        """Whether the last group had more rows than its credit, so this turn takes no new group."""
        credits = zip(self.targets, self._credits, strict=True)
        return any(target.reads_ahead and credit < 0 for target, credit in credits)

    def announce_batch(self, cold: Sequence[Rows]) -> bool:
        """Adds the next batch to the group that is forming. Returns whether the group is full."""
        self._forming.append(cold)
        return len(self._forming) >= self._most_batches or any(
            target.reads_ahead and sum(len(batch[i]) for batch in self._forming) >= self._credits[i]
            for i, target in enumerate(self.targets)
        )

    def close_group(self) -> None:
        """Makes a group of the batches that were announced. Its cycle starts at the next turn."""
        if not self._forming:
            return
        stripes = []
        for i, target in enumerate(self.targets):
            rows = sorted_distinct(np.concatenate([batch[i] for batch in self._forming]))
            self._credits[i] -= len(rows)
            stripes.append(self._by_stripe(i, target.to_sweep(rows)))
        self.announced += len(self._forming)
        self._forming.clear()
        turns = range(self._turn, self._turn + self.stripes)
        leases: list[list[Rows]] = [[] for _ in self.targets]
        self.groups.append(BatchGroup(self.announced, turns, stripes, leases, [0] * len(leases)))

    def release(self, unfinished: int) -> None:
        """Lets go of the groups whose batches all come before number `unfinished`."""
        while self.groups and self.groups[0].stop <= unfinished:
            self._release(self.groups.popleft())

    def batch_to_wait_for(self) -> int | None:
        """The batch that training must reach before the next turn has room, or None to go on."""
        complete = sum([group.turns.stop <= self._turn for group in self.groups])
        # A turn that has begun may not have taken its slots yet.
        turns = [*self._unread.copy(), self._turn]
        for i, target in enumerate(self.targets):
            needed = [
                group.rows[i][turn % self.stripes].size
                for group in self.groups
                for turn in turns
                if turn in group.turns
            ]
            held, size = target.usage()
            if complete > self._most_complete or (complete and held + sum(needed) > size):
                return self.groups[0].stop
        return None

    def begin_turn(self) -> tuple[range, list[BatchGroup]]:
        """Returns the arguments for `read`."""
        before, self._rooms = self._rooms, [target.room for target in self.targets]
        if any(now < room for now, room in zip(self._rooms, before, strict=True)):
            raise Outdated  # Starting again frees the other sweep's part of the room at once.
        for i, credit in enumerate(self._credits):
            quota = self._quota(i)
            self._credits[i] = min(max(credit, -self.stripes * quota), quota / 2) + quota
        self._unread.add(self._turn)
        self._turn += 1
        return range(self._turn - 1, self._turn), list(self.groups)

    def read(self, turns: range, groups: list[BatchGroup]) -> int:
        """Reads what `groups` want in `turns`.

        Once the earlier turns are read too, so are all batches before the number that it returns.
        """
        open_turns = range(max(turns.start, groups[0].turns.start), turns.stop) if groups else ()
        for i, target in enumerate(self.targets):
            wanted = [
                (group, group.rows[i][turn % self.stripes])
                for group in groups
                for turn in open_turns
                if turn in group.turns
            ]
            # The first cycle picks up the hot rows on its way.
            passed = range(*self._edges[i][np.minimum([turns.start, turns.stop], self.stripes)])
            leases = target.hold([rows for _, rows in wanted], passed)
            for (group, _), lease in zip(wanted, leases, strict=True):
                group.leases[i].append(lease)
                group.lease_counts[i] += lease.size
        self._unread.difference_update(turns)
        return max([group.stop for group in groups if group.turns.stop <= turns.stop], default=0)

    def pause(self) -> None:
        """Lets go of every slot. The rows stay cached until someone else needs the room."""
        self._forming.clear()
        for group in self.groups:
            self._release(group)
        for target in self.targets:
            target.pause()

    def resume(self) -> int:
        """Takes back what `pause` let go, and reads again whatever was evicted meanwhile."""
        return self.read(range(self._turn), list(self.groups))

    def _choose_stripes(self, sample: Sequence[Rows], ahead: int) -> int:
        """Returns the number of stripes, and clears `reads_ahead` of targets with too few slots."""
        affordable = list(map(int, map(stripes_for, self._rooms, map(len, sample))))
        for target, stripes in zip(self.targets, affordable, strict=True):
            target.reads_ahead &= stripes > 0
        worthwhile = max(ahead * sum(map(len, sample)) // _ROWS_PER_TURN, _FEWEST_STRIPES)
        pairs = zip(self.targets, affordable, strict=True)
        stretched = [int(stripes / target.windows.mean) for target, stripes in pairs if stripes]
        most = min(worthwhile, _MOST_STRIPES / min(t.windows.mean for t in self.targets))
        return min([ahead // math.ceil(ahead / most), *stretched])

    def _by_stripe(self, i: int, rows: Rows) -> list[Rows]:
        """Divides a new group's sorted rows among the turns of the cycle."""
        target = self.targets[i]
        if target.zones is None or len(target.windows.by_zone) == 1:
            return _cut(rows, rows.searchsorted(self._edges[i][1:-1].astype(rows.dtype)))
        cycles = np.ceil(target.windows.by_zone * self.stripes).astype(np.int64)
        last_turn = self._turn + self.stripes - 1
        # By zone and by the zone's own stripe, the last of the group's turns that reads it.
        turns = last_turn - (last_turn - np.arange(self.stripes)) % cycles[:, None]
        zones = target.zones.take(rows).astype(np.int64)
        own_stripes = (rows - target.span.start) * cycles.take(zones) // len(target.span)
        stripes = (turns % self.stripes).astype(np.int16).take(zones * self.stripes + own_stripes)
        stops = np.bincount(stripes, minlength=self.stripes).cumsum()
        return _cut(rows.take(np.argsort(stripes, kind="stable")), stops[:-1])

    def _release(self, group: BatchGroup) -> None:
        for target, leases in zip(self.targets, group.leases, strict=True):
            target.release(leases)
        group.lease_counts[:] = [0] * len(self.targets)

    def _quota(self, i: int) -> float:
        """The rows per group that fill the room. Groups that want the same row share its slot."""
        leases = sum([group.lease_counts[i] for group in self.groups])
        sharing = max(leases / max(self.targets[i].usage()[0], 1), 1)
        stripes = self.stripes * self.targets[i].windows.mean
        return float(sharing * group_rows(self.targets[i].room, stripes))


def _cut(rows: Rows, places: Rows) -> list[Rows]:
    """`np.split`, which takes several calls of Python for each part."""
    return [rows[start:stop] for start, stop in itertools.pairwise([0, *places.tolist(), None])]
