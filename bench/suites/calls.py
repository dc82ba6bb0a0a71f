"""Each feature through each interface, at two sizes, beside what a user would otherwise call."""

from bench.calls import areas
from bench.calls._cases import report
from bench.harness import Run


def main(run: Run) -> None:
    for area in areas():
        report(run, area)
