"""Requests to the owners of rows, and the threads that answer them until `close`."""

from __future__ import annotations

import atexit
import enum
import struct
import threading

import numpy as np
import torch
from torch import Tensor

from featstore.distributed.cached_share import CachedShare
from featstore.distributed.channel import Channel, pickled_error
from featstore.distributed.partition import Layout
from featstore.distributed.share import Share
from featstore.distributed.wire import Wire
from featstore.dtypes import Bytes, Ids
from featstore.runtime.pages import BufferPool
from featstore.stats import Stats

_REQUEST_BYTES = 4 << 20
_IDLE_BUFFERS = 2
_REQUEST = struct.Struct("<qq")
_NO_ERROR = b""
_NO_ROWS = torch.from_numpy(np.empty((0, 0), np.uint8))


class Verb(enum.IntEnum):
    READ = enum.auto()
    WRITE = enum.auto()
    WARM = enum.auto()
    FLUSH = enum.auto()
    HOLD = enum.auto()
    FORETELL = enum.auto()


class Exchange:
    """Collective to create. A request is a verb and a count, the rows' numbers and any values.

    A reply is a pickled error, or else an empty one and then, for a read, the values.
    """

    def __init__(self, channel: Channel, layout: Layout, share: Share, writable: bool) -> None:
        self.channel, self.layout, self.share, self.writable = channel, layout, share, writable
        self.rows_per_request = _REQUEST_BYTES // (share.row_bytes + 8) + 1
        self._buffers = BufferPool(_IDLE_BUFFERS)
        self._received = [0] * channel.size
        self._asking = [threading.Lock() for _ in range(channel.size)]
        self._writing = threading.Lock()
        self._closed = False
        self._to_owners, from_askers = self._wire_up()
        self._servers = [
            threading.Thread(target=self._serve, args=asker, name="featstore-owner", daemon=True)
            for asker in from_askers.items()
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
        reply = self._buffer(len(rows) if verb == Verb.READ else 0)
        with self._asking[owner], channel.watching(owner):
            wire = self._to_owners[owner]
            wire.send(_REQUEST.pack(verb, len(rows)), rows, values.numpy())
            if not (error := wire.receive_whole()):
                wire.receive(reply)
            self._received[owner] += len(error) or reply.nbytes
        if error:
            raise channel.error_from(owner, bytes(error))
        return torch.from_numpy(reply)

    def close(self) -> None:
        """Collective, unless the channel has been severed."""
        if self._closed:
            return
        self._closed = True
        try:
            if not self.channel.is_severed:
                self.channel.await_close()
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
        """A thread that was still in torch while the interpreter shut down would abort it."""
        self.channel.sever()
        for server in self._servers:
            server.join()

    def _serve(self, peer: int, wire: Wire) -> None:
        header = bytearray(_REQUEST.size)
        try:
            while True:
                wire.await_message(header)
                self._serve_one(wire, *_REQUEST.unpack(header))
        except OSError:  # This rank's own next call reports it.
            self.channel.note_lost(peer)
            wire.cut()
        except BaseException:
            self.channel.sever()
            raise

    def _serve_one(self, wire: Wire, verb: int, count: int) -> None:
        rows, values = np.empty(count, np.int64), self._buffer(count if verb == Verb.WRITE else 0)
        wire.receive(rows, values)
        try:
            reply = self._answer(Verb(verb), rows, torch.from_numpy(values)).numpy()
        except Exception as error:
            wire.send_whole(pickled_error(error))
        else:
            wire.send_whole(_NO_ERROR, reply)

    def _answer(self, verb: Verb, rows: Ids, values: Tensor) -> Tensor:
        match verb, self.share:
            case Verb.READ, share:
                return share.read(rows)
            case Verb.WARM, share:
                share.warm(rows)
            case Verb.HOLD, CachedShare() as cached:
                cached.hold(rows)
            case Verb.FORETELL, CachedShare() as cached:
                cached.foretold.put(rows)
            case Verb.WRITE | Verb.FLUSH, _:
                self._change_every_copy(verb, rows, values)
        return _NO_ROWS

    def _change_every_copy(self, verb: Verb, rows: Ids, values: Tensor) -> None:
        """The first reader group passes writes on, so that all copies take them in one order."""
        with self._writing:
            if verb == Verb.WRITE:
                self.share.write(rows, values)
            else:
                self.share.home.flush()
            for follower in self.layout.followers:
                self.ask(follower, verb, rows, values)

    def _buffer(self, count: int) -> Bytes:
        return self._buffers.empty((count, self.share.row_bytes), np.dtype(np.uint8))

    def _wire_up(self) -> tuple[dict[int, Wire], dict[int, Wire]]:
        if not (owners := self.layout.owners(self.writable)):
            return {}, {}
        try:
            return self.channel.wire_up(owners, self.layout.askers(self.writable))
        except BaseException:
            self.channel.leave()
            self.share.close()
            raise
