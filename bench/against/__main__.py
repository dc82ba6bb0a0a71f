"""Measure this checkout beside an earlier commit, in processes that take turns on the same data."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from bench import ROOT, machine, report, workloads
from bench.against.jobs import PAPERS, QUARTER, SUITES, Job
from bench.against.side import NEXT_CASE, TURN, Side
from bench.harness import MeasurementError, Run
from bench.release import export

MOST_MEMORY_GROWTH = 1.01
_COMPARED_EPOCHS = 5

Figures = dict[str, Any]
Pairs = list[tuple[Figures, Figures]]
"""For each turn, the commit's figures and the checkout's."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.against", description=__doc__)
    parser.add_argument("commit", metavar="COMMIT")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"default: {' '.join(SUITES)}")
    parser.add_argument("--scale", type=float, default=1.0, help="share of the full sizes")
    parser.add_argument("--repeat", type=int, default=1, help="measure this many times as long")
    parser.add_argument("--out", type=Path, default=report.default_path("against"), help="JSON")
    args = parser.parse_args(argv)
    if unknown := ", ".join(sorted(set(args.suites) - set(SUITES))):
        parser.error(f"no suite named {unknown}; choose from {', '.join(SUITES)}")
    if not (args.scale > 0 and args.repeat > 0):
        parser.error("--scale and --repeat must be positive")

    run = Run(args.scale)
    header = {**machine.describe(), "against": args.commit, "scale": run.scale}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        try:
            export(args.commit, scratch / "commit")
        except subprocess.CalledProcessError as error:
            parser.error(f"cannot export {args.commit}: {error.stderr.decode().strip()}")
        for suite in args.suites or SUITES:
            run.suite(suite, partial(_compare, suite, scratch, args.repeat))
            report.save(args.out, header, run.sections)
    return report.summarize(args.out, run.sections)


def _compare(suite: str, scratch: Path, repeat: int, run: Run) -> None:
    if suite not in ("gather", "one-row"):  # The data is made first, for both sides to find.
        for workload in workloads.RECIPES:
            workloads.load(workload, run.scale)
        workloads.load(PAPERS, run.scale * QUARTER)

    measured: list[tuple[Job, str, Pairs]] = []
    for index, job in enumerate(SUITES[suite]):
        with run.attempt(f"job {index + 1} of {suite}"):
            cases: dict[str, Pairs] = {}
            for launch in range(job.launches * repeat):
                for name, pairs in _launch(suite, index, scratch, run.scale, launch).items():
                    cases.setdefault(name, []).extend(pairs)
            measured += [(job, name, pairs) for name, pairs in cases.items()]

    rows = [summarize(name, pairs) for _, name, pairs in measured]
    run.table("Medians of the turns. A ratio above 1 means that the checkout is slower", rows)
    for (job, name, pairs), row in zip(measured, rows, strict=True):
        if job.most_seconds:
            run.target(f"{name}, µs", 1e3 * row["checkout, ms"], at_most=1e6 * job.most_seconds)
        else:
            run.target(f"{suite}, {name}, over the commit's", row["ratio"], at_most=job.most_ratio)
        if job.watches_memory:
            _report_memory(run, pairs[: job.turns])


def _launch(suite: str, index: int, scratch: Path, scale: float, launch: int) -> dict[str, Pairs]:
    """Starts both sides, and lets them take turns at each case of one job."""
    job, cases = SUITES[suite][index], {}
    with contextlib.ExitStack() as stack:
        sides = []
        # The commit's copy has no compiled kernels, so the checkout starts without them too.
        for tree, compiled in ((scratch / "commit", "numba-commit"), (ROOT, "numba-checkout")):
            sides.append(Side(tree, scratch / compiled, suite, index, job.ranks, scale))
            stack.callback(sides[-1].close)

        def ask_both(order: str, number: int) -> tuple[Any, Any]:
            """The sides go first by turns, so that a drift in the machine's speed cancels out."""
            first = (launch + number) % 2
            answers = {place: sides[place].ask(order) for place in (first, 1 - first)}
            return answers[0], answers[1]

        while any(names := ask_both(NEXT_CASE, 0)):
            if names[0] != names[1]:
                raise MeasurementError(f"the sides are at different cases: {names}")
            pairs = [ask_both(TURN, number) for number in range(job.warm_up + job.turns)]
            cases[names[0]] = pairs[job.warm_up :]
    return cases


def summarize(name: str, pairs: Pairs) -> dict[str, Any]:
    """A row of the table. Each ratio is of two turns in a row, which met about the same noise."""
    ratios = [checkout["seconds"] / commit["seconds"] for commit, checkout in pairs]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return {
        "case": name,
        "commit, ms": 1e3 * statistics.median(commit["seconds"] for commit, _ in pairs),
        "checkout, ms": 1e3 * statistics.median(checkout["seconds"] for _, checkout in pairs),
        "ratio": median,
        "middle half": f"{low:.3f} to {high:.3f}",
        "turns": len(pairs),
    }


def _report_memory(run: Run, pairs: Pairs) -> None:
    rows = [
        {"epoch": commit["epoch"]}
        | {f"commit, {name}": commit[name] for name in ("resident MB", "peak MB")}
        | {f"checkout, {name}": checkout[name] for name in ("resident MB", "peak MB")}
        | {"checkout, budget + extras, MB": checkout["budget + extras, MB"]}
        for commit, checkout in pairs
    ]
    run.table("Memory after each epoch, beyond the graph and the libraries", rows)
    for name in ("resident MB", "peak MB"):
        own = [checkout[name] for _, checkout in pairs]
        early, late = map(statistics.median, (own[:_COMPARED_EPOCHS], own[-_COMPARED_EPOCHS:]))
        label = f"{name}, the last five epochs over epochs 2 to 6"
        run.target(label, late / early, at_most=MOST_MEMORY_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
