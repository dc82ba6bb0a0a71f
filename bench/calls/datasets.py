"""Opening and converting datasets with features and labels. The suite `convert` has huge graphs.

Each contender ends with a CSC graph, features to read and the sets, and keeps what it derived.
"""

from __future__ import annotations

import contextlib
import io
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

import featstore as fs
from bench.calls._cases import OURS, Contenders, Prepared, Trial, case
from bench.contenders import tables
from bench.workloads import sync

EDGES = (10_000, 1_000_000)
SETS = ("train_set", "validation_set", "test_set")


def _split(trial: Trial, nodes: int) -> dict[str, Any]:
    return dict(zip(SETS, np.array_split(trial.rng.permutation(nodes), 3), strict=True))


def _afresh(folder: Path, call: Callable[[], object]) -> Prepared:
    """A contender that finds no `folder` when it starts, so that it has to make it."""
    return Prepared(partial(shutil.rmtree, folder, ignore_errors=True), call)


@case("the first open_dataset of an OnDiskDataset", EDGES, "edges", "dgl")
def first_open(trial: Trial) -> Contenders:
    from dgl.graphbolt import OnDiskDataset

    edges, features, labels = tables.draw(trial.size, trial.rng)
    (source := trial.folder / "source").mkdir()

    def array(stem: str, values: Any, **fields: Any) -> dict[str, Any]:
        np.save(source / f"{stem}.npy", values)
        return {"format": "numpy", "path": f"{stem}.npy", **fields}

    task: dict[str, Any] = {"name": "node_classification", "num_classes": tables.CLASSES}
    for name, ids in _split(trial, len(labels)).items():
        data = [array(name, ids, name="seeds"), array(f"{name}-y", labels[ids], name="labels")]
        task[name] = [{"data": data}]
    metadata = {
        "dataset_name": "random",
        "graph": {"nodes": [{"num": len(labels)}], "edges": [array("edges", edges.T.copy())]},
        "feature_data": [array("feat", features, domain="node", name="feat", in_memory=False)],
        "tasks": [task],
    }
    (source / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    os.sync()  # Otherwise a contender's sync would wait for these files too.

    def graphbolt() -> object:
        with contextlib.redirect_stdout(io.StringIO()):
            return OnDiskDataset(str(source)).load()

    cache = trial.folder / "cache"
    return {
        OURS: _afresh(cache, partial(fs.open_dataset, source, cache_dir=cache)),
        "GraphBolt": _afresh(source / "preprocessed", graphbolt),
    }


@case("featstore convert, from CSV", EDGES, "edges", "dgl")
def convert(trial: Trial) -> Contenders:
    """The input is a file of edges, and a file with each node's id, features and label."""
    tables.write(folder := str(trial.folder), "csv", trial.size)
    ways = {OURS: tables.with_featstore, "pandas, SciPy": tables.with_pandas}
    return {
        name: _afresh(trial.folder / "out", partial(way, folder, "csv"))
        for name, way in ways.items()
    }


def _events(trial: Trial, form: str, parts: int) -> Contenders:
    """The input is a log of edges between names, each with a time and a category."""
    import pandas as pd

    pairs, _, labels = tables.draw(trial.size, trial.rng)
    names = np.array([f"u{key:x}" for key in trial.rng.integers(2**60, size=len(labels))])
    times = trial.rng.integers(15 * 10**8, 17 * 10**8, trial.size).astype("datetime64[s]")
    kinds = np.array(["view", "like", "share"])[trial.rng.integers(3, size=trial.size)]
    sources, targets = names[pairs.T]
    log = pd.DataFrame({"src": sources, "dst": targets, "time": times, "kind": kinds})
    paths = [trial.folder / f"part-{part}.{form}" for part in range(parts)]
    for part, path in enumerate(paths):
        getattr(log[part::parts], f"to_{form}")(path, index=False)
    os.sync()
    out = trial.folder / "out"

    def with_pandas() -> None:
        log = pd.concat([getattr(pd, f"read_{form}")(path, engine="pyarrow") for path in paths])
        codes, ids = pd.factorize(pd.concat([log["src"], log["dst"]]), sort=True)
        ends = codes.reshape(2, -1)
        csc = tables.scipy_csc(ends, np.arange(len(log)), len(ids))
        columns = log["time"].to_numpy(), pd.factorize(log["kind"])[0]
        out.mkdir()
        np.savez(out / "graph.npz", ends, csc.indptr, csc.indices, csc.data, *columns)
        pd.DataFrame({"id": ids}).to_parquet(out / "ids.parquet")
        for path in out.iterdir():
            sync(path)

    ours = partial(tables.convert, f"--edges={trial.folder}/part-*", f"--out={out}")
    return {OURS: _afresh(out, ours), "pandas, SciPy": _afresh(out, with_pandas)}


@case("featstore convert, names and times from CSV", EDGES, "edges", "dgl")
def convert_events(trial: Trial) -> Contenders:
    return _events(trial, "csv", parts=1)


@case("featstore convert, names and times from parts of Parquet", EDGES, "edges", "dgl")
def convert_parts(trial: Trial) -> Contenders:
    return _events(trial, "parquet", parts=trial.size // 10_000 + 1)


@case("Dataset.node_numbers, of names", (16, 100_000), "ids")
def node_numbers(trial: Trial) -> Contenders:
    names = [f"u{key:x}" for key in trial.rng.integers(2**60, size=trial.scaled(500_000))]
    (edges := trial.folder / "edges.csv").write_text(
        "src,dst\n" + "".join(f"{name},{names[0]}\n" for name in names)
    )
    tables.convert(f"--edges={edges}", f"--out={trial.folder}/out")
    dataset, numbers = fs.open_dataset(trial.folder / "out"), {n: i for i, n in enumerate(names)}
    ids = trial.fresh(lambda: [names[i] for i in trial.rng.integers(len(names), size=trial.size)])
    return {
        OURS: lambda: dataset.node_numbers(next(ids)),
        "a dict": lambda: torch.tensor([numbers[name] for name in next(ids)]),
    }


@case("Graph.extended, by a hundredth", (100_000, 5_000_000), "edges")
def extended(trial: Trial) -> Contenders:

    nodes = trial.size // tables.MEAN_DEGREE + 1
    old, new = (trial.rng.integers(nodes, size=(2, n)) for n in (trial.size, trial.size // 100))
    graph = fs.Graph.from_edges(*old, nodes)

    def build_again() -> object:
        ends = np.concatenate([old, new], axis=1)
        return tables.scipy_csc(ends, np.arange(ends.shape[1]), nodes)

    return {OURS: lambda: graph.extended(*new), "SciPy": build_again}
