"""Measure featstore and its peers on this machine, and write the results to one JSON file."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from bench import machine, report, suites
from bench.harness import Run


def main(argv: Sequence[str] | None = None) -> int:
    known = suites.names()
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"default: {' '.join(known)}")
    parser.add_argument("--scale", type=float, default=1.0, help="share of the full sizes")
    parser.add_argument(
        "--peer-seconds",
        type=float,
        default=Run.peer_seconds,
        help="how long to time each setting of a loader (default: %(default)s)",
    )
    parser.add_argument("--out", type=Path, default=report.default_path("cpu"), help="a JSON file")
    args = parser.parse_args(argv)
    if unknown := {name.partition(".")[0] for name in args.suites} - set(known):
        parser.error(f"no suite named {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    if not args.scale > 0:
        parser.error("--scale must be positive")

    run = Run(args.scale, args.peer_seconds)
    header = {**machine.describe(), "scale": run.scale, "peer_seconds": run.peer_seconds}
    for name in args.suites or known:
        suites.run_suite(run, name)
        report.save(args.out, header, run.sections)
    return report.summarize(args.out, run.sections)


if __name__ == "__main__":
    sys.exit(main())
