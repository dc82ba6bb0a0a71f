"""Background threads that are kept for reuse, the tasks that run on them, and a readers' lock."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import itertools
import threading
import time
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from featstore.runtime.registry import Registry, reset_in_children

T = TypeVar("T")
R = TypeVar("R")
_Inbox = SimpleQueue["tuple[ThreadGroup, Callable[[], None]] | None"]

_LONGEST_STOP_SECONDS = 30  # A user's transform may never return.
# The collector may drop a loader on a thread that holds a lock which the loader's threads need.
_STOP_SECONDS_IN_COLLECTOR = 0.2
_END = object()


class Workers:
    """Threads that are idle between tasks, and end when this object is dropped.

    A thread keeps its role. So it finds the heap memory that it freed in the last epoch, where a
    new thread would be given more.
    """

    def __init__(self) -> None:
        self._idle: dict[str, list[_Inbox]] = defaultdict(list)
        self._threads: dict[threading.Thread, _Inbox] = {}
        weakref.finalize(self, _end_threads, self._threads).atexit = False
        reset_in_children(self)

    def submit(self, role: str, group: ThreadGroup, task: Callable[[], None]) -> None:
        """Runs `task` at once, on an idle thread of that role or else on a new one."""
        idle = self._idle[role]
        try:
            inbox = idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            name = f"featstore-{role}"
            thread = threading.Thread(target=_serve, args=(inbox, idle), name=name, daemon=True)
            self._threads[thread] = inbox
            thread.start()
        inbox.put((group, task))

    def reset_after_fork(self) -> None:
        self._idle.clear()
        self._threads.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, ()


def _serve(inbox: _Inbox, idle: list[_Inbox]) -> None:
    while order := inbox.get():
        group, task = order
        try:
            with contextlib.suppress(Stopped):
                group.raise_if_stopped()  # A task that comes after a stop never counts as running.
                group.running.add(threading.current_thread())
                group.raise_if_stopped()
                task()
            del order, task  # An idle thread must keep no batch, cache or loader alive.
            idle.append(inbox)
        finally:
            group.running.discard(threading.current_thread())
            group.notify(group.running)
        del group


def _end_threads(threads: dict[threading.Thread, _Inbox]) -> None:
    for inbox in threads.values():
        inbox.put(None)
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(_STOP_SECONDS_IN_COLLECTOR)


class Stopped(BaseException):
    """Unwinds a task whose group has been stopped."""


class ThreadGroup:
    """Background tasks that wait for each other, and all stop when the `with` block ends.

    Args:
        parent: The workers to run on, or another group, whose end also stops this one.
    """

    def __init__(self, parent: Workers | ThreadGroup) -> None:
        self._parent = parent if isinstance(parent, ThreadGroup) else None
        self._workers: Workers = parent._workers if isinstance(parent, ThreadGroup) else parent
        # Each waiting thread has a queue, because Ctrl-C can leave a Condition's lock held.
        self._waiting: dict[SimpleQueue[None], object] = (
            self._parent._waiting if self._parent else {}
        )
        self.running: set[threading.Thread] = set()
        self.after_stop: list[Callable[[], object]] = []
        """What to call once the tasks have ended."""
        self._is_stopped = self._is_inherited = False
        thread_groups().add(self)
        reset_in_children(self)

    def start(self, role: str, task: Callable[[], None]) -> None:
        self._workers.submit(role, self, task)

    def map(
        self,
        role: str,
        work: Callable[[T], R],
        items: Iterator[T],
        threads: int,
        depth: int,
        on_demand: bool = False,
    ) -> Iterator[R]:
        """`map`, with up to `depth` results under way on `threads` threads.

        One thread at a time advances `items`. An error is raised in its item's turn. With
        `on_demand`, an item is begun only while the caller is waiting for a result.
        """
        results: dict[int, _Outcome] = {}
        pulling, pulled, taken, is_exhausted = threading.Lock(), 0, 0, False
        awaited = 0

        def may_begin() -> bool:
            is_awaited = awaited == taken and taken not in results
            return is_exhausted or (pulled - taken < depth and (is_awaited or not on_demand))

        def work_on_next() -> None:
            nonlocal pulled, is_exhausted
            with pulling:
                self.wait_until(pulling, may_begin)
                if is_exhausted:
                    raise Stopped
                number, pulled = pulled, pulled + 1
                item = _Outcome(next, items, _END)
                is_exhausted = item.is_last
            results[number] = item if item.is_last else _Outcome(work, item.value)
            self.notify(results)

        def keep_working() -> None:
            while True:
                work_on_next()  # In a call of its own, so that no result outlives its turn.

        def discard_results() -> None:
            while results:
                results.popitem()[1].discard()

        self.after_stop.append(discard_results)
        for _ in range(threads):
            self.start(role, keep_working)
        while True:
            awaited = taken
            if on_demand:
                self.notify(pulling)
            self.wait_until(results, lambda: taken in results)  # noqa: B023
            if results[taken].value is _END:
                return
            taken += 1
            if not on_demand:
                self.notify(pulling)
            yield results.pop(taken - 1).result()

    def wait_until(self, topic: object, is_ready: Callable[[], object]) -> None:
        """Returns once `is_ready()`, which it checks after each `notify(topic)`."""
        wakes: SimpleQueue[None] = SimpleQueue()
        try:
            self._waiting[wakes] = topic
            self.raise_if_stopped()
            while not is_ready():
                wakes.get()
                self.raise_if_stopped()
        finally:
            self._waiting.pop(wakes, None)

    def notify(self, topic: object) -> None:
        for wakes, awaited in self._waiting.copy().items():
            if awaited is topic:
                wakes.put(None)

    def raise_if_stopped(self) -> None:
        if self._is_inherited:
            raise RuntimeError(
                "this epoch was begun before this process was forked, and its threads stayed with "
                "the parent; begin a new one here"
            )
        if self._is_stopped or (self._parent and self._parent._is_stopped):
            raise Stopped

    def stop(self) -> None:
        """Ends every wait in the group, and returns when its tasks have ended."""
        self._is_stopped = True
        for wakes in self._waiting.copy():
            wakes.put(None)
        if self.running:  # At interpreter exit no task runs, and `_await_tasks` may lack globals.
            self._await_tasks()
        while self.after_stop:
            self.after_stop.pop()()

    def reset_after_fork(self) -> None:
        self._is_inherited = True
        self.running.clear()

    def __enter__(self) -> ThreadGroup:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _await_tasks(self) -> None:
        is_hurried = thread_groups().is_collecting
        patience = _STOP_SECONDS_IN_COLLECTOR if is_hurried else _LONGEST_STOP_SECONDS
        deadline = time.monotonic() + patience
        wakes: SimpleQueue[None] = SimpleQueue()
        self._waiting[wakes] = self.running
        with contextlib.suppress(Empty):
            while self.running - {threading.current_thread()}:
                wakes.get(timeout=max(deadline - time.monotonic(), 0))
        del self._waiting[wakes]


class _ThreadGroups(Registry[ThreadGroup]):
    """Stops all groups at exit, and knows whether this thread is running the garbage collector."""

    def __init__(self) -> None:
        super().__init__()
        self._phases: OrderedDict[str, object] = OrderedDict.fromkeys(["start", "stop"])
        self._own_phases = threading.local()
        # The collector calls each of these with "start" or "stop", and with the same new dict. So
        # the last key is its present phase, and only its own thread has that key's value too.
        # They are written in C, as a callback in Python could swallow a Ctrl-C.
        on_phase: list[Any] = [
            functools.partial(setattr, self._own_phases),
            self._phases.__setitem__,
            self._phases.move_to_end,
        ]
        gc.callbacks.extend(on_phase)
        atexit.register(self._stop_all)

    @property
    def is_collecting(self) -> bool:
        phase, details = self._phases.copy().popitem()
        return phase == "start" and getattr(self._own_phases, phase, None) is details

    def _stop_all(self) -> None:
        for group in self.alive():
            group.stop()


thread_groups = functools.cache(_ThreadGroups)


class Replay(Generic[T]):
    """Lets several readers take the items of one iterator, which runs once and in order."""

    def __init__(self, items: Iterator[T], first: int = 0) -> None:
        self._items, self._next = items, first
        self._outcomes: dict[int, _Outcome] = {}
        self._is_exhausted = False
        self._pulling = threading.Lock()

    def peek_from(self, first: int) -> Iterator[T]:
        """The items from number `first`, which must not have been taken."""
        for number in itertools.count(first):
            if (outcome := self._get(number)).is_last:
                return
            yield outcome.value

    def take_from(self, first: int, wait_for: Callable[[int], object]) -> Iterator[T]:
        """Yields and drops each item, after `wait_for(its number)`. Raises the iterator's error."""
        for number in itertools.count(first):
            wait_for(number)
            if self._get(number).value is _END:
                return
            yield self._outcomes.pop(number).result()

    def held(self) -> list[T]:
        """The items that have been made and not yet taken. Any thread may ask."""
        return [outcome.value for outcome in self._outcomes.copy().values() if not outcome.is_last]

    def _get(self, number: int) -> _Outcome:
        if number >= self._next:
            with self._pulling:
                while number >= self._next and not self._is_exhausted:
                    outcome = self._outcomes[self._next] = _Outcome(next, self._items, _END)
                    self._is_exhausted = outcome.is_last
                    self._next += 1
        return self._outcomes.get(number) or _Outcome(lambda: _END)


class _Outcome:
    """What a call returned or raised.

    An error's traceback refers back to this object. So the error is forgotten once it is raised or
    discarded, or all that its frames hold would stay alive until the next garbage collection.
    """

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
            raise self._errors.pop()
        return self.value

    def discard(self) -> None:
        self._errors.clear()


class SharedLock:
    """Readers share it, in `with lock:`. A writer has it alone, and goes before later readers::

        with lock.turn:
            lock.await_readers()
            ...

    A writer takes that plain lock itself, because Ctrl-C can strand a context manager that is
    written in Python. Readers are recorded by thread and not counted, so one that is stranded
    cannot lock its own thread out for good.
    """

    def __init__(self) -> None:
        self.turn = threading.Lock()
        self._readers: set[int] = set()
        self._reader_left = threading.Event()

    def __enter__(self) -> None:
        with self.turn:
            self._readers.add(threading.get_ident())

    def __exit__(self, *exception: object) -> None:
        self._readers.discard(threading.get_ident())
        if self.turn.locked():
            self._reader_left.set()

    def await_readers(self) -> None:
        while self._readers and self._readers - {threading.get_ident()}:
            self._reader_left.wait()
            self._reader_left.clear()
