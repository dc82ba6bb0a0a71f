"""Check and time featstore on a CUDA card, in parts that each end within eight minutes.

The parts run in the order below, the most telling first, and each step in a process of its own.
A log gets all output as it comes, and a JSON file the results after each step.
"""

from __future__ import annotations

import argparse
import resource
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from bench import machine, report
from bench.gpu import card, checks, gather, memory, sampling, training
from bench.harness import Run

TOY_LABEL = "NOT A GPU RESULT: toy sizes on the CPU, on a stand-in for CUDA"

# A step has a weight: it may use that share of its part's time left, so a hang costs only itself.
PARTS: dict[str, dict[str, tuple[Callable[[Run], None], int]]] = {
    "smoke": {"self_test": (checks.self_test, 1), "example": (checks.example, 1)},
    "kernels": {
        "gpu_memory": (gather.from_gpu_memory, 1),
        "pinned_memory": (gather.from_pinned_memory, 1),
        "sampling": (sampling.main, 2),
    },
    "pinned": {
        "training_from_pinned_memory": (training.from_pinned_memory, 4),
        "reserved_memory": (memory.main, 1),
    },
    "disk": {"training_from_disk": (training.from_disk, 1)},
    "tests": {"tests": (checks.run_tests, 1)},
    "sanitizer": {"memcheck": (checks.memcheck, 1), "racecheck": (checks.racecheck, 1)},
}


def main(argv: Sequence[str] | None = None) -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--toy", action="store_true", help="check this script without a card")
    parser.add_argument("--minutes", type=float, default=7.5, help="the most that a part may take")
    parser.add_argument("--out", type=Path, help="a folder; by default bench/results/")
    args = parser.parse_args(argv)
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part named {', '.join(sorted(unknown))}; choose from {', '.join(PARTS)}")

    run = Run(scale=card.TOY_SCALE if args.toy else 1.0)
    found = None if args.toy else run.measure(card.describe)
    if not (found or args.toy):
        parser.error("torch finds no CUDA card; --toy checks this script without one")
    label = f"measured on {found['name']}" if found else TOY_LABEL
    header = {"label": label, "card": found, **machine.describe()}
    out = report.default_path("gpu" if found else "toy-not-gpu")
    out = (args.out or out.parent).resolve() / out.name
    report.save(out, header, run.sections)
    run.log = out.with_suffix(".log")
    run.say(label)

    for part in args.parts or PARTS:
        end, weight_left = start + 60 * args.minutes, sum(w for _, w in PARTS[part].values())
        for name, (body, weight) in PARTS[part].items():
            now = time.monotonic()
            run.deadline, weight_left = (
                now + (end - now) * weight / weight_left,
                weight_left - weight,
            )
            try:
                run.suite(name, body)
            finally:
                report.save(out, header, run.sections)
        start = time.monotonic()
    status = report.summarize(out, run.sections)
    print(label)
    return status


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that children are stopped too.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A child that hangs is made to abort.
    sys.exit(main())
