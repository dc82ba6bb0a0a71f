"""The papers-like graph with rows so wide that the table is larger than the machine's memory."""

from __future__ import annotations

import math
import shutil
import tempfile
from pathlib import Path

import numpy as np
import psutil

from bench import disk, workloads
from bench.harness import Run

OVERSIZE = 1.1
SHARE = 0.1
_ROWS_PER_WRITE = 1 << 14


def main(run: Run) -> None:
    num_rows = len(workloads.load("papers-like", run.scale).array("labels", mapped=True))
    memory = psutil.virtual_memory().total
    width = math.ceil(OVERSIZE * memory * run.scale / num_rows / 512) * 128
    size = num_rows * width * 4
    if shutil.disk_usage(workloads.data_folder()).free < 1.2 * size:
        run.note(f"skipped: there is no room for a table of {size / 1e9:.0f} GB")
        return
    with tempfile.TemporaryDirectory(dir=workloads.data_folder()) as folder:
        _write_table(path := Path(folder, "wide.npy"), num_rows, width)
        options = {"workload": "papers-like", "scale": run.scale, "share": SHARE, "epochs": 2}
        rows = run.measure(disk.time_epochs, **options, path=str(path))
    run.table(f"{size / 1e9:.1f} GB table, {memory / 1e9:.1f} GB machine, {SHARE:.0%} cached", rows)
    ratio = rows[-1]["peak MB"] / max(row["budget + extras, MB"] for row in rows)
    run.target("peak memory over budget and extras", ratio, at_most=1)


def _write_table(path: Path, num_rows: int, width: int) -> None:
    block = np.random.default_rng(0).random((_ROWS_PER_WRITE, width), np.float32)
    header = {"descr": "<f4", "fortran_order": False, "shape": (num_rows, width)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, num_rows, _ROWS_PER_WRITE):
            block[:, 0] = start  # So that no two rows are alike.
            file.write(block[: num_rows - start].data)
