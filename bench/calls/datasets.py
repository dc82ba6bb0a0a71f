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
from bench.workloads import sync
from featstore.cli import main

EDGES = (10_000, 1_000_000)
MEAN_DEGREE, WIDTH, CLASSES = 12, 48, 19
SETS = ("train_set", "validation_set", "test_set")


def _draw(trial: Trial) -> tuple[Any, Any, Any]:
    """Return `trial.size` edges as pairs, and the features and labels of their nodes."""
    nodes, rng = max(trial.size // MEAN_DEGREE, 8), trial.rng
    ranks = nodes * rng.random((trial.size, 2)) ** np.array([1.5, 2.5])
    edges = rng.permutation(nodes)[ranks.astype(np.int64)]
    features = rng.standard_normal((nodes, WIDTH)).round(6).astype(np.float32)
    return edges, features, rng.integers(CLASSES, size=nodes)


def _split(trial: Trial, nodes: int) -> dict[str, Any]:
    return dict(zip(SETS, np.array_split(trial.rng.permutation(nodes), 3), strict=True))


def _afresh(folder: Path, call: Callable[[], object]) -> Prepared:
    """A contender that finds no `folder` when it starts, so that it has to make it."""
    return Prepared(partial(shutil.rmtree, folder, ignore_errors=True), call)


@case("the first open_dataset of an OnDiskDataset", EDGES, "edges", "dgl")
def first_open(trial: Trial) -> Contenders:
    from dgl.graphbolt import OnDiskDataset

    edges, features, labels = _draw(trial)
    (source := trial.folder / "source").mkdir()

    def array(stem: str, values: Any, **fields: Any) -> dict[str, Any]:
        np.save(source / f"{stem}.npy", values)
        return {"format": "numpy", "path": f"{stem}.npy", **fields}

    task: dict[str, Any] = {"name": "node_classification", "num_classes": CLASSES}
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
    import pandas as pd
    from scipy.sparse import coo_array

    pairs, features, labels = _draw(trial)
    ids = trial.rng.permutation(len(labels)) * 1009
    nodes, edges, out = (trial.folder / name for name in ("nodes.csv", "edges.csv", "out"))
    columns = {f"x{i}": column for i, column in enumerate(features.T)}
    pd.DataFrame({"id": ids, **columns, "label": labels}).to_csv(nodes, index=False)
    pd.DataFrame(ids[pairs], columns=["src", "dst"]).to_csv(edges, index=False)
    os.sync()

    def ours() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            if main(["convert", f"--edges={edges}", f"--features={nodes}", f"--out={out}"]):
                raise RuntimeError("the conversion failed")

    def by_hand() -> None:
        table, named = (pd.read_csv(path, engine="pyarrow") for path in (nodes, edges))
        find = pd.Index(table.pop("id")).get_indexer
        ends = np.stack([find(named["src"]), find(named["dst"])])
        matrix = coo_array((np.ones(len(named), bool), tuple(ends)), (len(table), len(table)))
        matrix.has_canonical_format = True  # Repeats stay, and neighbours are not sorted.
        csc = matrix.tocsc()
        arrays = {"edges": ends, "indptr": csc.indptr, "indices": csc.indices}
        arrays |= {"labels": table.pop("label").to_numpy(), **_split(trial, len(table))}
        arrays["feat"] = np.ascontiguousarray(table.to_numpy(np.float32))
        out.mkdir()
        for name, values in arrays.items():
            np.save(path := out / f"{name}.npy", values)
            sync(path)

    return {OURS: _afresh(out, ours), "pandas, SciPy": _afresh(out, by_hand)}
