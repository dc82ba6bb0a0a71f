"""Shows the lookahead a pipe's coming batches, by sampling them a first time."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, TypeVar

from featstore.cache.lookahead import Lookahead, Wanted
from featstore.cache.placement import MOST_BATCHES_AHEAD
from featstore.dtypes import Ids
from featstore.pipeline.epochs import Epochs
from featstore.pipeline.fetch import wanted_ids
from featstore.pipeline.route import Route
from featstore.pipeline.stages import Job
from featstore.prefetch import BATCHES_HELD
from featstore.runtime.threads import OrderedMap, Replay
from featstore.sampling.minibatch import MiniBatch
from featstore.store import FeatureKey

T = TypeVar("T")
_SAMPLED_AHEAD = 8
_FEWEST_ROWS, _SPARSE = 1 << 14, 8
"""An epoch that reads fewer rows, and less than one in so many, does not repay a sweep."""
_BAD_INPUT = (AttributeError, IndexError, TypeError, ValueError)


class Planner:
    """A loader's link to its lookahead, which it keeps from one epoch to the next."""

    def __init__(self, epochs: Epochs, ahead: int | None, threads: int) -> None:
        self._epochs, self._ahead, self._threads = epochs, ahead, threads
        self._resting: list[Lookahead] = []
        self._epochs_run = 0
        self._most_rows: dict[FeatureKey, int] = {}
        """That any batch has wanted of each feature."""

    @contextlib.contextmanager
    def plan(
        self, route: Route, numbers: range
    ) -> Iterator[tuple[Iterator[Job], Lookahead | None]]:
        """An epoch's jobs after the route's head, and a running lookahead if one would help."""
        jobs = route.in_order(route.head, self._epochs.jobs(numbers))
        ahead = self._automatic(route) if self._ahead is None else self._ahead
        fresh = Lookahead(route.accounts, ahead, is_training=self._epochs.shuffle)
        lookahead = self._resting.pop() if self._resting and ahead else fresh
        if not lookahead.open():
            yield jobs, None
            return

        # A user's transform must run once, so batches that one may have changed are held.
        replay = Replay(jobs, numbers.start) if route.head else None

        def coming(first: int) -> Iterator[Job]:
            if replay:
                return (Job(j.number, j.key, copy.copy(j.batch)) for j in replay.peek_from(first))
            # Only a training loader that the store has seen before is likely to be run again.
            goes_on = self._epochs.shuffle and (self._epochs_run or lookahead.has_profiled)
            return self._epochs.jobs(range(first, sys.maxsize if goes_on else numbers.stop))

        def future(first: int, digest: Callable[[Wanted], T]) -> Generator[T, None, None]:
            def foresee(job: Job) -> T:
                route.device.adopt_thread()
                return digest(partial(self._wanted, job.run(route.samplers).batch))

            foreseen = OrderedMap(foresee, coming(first), self._threads, _SAMPLED_AHEAD)
            # A bad batch ends the future. Its error is raised when its turn comes for real.
            with contextlib.closing(foreseen), contextlib.suppress(*_BAD_INPUT):
                yield from foreseen

        lookahead.start(numbers.start, future, route.device)
        try:
            yield replay.take_from(numbers.start, lookahead.wait_for) if replay else jobs, lookahead
        finally:
            lookahead.stop()
        self._resting[:] = [lookahead]
        self._epochs_run += 1

    def _automatic(self, route: Route) -> int:
        if self._epochs_run and self._most_rows and self._reads_little(route):
            return 0
        return min(BATCHES_HELD if route.head else MOST_BATCHES_AHEAD, len(self._epochs))

    def _reads_little(self, route: Route) -> bool:
        return all(
            self._most_rows.get(key, 0) * len(self._epochs)
            < min(_FEWEST_ROWS, account.table.source.num_rows / _SPARSE)
            for key, account in route.accounts().items()
        )

    def _wanted(self, batch: MiniBatch, key: FeatureKey) -> Ids:
        ids = wanted_ids(batch, key)
        self._most_rows[key] = max(self._most_rows.get(key, 0), len(ids))
        return ids

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_resting": []}
