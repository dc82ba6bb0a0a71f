"""Opening and converting datasets with features and labels. The suite `convert` has huge graphs.

Each contender ends with a CSC graph, features to read and the sets, and keeps what it derived.
"""

from __future__ import annotations

import contextlib
import io
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import featstore as fs
from bench.calls._cases import OURS, Contenders, Prepared, Trial, case
from bench.calls._datasets import SETS, Files
from featstore.cli import main
from featstore.storage.atomic import sync_path

_EDGES = (5_000, 1_000_000)
Arrays = dict[str, Any]


def _csv(path: Path, dtype: Any = np.int64) -> Any:
    """As the package `ogb` reads its files."""
    import pandas as pd

    return pd.read_csv(path, header=None).to_numpy().astype(dtype)


def _csc(sources: Any, destinations: Any, nodes: int) -> Arrays:
    from scipy.sparse import coo_array

    matrix = coo_array((np.ones(len(sources), bool), (sources, destinations)), (nodes, nodes))
    matrix.has_canonical_format = True  # Repeats stay, and neighbours are not sorted.
    csc = matrix.tocsc()
    return {"indptr": csc.indptr, "indices": csc.indices}


def _ogb_by_hand(folder: Path) -> Arrays:
    if (raw := folder / "raw").joinpath("data.npz").exists():
        data, labels = np.load(raw / "data.npz"), np.load(raw / "node-label.npz")["node_label"]
        edges, features = data["edge_index"], data["node_feat"]
    else:
        edges, labels = _csv(raw / "edge.csv.gz").T, _csv(raw / "node-label.csv.gz")
        features = _csv(raw / "node-feat.csv.gz", np.float32)
    sets = {name: _csv(folder / f"split/random/{name}.csv.gz") for name in SETS}
    return {**_csc(edges[0], edges[1], len(labels)), "feat": features, "labels": labels, **sets}


def _igb_by_hand(folder: Path) -> Arrays:
    np.load(folder / "paper/node_feat.npy", mmap_mode="r")
    labels = np.load(folder / "paper/node_label_19.npy").astype(np.int64)
    edges = np.load(folder / "paper__cites__paper/edge_index.npy")
    return {**_csc(edges[:, 0], edges[:, 1], len(labels)), "labels": labels}


def _keep(arrays: Arrays, folder: Path) -> None:
    folder.mkdir()
    for name, array in arrays.items():
        np.save(path := folder / f"{name}.npy", array)
        sync_path(path)


def _afresh(folder: Path, call: Callable[[], object]) -> Callable[[], object]:
    """A call that makes `folder`, also when it warms up."""
    forget = partial(shutil.rmtree, folder, ignore_errors=True)
    return Prepared(forget, lambda: (forget(), call()))


def _opening(write: Callable[[Files], Path], by_hand: Any, first: bool, trial: Trial) -> Contenders:
    source, cache, kept = write(Files(trial)), trial.folder / "cache", trial.folder / "kept"

    def graphbolt() -> object:
        from dgl.graphbolt import OnDiskDataset

        with contextlib.redirect_stdout(io.StringIO()):
            return OnDiskDataset(str(source)).load()

    def numpy() -> object:
        if not kept.exists():
            _keep(by_hand(source), kept)
        return [np.load(path, "r" if path.stem == "feat" else None) for path in kept.iterdir()]

    ours = partial(fs.open_dataset, source, cache_dir=cache)
    rival = ("NumPy, pandas, SciPy", numpy, kept)
    if not by_hand:
        rival = ("GraphBolt", graphbolt, source / "preprocessed")
    both = [(OURS, ours, cache), rival]
    return {name: _afresh(made, call) if first else call for name, call, made in both}


_FORMATS: dict[str, tuple[Callable[[Files], Path], Any]] = {
    "GraphBolt's .npy": (lambda files: files.graphbolt("numpy"), None),
    "GraphBolt's CSV": (lambda files: files.graphbolt("csv"), None),
    "OGB's CSV": (lambda files: files.ogb("csv"), _ogb_by_hand),
    "OGB's .npz": (lambda files: files.ogb("npz"), _ogb_by_hand),
    "IGB": (Files.igb, _igb_by_hand),
}
FIRST_OPENS = [
    case(f"first open_dataset, {name}", _EDGES, "edges", "dgl")(partial(_opening, *how, True))
    for name, how in _FORMATS.items()
]
LATER_OPENS = [
    case(f"later open_dataset, {name}", _EDGES, "edges", "dgl")(partial(_opening, *how, False))
    for name, how in _FORMATS.items()
    if name in ("GraphBolt's .npy", "OGB's CSV")  # The others then take the same path.
]


def _converting(suffix: str, named: bool, trial: Trial) -> Contenders:
    """Edges, and a table of each node's id, features and label."""
    import pandas as pd

    files, out, kept = Files(trial), trial.folder / "out", trial.folder / "kept"
    ids: Any = trial.rng.permutation(files.nodes) * 1009
    ids = np.char.add("user", ids.astype(str)) if named else ids
    columns = {f"x{i}": column for i, column in enumerate(files.features.T)}
    nodes = files.write(f"nodes{suffix}", {"id": ids, **columns, "label": files.labels})
    edges = files.write(
        f"edges{suffix}", dict(zip(("src", "dst"), ids[files.edges.T], strict=True))
    )

    def ours() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            if main(["convert", f"--edges={edges}", f"--features={nodes}", f"--out={out}"]):
                raise RuntimeError("the conversion failed")

    def by_hand() -> None:
        read = pd.read_parquet if suffix == ".parquet" else partial(pd.read_csv, engine="pyarrow")
        table, pairs = read(nodes), read(edges)
        find = pd.Index(table.pop("id")).get_indexer
        ends = np.stack([find(pairs["src"]), find(pairs["dst"])])
        sets = zip(SETS, np.array_split(trial.rng.permutation(len(table)), 3), strict=True)
        arrays = {"edges": ends, "labels": table.pop("label").to_numpy(), **dict(sets)}
        features = np.ascontiguousarray(table.to_numpy(np.float32))
        _keep({**_csc(ends[0], ends[1], len(table)), "feat": features, **arrays}, kept)

    return {OURS: _afresh(out, ours), "pandas, SciPy": _afresh(kept, by_hand)}


CONVERSIONS = [
    case(f"convert, {name}", _EDGES, "edges", "dgl")(partial(_converting, suffix, named))
    for name, suffix, named in [
        ("CSV", ".csv", False),
        ("CSV with names for ids", ".csv", True),
        ("Parquet", ".parquet", False),
    ]
]
