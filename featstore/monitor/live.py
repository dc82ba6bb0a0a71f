"""Sends a rank's record to the live page once a second. The first rank also starts its server.

Records travel over a socket of their own, so nothing in the background touches a process group.
"""

from __future__ import annotations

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

from featstore.monitor.ending import ExitWatch, last_words
from featstore.monitor.probe import ProcessProbe
from featstore.monitor.ranks import RankGroup
from featstore.runtime import registry

REPORT_SECONDS = 1.0
"""How often each rank sends its record."""
LOOPBACK = "127.0.0.1"
_SERVER_FOLDER = Path(__file__).absolute().parent / "dashboard"
_SOCKET_TIMEOUT_SECONDS = 10.0
_MOST_FEATURES = 100


class LivePage:
    def __init__(
        self,
        probe: ProcessProbe,
        ranks: RankGroup,
        port: int,
        stall_seconds: float,
        report: str | None,
    ) -> None:
        self._probe = probe
        self._server: subprocess.Popen[bytes] | None = None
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
                report=report,
            )
        reply = ranks.gather(reply)[0]
        if "error" in reply:  # Every rank raises, so that none is left waiting for the others.
            self._let_go()
            raise OSError(reply["error"])

        self.url = f"http://{LOOPBACK}:{reply['page_port']}/"
        self._inbox = _address_of(first_rank, first_host), reply["inbox_port"]
        self._token = reply["token"]
        self._worker = probe.worker()
        self._send()  # From here on, the page will notice if this rank dies.
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._report, name="featstore-monitor", daemon=True)
        self._thread.start()
        self._exit_watch = ExitWatch(self.close)
        self._is_open = True
        registry.reset_in_children(self)

    def close(self, error: BaseException | None = None) -> None:
        """Tells the page that this rank has finished, or that `error` has ended it."""
        if not self._is_open:
            return
        self._is_open = False
        self._exit_watch.cancel()
        self._closing.set()
        self._thread.join()
        self._send(**last_words(error))
        if self._connection is not None:
            # The server hangs up once the report is saved. A container may end right after us.
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_WR)
                self._connection.recv(1)
        self._let_go()

    def reset_after_fork(self) -> None:
        """A child that kept its parent's connection open would hide the parent's death."""
        self._is_open = False
        self._let_go()

    def _start_server(self, **settings: Any) -> dict[str, Any]:
        """Starts the server in a process, so that it answers when this one is busy or dead.

        It has its own session and none of the job's pipes, so a launcher neither stops it along
        with this rank nor waits for it.
        """
        try:
            self._server = server = subprocess.Popen(
                [sys.executable, "-S", _SERVER_FOLDER],  # -S: it needs no site packages.
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
            threading.Thread(
                target=server.wait, name="featstore-server-reaper", daemon=True
            ).start()
            assert server.stdin is not None
            assert server.stdout is not None
            with server.stdout:
                server.stdin.write(json.dumps(settings).encode() + b"\n")
                return settings | dict(json.loads(server.stdout.readline()))
        except (OSError, ValueError) as error:
            return {"error": f"cannot start the live page's server: {error}"}

    def _report(self) -> None:
        while not self._closing.wait(REPORT_SECONDS):
            self._send()

    def _send(self, **changes: Any) -> None:
        # After a CUDA error a reading can fail too, and the page must still learn of the first.
        with contextlib.suppress(RuntimeError):
            self._worker = self._probe.worker()
        largest = sorted(self._worker.features, key=lambda one: -sum(one.memory_bytes.values()))
        worker = replace(self._worker, features=largest[:_MOST_FEATURES], **changes)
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

    def _let_go(self) -> None:
        """Closes this process's ends of the connection and of the server's input."""
        self._disconnect()
        if self._server is not None and self._server.stdin is not None:
            self._server.stdin.close()


def _address_of(rank: int, host: str) -> str:
    if host == socket.gethostname():
        return LOOPBACK
    # A host's own name need not resolve on the others, but the launcher's name for rank 0 does.
    return os.environ.get("MASTER_ADDR", host) if rank == 0 else host
