"""Reads the rows that coming batches will miss, in a cycle over the file.

Batches are announced in groups. Each turn takes in one group and reads one stripe of the file for
every group in the window, so a group is complete after one cycle. A row waits half a cycle on
average, which lets the ring serve twice the batches that a fixed window of its size could.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from featstore.cache.placement import MOST_STRIPES, group_rows, stripes_for
from featstore.cache.track import Outdated, Rows, Track
from featstore.ids import sorted_distinct
from featstore_kernels.slots import Slots

_MOST_SWEPT_GROUPS = 3
_ROWS_PER_TURN = 2048  # With fewer, planning a turn takes longer than reading it.
_ALWAYS_WORTHWHILE = 16  # Stripes. With fewer, the swept groups would reach far past the window.


class Group(NamedTuple):
    stop: int
    """The number of the batch after its last."""
    turns: range
    rows: list[list[Rows]]
    """By track and stripe."""
    leases: list[list[Slots]]
    """By track."""


class Sweep:
    """The state of the cycle. It can be paused between epochs.

    One thread at a time announces batches and begins turns. Any threads may `read` those turns.
    """

    def __init__(self, tracks: list[Track], sample: Sequence[Rows], start: int, ahead: int) -> None:
        """`sample` is a typical batch's cold rows, and `ahead` the most batches in the window."""
        self.tracks = tracks
        self._rings = [track.ring for track in tracks]
        affordable = [
            int(stripes_for(track.ring, len(cold)))
            for track, cold in zip(tracks, sample, strict=True)
        ]
        for track, stripes in zip(tracks, affordable, strict=True):
            track.reads_ahead &= stripes > 0
        worthwhile = max(ahead * sum(map(len, sample)) // _ROWS_PER_TURN, _ALWAYS_WORTHWHILE)
        in_equal_groups = ahead // math.ceil(ahead / min(worthwhile, MOST_STRIPES))
        self.stripes = min([in_equal_groups, *filter(None, affordable)])
        self.announced = start
        """The number of the first batch that is in no group."""
        self.groups: deque[Group] = deque()
        self._edges = [
            t.span.start + np.arange(self.stripes + 1) * len(t.span) // self.stripes for t in tracks
        ]
        self._turn = 0
        self._most_batches = ahead // self.stripes
        self._forming: list[Sequence[Rows]] = []
        self._credits = [self._quota(i) for i in range(len(tracks))]
        """Each turn earns a quota of rows, and each group spends its own."""

    @property
    def is_idle(self) -> bool:
        last_turn = self.groups[-1].turns.stop if self.groups else self.stripes
        return self._turn >= last_turn and not self._forming

    @property
    def is_overdrawn(self) -> bool:
        """Groups are whole batches, so after a large one some turns must pass without any."""
        return any(t.reads_ahead and c < 0 for t, c in zip(self.tracks, self._credits, strict=True))

    def announce(self, cold: Sequence[Rows]) -> bool:
        """Adds the next batch to the forming group, and says whether that is now due."""
        self._forming.append(cold)
        return len(self._forming) >= self._most_batches or any(
            track.reads_ahead and sum(len(batch[i]) for batch in self._forming) >= self._credits[i]
            for i, track in enumerate(self.tracks)
        )

    def release(self, unfinished: int) -> None:
        """Lets go of the groups whose batches all come before number `unfinished`."""
        while self.groups and self.groups[0].stop <= unfinished:
            self._release(self.groups.popleft())

    def awaited(self) -> int | None:
        """How far the batches must get to make room for the next turn, if that can help."""
        swept = sum(group.turns.stop <= self._turn for group in self.groups)
        turns_of_room = min(swept, 2)  # The turn before may not have taken its slots yet.
        is_full = any(
            track.slots.ring.size - track.slots.ring.leased
            < turns_of_room * group_rows(track.ring, self.stripes)
            for track in self.tracks
            if track.reads_ahead
        )
        return self.groups[0].stop if swept > _MOST_SWEPT_GROUPS or is_full else None

    def begin_turn(self) -> tuple[range, list[Group]]:
        """Takes in the forming group, and returns what `read` needs."""
        if any(t.ring < ring for t, ring in zip(self.tracks, self._rings, strict=True)):
            raise Outdated  # Starting again frees the newcomer's share at once.
        self._rings = [track.ring for track in self.tracks]
        if self._forming:
            self._close_group()
        for i, credit in enumerate(self._credits):
            quota = self._quota(i)
            self._credits[i] = min(max(credit, -self.stripes * quota), quota / 2) + quota
        self._turn += 1
        return range(self._turn - 1, self._turn), list(self.groups)

    def read(self, turns: range, groups: list[Group]) -> int:
        """Reads what `groups` want in `turns`.

        Once the earlier turns are read too, so are all batches before the number that it returns.
        """
        for i, track in enumerate(self.tracks):
            wanted = [
                (group, group.rows[i][turn % self.stripes])
                for group in groups
                for turn in range(
                    max(turns.start, group.turns.start), min(turns.stop, group.turns.stop)
                )
            ]
            # The first cycle picks up the hot rows on its way.
            stripes = np.minimum([turns.start, turns.stop], self.stripes)
            hot_rows = track.slots.expected_rows(*self._edges[i][stripes])
            leases = track.hold([rows for _, rows in wanted], hot_rows)
            for (group, _), slots in zip(wanted, leases, strict=True):
                group.leases[i].append(slots)
        return max((group.stop for group in groups if group.turns.stop <= turns.stop), default=0)

    def pause(self) -> None:
        """Lets go of every slot. The rows stay cached until someone else needs the room."""
        self._forming.clear()
        for group in self.groups:
            self._release(group)
        for track in self.tracks:
            track.pause()

    def resume(self) -> int:
        """Takes back what `pause` let go, and reads again whatever was evicted meanwhile."""
        return self.read(range(self._turn), list(self.groups))

    def _release(self, group: Group) -> None:
        for track, leases in zip(self.tracks, group.leases, strict=True):
            track.release(leases)

    def _quota(self, i: int) -> float:
        """The rows per group that fill the ring. Groups that want the same row share its slot."""
        held = sum(sum(map(len, group.leases[i])) for group in self.groups)
        sharing = max(held / max(self.tracks[i].slots.ring.leased, 1), 1)
        return float(sharing * group_rows(self.tracks[i].ring, self.stripes))

    def _close_group(self) -> None:
        stripes = []
        for i, edges in enumerate(self._edges):
            rows = sorted_distinct(np.concatenate([batch[i] for batch in self._forming]))
            self._credits[i] -= len(rows)
            rows = self.tracks[i].to_sweep(rows)
            stripes.append(np.split(rows, rows.searchsorted(edges[1:-1].astype(rows.dtype))))
        self.announced += len(self._forming)
        self._forming.clear()
        turns = range(self._turn, self._turn + self.stripes)
        self.groups.append(Group(self.announced, turns, stripes, [[] for _ in self.tracks]))
