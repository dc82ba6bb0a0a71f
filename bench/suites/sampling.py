"""Seconds per epoch to sample three hops, with no features, beside DGL and PyG."""

from bench.harness import Run
from bench.suites._epochs import compare


def main(run: Run) -> None:
    compare(run, "sampling", fetch=False, speedup=5)
