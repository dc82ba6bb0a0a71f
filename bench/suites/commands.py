"""Seconds for each command on a tiny dataset, in a new process, beside its libraries' imports."""

from __future__ import annotations

import sys
import tempfile
import time

import numpy as np

from bench import workloads
from bench.harness import Run

STARTS = 3
_KERNELS = "import numba; numba.njit(lambda: 0).targetctx.refresh()"
"""What Numba does before it can load a kernel from its cache."""


def main(run: Run) -> None:
    with tempfile.TemporaryDirectory(dir=workloads.data_folder()) as folder:
        edges, features, rng = f"{folder}/e.csv", f"{folder}/x.npy", np.random.default_rng(0)
        np.savetxt(
            edges, rng.integers(500, size=(5_000, 2)), "%d", ",", header="src,dst", comments=""
        )
        np.save(features, rng.random((500, 16), np.float32))
        out = f"{folder}/out"
        loose = f"--edges={edges}", f"--features={features}", f"--out={out}", "--overwrite"
        commands = {
            ("--help",): "import torch, numba, pyarrow",
            ("convert", *loose): f"import torch, pyarrow.compute, pyarrow.csv, yaml; {_KERNELS}",
            ("info", out): "import torch, numba, pyarrow, yaml",
            ("plan", out, "--fanouts", "5", "5"): f"import torch, yaml; {_KERNELS}",
            ("doctor", out): f"import torch; {_KERNELS}",
        }
        rows = [
            {
                "command": words[0],
                "seconds": (ours := _seconds(run, "-m", "featstore", *words)),
                "its libraries alone": (floor := _seconds(run, "-c", imports)),
                "more": ours - floor,
            }
            for words, imports in commands.items()
        ]
    run.table("Seconds from start to exit, once the kernels are compiled", rows)
    run.target("seconds beyond the libraries (worst)", max(r["more"] for r in rows), at_most=0.5)


def _seconds(run: Run, *arguments: str) -> float:
    durations = []
    for _ in range(STARTS if run.scale >= 1 else 1):
        start = time.perf_counter()
        run.execute([sys.executable, *arguments])
        durations.append(time.perf_counter() - start)
    return min(durations)
