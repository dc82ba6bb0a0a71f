"""A thread that learns the hot rows and sweeps the disk ahead of a stream of batches.

It only warms caches. The reads that follow are right whatever it has or has not done.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from featstore.background import Crew, Stopped
from featstore.cache.budget import Account
from featstore.cache.placement import MOST_PROFILED_BATCHES, FrequencyCounter
from featstore.cache.sweep import CachesRebuilt, Rows, Sweep, Track
from featstore.dtypes import Ids

T = TypeVar("T")
_FEWEST_PROFILED_BATCHES = 8


class Future(Protocol):
    def __call__(self, first: int, digest: Callable[[list[Ids]], T]) -> Generator[T, None, None]:
        """`digest` of each account's ids, for the batches from number `first` on."""


class Lookahead:
    """Call `wait_for` before reading a batch's rows, and `finish` after.

    Args:
        ahead: the most batches to look ahead.
        is_training: whether these batches' hot rows should replace those learned from evaluation.
    """

    def __init__(self, accounts: Sequence[Account], ahead: int, is_training: bool) -> None:
        self.accounts = list(accounts)
        self.has_profiled = False
        self._ahead, self._is_training = ahead, is_training
        self._sweep: Sweep | None = None
        self._unfinished = 0

    def open(self) -> bool:
        """Says whether there is anything to plan. Loads tables that fit, where Ctrl-C can stop it."""
        for account in self.accounts:
            account.admit()
        planned = [bool(self._ahead and account.table.capacity.slots) for account in self.accounts]
        for account in itertools.compress(self.accounts, [not plan for plan in planned]):
            account.open()
        return any(planned)

    def start(self, first: int, future: Future) -> None:
        """Goes on from where `stop` left off, if that was at batch `first`."""
        if first != self._unfinished:
            self._sweep = None
        self._ready: float = first
        self._unfinished = first
        self._finished: set[int] = set()
        self._errors: list[Exception] = []
        self._crew = Crew()
        self._crew.start("lookahead", lambda: self._run(future))

    def wait_for(self, number: int) -> None:
        self._crew.wait_until(lambda: number < self._ready or self._errors)
        if number >= self._ready:
            raise self._errors[0]

    def finish(self, number: int) -> None:
        with self._crew.changed:
            self._finished.add(number)
            while self._unfinished in self._finished:
                self._finished.remove(self._unfinished)
                self._unfinished += 1
            self._crew.changed.notify_all()

    def stop(self) -> None:
        self._crew.stop()
        self._errors = []

    def _run(self, future: Future) -> None:
        while True:
            try:
                self._learn(future)
                with self._tracks() as tracks:
                    self._drive(tracks, future)
                return
            except CachesRebuilt:
                self._sweep = None
            except Exception as error:
                self._sweep = None
                self._errors.append(error)
                self._crew.notify()
                return

    def _learn(self, future: Future) -> None:
        """Profiles the tables that have slots and do not know their hot rows."""
        counters: dict[int, FrequencyCounter] = {}
        for i, (table, _, device) in enumerate(self.accounts):
            device.adopt_thread()
            self.accounts[i].admit()
            known = table.profile and (table.profile.is_training or not self._is_training)
            if (residence := table.residence) and table.capacity.slots and not known:
                counters[i] = FrequencyCounter(residence.cacheable)
        if not counters:
            return
        batches = min(max(self._ahead, _FEWEST_PROFILED_BATCHES), MOST_PROFILED_BATCHES)
        with contextlib.closing(future(int(self._ready), list)) as coming:
            for ids in self._until_stopped(itertools.islice(coming, batches)):
                for i, counter in counters.items():
                    counter.add(ids[i])
        for budget in {self.accounts[i].budget for i in counters}:
            budget.learn(
                {
                    self.accounts[i].table: counter.profile(self._is_training)
                    for i, counter in counters.items()
                    if self.accounts[i].budget is budget
                }
            )
        self.has_profiled = True

    @contextlib.contextmanager
    def _tracks(self) -> Iterator[dict[int, Track]]:
        """The accounts that have slots, by position. The sweep's leases end with the block."""
        tracks = {}
        for i, account in enumerate(self.accounts):
            account.open()
            if (tiers := account.table.tiers) and tiers.slots:
                tracks[i] = Track(account.table, tiers)
                tiers.slots.sweeps.add(self)
        slots = [track.slots for track in tracks.values()]
        if self._sweep and slots != [track.slots for track in self._sweep.tracks]:
            self._sweep = None
        try:
            yield dict(zip(tracks, self._sweep.tracks, strict=True)) if self._sweep else tracks
        finally:
            for table in slots:
                table.sweeps.discard(self)
            if self._sweep:
                self._sweep.pause()

    def _drive(self, tracks: dict[int, Track], future: Future) -> None:
        def cold(ids: list[Ids]) -> list[Rows]:
            return [track.cold(ids[i]) for i, track in tracks.items()]

        first = self._sweep.announced if self._sweep else int(self._ready)
        with contextlib.closing(future(first, cold)) as batches:
            coming = self._until_stopped(batches)
            if self._sweep is not None:
                self._sweep.resume()
                self._publish(self._sweep)
            elif tracks and (sample := next(coming, None)) is not None:
                self._sweep = Sweep(list(tracks.values()), sample, first, self._ahead)
                coming = itertools.chain([sample], coming)
            sweep = self._sweep
            if sweep and any(track.reads_ahead for track in sweep.tracks):
                for batch in coming:
                    if sweep.announce(batch):
                        self._turn(sweep)
        while sweep and not sweep.is_idle:
            self._turn(sweep)
        self._ready = math.inf
        self._crew.notify()
        if sweep:
            self._wait_for_room(sweep, groups=0)

    def _turn(self, sweep: Sweep) -> None:
        self._wait_for_room(sweep, groups=1)
        sweep.turn()
        self._publish(sweep)

    def _publish(self, sweep: Sweep) -> None:
        if sweep.complete:
            self._ready = max(self._ready, sweep.complete[-1].stop)
            self._crew.notify()

    def _wait_for_room(self, sweep: Sweep, groups: int) -> None:
        """Releases the groups that have been read, until at most `groups` are still in use."""
        complete = sweep.complete
        self._crew.wait_until(
            lambda: len(complete) <= groups or complete[-groups - 1].stop <= self._unfinished
        )
        while complete and complete[0].stop <= self._unfinished:
            complete.popleft().release()

    def _until_stopped(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            if self._crew.stopped:
                raise Stopped
            yield item
