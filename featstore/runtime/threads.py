"""Background threads that always come to an end, and an ordered parallel map on them."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from featstore.runtime.forks import reset_in_children
from featstore.runtime.registry import Registry

T = TypeVar("T")
R = TypeVar("R")
_LONGEST_JOIN_SECONDS = 30  # A user's transform may never return.
# The collector may close a loader on a thread whose lock the loader's threads are waiting for.
_JOIN_SECONDS_IN_COLLECTOR = 0.2


class Stopped(BaseException):
    """Unwinds a thread whose crew was told to stop."""


class Crew:
    """Threads that wait on common state. They are stopped at exit, if not before."""

    def __init__(self) -> None:
        # Not a Condition, whose lock Ctrl-C can leave held or released.
        self._waiting: set[SimpleQueue[None]] = set()
        self.stopped = False
        self._threads: list[threading.Thread] = []
        self._is_inherited = False
        _crews().add(self)
        reset_in_children(self)

    def start(self, name: str, target: Callable[[], None]) -> None:
        def run() -> None:
            with contextlib.suppress(Stopped):
                target()

        self._threads.append(threading.Thread(target=run, name=f"featstore-{name}", daemon=True))
        self._threads[-1].start()

    def wait_until(self, ready: Callable[[], object]) -> None:
        if self._is_inherited:
            raise RuntimeError(
                "this epoch was begun before this process was forked, and its threads stayed with "
                "the parent; begin a new one here"
            )
        wakes: SimpleQueue[None] = SimpleQueue()
        try:
            self._waiting.add(wakes)
            while not (self.stopped or ready()):
                wakes.get()
        finally:
            self._waiting.discard(wakes)
        if self.stopped:
            raise Stopped

    def notify(self) -> None:
        for wakes in self._waiting.copy():
            wakes.put(None)

    def stop(self) -> None:
        self.stopped = True
        self.notify()
        for thread in self._threads:  # Late in an exit, none is alive and globals may be gone.
            if thread.is_alive() and thread is not threading.current_thread():
                hurried = _crews().is_collecting
                thread.join(_JOIN_SECONDS_IN_COLLECTOR if hurried else _LONGEST_JOIN_SECONDS)

    def reset_after_fork(self) -> None:
        self._is_inherited = True


class _Crews(Registry[Crew]):
    """Stops all crews at exit, and knows whether the garbage collector is running."""

    def __init__(self) -> None:
        super().__init__()
        self._phases = OrderedDict.fromkeys(["start", "stop"])
        on_phase: Any = self._phases.move_to_end  # One in Python could swallow a Ctrl-C.
        gc.callbacks.append(on_phase)
        atexit.register(self._stop_all)

    @property
    def is_collecting(self) -> bool:
        return next(reversed(self._phases.copy())) == "start"

    def _stop_all(self) -> None:
        for crew in reversed(self.alive()):
            crew.stop()


_crews = functools.cache(_Crews)


class OrderedMap(Generic[T, R]):
    """`map`, with up to `depth` results under way on `threads` threads. It must be closed.

    `items` is advanced by one thread at a time. An error is raised in its item's turn.
    """

    def __init__(
        self, work: Callable[[T], R], items: Iterator[T], threads: int, depth: int
    ) -> None:
        self._work, self._items, self._threads, self._depth = work, items, threads, depth
        self._crew, self._pulling = Crew(), threading.Lock()
        self._outcomes: dict[int, _Outcome] = {}
        self._pulled = self._taken = 0
        self._exhausted = False

    def __iter__(self) -> Iterator[R]:
        for _ in range(self._threads):
            self._crew.start("worker", self._run)
        while True:
            self._crew.wait_until(lambda: self._taken in self._outcomes)
            if self._outcomes[self._taken].value is _END:
                return
            self._taken += 1
            self._crew.notify()
            yield self._outcomes.pop(self._taken - 1).result()

    def close(self) -> None:
        self._crew.stop()
        while self._outcomes:
            self._outcomes.popitem()[1].discard()

    def _run(self) -> None:
        while True:
            self._run_one()  # In a call of its own, so that no result outlives its turn.

    def _run_one(self) -> None:
        with self._pulling:
            self._crew.wait_until(
                lambda: self._exhausted or self._pulled - self._taken < self._depth
            )
            if self._exhausted:
                raise Stopped
            number, self._pulled = self._pulled, self._pulled + 1
            item = _Outcome(next, self._items, _END)
            self._exhausted = item.is_last
        self._outcomes[number] = item if item.is_last else _Outcome(self._work, item.value)
        self._crew.notify()


class Replay(Generic[T]):
    """Lets several readers take the items of one iterator, which runs once and in order."""

    def __init__(self, items: Iterator[T], first: int = 0) -> None:
        self._items, self._next = items, first
        self._outcomes: dict[int, _Outcome] = {}
        self._last: _Outcome | None = None
        self._pulling = threading.Lock()

    def peek_from(self, first: int) -> Iterator[T]:
        """The items from number `first`, which must not have been taken."""
        for number in itertools.count(first):
            if (outcome := self._get(number)).is_last:
                return
            yield outcome.value

    def take_from(self, first: int, wait_for: Callable[[int], object]) -> Iterator[T]:
        """Forgets each item, and raises the iterator's error. `wait_for` lets peekers go first."""
        for number in itertools.count(first):
            wait_for(number)
            if self._get(number).value is _END:
                return
            yield self._outcomes.pop(number).result()

    def _get(self, number: int) -> _Outcome:
        if number >= self._next:
            with self._pulling:
                while number >= self._next and self._last is None:
                    outcome = self._outcomes[self._next] = _Outcome(next, self._items, _END)
                    self._last = outcome if outcome.is_last else None
                    self._next += 1
        return self._outcomes.get(number) or _Outcome(lambda: _END)


_END = object()


class _Outcome:
    """What a call returned or raised."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.value: Any = None
        self._errors: list[BaseException] = []
        try:
            self.value = function(*args)
        except BaseException as error:
            self._errors.append(error)
        self.is_last = self.value is _END or bool(self._errors)

    def result(self) -> Any:
        if self._errors:
            raise self._errors.pop()  # Keeping it would make a cycle through its traceback.
        return self.value

    def discard(self) -> None:
        """An error's frames refer back to it, and would keep all they hold until a collection."""
        self._errors.clear()
