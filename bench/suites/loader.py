"""Seconds per epoch to sample and fetch features that are all in RAM, beside DGL and PyG."""

from bench.harness import Run
from bench.suites._epochs import compare


def main(run: Run) -> None:
    compare(run, "loader from RAM", fetch=True, speedup=6)
