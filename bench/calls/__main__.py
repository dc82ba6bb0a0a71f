"""Time some of the public calls, and keep no results."""

import argparse

from bench.calls import areas
from bench.calls._cases import report
from bench.harness import Run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.calls", description=__doc__)
    parser.add_argument("area", choices=areas())
    parser.add_argument("words", nargs="?", default="", help="part of the cases' names")
    args = parser.parse_args()
    report(Run(), args.area, args.words)
