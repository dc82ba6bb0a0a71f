"""Serves the page on loopback, and takes the ranks' records on a second socket, the inbox.

Its settings come as a line of JSON on standard input, and its ports go back on standard output.
Its input closes when the first rank ends. It outlives that rank, to tell how the job ended.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import math
import re
import select
import socket
import struct
import sys
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

from featstore.monitor.dashboard.document import FOLDER, ReportFile, render_page
from featstore.monitor.dashboard.history import Record
from featstore.monitor.dashboard.job import JobState

_LINGER_SECONDS = 90.0
"""How long the server stays after a crash or a page's last request. Hidden tabs ask each minute."""
_LONGEST_LINGER_SECONDS = 3600.0
_HANDOVER_SECONDS = 30.0
# Any port passes, as an SSH tunnel may change it. Another name means that a site rebound its DNS.
_LOCAL_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_LAST_ACK_MS = struct.Struct("56xI")
"""The field `tcpi_last_ack_recv` of Linux's `struct tcp_info`."""
_KERNEL_TICK_SECONDS = 0.01


class Dashboard:
    def __init__(self, port: int, inbox_interface: str, token: str, stall_seconds: float) -> None:
        self.report: ReportFile | None = None
        self.token = token
        self.state = JobState(stall_seconds)
        self.watched = -math.inf
        _ask_for_port(port)
        self._page = Server(("127.0.0.1", port), PageHandler, self)
        self._inbox = Server((inbox_interface, 0), InboxHandler, self)
        self.ports = {"page_port": self._page.port, "inbox_port": self._inbox.port}
        self._successors = socket.socket(socket.AF_UNIX)
        self._successors.bind(_handover_address(self._page.port))
        self._successors.listen()

    def run(self) -> None:
        for server in (self._page, self._inbox):
            # By default the loop would wake twice a second, to look for a shutdown.
            threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()
        while sys.stdin not in (
            ready := select.select([sys.stdin, self._successors], [], [], 1)[0]
        ):
            if ready:  # The job still runs, so it keeps its port.
                self._successors.accept()[0].close()
            self.update_report()

        end = time.monotonic()
        while not select.select([self._successors], [], [], 1)[0]:
            now, workers = time.monotonic(), self.state.view()["workers"]
            if not is_wanted(workers, now - self.watched, now - end):
                break
            self.update_report()
        self.update_report()
        self._page.socket.shutdown(socket.SHUT_RDWR)  # This frees the port, though a thread polls.
        self._successors.close()

    def update_report(self) -> None:
        if self.report:
            self.report.update()


def is_wanted(workers: list[Record], seconds_since_page: float, seconds_since_end: float) -> bool:
    """Tells whether a rank still reports, a page is open, or a crash has only just happened."""
    if any(worker["end_time"] is None and worker["status"] != "unresponsive" for worker in workers):
        return True
    crashed = any(worker["status"] != "finished" for worker in workers)
    unused = min(seconds_since_page, seconds_since_end if crashed else math.inf)
    return unused < _LINGER_SECONDS and seconds_since_end < _LONGEST_LINGER_SECONDS


def _handover_address(port: int) -> str:
    """Names a socket that, like a port, has no file and ends with its process."""
    return f"\0featstore-monitor-{port}"


def _ask_for_port(port: int) -> None:
    """Has the server of an ended job leave `port`, and waits until it answers by hanging up."""
    with socket.socket(socket.AF_UNIX) as predecessor, contextlib.suppress(OSError):
        predecessor.settimeout(_HANDOVER_SECONDS)
        predecessor.connect(_handover_address(port))
        predecessor.recv(1)


class Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024  # Every rank connects at once.

    def __init__(self, address: tuple[str, int], handler: Any, dashboard: Dashboard) -> None:
        super().__init__(address, handler)
        self.dashboard, self.port = dashboard, self.server_address[1]


class PageHandler(BaseHTTPRequestHandler):
    server: Server
    timeout = 10

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if not _LOCAL_HOST.fullmatch(self.headers.get("Host", "")):
            self.send_error(HTTPStatus.FORBIDDEN, "Open this page as localhost or 127.0.0.1")
        elif url.path == "/api/workers":
            self._send_workers(parse_qs(url.query).get("since"))
        elif url.path == "/":
            self._send(render_page(), "text/html")
        elif url.path == "/offline.js":
            self._send((FOLDER / "offline.js").read_bytes(), "text/javascript")
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _send_workers(self, since: list[str] | None) -> None:
        dashboard = self.server.dashboard
        try:
            history_since = float(since[0]) if since else None
        except ValueError:
            self.send_error(HTTPStatus.BAD_REQUEST, "since must be a number of seconds")
            return
        if since:  # Only the page asks for the history.
            dashboard.watched = time.monotonic()
        view = dashboard.state.view(history_since)
        view["report_error"] = dashboard.report and dashboard.report.error
        self._send(json.dumps(view).encode(), "application/json")

    def _send(self, body: bytes, content_type: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("X-Featstore-Monitor", "1")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)


class InboxHandler(StreamRequestHandler):
    """Reads one rank's connection: the job's token, and then a record on each line."""

    server: Server
    timeout = 10

    def handle(self) -> None:
        dashboard = self.server.dashboard
        token = f"{dashboard.token}\n".encode()
        if not hmac.compare_digest(self.rfile.read(len(token)), token):
            return
        self.connection.settimeout(None)  # A stopped rank may come back.
        with contextlib.suppress(OSError):
            for line in self.rfile:
                if line.endswith(b"\n"):  # Otherwise the rank died while writing.
                    dashboard.state.post(json.loads(line), self)
        dashboard.state.mark_disconnected(self, self._seconds_since_last_packet())
        dashboard.update_report()  # A rank that leaves waits for this, until the handler hangs up.

    def _seconds_since_last_packet(self) -> float:
        """Asks the kernel, as a host that is short of memory may run these threads in any order."""
        with contextlib.suppress(OSError, struct.error):
            info = self.connection.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _LAST_ACK_MS.size)
            return max(float(_LAST_ACK_MS.unpack(info)[0]) / 1000 - _KERNEL_TICK_SECONDS, 0.0)
        return 0.0


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    report, task = settings.pop("report"), f"serve the live page on port {settings['port']}"
    try:
        dashboard = Dashboard(**settings)
        if report:
            task = f"write the report {report}"
            dashboard.report = ReportFile(Path(report), dashboard.state)
    except OSError as error:
        print(json.dumps({"error": f"cannot {task}: {error.strerror}"}))
    else:
        print(json.dumps(dashboard.ports), flush=True)
        dashboard.run()
