"""Print the table of a running job's live page."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import time
import urllib.parse
import urllib.request
from collections.abc import Sequence

from featstore.monitor.dashboard import REPORT_SECONDS
from featstore.monitor.records import WorkerStats
from featstore.monitor.table import format_report

_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def fetch_workers(url: str) -> list[WorkerStats]:
    # The page is on loopback, which a cluster's HTTP proxy cannot reach.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.parse.urljoin(url, "/api/workers"), timeout=5) as response:
        return [WorkerStats.from_json(record) for record in json.load(response)["workers"]]


def main(argv: Sequence[str] | None = None, prog: str = "python -m featstore.monitor") -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("url", help="what MemoryMonitor.serve() returned")
    parser.add_argument("--watch", action="store_true", help="redraw until interrupted")
    args = parser.parse_args(argv)
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                workers = fetch_workers(args.url)
            except (OSError, ValueError) as error:
                print(f"no live page at {args.url}: {error}", file=sys.stderr)
                return 1
            table = format_report(workers, recent=True) or "No rank has reported yet."
            print(_CLEAR_SCREEN * (args.watch and sys.stdout.isatty()) + table, flush=True)
            if not args.watch:
                break
            time.sleep(REPORT_SECONDS)
    return 0


if __name__ == "__main__":
    sys.exit(main())
