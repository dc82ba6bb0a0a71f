"""A table of edges and one of nodes, and their conversion by featstore and by hand with pandas.

Both sides end with the edges, a CSC graph, features, labels and sets, flushed to the disk.
"""

from __future__ import annotations

import contextlib
import io
from pathlib import Path
from typing import Any

import numpy as np

from bench.workloads import sync

MEAN_DEGREE, WIDTH, CLASSES = 12, 48, 19


def draw(edges: int, rng: np.random.Generator) -> tuple[Any, Any, Any]:
    """Return skewed edges as pairs, and the features and labels of their nodes."""
    nodes = max(edges // MEAN_DEGREE, 8)
    ranks = nodes * rng.random((edges, 2)) ** np.array([1.5, 2.5])
    pairs = rng.permutation(nodes)[ranks.astype(np.int64)]
    features = rng.standard_normal((nodes, WIDTH)).round(6).astype(np.float32)
    return pairs, features, rng.integers(CLASSES, size=nodes)


def write(folder: str, form: str, edges: int) -> None:
    """Write edges.FORM, and nodes.FORM with each node's sparse id, features and label."""
    import pyarrow as pa
    from pyarrow import csv, parquet

    pairs, features, labels = draw(edges, rng := np.random.default_rng(0))
    ids = rng.permutation(len(labels)) * 1009
    tables = {
        "nodes": {"id": ids, **{f"x{i}": x for i, x in enumerate(features.T)}, "label": labels},
        "edges": {"src": ids[pairs[:, 0]], "dst": ids[pairs[:, 1]]},
    }
    Path(folder).mkdir(exist_ok=True)
    save = csv.write_csv if form == "csv" else parquet.write_table
    for name, columns in tables.items():
        save(pa.table(columns), path := Path(folder, f"{name}.{form}"))
        sync(path)  # Otherwise a conversion would wait for these writes too.


def convert(*arguments: str) -> None:
    from featstore.cli import main

    with contextlib.redirect_stdout(io.StringIO()):
        if main(["convert", *arguments]):
            raise RuntimeError("the conversion failed")


def with_featstore(folder: str, form: str) -> None:
    inputs = f"--edges={folder}/edges.{form}", f"--features={folder}/nodes.{form}"
    convert(*inputs, f"--out={folder}/out")


def scipy_csc(ends: Any, values: Any, nodes: int) -> Any:
    from scipy.sparse import coo_array

    matrix = coo_array((values, tuple(ends)), (nodes, nodes))
    matrix.has_canonical_format = True  # Repeats stay, and neighbours are not sorted.
    return matrix.tocsc()


def with_pandas(folder: str, form: str) -> None:
    import pandas as pd

    read = pd.read_csv if form == "csv" else pd.read_parquet
    table, named = (
        read(f"{folder}/{name}.{form}", engine="pyarrow") for name in ("nodes", "edges")
    )
    find = pd.Index(table.pop("id")).get_indexer
    ends = np.stack([find(named["src"]), find(named["dst"])])
    csc = scipy_csc(ends, np.ones(len(named), bool), len(table))
    sets = np.array_split(np.random.default_rng(0).permutation(len(table)), 3)
    arrays = {"edges": ends, "indptr": csc.indptr, "indices": csc.indices}
    arrays |= {
        "labels": table.pop("label").to_numpy(),
        **{f"set{i}": s for i, s in enumerate(sets)},
    }
    arrays["feat"] = np.ascontiguousarray(table.to_numpy(np.float32))
    Path(folder, "out").mkdir()
    for name, values in arrays.items():
        np.save(path := Path(folder, "out", f"{name}.npy"), values)
        sync(path)
