"""Run the tests that need a card, then the GPU timings, and write the results to one JSON file."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from bench import machine, report
from bench.gpu import card, gather, memory, sampling, training
from bench.harness import Run

TOY_LABEL = "NOT A GPU RESULT: toy sizes on the CPU, under Triton's interpreter"


def run_tests(run: Run) -> None:
    """A test module that needs a missing library is reported, and the others still run."""
    options = ["-m", "gpu", "-q", "--tb=short", "--continue-on-collection-errors"]
    output = run.execute([sys.executable, "-m", "pytest", *options], card.variables(run))
    run.note(output.strip().splitlines()[-1])


# Each part with its weight: it may use that share of the time left, so a hang costs only itself.
PARTS: dict[str, tuple[Callable[[Run], None], int]] = {
    "tests": (run_tests, 6),
    "gpu_memory": (gather.from_gpu_memory, 2),
    "pinned_memory": (gather.from_pinned_memory, 2),
    "training": (training.main, 9),
    "sampling": (sampling.main, 2),
    "reserved_memory": (memory.main, 2),
}


def main(argv: Sequence[str] | None = None) -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--toy", action="store_true", help="check this script without a card")
    parser.add_argument("--minutes", type=float, default=7.5, help="stop after this long")
    parser.add_argument("--out", type=Path, help="a JSON file; by default in bench/results/")
    args = parser.parse_args(argv)
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part named {', '.join(sorted(unknown))}; choose from {', '.join(PARTS)}")

    run = Run(scale=card.TOY_SCALE if args.toy else 1.0)
    found = None if args.toy else run.measure(card.describe)
    if not (found or args.toy):
        parser.error("torch finds no CUDA card; --toy checks this script without one")
    label = f"measured on {found['name']}" if found else TOY_LABEL
    header = {"label": label, "card": found, **machine.describe()}
    out = args.out or report.default_path("gpu" if found else "toy-not-gpu")
    print(label)

    names = args.parts or list(PARTS)
    for index, name in enumerate(names):
        body, weight = PARTS[name]
        share = weight / sum(PARTS[later][1] for later in names[index:])
        now = time.monotonic()
        run.deadline = now + share * (start + 60 * args.minutes - now)
        run.suite(name, body)
        report.save(out, header, run.sections)
    status = report.summarize(out, run.sections)
    print(label)
    return status


if __name__ == "__main__":
    sys.exit(main())
