"""Converting edge lists against GraphBolt, and tables with features against pandas."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bench import workloads
from bench.contenders import tables
from bench.harness import Run

EDGES = (20_000_000, 40_000_000)
TABLE_EDGES, TABLE_RUNS = 10_000_000, 3
LARGE = 200_000_000
MEMORY_LIMIT = 2 * 10**9
MEAN_DEGREE = 25
_CHUNK = 5_000_000


def main(run: Run) -> None:
    with_features(run)
    edge_lists(run)


def with_features(run: Run) -> None:
    """Each side's best of a few runs, in turn. They share an environment, and so their Arrow."""
    rows, edges = [], round(TABLE_EDGES * run.scale)
    for form in ("csv", "parquet"):
        with tempfile.TemporaryDirectory(dir=workloads.data_folder()) as folder:
            sources = [f"{folder}/tiny", f"{folder}/source"]
            for source, count in zip(sources, (1000, edges), strict=True):
                run.measure(tables.write, peer="dgl", folder=source, form=form, edges=count)
            runs = [
                [
                    run.measure(convert_tables, peer="dgl", way=way, form=form, sources=sources)[1:]
                    for way in ("with_featstore", "with_pandas")
                ]
                for _ in range(TABLE_RUNS)
            ]
        (ours, peak), (theirs, their_peak) = map(min, zip(*runs, strict=True))
        row = {"input": form, "edges": edges, "s": ours, "peak MB": peak, "pandas s": theirs}
        rows.append(row | {"its peak MB": their_peak, "speed-up": theirs / ours})
    run.table(f"Edges, and nodes with {tables.WIDTH} features and a label", rows)
    for row in rows:
        run.target(f"speed-up over pandas, {row['input']}", row["speed-up"], at_least=1)


def convert_tables(way: str, form: str, sources: list[str]) -> list[float]:
    for source in sources:
        shutil.rmtree(f"{source}/out", ignore_errors=True)
    return _time(lambda source: getattr(tables, way)(source, form), sources)


def edge_lists(run: Run) -> None:
    with tempfile.TemporaryDirectory(dir=workloads.data_folder()) as scratch:
        rows = [
            _compare(run, scratch, form, round(edges * run.scale), with_peer=True)
            for form in ("csv", "numpy")
            for edges in EDGES
        ]
        large = _compare(run, scratch, "csv", round(LARGE * run.scale), with_peer=False)
    run.table("Random edges to a graph that is ready to sample", [*rows, large])
    for form in ("csv", "numpy"):
        if ratios := [
            row["speed-up"] for row in rows if row["input"] == form and "speed-up" in row
        ]:
            run.target(f"least speed-up over GraphBolt, {form}", min(ratios), at_least=3)
    growth = large["ns/edge"] / rows[0]["ns/edge"]
    run.target("time per edge, largest over smallest", growth, at_most=1.25)
    run.target("peak memory of the largest, MB", large["peak MB"], at_most=MEMORY_LIMIT / 1e6)


def _compare(run: Run, scratch: str, form: str, edges: int, *, with_peer: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        sources = [f"{folder}/tiny", f"{folder}/source"]
        for source, count in zip(sources, (1000, edges), strict=True):
            run.measure(write_source, folder=source, form=form, edges=count)
        start_up, seconds, peak = run.measure(featstore_convert, sources=sources)
        row = {"input": form, "edges": edges, "s": seconds, "ns/edge": 1e9 * seconds / edges}
        row |= {"start-up s": start_up, "peak MB": peak}
        if with_peer:
            with run.attempt("GraphBolt"):
                start_up, theirs, peak = run.measure(preprocess, peer="dgl", sources=sources)
                row |= {"GraphBolt s": theirs, "its start-up s": start_up, "its peak MB": peak}
                row["speed-up"] = theirs / seconds
    return row


def write_source(folder: str, form: str, edges: int) -> None:
    """An OnDiskDataset with no features, which both sides would only copy."""
    import pyarrow as pa
    from pyarrow import csv

    Path(folder).mkdir()
    nodes, rng = max(edges // MEAN_DEGREE, 1), np.random.default_rng(0)
    shuffled = rng.permutation(nodes)

    def draw(count: int) -> np.ndarray:
        ranks = nodes * rng.random((2, count)) ** np.array([[1.3], [3.0]])
        return shuffled[ranks.astype(np.int64)]

    path = Path(folder, "edges.csv" if form == "csv" else "edges.npy")
    with path.open("wb") as file:
        if form == "numpy":
            np.save(file, draw(edges))
        else:
            for start in range(0, edges, _CHUNK):
                table = pa.table(list(draw(min(_CHUNK, edges - start))), names=["src", "dst"])
                csv.write_csv(table, file, csv.WriteOptions(include_header=False))
        file.flush()
        os.fsync(file.fileno())  # Otherwise the conversion would wait for these writes too.
    Path(folder, "metadata.yaml").write_text(
        f"graph: {{nodes: [{{num: {nodes}}}], edges: [{{format: {form}, path: {path.name}}}]}}"
    )


def featstore_convert(sources: list[str]) -> list[float]:
    def work(source: str) -> None:
        from featstore.datasets.convert import Options, convert

        convert(Path(source), Path(f"{source}.out"), Options(memory_limit=MEMORY_LIMIT))

    return _time(work, sources)


def preprocess(sources: list[str]) -> list[float]:
    def work(source: str) -> None:
        from dgl.graphbolt import preprocess_ondisk_dataset

        preprocess_ondisk_dataset(source)

    return _time(work, sources)


def _time(work: Callable[[str], None], sources: list[str]) -> list[float]:
    """Seconds for each source, then peak megabytes. The tiny first source pays for the imports."""
    seconds = []
    for source in sources:
        start = time.perf_counter()
        work(source)
        seconds.append(time.perf_counter() - start)
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return [*seconds, int(kibibytes) * 1024 / 1e6]
