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
import yaml

import featstore as fs
from bench.calls._cases import OURS, Contenders, Prepared, Trial, case
from bench.contenders import tables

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
