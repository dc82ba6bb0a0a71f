"""Messages and collective calls between ranks, and the detection of ranks that are lost.

Each communicator has a gloo group of its own, so its traffic never queues behind the model's,
whichever back end the model uses. Three habits of gloo shape this file:

- A wait cannot be interrupted, and it misses a connection that breaks in mid-message. So
  background threads wait for gloo, and the caller waits for them (`Communicator.run`).
- Gloo's collectives do not say which rank failed. So ours send a message to each rank.
- A message may be shorter than the buffer that receives it. So most messages need no separate
  header to announce their size (`IncomingMessage`).
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import enum
import errno
import functools
import logging
import os
import pickle
import resource
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any, NoReturn, TypeVar

import numpy as np
import psutil
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from featstore.dtypes import Bytes

T = TypeVar("T")

POLL_SECONDS = 1.0  # How often a waiting caller checks for a break that gloo has missed.
_FAREWELL_SECONDS = 0.2  # Time for a `Tag.FAREWELL` message to leave behind queued rows.
_QUIET_SECONDS = 10  # How long close() waits before it logs the exception that is being handled.
_FOREVER = timedelta(days=3650)
_SIZE_BYTES = 8
_FIRST_PART_BYTES = 64 << 10
_SPARE_DESCRIPTORS = 8  # For gloo's listening socket and event loop, and the key-value store.


class RankLostError(ConnectionError):
    """Another rank has died, has left without `close()`, or does not answer.

    The message names that rank. The feature or embedding that raised this error can no longer
    reach any other rank, so close it. Its `close()` then returns without waiting for them.
    """


class Tag(enum.IntEnum):
    """The kinds of message. Those of one kind arrive in order, and wait for no other kind."""

    COLLECTIVE = enum.auto()
    REQUEST = enum.auto()
    REPLY = enum.auto()
    ERROR = enum.auto()
    FAREWELL = enum.auto()
    """The last message of a rank that disconnects. It says which rank was lost first."""
    NEVER_SENT = enum.auto()


class Communicator:
    """Connects the ranks of `group`, with its timeout. Creating one is a collective call.

    Only one thread at a time may make collective calls. With no group, this process is alone.

    Attributes:
        rank: This process's number within the group. All methods number ranks in this way.
        names: The global rank of each member, which is how launchers and logs name a process.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that this rank is in, not {group!r}")
        self.names = [0] if group is None else dist.get_process_group_ranks(group)
        self.rank, self.size = 0 if group is None else group.rank(), len(self.names)
        self._peers = [peer for peer in range(self.size) if peer != self.rank]
        self._pid = os.getpid()
        self._failure: str | None = None
        self._severing = threading.RLock()
        self._threads: list[_TaskThread] = []
        self._idle_threads: list[_TaskThread] = []
        self._farewells: dict[int, IncomingMessage] = {}
        self._gloo: Any = None
        if self._peers:
            store, self._timeout = _store_and_timeout(group)
            self._connect(store)
            atexit.register(self.sever)

    # Collective calls.

    def gather(self, call: str, value: T) -> list[T]:
        """Return every rank's value. Ranks whose `call` differs get an error, not a hang."""
        if self.size == 1:
            return [value]
        own = np.frombuffer(pickle.dumps((call, pickle.dumps(value))), np.uint8)

        def swap(peer: int) -> Bytes:
            if peer == self.rank:
                return own
            incoming = IncomingMessage(self, peer, Tag.COLLECTIVE)
            sends = self.send_message(peer, Tag.COLLECTIVE, own)
            message = incoming.wait()
            wait_for(*sends)
            return message

        messages = self.run(swap, range(self.size))
        calls, values = zip(*(pickle.loads(message.data) for message in messages), strict=True)
        if len(set(calls)) > 1:
            raise RuntimeError(f"ranks are in different collective calls: {self._differ(calls)}")
        return [pickle.loads(pickled) for pickled in values]

    def together(self, call: str, work: Callable[[], T]) -> list[T]:
        """Return every rank's `work()`. If it fails on any rank, every rank raises."""
        if self.size == 1:
            return [work()]
        result, own_error = None, None
        try:
            result = work()
        except Exception as error:
            own_error = error
        outcomes: list[Any] = self.gather(call, (result, own_error and pickled_error(own_error)))
        for rank, (_, failure) in enumerate(outcomes):
            if own_error and rank == self.rank:
                raise own_error
            if failure:
                raise self.error_from(rank, failure)
        return [result for result, _ in outcomes]

    def agree(self, call: str, settings: Callable[[], Mapping[str, Any]]) -> None:
        """Raise on every rank unless `settings()` is the same on all."""
        everyone = self.together(call, settings)
        for name in everyone[0]:
            self.check_equal(name, [own[name] for own in everyone])

    def check_equal(self, name: str, gathered: Sequence[Any]) -> None:
        if any(value != gathered[0] for value in gathered):
            raise ValueError(f"ranks disagree about {name}: {self._differ(gathered)}")

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send each rank its count of consecutive `rows`, and return what came, in rank order."""
        out = torch.from_numpy(np.empty((sum(received), *rows.shape[1:]), rows.numpy().dtype))
        outgoing, incoming = rows.contiguous().split(list(sent)), out.split(list(received))

        def swap(peer: int) -> None:
            if peer == self.rank:
                np.copyto(incoming[peer].numpy(), outgoing[peer].numpy())
            else:
                receiving = self.receive(peer, Tag.COLLECTIVE, incoming[peer])
                wait_for(receiving, self.send(peer, Tag.COLLECTIVE, outgoing[peer]))

        self.run(swap, [peer for peer in range(self.size) if sent[peer] or received[peer]])
        return out

    def await_close(self) -> None:
        """Return once every rank has come to close this communicator.

        An exception that is being handled may be harmless, or on its way to end this rank. Only a
        `with` block knows which, so this waits, but logs the exception if the wait is long.
        """
        message = "close() is waiting for the other ranks, while this exception is being handled"
        report = functools.partial(logging.getLogger("featstore").warning, exc_info=sys.exc_info())
        reporter = threading.Timer(_QUIET_SECONDS, report, [message])
        if sys.exc_info()[0] and self.size > 1:
            reporter.start()
        try:
            self.gather("close", None)
        finally:
            reporter.cancel()

    def leave(self) -> None:
        """Disconnect once no rank is still in an earlier call."""
        with contextlib.suppress(RuntimeError, RankLostError):
            self.await_close()
        self.sever()

    # Messages to one rank. Each of these returns at once, with gloo's handle for `wait_for`.

    def send(self, peer: int, tag: Tag, data: Tensor) -> Any:
        return self._connected().send([data], peer, self._gloo_tag(peer, tag))

    def receive(self, peer: int, tag: Tag, out: Tensor) -> Any:
        return self._connected().recv([out], peer, self._gloo_tag(peer, tag))

    def send_message(self, peer: int, tag: Tag, *arrays: NDArray[Any]) -> list[Any]:
        """Send the bytes of `arrays`, one after another, to an `IncomingMessage`."""
        size = np.array([sum(array.nbytes for array in arrays)], np.int64)
        message = np.concatenate([array.ravel().view(np.uint8) for array in (size, *arrays)])
        parts = message[:_FIRST_PART_BYTES], message[_FIRST_PART_BYTES:]
        return [self.send(peer, tag, torch.from_numpy(part)) for part in parts if len(part)]

    # Waiting and failing.

    def run(self, task: Callable[[int], T], ranks: Collection[int]) -> list[T]:
        """Return `task(rank)` for each of `ranks`, all run at the same time.

        The task for this rank runs on the calling thread. Each other runs on a background thread,
        and may wait for messages to and from its rank. Any failure severs the communicator.

        Raises:
            RankLostError: If one of the ranks has gone, or its task outlasts the timeout.
        """
        if os.getpid() != self._pid:
            raise RuntimeError("a forked process cannot reach other ranks; use fs.DataLoader")
        if self._failure:
            raise RankLostError(self._failure)
        finished: SimpleQueue[Any] = SimpleQueue()
        try:
            threads = {peer: self._take_thread() for peer in ranks if peer != self.rank}
            for peer, thread in threads.items():
                thread.tasks.put((task, peer, finished))
            results = {self.rank: task(self.rank)} if self.rank in ranks else {}
            results.update(self._collect(finished, set(threads)))
        except BaseException:  # The other ranks would wait for the rest of this call.
            self.sever("a call to another rank was interrupted")
            raise
        self._idle_threads += threads.values()
        return [results[rank] for rank in ranks]

    def error_from(self, peer: int, pickled: bytes) -> Exception:
        """Return the error that another rank has sent, marked with that rank's name."""
        error: Exception = pickle.loads(pickled)
        error.__cause__ = RuntimeError(f"rank {self.names[peer]} failed")
        return error

    @property
    def is_severed(self) -> bool:
        return self._failure is not None

    def sever(self, reason: str = "the connection to the other ranks is closed") -> None:
        """Disconnect at once. Every wait ends, here and on the other ranks."""
        self._disconnect(reason, farewell=self._has_left(self.rank), seconds=0)

    def _take_thread(self) -> _TaskThread:
        try:
            return self._idle_threads.pop()
        except IndexError:
            self._threads.append(thread := _TaskThread())
            return thread

    def _collect(self, finished: SimpleQueue[Any], awaited: set[int]) -> dict[int, Any]:
        results, start = {}, time.monotonic()
        while awaited:
            seconds_left = start + self._timeout.total_seconds() - time.monotonic()
            try:
                peer, result, error = finished.get(timeout=min(max(seconds_left, 0), POLL_SECONDS))
            except Empty:
                peer, error = next(filter(self._is_gone, awaited), None), None
                if peer is not None:
                    self._fail(self._why_gone(peer))
                if seconds_left <= 0:
                    self._fail(self._are_late(awaited))
                continue
            if isinstance(error, RuntimeError):  # Gloo raises no other type.
                self._fail(self._why_gone(peer), error)
            if error:
                raise error
            results[peer] = result
            awaited.remove(peer)
        return results

    def _is_gone(self, peer: int) -> bool:
        try:
            self.receive(peer, Tag.NEVER_SENT, torch.empty(1, device="cpu"))
        except RuntimeError:
            return True
        # The connection itself stays open while a process that the rank has forked is alive.
        farewell = self._farewells.get(peer)
        return farewell is None or farewell.has_arrived

    def _why_gone(self, peer: int) -> str:
        """Name the rank that was lost first. `peer` may only have disconnected because of it."""
        farewells = self._farewells
        for farewell in (farewells.get(peer), *farewells.values()):
            if farewell and farewell.has_arrived:
                return farewell.first_part().tobytes().decode()
        return self._has_left(peer)

    def _fail(self, reason: str, cause: Exception | None = None) -> NoReturn:
        self._disconnect(reason, farewell=reason, seconds=_FAREWELL_SECONDS)
        raise RankLostError(self._failure) from cause

    def _disconnect(self, reason: str, farewell: str, seconds: float) -> None:
        self._failure = self._failure or reason
        if os.getpid() != self._pid:
            # A forked child must never free gloo, which would unregister its parent's sockets.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        with self._severing:
            if self._gloo is None:
                return
            text, sends = np.frombuffer(farewell.encode(), np.uint8), []
            for peer in self._peers:
                with contextlib.suppress(RuntimeError):
                    sends += self.send_message(peer, Tag.FAREWELL, text)
            time.sleep(seconds)
            # Gloo has no call that ends a wait, but closes its connections if a receive times out.
            for peer in self._peers:
                with contextlib.suppress(RuntimeError):
                    receiving = self.receive(peer, Tag.NEVER_SENT, torch.empty(1, device="cpu"))
                    receiving.wait(timedelta(milliseconds=1))
            for thread in self._threads:
                thread.tasks.put(None)
            # A thread that came back from gloo while the interpreter shut down would abort it.
            # One that was cut off in mid-message never comes back, so the wait has a limit.
            for thread in self._threads:
                thread.join(POLL_SECONDS)
            self._gloo, self._farewells = None, {}
            atexit.unregister(self.sever)

    # Setting up.

    def _connect(self, store: Any) -> None:
        """Meet in the key-value store first, where a rank that cannot connect can say why."""
        own_error = _obstacle_to_connecting(self.size)
        try:
            store.set(f"error/{self.rank}", pickled_error(own_error) if own_error else b"")
            store.add(f"arrived/{self.rank}", 1)
            if not own_error:
                self._await_arrivals(store)
                with _starting_threads_that_never_preempt():
                    self._gloo = dist.ProcessGroupGloo(store, self.rank, self.size, self._timeout)
                self._farewells = {p: IncomingMessage(self, p, Tag.FAREWELL) for p in self._peers}
        except RuntimeError as error:
            raise own_error or RankLostError(
                f"cannot connect to the other ranks: {error}. If they are alive, set "
                "GLOO_SOCKET_IFNAME to a network that all ranks share"
            ) from error
        if own_error:
            raise own_error

    def _await_arrivals(self, store: Any) -> None:
        """Poll, because the store's own wait ignores Ctrl-C and cannot name the missing rank."""
        start = time.monotonic()
        for peer in self._peers:
            while not store.add(f"arrived/{peer}", 0):
                if (waited := time.monotonic() - start) > self._timeout.total_seconds():
                    raise RankLostError(self._are_late([peer]))
                time.sleep(min(0.001 + waited / 10, 0.1))
            if pickled := store.get(f"error/{peer}"):
                raise self.error_from(peer, pickled)

    def _connected(self) -> Any:
        if (gloo := self._gloo) is None:
            raise RuntimeError(self._failure)
        return gloo

    def _gloo_tag(self, peer: int, tag: Tag) -> int:
        """Keep all messages of two ranks on one connection, and spread pairs over interfaces.

        Gloo takes the tag modulo the number of interfaces, and 1 to 8 all divide 840.
        """
        return 840 * tag + (self.rank + peer) % 840

    def _has_left(self, peer: int) -> str:
        name = self.names[peer]
        return f"lost contact with rank {name}: it has died, or has left without calling close()"

    def _are_late(self, peers: Collection[int]) -> str:
        who = " and ".join(f"rank {self.names[peer]}" for peer in sorted(peers))
        return f"{who} did not answer within the group's timeout of {self._timeout}"

    def _differ(self, values: Sequence[Any]) -> str:
        other = next(i for i, value in enumerate(values) if value != values[0])
        return " and ".join(f"rank {self.names[i]} has {values[i]!r}" for i in (0, other))


class IncomingMessage:
    """Starts to receive the next `send_message` of `peer` with this tag.

    A message begins with its size. Only one that overflows the first buffer needs a second part.
    """

    def __init__(self, communicator: Communicator, peer: int, tag: Tag) -> None:
        self._receive = functools.partial(communicator.receive, peer, tag)
        self._buffer = np.empty(_FIRST_PART_BYTES, np.uint8)
        self._size = self._buffer[:_SIZE_BYTES].view(np.int64)
        self._size[0] = -1
        self._receiving = self._receive(torch.from_numpy(self._buffer))

    @property
    def has_arrived(self) -> bool:
        return bool(self._size[0] >= 0)

    def first_part(self) -> Bytes:
        return self._buffer[_SIZE_BYTES : _SIZE_BYTES + self._size[0]]

    def wait(self) -> Bytes:
        wait_for(self._receiving)
        first, message = self.first_part(), np.empty(self._size[0], np.uint8)
        message[: len(first)] = first
        if len(message) > len(first):
            wait_for(self._receive(torch.from_numpy(message[len(first) :])))
        return message


class _TaskThread(threading.Thread):
    """Runs the tasks of `Communicator.run` until it is given None."""

    def __init__(self) -> None:
        super().__init__(name="featstore-messages", daemon=True)
        self.tasks: SimpleQueue[Any] = SimpleQueue()
        self.start()

    def run(self) -> None:
        while job := self.tasks.get():
            task, peer, finished = job
            try:
                finished.put((peer, task(peer), None))
            except Exception as error:
                finished.put((peer, None, error))
            del job, task, finished  # An idle thread must not keep a caller's rows alive.


def wait_for(*transfers: Any) -> None:
    """Wait for sends and receives with no time limit. Only background threads may call this."""
    for transfer in transfers:
        transfer.wait(_FOREVER)


@contextlib.contextmanager
def connecting(group: dist.ProcessGroup | None) -> Iterator[Communicator]:
    """Yield a communicator that stays open only if the block succeeds."""
    communicator = Communicator(group)
    try:
        yield communicator
    except BaseException:
        communicator.leave()
        raise


def pickled_error(error: Exception) -> bytes:
    """Pickle `error`, or a `RuntimeError` with its text if it could not be unpickled."""
    try:
        pickle.loads(pickled := pickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return pickled


def _obstacle_to_connecting(num_ranks: int) -> Exception | None:
    """Find what would make gloo fail on this rank alone, and leave the others waiting."""
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").replace(",", " ").split()
    try:
        num_open, present = psutil.Process().num_fds(), psutil.net_if_addrs()
    except OSError as error:
        return error
    if missing := [name for name in interfaces if name not in present]:
        return ValueError(f"GLOO_SOCKET_IFNAME names {missing[0]!r}, which this host does not have")
    # Gloo aborts the process if it has no descriptor for a connection that it accepts.
    needed = (num_ranks + _SPARE_DESCRIPTORS) * max(len(interfaces), 1)
    if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < num_open + needed:
        advice = f"connecting the ranks needs {needed} more file descriptors; raise `ulimit -n`"
        return OSError(errno.EMFILE, f"Too many open files: {advice}")
    return None


@contextlib.contextmanager
def _starting_threads_that_never_preempt() -> Iterator[None]:
    """Threads that start in this block inherit `SCHED_BATCH`, where Linux allows it.

    Gloo's event loop spins while a sender holds a connection's lock. If it takes that sender's
    core on waking, it spins for a whole time slice, and a request takes 4 ms instead of 0.2.
    """
    with contextlib.ExitStack() as restore:
        with contextlib.suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _store_and_timeout(group: Any) -> tuple[Any, timedelta]:
    """Return an unused part of the group's key-value store, and the group's timeout.

    Both may need torch's private names. `dist.new_group` would need no store, but it
    involves ranks outside `group`, and its groups end with the user's `destroy_process_group()`.
    """
    if hasattr(group, "get_group_store"):
        store = group.get_group_store()
    else:  # Older releases of torch have no public way to a group's store.
        _, store = dist.distributed_c10d._world.pg_map[group]
    # Torch has no public way to read a group's timeout.
    timeout = group._get_backend(group._device_types[0]).options._timeout
    # Ranks create their communicators in the same order, so all arrive at the same number.
    number = store.add(f"featstore/communicators-of-{group.rank()}", 1)
    return dist.PrefixStore(f"featstore/{number}", store), timeout  # type: ignore[attr-defined]
