"""Chooses between a loader's threads and the caller's, by how fast the caller's loop runs.

Threads gain nothing on work that is mostly Python, nor where training fills every core. They then
slow training itself, which no wait shows, so whole steps are timed.
"""

from __future__ import annotations

import statistics
import time
from collections import deque
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")
_TRIAL, _GROWTH, _LONGEST_STRETCH, _REMEMBERED = 16, 4, 1024, 64
"""In batches."""
_CLEAR_LOSS = 1.2
_HANDOVER_SECONDS = 150e-6
"""What it costs to take a batch from a thread."""


class Pace:
    """The faster way gets ever longer stretches, each followed by a trial of the other."""

    # The first batch, which may have kernels to load, is a trial that cannot be won.
    on_threads, left = False, 1
    """The way to prepare the coming batches, and how many."""

    def __init__(self) -> None:
        self._to_beat: float | None = 0.0
        """In a trial, the other way's seconds a step."""
        self._stretch = _TRIAL // _GROWTH
        self._steps: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED)

    def timed(self, batches: Iterator[T]) -> Iterator[T]:
        asked = time.perf_counter()
        for batch in batches:
            given = time.perf_counter()
            yield batch
            waited, asked = given - asked, time.perf_counter()
            self.note(waited, asked - given)

    def note(self, waited: float, trained: float) -> None:
        self._steps.append((waited, trained))
        self.left -= 1
        if self.left <= 0 or self._is_hopeless():
            self._choose()

    def _is_hopeless(self) -> bool:
        """Only a trial without threads can end early, as threads have batches under way."""
        if self.on_threads or self._to_beat is None or len(self._steps) < 2:
            return False
        return min(map(sum, self._steps)) > _CLEAR_LOSS * self._to_beat

    def _choose(self) -> None:
        wait, step = self._take_timings()
        if self._to_beat is not None:
            self._end_trial(is_won=step < self._to_beat)
        elif self.on_threads or wait > _HANDOVER_SECONDS:
            self.on_threads, self.left, self._to_beat = not self.on_threads, _TRIAL, step
        else:
            self._stretch_further()

    def _take_timings(self) -> tuple[float, float]:
        """The typical wait and whole step since the last call."""
        waits, trainings = zip(*self._steps, strict=True)
        self._steps.clear()
        # Waits come in bursts, and only the longest is a fluke. Training may pause to validate.
        wait = statistics.fmean(sorted(waits)[:-1] or waits)
        return wait, wait + statistics.median(trainings)

    def _end_trial(self, is_won: bool) -> None:
        self._to_beat = None
        if is_won:
            self._stretch = _TRIAL
        else:
            self.on_threads = not self.on_threads
        self._stretch_further()

    def _stretch_further(self) -> None:
        self.left = self._stretch = min(self._stretch * _GROWTH, _LONGEST_STRETCH)
