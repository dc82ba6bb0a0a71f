"""Requests to the owners of rows, and the threads that answer them until `close`."""

from __future__ import annotations

import atexit
import contextlib
import enum
import sys
import threading

import numpy as np
import torch
from torch import Tensor

from featstore.distributed.channel import (
    REPLY,
    REQUEST,
    Channel,
    RankLostError,
    as_tensor,
    pickled_error,
)
from featstore.distributed.partition import Layout
from featstore.distributed.share import Share
from featstore.dtypes import Ids
from featstore.memory.pool import BufferPool
from featstore.stats import Stats

_REQUEST_BYTES = 4 << 20
_IDLE_BUFFERS = 2
_NO_ROWS = torch.from_numpy(np.empty((0, 0), np.uint8))


class Verb(enum.IntEnum):
    READ = enum.auto()
    WRITE = enum.auto()
    WARM = enum.auto()
    FLUSH = enum.auto()


class Exchange:
    """A request is a verb and a count, the rows' numbers and, for a write, their values.

    A reply is the size of a pickled error, then that error or else, for a read, the values.
    """

    def __init__(self, channel: Channel, layout: Layout, share: Share, writable: bool) -> None:
        self.channel, self.layout, self.share, self.writable = channel, layout, share, writable
        self.rows_per_request = _REQUEST_BYTES // (share.row_bytes + 8) + 1
        self._buffers = BufferPool(_IDLE_BUFFERS)
        self._received = [0] * channel.size
        self._asking = [threading.Lock() for _ in range(channel.size)]
        self._writing = threading.Lock()
        self._closed = False
        self._servers = [
            threading.Thread(target=self._serve, args=(peer,), name="featstore-owner", daemon=True)
            for peer in (range(channel.size) if writable else layout.readers)
            if peer != channel.rank
        ]
        for server in self._servers:
            server.start()
        atexit.register(self._stop)

    def stats(self) -> Stats:
        return Stats(remote_bytes_read=sum(self._received), output_bytes=self._buffers.memory_bytes)

    def ask(self, owner: int, verb: Verb, rows: Ids, values: Tensor = _NO_ROWS) -> Tensor:
        """One request, for rows that are numbered within the owner's share."""
        channel = self.channel
        if owner == channel.rank:
            return self._answer(verb, rows, values)
        with self._asking[owner]:
            try:
                header = _integers(verb, len(rows))
                channel.send(owner, REQUEST, header, torch.from_numpy(rows), values)
                error_size = int(channel.receive(owner, REPLY, _integers(0)))
                reply = as_tensor(bytes(error_size)) if error_size else _NO_ROWS
                if verb == Verb.READ and not error_size:
                    reply = self._buffer(len(rows))
                channel.receive(owner, REPLY, reply)
            except BaseException:  # Half a request would make the next one get the wrong reply.
                channel.sever("a request to another rank was interrupted")
                raise
            self._received[owner] += reply.nbytes
        if error_size:
            raise channel.error_from(owner, reply.numpy().tobytes())
        return reply

    def close(self) -> None:
        """Collective, except while an exception is in flight: the others may never come then."""
        if self._closed:
            return
        self._closed = True
        try:
            if sys.exc_info()[0] is None:
                self.channel.gather("close", None)
                try:
                    self.channel.together("close", self.share.home.flush)
                finally:
                    self.channel.leave()
        finally:
            atexit.unregister(self._stop)
            self._stop()
            self.channel.release()
            self._buffers.clear()
            self.share.close()

    def _stop(self) -> None:
        """A thread that gloo woke while the interpreter shut down would abort the process."""
        self.channel.sever()
        for server in self._servers:
            server.join()

    def _serve(self, peer: int) -> None:
        header = _integers(0, 0)
        with contextlib.suppress(RankLostError):  # This rank's own next call reports it.
            try:
                while self.channel.listen(peer, header):
                    self._serve_one(peer, Verb(int(header[0])), int(header[1]))
            except BaseException:
                self.channel.sever()
                raise

    def _serve_one(self, peer: int, verb: Verb, count: int) -> None:
        channel = self.channel
        rows = np.empty(count, np.int64)
        channel.receive(peer, REQUEST, torch.from_numpy(rows))
        values = channel.receive(peer, REQUEST, self._buffer(count if verb == Verb.WRITE else 0))
        try:
            error_size, reply = 0, self._answer(verb, rows, values)
        except Exception as error:
            reply = as_tensor(pickled_error(error))
            error_size = len(reply)
        channel.send(peer, REPLY, _integers(error_size), reply)

    def _answer(self, verb: Verb, rows: Ids, values: Tensor) -> Tensor:
        if verb == Verb.READ:
            return self.share.read(rows)
        if verb == Verb.WARM:
            self.share.warm(rows)
            return _NO_ROWS
        # The first reader group passes writes on, so that all copies take them in one order.
        with self._writing:
            if verb == Verb.WRITE:
                self.share.write(rows, values)
            else:
                self.share.home.flush()
            for follower in self.layout.followers:
                self.ask(follower, verb, rows, values)
        return _NO_ROWS

    def _buffer(self, count: int) -> Tensor:
        shape = count, self.share.row_bytes
        return torch.from_numpy(self._buffers.empty(shape, np.dtype(np.uint8)))


def _integers(*values: int) -> Tensor:
    return torch.from_numpy(np.array(values, np.int64))
