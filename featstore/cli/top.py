"""Print the table of a running job's live page."""

from __future__ import annotations

import argparse
import json
import sys
import time
import urllib.parse
import urllib.request

from featstore.monitor.live import REPORT_SECONDS
from featstore.monitor.records import WorkerStats
from featstore.monitor.report import format_report

_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def fetch_workers(url: str) -> list[WorkerStats]:
    # The page is on loopback, which a cluster's HTTP proxy cannot reach.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.parse.urljoin(url, "/api/workers"), timeout=5) as response:
        return [WorkerStats.from_json(record) for record in json.load(response)["workers"]]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", help="what MemoryMonitor.serve() returned")
    parser.add_argument("--watch", action="store_true", help="redraw until interrupted")


def run(args: argparse.Namespace) -> None:
    while True:
        try:
            workers = fetch_workers(args.url)
        except (OSError, ValueError) as error:
            raise ConnectionError(f"no live page at {args.url}: {error}") from None
        table = format_report(workers, recent=True) or "No rank has reported yet."
        print(_CLEAR_SCREEN * (args.watch and sys.stdout.isatty()) + table, flush=True)
        if not args.watch:
            return
        time.sleep(REPORT_SECONDS)
