"""Serves the page on loopback, and takes the ranks' records on a second socket, the inbox.

Settings come as a line of JSON on standard input, and the ports go back on standard output.
The process ends when its input closes, so it cannot outlive the rank that started it.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import re
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

from . import LOOPBACK
from .board import Board

_FOLDER = Path(__file__).parent
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_FILES = {f"/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in _CONTENT_TYPES}
_FILES["/"] = _FILES["/index.html"]
# Any port, since an SSH tunnel may change it. Another name means a site has rebound its DNS to us.
_LOCAL_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)


class Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024  # Every rank connects at once.
    board: Board
    token: str

    def handle_error(self, request: Any, client_address: Any) -> None:
        # Standard error is the training log, where a closed browser tab has no place.
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(request, client_address)


class Page(BaseHTTPRequestHandler):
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
            view = self.server.board.view(history_since)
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


class Inbox(StreamRequestHandler):
    """One rank's connection: the job's token, then a record per line."""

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
                if line.endswith(b"\n"):  # Else it died while writing.
                    worker = json.loads(line)
                    self.server.board.post(worker)
                    rank = worker["rank"]
        if rank is not None:
            self.server.board.hang_up(rank)


def serve(port: int, inbox_interface: str, token: str, stall_seconds: float) -> dict[str, Any]:
    try:
        page, inbox = Server((LOOPBACK, port), Page), Server((inbox_interface, 0), Inbox)
    except OSError as error:
        return {"error": error.strerror}
    page.board = inbox.board = Board(stall_seconds)
    inbox.token = token
    for server in (page, inbox):
        # It would wake twice a second to look for a shutdown that is never asked for.
        threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()
    return {"page_port": page.server_address[1], "inbox_port": inbox.server_address[1]}


if __name__ == "__main__":
    print(json.dumps(serve(**json.loads(sys.stdin.readline()))), flush=True)
    sys.stdin.read()
