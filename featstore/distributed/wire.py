"""TCP connections between ranks, for requests and small collectives.

Gloo would make each message wait for a handshake between two more threads, which spin on a lock.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import struct
from collections.abc import Collection
from typing import Any, NamedTuple

import psutil
from numpy.typing import NDArray

from featstore.runtime.registry import reset_in_children

_GREETING = struct.Struct("<16sq")
_GREETING_SECONDS = 30
_SIZE = struct.Struct("<q")


class Wire:
    """One end of a connection. A wait that outlasts `seconds` raises `BlockingIOError`."""

    def __init__(self, connection: socket.socket, seconds: float) -> None:
        self._socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel keeps the time, as with Python's timeout every piece would retake the GIL.
        connection.settimeout(None)
        timeval = struct.pack("ll", *divmod(max(round(seconds * 1e6), 1), 10**6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connection.setsockopt(socket.SOL_SOCKET, option, timeval)
        reset_in_children(self)

    def send(self, *parts: bytes | NDArray[Any]) -> None:
        views = _bytes_of(parts)
        while views:
            views = _skip(views, self._socket.sendmsg(views, (), socket.MSG_NOSIGNAL))

    def receive(self, *parts: bytearray | NDArray[Any]) -> None:
        views = _bytes_of(parts)
        while views:
            if not (size := self._socket.recvmsg_into(views, 0, socket.MSG_WAITALL)[0]):
                raise ConnectionResetError("the connection was closed")
            views = _skip(views, size)

    def send_whole(self, message: bytes, *rest: NDArray[Any]) -> None:
        """A message for `receive_whole`, then any parts whose sizes the other end knows."""
        self.send(_SIZE.pack(len(message)), message, *rest)

    def receive_whole(self) -> bytearray:
        self.receive(size := bytearray(_SIZE.size))
        self.receive(message := bytearray(*_SIZE.unpack(size)))
        return message

    def await_message(self, header: bytearray) -> None:
        """`receive`, with no time limit for the first byte."""
        while True:
            with contextlib.suppress(BlockingIOError):
                size = self._socket.recv_into(header, 0, socket.MSG_WAITALL)
                break
        if size < len(header):
            self.receive(rest := bytearray(len(header) - size))
            header[size:] = rest

    def cut(self) -> None:
        """Ends every wait, at both ends."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def reset_after_fork(self) -> None:
        """A child that kept it open would hide its parent's death."""
        self.close()


class Address(NamedTuple):
    host: str
    port: int
    token: bytes
    """Tells ranks from whatever else finds the port."""

    def dial(self, rank: int, seconds: float) -> Wire:
        wire = Wire(socket.create_connection((self.host, self.port), seconds), seconds)
        wire.send(_GREETING.pack(self.token, rank))
        return wire


class Listener:
    """A port on the network that gloo uses, which is open only until the ranks have connected."""

    def __init__(self, rank: int) -> None:
        if os.environ.get("GLOO_DEVICE_TRANSPORT") == "TCP_TLS":
            raise RuntimeError("GLOO_DEVICE_TRANSPORT asks for TLS, but rows are sent unencrypted")
        self._socket = _listen(rank)
        host, port, *_ = self._socket.getsockname()
        self.address = Address(host, port, secrets.token_bytes(16))

    def accept(self, ranks: Collection[int], seconds: float) -> dict[int, Wire]:
        wires: dict[int, Wire] = {}
        self._socket.settimeout(seconds)
        while len(wires) < len(ranks):
            connection, _ = self._socket.accept()
            greeting = bytearray(_GREETING.size)
            with contextlib.suppress(OSError):
                Wire(connection, min(seconds, _GREETING_SECONDS)).receive(greeting)
            token, rank = _GREETING.unpack(greeting)
            if secrets.compare_digest(token, self.address.token) and rank in ranks:
                wires[rank] = Wire(connection, seconds)
            else:
                connection.close()
        return wires

    def close(self) -> None:
        """Also ends an `accept` in another thread."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def _listen(rank: int) -> socket.socket:
    """On the interface that is named, or else at the host name's address, or else the loopback."""
    hosts: list[tuple[int, str]] = []
    if names := os.environ.get("GLOO_SOCKET_IFNAME", "").replace(",", " ").split():
        if not (addresses := psutil.net_if_addrs().get(name := names[rank % len(names)])):
            raise ValueError(f"GLOO_SOCKET_IFNAME names {name!r}, which this host does not have")
        hosts += [(address.family, address.address) for address in addresses]
    else:
        with contextlib.suppress(OSError):
            found = socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM)
            hosts += [(family, str(address[0])) for family, *_, address in found]
    for family, host in hosts:
        if family in (socket.AF_INET, socket.AF_INET6):
            with contextlib.suppress(OSError):
                return socket.create_server((host, 0), family=family)
    return socket.create_server(("127.0.0.1", 0))


def _bytes_of(parts: tuple[Any, ...]) -> list[memoryview]:
    views = (memoryview(part) for part in parts)
    return [view.cast("B") for view in views if view.nbytes]


def _skip(views: list[memoryview], size: int) -> list[memoryview]:
    while views and size >= len(views[0]):
        size -= len(views.pop(0))
    return views and [views[0][size:], *views[1:]]
