"""The live page's server: a script that the first rank runs as a child process.

It serves the page on loopback, and takes the ranks' records on a second socket, the inbox. Its
settings come as a line of JSON on standard input, and its ports go back on standard output. It ends
when its input closes, so it cannot outlive the rank that started it.

It imports only the standard library, as featstore would bring torch's memory and start-up time with
it. So it handles each `WorkerStats` as the JSON that it arrives in.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

Record = dict[str, Any]

HISTORY_POINTS = 600
"""The points that are kept for each rank, which cover ten minutes."""
_SILENT_SECONDS = 3.0
"""A rank sends a record every second, and is unresponsive after missing three."""
_FOLDER = Path(__file__).parent
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_FILES = {f"/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in _CONTENT_TYPES}
_FILES["/"] = _FILES["/index.html"]
# Any port passes, as an SSH tunnel may change it. Another name means that a site rebound its DNS.
_LOCAL_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)


class JobState:
    """Each rank's latest record and recent history, from which it works out who is stuck."""

    def __init__(self, stall_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._stall_seconds = stall_seconds
        self._clock = clock
        self._start = clock()
        self._latest: dict[int, tuple[float, Record]] = {}
        self._history: dict[int, deque[Record]] = {}
        self._lock = threading.Lock()

    def post(self, worker: Record) -> None:
        with self._lock:
            now, rank = self._now(), worker["rank"]
            self._latest[rank] = now, worker
            history = self._history.setdefault(rank, deque(maxlen=HISTORY_POINTS))
            history.append(_history_point(now, worker))

    def mark_disconnected(self, rank: int) -> None:
        """Notes that a rank's connection has closed. Unless it reported its exit, it was killed."""
        with self._lock:
            received, worker = self._latest[rank]
            if worker["status"] != "exited":
                self._latest[rank] = received, worker | {"status": "lost"}

    def view(self, history_since: float | None = None) -> Record:
        with self._lock:
            now = self._now()
            workers = [self._with_status(now, *self._latest[rank]) for rank in sorted(self._latest)]
            _tell_waiting_from_stalled(workers)
            view: Record = {"time_seconds": now, "workers": workers}
            if history_since is not None:
                view["history"] = {
                    rank: [point for point in points if point["time_seconds"] > history_since]
                    for rank, points in self._history.items()
                }
            return view

    def _now(self) -> float:
        return self._clock() - self._start

    def _with_status(self, now: float, received: float, worker: Record) -> Record:
        status, idle, silence = worker["status"], worker["idle_seconds"], now - received
        if status == "running" and silence > _SILENT_SECONDS:
            status = "unresponsive"
        elif status == "running" and idle >= self._stall_seconds:
            status = "stalled"
        if status in ("unresponsive", "lost"):
            idle += silence
        return worker | {"status": status, "idle_seconds": idle}


def _tell_waiting_from_stalled(workers: list[Record]) -> None:
    """Marks as waiting the idle ranks that another rank holds up at a collective."""
    absent = any(worker["status"] in ("unresponsive", "lost") for worker in workers)
    counts = [worker["collectives"] for worker in workers if worker["collectives"] is not None]
    for worker in workers:
        ahead = worker["collectives"] is not None and worker["collectives"] > min(counts)
        if worker["status"] == "stalled" and (absent or ahead):
            worker["status"] = "waiting"


def _history_point(now: float, worker: Record) -> Record:
    """Returns the part of a record that the charts need."""
    memory = {kind: worker["memory"].get(kind) for kind in ("host", "allocated")}
    return {"time_seconds": now, "memory": memory, "recent": worker["recent"]}


class Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024  # Every rank connects at once.
    state: JobState
    token: str

    def handle_error(self, request: Any, client_address: Any) -> None:
        # Standard error is the training log, where a closed browser tab has no place.
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(request, client_address)


class PageHandler(BaseHTTPRequestHandler):
    server: Server
    timeout = 10

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if not _LOCAL_HOST.fullmatch(self.headers.get("Host", "")):
            self.send_error(HTTPStatus.FORBIDDEN, "Open this page as localhost or 127.0.0.1")
        elif url.path == "/api/workers":
            self._send_workers(parse_qs(url.query).get("since"))
        elif url.path in _FILES:
            file = _FILES[url.path]
            self._send(file.read_bytes(), _CONTENT_TYPES[file.suffix])
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _send_workers(self, since: list[str] | None) -> None:
        try:
            history_since = float(since[0]) if since else None
        except ValueError:
            self.send_error(HTTPStatus.BAD_REQUEST, "since must be a number of seconds")
        else:
            view = self.server.state.view(history_since)
            self._send(json.dumps(view).encode(), "application/json")

    def _send(self, body: bytes, content_type: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", "default-src 'self'; img-src data:")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)


class InboxHandler(StreamRequestHandler):
    """Reads one rank's connection: the job's token, and then a record on each line."""

    server: Server
    timeout = 10

    def handle(self) -> None:
        token = f"{self.server.token}\n".encode()
        if not hmac.compare_digest(self.rfile.read(len(token)), token):
            return
        self.connection.settimeout(None)  # A stopped rank may come back.
        rank = None
        with contextlib.suppress(OSError):
            for line in self.rfile:
                if line.endswith(b"\n"):  # Otherwise the rank died while writing.
                    worker = json.loads(line)
                    self.server.state.post(worker)
                    rank = worker["rank"]
        if rank is not None:
            self.server.state.mark_disconnected(rank)


def serve(port: int, inbox_interface: str, token: str, stall_seconds: float) -> dict[str, Any]:
    try:
        page, inbox = (
            Server(("127.0.0.1", port), PageHandler),
            Server((inbox_interface, 0), InboxHandler),
        )
    except OSError as error:
        return {"error": error.strerror}
    page.state = inbox.state = JobState(stall_seconds)
    inbox.token = token
    for server in (page, inbox):
        # By default the loop would wake twice a second, to look for a shutdown that never comes.
        threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()
    return {"page_port": page.server_address[1], "inbox_port": inbox.server_address[1]}


if __name__ == "__main__":
    print(json.dumps(serve(**json.loads(sys.stdin.readline()))), flush=True)
    sys.stdin.read()
