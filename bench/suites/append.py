"""Adding 1% to a dataset with `convert --append`, against converting all of it again."""

from __future__ import annotations

import contextlib
import io
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

from bench import workloads
from bench.contenders import tables
from bench.harness import Run

EDGES, NEW_PART, RUNS = 10_000_000, 0.01, 3


def main(run: Run) -> None:
    rows, edges = [], max(round(EDGES * run.scale), 20_000)
    for form in ("csv", "parquet"):
        with tempfile.TemporaryDirectory(dir=workloads.data_folder()) as folder:
            run.measure(write_days, folder=folder, form=form, edges=edges)
            whole, added = run.measure(time_both, folder=folder, form=form)
        row = {"input": form, "edges": edges, "whole s": whole, "append s": added}
        rows.append(row | {"append / whole": added / whole})
    run.table(f"{NEW_PART:.0%} more edges, and nodes with {tables.WIDTH} features", rows)
    for row in rows:
        run.target(f"append over whole, {row['input']}", row["append / whole"], at_most=0.2)


def write_days(folder: str, form: str, edges: int) -> None:
    """Day 1 has the last nodes, and as many of the edges. Day 0 has the rest."""
    import pyarrow as pa
    from pyarrow import csv, parquet

    pairs, features, labels = tables.draw(edges, rng := np.random.default_rng(0))
    ids = rng.permutation(len(labels)) * 1009
    old_nodes, old_edges = (round(count * (1 - NEW_PART)) for count in (len(ids), edges))
    pairs[:old_edges] %= old_nodes
    nodes = {"id": ids, **{f"x{i}": x for i, x in enumerate(features.T)}, "label": labels}
    links = {"src": ids[pairs[:, 0]], "dst": ids[pairs[:, 1]]}
    save = csv.write_csv if form == "csv" else parquet.write_table
    for name, columns, cut in (("nodes", nodes, old_nodes), ("edges", links, old_edges)):
        table = pa.table(columns)
        for day, part in enumerate((table[:cut], table[cut:])):
            save(part, path := Path(folder, f"{name}{day}.{form}"))
            workloads.sync(path)


def time_both(folder: str, form: str) -> list[float]:
    """The least seconds of each. The conversion of day 0 has paid for the imports."""
    from featstore.cli import main

    def convert(days: str, out: str, *options: str) -> float:
        files = f"--edges={folder}/edges{days}.{form}", f"--features={folder}/nodes{days}.{form}"
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            if main(["convert", *files, f"--out={folder}/{out}", *options]):
                raise RuntimeError("the conversion failed")
        return time.perf_counter() - start

    runs = []
    for _ in range(RUNS):
        convert("0", "grown")
        runs.append((convert("*", "whole"), convert("1", "grown", "--append")))
        for name in ("grown", "whole"):
            shutil.rmtree(f"{folder}/{name}")
    return list(map(min, zip(*runs, strict=True)))
