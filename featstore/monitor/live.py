"""Sends a rank's record to the live page once a second. The first rank also starts its server.

Records travel over a socket of their own, so nothing in the background touches a process group.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import threading
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from featstore.monitor.probe import ProcessProbe
from featstore.monitor.ranks import RankGroup
from featstore.monitor.records import Status

REPORT_SECONDS = 1.0
"""How often each rank sends its record."""
LOOPBACK = "127.0.0.1"
_SERVER_SCRIPT = Path(__file__).parent / "dashboard" / "server.py"
_SOCKET_TIMEOUT_SECONDS = 2.0
_MOST_FEATURES = 100


class LivePage:
    def __init__(
        self, probe: ProcessProbe, ranks: RankGroup, port: int, stall_seconds: float
    ) -> None:
        self._probe = probe
        self._pid = os.getpid()
        self._server: subprocess.Popen[str] | None = None
        self._connection: socket.socket | None = None

        members = ranks.gather((ranks.rank, socket.gethostname()))
        first_rank, first_host = members[0]
        reply = {}
        if ranks.rank == first_rank:
            one_host = all(host == first_host for _, host in members)
            reply = self._start_server(
                port=port,
                inbox_interface=LOOPBACK if one_host else "",
                token=secrets.token_hex(16),
                stall_seconds=stall_seconds,
            )
        reply = ranks.gather(reply)[0]
        if "error" in reply:  # Every rank raises, so that none is left waiting for the others.
            self._stop_server()
            raise OSError(f"cannot serve the live page on port {port}: {reply['error']}")

        self.url = f"http://{LOOPBACK}:{reply['page_port']}/"
        self._inbox = _address_of(first_rank, first_host), reply["inbox_port"]
        self._token = reply["token"]
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._report, name="featstore-monitor", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._pid:  # A forked child must not close its parent's page.
            self._closing.set()
            self._thread.join()
            self._stop_server()

    def _start_server(self, **settings: Any) -> dict[str, Any]:
        """Starts the server in a process, so that it answers when this one is stopped or busy."""
        try:
            self._server = subprocess.Popen(
                [sys.executable, "-S", _SERVER_SCRIPT],  # -S: it needs no site packages.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
            assert self._server.stdout is not None
            print(json.dumps(settings), file=self._server.stdin, flush=True)
            reply = self._server.stdout.readline()
        except OSError as error:
            return {"error": str(error)}
        return settings | json.loads(reply) if reply else {"error": "its process did not start"}

    def _stop_server(self) -> None:
        if self._server is not None:
            self._server.kill()
            self._server.communicate()
            self._server = None

    def _report(self) -> None:
        self._send("running")
        while not self._closing.wait(REPORT_SECONDS):
            self._send("running")
        self._send("exited")
        self._disconnect()

    def _send(self, status: Status) -> None:
        worker = self._probe.worker()
        largest = sorted(worker.features, key=lambda feature: -sum(feature.memory_bytes.values()))
        worker = replace(worker, status=status, features=largest[:_MOST_FEATURES])
        message = json.dumps(asdict(worker)) + "\n"
        try:
            if self._connection is None:
                self._connection = socket.create_connection(self._inbox, _SOCKET_TIMEOUT_SECONDS)
                message = f"{self._token}\n{message}"
            self._connection.sendall(message.encode())
        except OSError:  # Training goes on without its page; the next record tries again.
            self._disconnect()

    def _disconnect(self) -> None:
        if self._connection is not None:
            with contextlib.suppress(OSError):
                self._connection.close()
            self._connection = None


def _address_of(rank: int, host: str) -> str:
    if host == socket.gethostname():
        return LOOPBACK
    # A host's own name need not resolve on the others, but the launcher's name for rank 0 does.
    return os.environ.get("MASTER_ADDR", host) if rank == 0 else host
