"""Learns the hot rows, and reads the others ahead of a stream of batches.

It only warms caches. The reads that follow are right whatever it has or has not done.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from featstore.cache.budget import Budget, Member
from featstore.cache.placement import MOST_PROFILED_BATCHES, FrequencyCounter, Profile
from featstore.cache.row_cache import ClosedError, RowCache
from featstore.cache.sweep import BatchGroup, Outdated, Rows, Sweep, SweepTarget
from featstore.dtypes import Ids
from featstore.ids import as_integers, flat_ids
from featstore.runtime.devices import CPU, Device, callers_device
from featstore.runtime.threads import Replay, ThreadGroup, Workers

T = TypeVar("T")
R = TypeVar("R")
Caches = Mapping[Any, tuple[RowCache, Device]]
"""By feature key: the feature's cache, and the device that wants its rows."""
IdsOf = Callable[[Any], Ids]
"""Given a feature's key, returns the ids that one batch will read from that feature."""

BATCHES_HELD = 64
"""How far to look ahead where the batches cannot be sampled twice, and so must be kept."""
_FEWEST_PROFILED_BATCHES = 8
_ROWS_READ, _BATCH_FINISHED = object(), object()  # Topics for `ThreadGroup.wait_until`.


class UpcomingBatches(Protocol):
    def __call__(
        self, first: int, digest: Callable[[IdsOf], T], threads: ThreadGroup
    ) -> Iterator[T]:
        """Yields `digest(ids_of)` for each batch from number `first` on, perhaps on `threads`."""


class Prefetcher:
    """Call `wait_for` before reading a batch's rows, and `finish` after.

    Args:
        caches: Gives the caches as they are now. Features may be replaced at any time.
        ahead: The most batches to look ahead.
        is_training: Whether these batches' hot rows should replace those learned from evaluation.
    """

    def __init__(self, caches: Callable[[], Caches], ahead: int, is_training: bool) -> None:
        self.has_profiled = False
        self._caches, self._ahead, self._is_training = caches, ahead, is_training
        self._sweep: Sweep | None = None
        self._unfinished = 0
        """The number of the first batch that has not been finished."""
        self._finishing = threading.Lock()

    def is_needed(self) -> bool:
        """Returns whether any cache needs reading ahead, and opens those that do not.

        So a table that fits is loaded on the caller's thread, where Ctrl-C can stop it.
        """
        is_needed = False
        for cache, device in self._claim_bytes().values():
            if self._ahead and (cache.capacity.slots or cache.source.room_ahead):
                is_needed = True
            else:
                cache.open(device)
        return is_needed

    def start(
        self, threads: ThreadGroup, first: int, upcoming: UpcomingBatches, device: Device
    ) -> None:
        """Runs until `threads` stop. A sweep that was stopped at batch `first` goes on."""
        if first != self._unfinished or not (self._sweep and self._sweep.groups):
            self._sweep = None
        self._ready: float = first
        """The number of the first batch whose rows have not all been read."""
        self._unfinished = first
        self._finished: set[int] = set()
        self._errors: list[Exception] = []
        self._threads, self._device = threads, device
        threads.after_stop.append(self._errors.clear)  # Their tracebacks refer back to this.
        threads.start("prefetcher", partial(self._run, upcoming))

    def wait_for(self, number: int) -> None:
        self._threads.wait_until(_ROWS_READ, lambda: number < self._ready)
        if self._errors:
            raise self._errors[0]

    def finish(self, number: int) -> None:
        with self._finishing:
            self._finished.add(number)
            while self._unfinished in self._finished:
                self._finished.remove(self._unfinished)
                self._unfinished += 1
        self._threads.notify(_BATCH_FINISHED)

    def _run(self, upcoming: UpcomingBatches) -> None:
        try:
            self._device.adopt_thread()
            while True:
                try:
                    return self._prefetch(upcoming)
                except Outdated:
                    self._sweep = None
        except (OSError, ClosedError):  # The batch that needs those rows will raise it itself.
            self._sweep = None
        except Exception as error:
            self._errors.append(error)
        finally:
            self._set_ready(math.inf)

    def _prefetch(self, upcoming: UpcomingBatches) -> None:
        caches = self._claim_bytes()
        self._learn_hot_rows(caches, upcoming)
        targets: list[SweepTarget] = []
        for key, (cache, device) in caches.items():
            cache.open(device)
            targets += cache.prefetch_targets(key)
        if self._sweep and [t.holder for t in self._sweep.targets] != [t.holder for t in targets]:
            self._sweep = None
        targets = self._sweep.targets if self._sweep else targets
        try:
            for target in targets:
                target.prefetchers.add(self)
            if targets:
                with ThreadGroup(self._threads) as threads:
                    self._run_sweep(targets, upcoming, threads)
        finally:
            for target in targets:
                target.prefetchers.discard(self)
            if self._sweep:
                self._sweep.pause()

    def _claim_bytes(self) -> Caches:
        caches = self._caches()
        for cache, device in caches.values():
            cache.claim_bytes(device)
        return caches

    def _learn_hot_rows(self, caches: Caches, upcoming: UpcomingBatches) -> None:
        """Counts the rows of some batches, for the caches that have yet to learn theirs."""
        counters = {}
        for key, (cache, _) in caches.items():
            is_known = cache.profile and (cache.profile.is_training or not self._is_training)
            can_have_some = cache.capacity.affords_hot_rows and not cache.source.room_ahead
            if (access := cache.access) and can_have_some and not is_known:
                counters[key] = FrequencyCounter(access.cacheable)
        if not counters:
            return
        count = min(max(self._ahead, _FEWEST_PROFILED_BATCHES), MOST_PROFILED_BATCHES)
        with ThreadGroup(self._threads) as threads:
            batches = upcoming(int(self._ready), lambda ids_of: [*map(ids_of, counters)], threads)
            for batch in itertools.islice(batches, count):
                threads.raise_if_stopped()
                for counter, ids in zip(counters.values(), batch, strict=True):
                    counter.add(ids)
        learned: dict[Budget, dict[Member, Profile]] = {}
        for key, counter in counters.items():
            if counter.batches:
                cache, _ = caches[key]
                zones = cache.packed_zones()
                profile = counter.profile(self._is_training, zones, cache.table_slots)
                learned.setdefault(cache.budget, {})[cache] = profile
        for budget, profiles in learned.items():
            budget.learn(profiles)
        self.has_profiled = True

    def _run_sweep(
        self, targets: list[SweepTarget], upcoming: UpcomingBatches, threads: ThreadGroup
    ) -> None:
        def cold(ids_of: IdsOf) -> list[Rows]:
            threads.raise_if_stopped()
            return [target.cold(ids_of(target.key)) for target in targets]

        def read(turn: tuple[range, list[BatchGroup]]) -> int:
            self._device.adopt_thread()
            return sweep.read(*turn)

        first = self._sweep.announced if self._sweep else int(self._ready)
        batches = upcoming(first, cold, threads)
        if self._sweep:
            sweep = self._sweep
            sweep.release(self._unfinished)
            self._set_ready(sweep.resume())
        elif (sample := next(batches, None)) is not None:
            sweep = self._sweep = Sweep(targets, sample, first, self._ahead)
            batches = itertools.chain([sample], batches)
        else:
            return
        for target in targets:
            if not target.reads_ahead:
                target.prefetchers.discard(self)
        # One turn is prepared while another is read, so that the disk never rests.
        for ready in threads.map("sweep", read, self._turns(sweep, batches, threads), 2, depth=2):
            self._set_ready(ready)
        self._set_ready(math.inf)
        while sweep.groups:
            self._release_until(sweep, sweep.groups[0].stop, threads)

    def _turns(
        self, sweep: Sweep, batches: Iterator[list[Rows]], threads: ThreadGroup
    ) -> Iterator[tuple[range, list[BatchGroup]]]:
        if not any(target.reads_ahead for target in sweep.targets):
            batches = iter(())
        while sweep.is_overdrawn or any(map(sweep.announce_batch, batches)) or not sweep.is_idle:
            sweep.close_group()
            sweep.release(self._unfinished)
            while (stop := sweep.batch_to_wait_for()) is not None:
                self._release_until(sweep, stop, threads)
            yield sweep.begin_turn()

    def _set_ready(self, ready: float) -> None:
        if ready > self._ready:
            self._ready = ready
            self._threads.notify(_ROWS_READ)

    def _release_until(self, sweep: Sweep, stop: int, threads: ThreadGroup) -> None:
        """Waits for the batches before number `stop`, and releases all that are finished."""
        threads.wait_until(_BATCH_FINISHED, lambda: stop <= self._unfinished)
        sweep.release(self._unfinished)


def prefetch(
    batches: Iterable[T],
    ids: Callable[[T], Any],
    caches_on: Callable[[torch.device], Caches],
    ahead: int,
) -> Iterator[T]:
    """Reads ahead for the batches of any iterable; see `FeatureStore.prefetch`.

    A key with a `type` takes the ids of that type, where a batch's ids are a dict.
    """

    def with_ids() -> Iterator[tuple[T, dict[str | None, Ids], torch.device]]:
        for batch in batches:
            given = ids(batch)
            by_type = given if isinstance(given, Mapping) else {None: given}
            flat = {kind: flat_ids(as_integers(own, "ids")) for kind, own in by_type.items()}
            first = next(iter(by_type.values()), None)
            yield batch, flat, first.device if isinstance(first, torch.Tensor) else CPU
            if threading.current_thread() is not caller:
                card.adopt_thread()  # To a new thread, "cuda" would mean the first card.

    def upcoming(first: int, digest: Callable[[IdsOf], R], threads: ThreadGroup) -> Iterator[R]:
        for _, flat, _ in replay.peek_from(first):
            yield digest(partial(_ids_of, flat))

    replay, caller = Replay(with_ids()), threading.current_thread()
    # The first batch's ids tell where the rows will be wanted.
    device = next((device for _, _, device in replay.peek_from(0)), CPU)
    prefetcher = Prefetcher(partial(caches_on, device), ahead, is_training=False)
    is_needed = prefetcher.is_needed()
    card = callers_device()
    if not is_needed:
        yield from (batch for batch, _, _ in replay.take_from(0, lambda number: None))
        return
    with ThreadGroup(Workers()) as threads:
        prefetcher.start(threads, 0, upcoming, card)
        for number, (batch, _, _) in enumerate(replay.take_from(0, prefetcher.wait_for)):
            yield batch
            prefetcher.finish(number)


def _ids_of(by_type: Mapping[str | None, Ids], key: Any) -> Ids:
    return by_type.get(getattr(key, "type", None), by_type.get(None, np.empty(0, np.int64)))
