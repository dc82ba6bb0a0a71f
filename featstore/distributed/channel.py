"""A gloo group of the store's own, so that its traffic never queues behind the model's."""

from __future__ import annotations

import contextlib
import os
import pickle
import struct
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from featstore.distributed.wire import Address, Listener, Wire

T = TypeVar("T")

_HEADER = struct.Struct("<32sq")
_FIRST_ROUND_BYTES = 512
_SETTLING_SECONDS = 0.2


class RankLostError(ConnectionError):
    """Another rank has died, has left without `close()`, or does not answer."""


class Channel:
    """Collective to create. It has the ranks and the timeout of `group`; None is this process.

    Collectives are for one thread at a time.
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
        self._wires: list[Wire] = []
        self._gloo: Any = None
        if self.size > 1:
            self._gloo, self._timeout = _connect(group)

    def gather(self, call: str, value: T) -> list[T]:
        """Every rank's value. Ranks that are in different calls get an error, not a hang."""
        if self.size == 1:
            return [value]
        payload = pickle.dumps(value)
        message = _HEADER.pack(call.encode(), len(payload)) + payload
        messages = self._gather_bytes(message[:_FIRST_ROUND_BYTES], _FIRST_ROUND_BYTES)
        calls, sizes = zip(*map(_HEADER.unpack_from, messages), strict=True)
        if len(set(calls)) > 1:
            names = [name.rstrip(b"\0").decode() for name in calls]
            raise RuntimeError(f"ranks are in different collective calls: {self._differ(names)}")
        if (longest := _HEADER.size + max(sizes)) > _FIRST_ROUND_BYTES:
            messages = self._gather_bytes(message, longest)
        return [pickle.loads(message[_HEADER.size :]) for message in messages]

    def together(self, call: str, work: Callable[[], T]) -> list[T]:
        """Every rank's `work()`. If it fails anywhere, every rank raises the first failure."""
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

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Sends each rank its count of consecutive `rows`, and returns what came, in rank order."""
        out = torch.from_numpy(np.empty((sum(received), *rows.shape[1:]), rows.numpy().dtype))
        with self.watching():
            self._gloo.alltoall_base(out, rows, list(received), list(sent)).wait()
        return out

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
                outgoing.update({p: addresses[p].dial(self.rank, seconds) for p in dialled})

            addresses = self.together("connect", listen)
            self.together("connect", dial)
            incoming = accepting[0].result(seconds)
        self._wires += [*outgoing.values(), *incoming.values()]
        return outgoing, incoming

    def note_lost(self, peer: int) -> None:
        """The first rank to go is the one that errors will name."""
        self._lost.append(peer)

    def error_from(self, peer: int, pickled: bytes) -> Exception:
        error: Exception = pickle.loads(pickled)
        error.__cause__ = RuntimeError(f"rank {self.names[peer]} failed")
        return error

    def leave(self) -> None:
        """Collective. Disconnects once no rank is still in an earlier call."""
        if self._failure is None and self.size > 1:
            with contextlib.suppress(RuntimeError):  # A quicker rank may have disconnected.
                self._all_gather(_HEADER.pack(b"close", 0), _FIRST_ROUND_BYTES)
        self.sever()

    def sever(self, reason: str = "the connection to the other ranks is closed") -> None:
        """Ends every wait on this channel, here and on the other ranks."""
        self._failure = self._failure or reason
        if self._gloo is None or os.getpid() != self._pid:
            return
        for wire in self._wires:
            wire.cut()
        # Gloo has no call for this, but closes an interface's connections when a receive times out.
        interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1  # A tag picks one.
        for tag in range(interfaces):
            for peer in set(range(self.size)) - {self.rank}:
                with contextlib.suppress(RuntimeError):
                    nothing = torch.empty(1, device="cpu")
                    self._gloo.recv([nothing], peer, tag).wait(timedelta(milliseconds=1))

    def release(self) -> None:
        """Frees gloo's threads and the wires, once the channel is severed and out of use."""
        if os.getpid() == self._pid:
            self._gloo = None
            while self._wires:
                self._wires.pop().close()

    def _gather_bytes(self, message: bytes, size: int) -> list[bytes]:
        with self.watching():
            return self._all_gather(message, size)

    def _all_gather(self, message: bytes, size: int) -> list[bytes]:
        everyone = np.empty((self.size, size), np.uint8)
        own = torch.frombuffer(bytearray(message.ljust(size, b"\0")), dtype=torch.uint8)
        self._gloo.allgather([list(torch.from_numpy(everyone))], [own]).wait()
        return [row.tobytes() for row in everyone]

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


def _connect(group: Any) -> tuple[Any, timedelta]:
    """Unlike `new_group`, this involves neither ranks outside `group` nor its back end."""
    timeout = group._get_backend(group._device_types[0]).options._timeout
    c10d: Any = dist.distributed_c10d
    _, store = c10d._world.pg_map[group]
    number = store.add(f"featstore/channels-of-{group.rank()}", 1)
    own = c10d.PrefixStore(f"featstore/{number}", store)
    return dist.ProcessGroupGloo(own, group.rank(), group.size(), timeout), timeout
