"""Connections of the store's own, so that its traffic never queues behind the model's."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from featstore.distributed.gloo import Gloo, private_store, timeout_of
from featstore.distributed.wire import Address, Listener, Wire

T = TypeVar("T")

_SETTLING_SECONDS = 0.2
_QUIET_SECONDS = 10


class RankLostError(ConnectionError):
    """Another rank has died, has left without `close()`, or does not answer."""


class Channel:
    """Collective to create. It has the ranks and the timeout of `group`; None is this process.

    Collectives are for one thread at a time. Small ones pass through the first rank, the hub.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that this rank is in, not {group!r}")
        self.names = [0] if group is None else dist.get_process_group_ranks(group)
        """Each member's global rank, which is how launchers and logs name a process."""
        self.rank, self.size = 0 if group is None else group.rank(), len(self.names)
        self._pid = os.getpid()
        self._failure: str | None = None
        self._lost: list[int] = []
        self._links: list[Wire | Gloo] = []
        self._spokes: dict[int, Wire] = {}
        if self.size > 1:
            self._store, self._timeout = private_store(group), timeout_of(group)
            self._spokes = self._join_hub() if self.rank else self._open_hub()
            self._links += self._spokes.values()

    def gather(self, call: str, value: T) -> list[T]:
        """Every rank's value. Ranks that are in different calls get an error, not a hang."""
        if self.size == 1:
            return [value]
        message = call, pickle.dumps(value)
        messages = self._gather_by_hub(message) if self.rank else self._gather_as_hub(message)
        calls, values = zip(*messages, strict=True)
        if len(set(calls)) > 1:
            raise RuntimeError(f"ranks are in different collective calls: {self._differ(calls)}")
        return [pickle.loads(pickled) for pickled in values]

    def together(self, call: str, work: Callable[[], T]) -> list[T]:
        """Every rank's `work()`. If it fails anywhere, every rank raises the first failure."""
        if self.size == 1:
            return [work()]
        result, own = None, None
        try:
            result = work()
        except Exception as error:
            own = error
        outcomes: list[Any] = self.gather(call, (result, own and pickled_error(own)))
        for rank, (_, failure) in enumerate(outcomes):
            if own and rank == self.rank:
                raise own
            if failure:
                raise self.error_from(rank, failure)
        return [result for result, _ in outcomes]

    def agree(self, call: str, settings: Callable[[], Mapping[str, Any]]) -> None:
        """Raises on every rank unless `settings()` is the same on all."""
        everyone = self.together(call, settings)
        for name in everyone[0]:
            self.check_equal(name, [own[name] for own in everyone])

    def check_equal(self, name: str, gathered: Sequence[Any]) -> None:
        if any(value != gathered[0] for value in gathered):
            raise ValueError(f"ranks disagree about {name}: {self._differ(gathered)}")

    def prepare_all_to_all(self) -> None:
        """Collective. Connects every rank to every other."""
        if self.size > 1:
            with self.watching():
                self._gloo = Gloo(self._store, self.rank, self.size, self._timeout)
            self._links.append(self._gloo)

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Sends each rank its count of consecutive `rows`, and returns what came, in rank order."""
        with self.watching():
            return self._gloo.all_to_all(rows, sent, received)

    def wire_up(
        self, dialled: Collection[int], callers: Collection[int]
    ) -> tuple[dict[int, Wire], dict[int, Wire]]:
        """Collective. A wire to each of the `dialled` ranks, and one from each of the `callers`."""
        seconds, outgoing = self._timeout.total_seconds(), {}
        with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as stack:
            accepting = []

            def listen() -> Address:
                listener = stack.enter_context(contextlib.closing(Listener(self.rank)))
                accepting.append(thread.submit(listener.accept, callers, seconds))
                return listener.address

            def dial() -> None:
                outgoing.update({peer: self._dial(peer, addresses[peer]) for peer in dialled})

            addresses = self.together("connect", listen)
            self.together("connect", dial)
            incoming = accepting[0].result()
        self._links += [*outgoing.values(), *incoming.values()]
        return outgoing, incoming

    def note_lost(self, peer: int) -> None:
        """The first rank to go is the one that errors will name."""
        self._lost.append(peer)

    def error_from(self, peer: int, pickled: bytes) -> Exception:
        error: Exception = pickle.loads(pickled)
        error.__cause__ = RuntimeError(f"rank {self.names[peer]} failed")
        return error

    @property
    def is_severed(self) -> bool:
        return self._failure is not None

    def await_close(self) -> None:
        """Collective. Returns once every rank has come to close the channel.

        An exception that is being handled may be harmless, or on its way to end this rank. Only a
        `with` block knows which, so this waits, but shows the exception if the wait is long.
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
        """Collective. Disconnects once no rank is still in an earlier call."""
        with contextlib.suppress(RuntimeError, RankLostError):
            self.await_close()
        self.sever()
        for spoke in self._spokes.values():  # No other thread uses these.
            spoke.close()

    def sever(self, reason: str = "the connection to the other ranks is closed") -> None:
        """Ends every wait on this channel, here and on the other ranks."""
        self._failure = self._failure or reason
        if os.getpid() == self._pid:
            for link in self._links:
                link.cut()

    def release(self) -> None:
        """Frees the connections, once the channel is severed and out of use."""
        if os.getpid() == self._pid:
            links, self._links = self._links, []
            for link in links:
                link.close()

    @contextlib.contextmanager
    def watching(self, peer: int | None = None) -> Iterator[None]:
        """A failure severs the channel, which passes it on to ranks that would go on waiting."""
        if os.getpid() != self._pid:
            raise RuntimeError("a forked process cannot reach other ranks; use fs.DataLoader")
        if self._failure:
            raise RankLostError(self._failure)
        start = time.monotonic()
        try:
            yield
        except (RuntimeError, OSError) as error:
            is_late = time.monotonic() - start >= self._timeout.total_seconds()
            self.sever(self._diagnose(peer, is_late or isinstance(error, BlockingIOError)))
            raise RankLostError(self._failure) from error
        except BaseException:  # Half a message would be taken for the start of the next.
            self.sever("a call to another rank was interrupted")
            raise

    def _open_hub(self) -> dict[int, Wire]:
        try:
            listener = Listener(self.rank)
        except Exception as error:
            self._store.set("hub", pickled_error(error))
            raise
        with contextlib.closing(listener), self.watching():
            self._store.set("hub", pickle.dumps(listener.address))
            spokes = listener.accept(range(1, self.size), self._timeout.total_seconds())
        return dict(sorted(spokes.items()))

    def _join_hub(self) -> dict[int, Wire]:
        with self.watching(0):
            self._store.wait(["hub"], self._timeout)
            pickled = self._store.get("hub")
        if not isinstance(address := pickle.loads(pickled), Address):
            raise self.error_from(0, pickled)
        return {0: self._dial(0, address)}

    def _dial(self, peer: int, address: Address) -> Wire:
        try:
            return address.dial(self.rank, self._timeout.total_seconds())
        except OSError as error:
            raise RankLostError(
                f"cannot reach rank {self.names[peer]} at {address.host}, port {address.port}: "
                f"{error}. If it is alive, set GLOO_SOCKET_IFNAME to a network that all ranks share"
            ) from error

    def _gather_by_hub(self, message: T) -> list[T]:
        with self.watching():  # If the hub goes, it may only be passing on another's failure.
            self._spokes[0].send_whole(pickle.dumps(message))
            messages: list[T] = pickle.loads(self._spokes[0].receive_whole())
        return messages

    def _gather_as_hub(self, message: T) -> list[T]:
        messages = [message]
        for peer, spoke in self._spokes.items():
            with self.watching(peer):
                messages.append(pickle.loads(spoke.receive_whole()))
        everything = pickle.dumps(messages)
        with self.watching():
            for spoke in self._spokes.values():
                spoke.send_whole(everything)
        return messages

    def _diagnose(self, peer: int | None, timed_out: bool) -> str:
        if not timed_out:
            time.sleep(_SETTLING_SECONDS)  # So that all ranks see who went first, not who followed.
            peer = next(iter(self._lost), peer)
        who = "another rank" if peer is None else f"rank {self.names[peer]}"
        if timed_out:
            return f"{who} did not answer within the group's timeout of {self._timeout}"
        return f"lost contact with {who}: it has died, or has left without calling close()"

    def _differ(self, values: Sequence[Any]) -> str:
        other = next(i for i, value in enumerate(values) if value != values[0])
        return " and ".join(f"rank {self.names[i]} has {values[i]!r}" for i in (0, other))


@contextlib.contextmanager
def connecting(group: dist.ProcessGroup | None) -> Iterator[Channel]:
    """A channel that stays open only if the block succeeds."""
    channel = Channel(group)
    try:
        yield channel
    except BaseException:
        channel.leave()
        raise


def pickled_error(error: Exception) -> bytes:
    try:
        pickle.loads(pickled := pickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return pickled
