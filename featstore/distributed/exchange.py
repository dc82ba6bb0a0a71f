"""What ranks ask of the owner of a share, and how it answers."""

from __future__ import annotations

import enum
import threading

from torch import Tensor

from featstore.distributed.cached_share import CachedShare
from featstore.distributed.communicator import Communicator
from featstore.distributed.partition import ReaderGroups
from featstore.distributed.requests import NO_ROWS, Request, RowRequests
from featstore.distributed.share import Share
from featstore.dtypes import Ids
from featstore.stats import Stats

_REQUEST_BYTES = 4 << 20


class Verb(enum.IntEnum):
    READ = enum.auto()
    WRITE = enum.auto()
    WARM = enum.auto()
    FLUSH = enum.auto()
    HOLD = enum.auto()
    FORETELL = enum.auto()


class Exchange:
    """Serves this rank's share until `close`, and asks the other owners for theirs."""

    def __init__(
        self, channel: Communicator, layout: ReaderGroups, share: Share, writable: bool
    ) -> None:
        self.channel, self.layout, self.share, self.writable = channel, layout, share, writable
        self.rows_per_request = _REQUEST_BYTES // (share.row_bytes + 8) + 1
        self._writing = threading.Lock()
        self._closed = False
        owners, askers = layout.owners(writable), layout.askers(writable)
        self._requests = RowRequests(channel, owners, askers, share.row_bytes, self._answer)

    def stats(self) -> Stats:
        return self._requests.stats()

    def ask(self, owner: int, verb: Verb, rows: Ids, values: Tensor = NO_ROWS) -> Tensor:
        """Make one request, for rows that are numbered within the owner's share."""
        return self._requests.ask(owner, Request(verb, rows, values, verb == Verb.READ))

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
            self._requests.close()
            self.share.close()

    def _answer(self, verb: int, rows: Ids, values: Tensor) -> Tensor:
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
                self._change_every_copy(Verb(verb), rows, values)
        return NO_ROWS

    def _change_every_copy(self, verb: Verb, rows: Ids, values: Tensor) -> None:
        """The first reader group passes writes on, so that all copies take them in one order."""
        with self._writing:
            if verb == Verb.WRITE:
                self.share.write(rows, values)
            else:
                self.share.home.flush()
            request = Request(verb, rows, values)
            self._requests.ask_many(dict.fromkeys(self.layout.followers, request))
