"""Lets reads that each want rows from all over a file share their passes over it."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from featstore.dtypes import Ids

_MOST_STRIPES = 48
_SMALLEST_STRIPE = 1 << 20


class Delivery(NamedTuple):
    """`out[positions]` is to get the sorted `rows`."""

    rows: Ids
    out: Tensor
    positions: Ids

    def within(self, start: int, stop: int) -> Delivery:
        part = slice(*self.rows.searchsorted([start, stop]))
        return Delivery(self.rows[part], self.out, self.positions[part])


class _Rider:
    """A read that has joined the cycle."""

    def __init__(self, delivery: Delivery, stripes: int) -> None:
        self.delivery, self.unclaimed = delivery, stripes
        self.outcomes: queue.SimpleQueue[bool] = queue.SimpleQueue()
        """For each stripe that has been read, whether that succeeded."""


class SharedPass:
    """Reads the table in a cycle of stripes, for all the threads that are in `fetch`.

    A read joins wherever the cycle is, and leaves after one whole turn of it. The threads of those
    reads do the work: each takes the next stripe, and delivers its rows to all of them.
    """

    def __init__(self, num_rows: int, row_bytes: int) -> None:
        stripes = min(num_rows * row_bytes // _SMALLEST_STRIPE + 1, _MOST_STRIPES)
        self._edges = [num_rows * stripe // stripes for stripe in range(stripes + 1)]
        self._lock = threading.Lock()
        self._riders: list[_Rider] = []
        self._next_stripe = 0
        self._is_shared = False
        """Whether reads have met since the last one began. If not, the next takes no stripes."""

    def fetch(self, own: Delivery, deliver: Callable[[Sequence[Delivery]], object]) -> None:
        """Returns once `own` has its rows. `deliver` reads the rows of several deliveries."""
        stripes = len(self._edges) - 1
        rider = _Rider(own, stripes)
        try:
            with self._lock:
                self._riders.append(rider)
                has_company = len(self._riders) > 1
                rider.unclaimed = stripes = stripes * (has_company or self._is_shared)
                self._is_shared = has_company
            while self._read_stripe(rider, deliver):
                pass
            # After a failure, reading alone raises the error only if it is about these rows.
            if not stripes or not all([rider.outcomes.get() for _ in range(stripes)]):  # noqa: C419
                deliver([own])
        finally:
            with self._lock:
                self._riders = [other for other in self._riders if other is not rider]

    def _read_stripe(self, own: _Rider, deliver: Callable[[Sequence[Delivery]], object]) -> bool:
        """Reads the next stripe for all who lack it. Returns False if `own` needs no more."""
        served: list[_Rider] = []
        has_succeeded = False
        try:
            with self._lock:
                if not own.unclaimed:
                    return False
                start, stop = self._edges[self._next_stripe : self._next_stripe + 2]
                self._next_stripe = (self._next_stripe + 1) % (len(self._edges) - 1)
                served = [rider for rider in self._riders if rider.unclaimed]
                for rider in served:
                    rider.unclaimed -= 1
            deliver([rider.delivery.within(start, stop) for rider in served])
            has_succeeded = True
        except OSError:
            pass
        finally:
            for rider in served:
                rider.outcomes.put(has_succeeded)
        return True
