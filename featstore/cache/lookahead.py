"""A thread that learns the hot rows and sweeps the disk ahead of a stream of batches.

It only warms caches. The reads that follow are right whatever it has or has not done.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from typing import Any, Protocol, TypeVar

from featstore.cache.budget import Account, Budget
from featstore.cache.placement import (
    MOST_PROFILED_BATCHES,
    FrequencyCounter,
    Profile,
)
from featstore.cache.sweep import Group, Sweep
from featstore.cache.table import ClosedError, Table
from featstore.cache.track import Outdated, Rows, Track
from featstore.dtypes import Ids
from featstore.runtime import pages
from featstore.runtime.device import Device
from featstore.runtime.threads import Crew, OrderedMap, Stopped

T = TypeVar("T")
_FEWEST_PROFILED_BATCHES = 8
_TRIMMING_SECONDS = 2  # Faulting the pages in again takes some milliseconds.


Accounts = Mapping[Any, Account]
Wanted = Callable[[Any], Ids]
"""Gives the ids that one batch will read from the feature with a key."""


class Future(Protocol):
    def __call__(self, first: int, digest: Callable[[Wanted], T]) -> Generator[T, None, None]:
        """`digest` of each batch from number `first` on."""


class Lookahead:
    """Call `wait_for` before reading a batch's rows, and `finish` after.

    Args:
        accounts: gives the features by key. They may be replaced at any time.
        ahead: the most batches to look ahead.
        is_training: whether these batches' hot rows should replace those learned from evaluation.
    """

    def __init__(self, accounts: Callable[[], Accounts], ahead: int, is_training: bool) -> None:
        self.has_profiled = False
        self._accounts, self._ahead, self._is_training = accounts, ahead, is_training
        self._sweep: Sweep | None = None
        self._unfinished = 0
        self._is_interrupted = False
        self._finishing = threading.Lock()
        self._trimmed_at = time.monotonic()

    def open(self) -> bool:
        """Is there anything to plan? Tables that fit are loaded here, where Ctrl-C reaches."""
        accounts = self._admitted().values()
        unplanned = [a for a in accounts if not (self._ahead and a.table.capacity.slots)]
        for account in unplanned:
            account.open()
        return len(unplanned) < len(accounts)

    def start(self, first: int, future: Future, device: Device) -> None:
        """Goes on from where `stop` left off, if that was at batch `first`."""
        if first != self._unfinished or not (self._sweep and self._sweep.groups):
            self._sweep = None
        self._ready: float = first
        self._unfinished = first
        self._finished: set[int] = set()
        self._errors: list[Exception] = []
        self._crew, self._device = Crew(), device
        self._crew.start("lookahead", lambda: self._run(future))

    def wait_for(self, number: int) -> None:
        self._crew.wait_until(lambda: number < self._ready)
        if self._errors:
            raise self._errors[0]

    def finish(self, number: int) -> None:
        with self._finishing:
            self._finished.add(number)
            while self._unfinished in self._finished:
                self._finished.remove(self._unfinished)
                self._unfinished += 1
        self._crew.notify()

    def stop(self) -> None:
        self._crew.stop()
        self._errors = []
        if time.monotonic() - self._trimmed_at > _TRIMMING_SECONDS:
            pages.trim_heap()  # Or each epoch's threads would add to the peak.
            self._trimmed_at = time.monotonic()

    def _run(self, future: Future) -> None:
        try:
            self._device.adopt_thread()
            while not self._plan(future):
                self._sweep = None
        except (OSError, ClosedError):  # The batch that needs those rows will raise it itself.
            self._sweep = None
        except Exception as error:
            self._errors.append(error)
        finally:
            self._publish(math.inf)

    def _plan(self, future: Future) -> bool:
        """Returns False if it must start again."""
        accounts = self._admitted()
        self._learn(accounts, future)
        tracks = _tracks(accounts)
        if self._sweep and [t.slots for t in self._sweep.tracks] != [t.slots for t in tracks]:
            self._sweep = None
        try:
            for track in tracks:
                track.slots.sweeps.add(self)
            if tracks:
                self._drive(self._sweep.tracks if self._sweep else tracks, future)
        except Outdated:
            return False
        finally:
            for track in tracks:
                track.slots.sweeps.discard(self)
            if self._sweep:
                self._sweep.pause()
        return True

    def _admitted(self) -> Accounts:
        accounts = self._accounts()
        for account in accounts.values():
            account.admit()
        return accounts

    def _learn(self, accounts: Accounts, future: Future) -> None:
        """Profiles the tables that could have hot rows and do not know them."""
        counters = {}
        for key, (table, _, _) in accounts.items():
            known = table.profile and (table.profile.is_training or not self._is_training)
            if (residence := table.residence) and table.capacity.affords_hot_rows and not known:
                counters[key] = FrequencyCounter(residence.cacheable)
        if not counters:
            return
        batches = min(max(self._ahead, _FEWEST_PROFILED_BATCHES), MOST_PROFILED_BATCHES)
        coming = future(int(self._ready), lambda wanted: [wanted(key) for key in counters])
        with contextlib.closing(coming):
            for batch in self._until_stopped(itertools.islice(coming, batches)):
                for counter, ids in zip(counters.values(), batch, strict=True):
                    counter.add(ids)
        learned: dict[Budget, dict[Table, Profile]] = {}
        for key, counter in counters.items():
            if counter.batches:
                table, budget, _ = accounts[key]
                learned.setdefault(budget, {})[table] = counter.profile(self._is_training)
        for budget, profiles in learned.items():
            budget.learn(profiles)
        self.has_profiled = True

    def _drive(self, tracks: list[Track], future: Future) -> None:
        def cold(wanted: Wanted) -> list[Rows]:
            return [track.cold(wanted(track.key)) for track in tracks]

        sweep = self._sweep
        first = sweep.announced if sweep else int(self._ready)
        with contextlib.closing(future(first, cold)) as batches:
            coming = self._until_stopped(batches)
            if sweep:
                sweep.release(self._unfinished)
                self._publish(sweep.resume())
            elif (sample := next(coming, None)) is not None:
                sweep = self._sweep = Sweep(tracks, sample, first, self._ahead)
                coming = itertools.chain([sample], coming)
            else:
                return
            for track in tracks:
                if not track.reads_ahead:
                    track.slots.sweeps.discard(self)
            # One turn is prepared while another is read, so that the disk never rests.
            turns = OrderedMap(partial(self._read, sweep), self._turns(sweep, coming), 2, 2)
            try:
                for ready in turns:
                    self._publish(ready)
            finally:
                self._interrupt(turns)
        self._publish(math.inf)
        while sweep.groups:
            self._release_until(sweep, sweep.groups[0].stop)

    def _read(self, sweep: Sweep, turn: tuple[range, list[Group]]) -> int:
        self._device.adopt_thread()
        return sweep.read(*turn)

    def _turns(self, sweep: Sweep, coming: Iterator[list[Rows]]) -> Iterator[Any]:
        if not any(track.reads_ahead for track in sweep.tracks):
            coming = iter(())
        while sweep.is_overdrawn or any(map(sweep.announce, coming)) or not sweep.is_idle:
            self._release_until(sweep, 0)
            while (stop := sweep.awaited()) is not None:
                self._release_until(sweep, stop)
            yield sweep.begin_turn()

    def _interrupt(self, turns: OrderedMap[Any, int]) -> None:
        """After an error, a thread may be waiting for room that will never be made."""
        self._is_interrupted = True
        self._crew.notify()
        turns.close()
        self._is_interrupted = False

    def _publish(self, ready: float) -> None:
        if ready > self._ready:
            self._ready = ready
            self._crew.notify()

    def _release_until(self, sweep: Sweep, stop: int) -> None:
        """Waits for the batches before number `stop`, and releases all that are finished."""
        self._crew.wait_until(lambda: stop <= self._unfinished or self._is_interrupted)
        if self._is_interrupted:
            raise Stopped
        sweep.release(self._unfinished)

    def _until_stopped(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            if self._crew.stopped:
                raise Stopped
            yield item


def _tracks(accounts: Accounts) -> list[Track]:
    tracks = []
    for key, account in accounts.items():
        account.open()
        tracks += account.table.tracks(key)
    return tracks
