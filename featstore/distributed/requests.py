"""Requests for rows that any rank may make at any time, and the threads that answer them."""

from __future__ import annotations

import atexit
import contextlib
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from featstore.distributed.communicator import (
    POLL_SECONDS,
    Communicator,
    IncomingMessage,
    Tag,
    pickled_error,
    wait_for,
)
from featstore.dtypes import Bytes, Ids
from featstore.runtime.pages import BufferPool
from featstore.stats import Stats

NO_ROWS = torch.from_numpy(np.empty((0, 0), np.uint8))
_HEADER_WORDS = 3  # The kind, the number of rows, and whether rows are expected.
_IDLE_BUFFERS_PER_OWNER = 2


class Request(NamedTuple):
    """What one rank asks of another.

    Attributes:
        kind: Tells the owner's `answer` what to do.
        rows: Row numbers, as int64.
        values: The bytes of each of `rows`, if the request carries any.
        expects_rows: Whether the reply holds the bytes of each of `rows`, or nothing.
    """

    kind: int
    rows: Ids
    values: Tensor = NO_ROWS
    expects_rows: bool = False


class RowRequests:
    """Sends requests to `owners`, and answers those of `askers` on a thread each until `close`.

    A request is one message, and its reply is one message of bare rows, which nobody copies. An
    owner that fails sends its error first, under another tag, and then an empty reply.

    Args:
        communicator: Connects the ranks. It can carry only one `RowRequests`.
        owners: The other ranks that this rank may ask.
        askers: The other ranks that have this rank among their `owners`.
        row_bytes: The size of a row. Rows travel as uint8 tensors of shape `(count, row_bytes)`.
        answer: Takes a request's kind, rows and values, and returns the rows of its reply. Several
            threads call it at once. An error that it raises is raised on the rank that asked.
    """

    def __init__(
        self,
        communicator: Communicator,
        owners: Collection[int],
        askers: Collection[int],
        row_bytes: int,
        answer: Callable[[int, Ids, Tensor], Tensor],
    ) -> None:
        self._communicator, self._row_bytes, self._answer = communicator, row_bytes, answer
        self._buffers = BufferPool(_IDLE_BUFFERS_PER_OWNER * len(owners))
        self._bytes_received = dict.fromkeys(owners, 0)
        self._asking = {owner: threading.Lock() for owner in owners}
        self._next_errors: dict[int, IncomingMessage] = {}
        self._being_answered: set[int] = set()
        self._servers = {
            asker: threading.Thread(None, self._serve, "featstore-owner", [asker], daemon=True)
            for asker in askers
        }
        for server in self._servers.values():
            server.start()
        atexit.register(self.close)

    def ask_many(self, requests: Mapping[int, Request]) -> list[Tensor]:
        """RequestKind several owners at once, and return their replies in the order of `requests`.

        If this rank is among them, it answers itself while the others work. An owner's error is
        raised once all have replied.
        """

        def ask_one(owner: int) -> Tensor | Exception:
            kind, rows, values, _ = request = requests[owner]
            if owner != self._communicator.rank:
                return self._ask_remote(owner, request)
            try:
                return self._answer(kind, rows, values)
            except Exception as error:
                return error

        if requests.keys() <= {self._communicator.rank}:  # This works even with no connection.
            return [self._answer(kind, rows, values) for kind, rows, values, _ in requests.values()]
        replies: list[Any] = self._communicator.run(ask_one, requests)
        if errors := [reply for reply in replies if isinstance(reply, Exception)][:1]:
            del replies  # An error that stayed in this frame would keep its own traceback alive.
            raise errors.pop()
        return replies

    def stats(self) -> Stats:
        received = sum(self._bytes_received.values())
        return Stats(remote_bytes_read=received, output_bytes=self._buffers.memory_bytes)

    def close(self) -> None:
        """Sever the communicator, and wait for the answers that are under way.

        A thread that was still in torch while the interpreter shut down would abort it. One that
        gloo cut off in mid-message never wakes, so nothing waits long for that.
        """
        self._communicator.sever()
        for asker, server in self._servers.items():
            server.join(POLL_SECONDS)
            while server.is_alive() and asker in self._being_answered:
                server.join(POLL_SECONDS)
        self._next_errors.clear()
        self._buffers.clear()
        atexit.unregister(self.close)

    def _ask_remote(self, owner: int, request: Request) -> Tensor | Exception:
        communicator, (kind, rows, values, expects_rows) = self._communicator, request
        header = np.array([kind, len(rows), expects_rows], np.int64)
        shape = len(rows) if expects_rows else 0, self._row_bytes
        with self._asking[owner]:
            reply = torch.from_numpy(self._buffers.empty(shape, np.dtype(np.uint8)))
            error = self._next_errors.pop(owner, None)
            error = error or IncomingMessage(communicator, owner, Tag.ERROR)
            receiving = communicator.receive(owner, Tag.REPLY, reply)
            sends = communicator.send_message(owner, Tag.REQUEST, header, rows, values.numpy())
            wait_for(receiving, *sends)
            if error.has_arrived:
                return communicator.error_from(owner, error.wait().tobytes())
            self._next_errors[owner] = error
            self._bytes_received[owner] += reply.numel()
        return reply

    def _serve(self, asker: int) -> None:
        try:
            with contextlib.suppress(RuntimeError):  # The connection has closed.
                while True:
                    self._reply(
                        asker, IncomingMessage(self._communicator, asker, Tag.REQUEST).wait()
                    )
        except BaseException:  # The asker must not go on waiting for this thread.
            self._communicator.sever()
            raise

    def _reply(self, asker: int, message: Bytes) -> None:
        reply, sends = NO_ROWS, []
        self._being_answered.add(asker)
        try:
            reply = self._answer_message(message)
        except Exception as error:
            pickled = np.frombuffer(pickled_error(error), np.uint8)
            sends = self._communicator.send_message(asker, Tag.ERROR, pickled)
        finally:
            self._being_answered.discard(asker)
        wait_for(self._communicator.send(asker, Tag.REPLY, reply), *sends)

    def _answer_message(self, message: Bytes) -> Tensor:
        header, body = message[: 8 * _HEADER_WORDS], message[8 * _HEADER_WORDS :]
        kind, count, expects_rows = header.view(np.int64).tolist()
        rows, values = body[: 8 * count].view(np.int64), body[8 * count :]
        values = values.reshape(count if len(values) or not self._row_bytes else 0, self._row_bytes)
        reply = self._answer(kind, rows, torch.from_numpy(values))
        # Gloo would abort the asker for a reply that is too long, and hide one that is too short.
        return reply.contiguous().view(count, self._row_bytes) if expects_rows else NO_ROWS
