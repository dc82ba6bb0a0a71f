"""The memory that all "auto" budgets of a process share: one pool for the host, one for a card."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from featstore.runtime.registry import reset_in_children

# The rest of a pool is for small tables that come later, so that they need not empty a warm cache.
_DIVIDED_PART = 15 / 16
# A budget keeps its allowance while that is at least this part of what it would be given now.
_CLOSE_ENOUGH = 0.9
# A pool in use keeps its size while that is within these multiples of what it would be now.
_LEAST_KEPT, _MOST_KEPT = 0.5, 1.5


class AutoBudget(Protocol):
    def filled_bytes(self, pool: AutoPool) -> int:
        """How much of its allowance from `pool` is in use, and so no longer counts as free."""

    def refit(self) -> None:
        """Fits its caches to its allowances."""


class AutoPool:
    """A part of the free memory. Reservations come first, and caches divide what they leave.

    Args:
        part: the pool's share of the memory that would be free without it.
        free_memory: gives the bytes that are free now.
    """

    def __init__(self, part: float, free_memory: Callable[[], float]) -> None:
        self._part, self._free_memory = part, free_memory
        self._size, self._divided_among = 0, (0, 0)
        self._needs: weakref.WeakKeyDictionary[AutoBudget, int] = weakref.WeakKeyDictionary()
        self._allowances: weakref.WeakKeyDictionary[AutoBudget, int] = weakref.WeakKeyDictionary()
        self._reserved: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()
        reset_in_children(self)

    def request(self, member: AutoBudget, need: int) -> int:
        """Returns the member's allowance. If `need` is new, call `refit_members` afterwards."""
        with self._lock:
            if need != self._needs.get(member, 0):
                self._measure(ignoring=member)
                self._needs[member] = need
                self._divide()
            elif self._divided_among != (len(self._needs), len(self._reserved)):
                # A member or a reservation has been garbage-collected.
                self._divide()
            return self._allowances.get(member, 0)

    def unreserved(self) -> int:
        """The most that `reserve` can be given."""
        with self._lock:
            self._measure()
            return int(_DIVIDED_PART * self._room)

    def reserve(self, owner: object, size: int) -> None:
        """Sets memory aside that cannot shrink, until `owner` dies or reserves another size."""
        with self._lock:
            if size == self._reserved.get(owner, 0):
                return
            self._reserved[owner] = size
            self._divide()
        self.refit_members()

    def refit_members(self) -> None:
        """Call it with no lock held, as each member takes its own."""
        with self._lock:
            members = [member for member, need in self._needs.items() if need]
        for member in members:
            member.refit()

    def reset_after_fork(self) -> None:
        self._lock = threading.RLock()

    @property
    def _room(self) -> int:
        return max(self._size - sum(self._reserved.values()), 0)

    def _measure(self, ignoring: AutoBudget | None = None) -> None:
        """Sizes the pool from the free memory. Small changes are ignored, as they empty caches."""
        reserved = sum(self._reserved.values())
        filled = sum(member.filled_bytes(self) for member, need in self._needs.items() if need)
        size = int(self._part * max(self._free_memory() + filled + reserved, 0))
        is_in_use = reserved or any(need for m, need in self._needs.items() if m is not ignoring)
        if not (is_in_use and _LEAST_KEPT * size <= self._size <= _MOST_KEPT * size):
            self._size = size

    def _divide(self) -> None:
        """Gives the members equal allowances. What one does not need goes to the others."""
        self._divided_among = len(self._needs), len(self._reserved)
        needs = sorted(self._needs.items(), key=lambda item: item[1])
        fair, kept, left = {}, {}, int(_DIVIDED_PART * self._room)
        for done, (member, need) in enumerate(needs):
            fair[member] = share = min(need, left // (len(needs) - done))
            left -= share
            former = self._allowances.get(member, 0)
            is_close = share < need and _CLOSE_ENOUGH * share <= former <= need
            kept[member] = former if is_close else share
        self._allowances.update(kept if sum(kept.values()) <= self._room else fair)
