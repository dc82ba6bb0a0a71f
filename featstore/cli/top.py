"""Print the tables of a running job's live page."""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import sys
import time
import urllib.parse
import urllib.request

from featstore.monitor.live import LOOPBACK, REPORT_SECONDS
from featstore.monitor.records import WorkerStats
from featstore.monitor.report import format_report

_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def page_url(address: str) -> str:
    """Completes a port, or a host with its port, to a URL."""
    url = f"{LOOPBACK}:{address}" if address.isdecimal() else address
    url = url if "://" in url else f"http://{url}"
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise ValueError(f"expected a URL, HOST:PORT or a port from 1 to 65535, not {address!r}")


def fetch_workers(url: str) -> list[WorkerStats]:
    # The page is on loopback, which a cluster's HTTP proxy cannot reach.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.parse.urljoin(url, "/api/workers"), timeout=5) as response:
        return [WorkerStats.from_json(record) for record in json.load(response)["workers"]]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", help="what MemoryMonitor.serve() returned, HOST:PORT, or the port")
    parser.add_argument("--watch", action="store_true", help="redraw until interrupted")


def run(args: argparse.Namespace) -> None:
    url = page_url(args.url)
    while True:
        try:
            workers = fetch_workers(url)
        except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException) as error:
            raise ConnectionError(f"no live page at {url}: {_reason(error)}") from None
        table = format_report(workers) or "No rank has reported yet."
        print(_CLEAR_SCREEN * (args.watch and sys.stdout.isatty()) + table, flush=True)
        if not args.watch:
            return
        time.sleep(REPORT_SECONDS)


def _reason(error: Exception) -> str:
    cause = getattr(error, "reason", error)  # urllib wraps the socket's error.
    if isinstance(cause, ConnectionRefusedError):
        return "has the job ended, or not called serve()?"
    if isinstance(cause, OSError):
        return cause.strerror or str(cause)
    return "another program answers there, or another version of featstore"
