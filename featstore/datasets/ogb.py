"""The Open Graph Benchmark's node and link datasets, as they are downloaded."""

from __future__ import annotations

import csv
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from featstore.datasets.arrays import ArrayFile, edge_array, members
from featstore.datasets.csv_file import CsvFile
from featstore.datasets.labels import class_ids, rows_at
from featstore.datasets.layout import (
    SET_NAMES,
    FeatureLayout,
    Items,
    Layout,
    TaskLayout,
    TypeName,
)
from featstore.datasets.tables import DatasetError, Table, node_ids

# The files do not say that they hold one direction, and folders get renamed, hence the node counts.
_UNDIRECTED = {
    "products": 2_449_029,
    "proteins": 132_534,
    "ppa": 576_289,
    "collab": 235_868,
    "ddi": 4_267,
}
_COUNTS = ("num-node-list.csv.gz", "num-node-dict.csv.gz", "data.npz", "num_nodes_dict.npz")


def is_dataset(folder: Path) -> bool:
    return any((folder / "raw" / name).is_file() for name in _COUNTS)


def read(folder: Path) -> Layout:
    raw, name = folder / "raw", folder.resolve().name
    readers = (_plain_text, _typed_text, _plain_binary, _typed_binary)
    counts, reader = next(
        (raw / file, reader) for file, reader in zip(_COUNTS, readers, strict=True)
        if (raw / file).is_file()
    )  # fmt: skip
    num_nodes: dict[TypeName, int] = {}
    edges: dict[TypeName, Table] = {}
    features = []
    for domain, type_name, key, content in reader(counts):
        if isinstance(content, list):
            if len(content) != 1:
                raise DatasetError(f"{counts}: lists {len(content):,} graphs, and only one is read")
            num_nodes[type_name] = int(content[0])
        elif key == "index":
            edges[type_name] = content
        else:
            features.append(FeatureLayout(domain, type_name, key, content))
    undirected = None in num_nodes and (
        re.split("[-_]", name)[-1] in _UNDIRECTED or num_nodes[None] in _UNDIRECTED.values()
    )
    splits = sorted(path for path in folder.glob("split/*") if path.is_dir())
    tasks = [task for split in splits if (task := _task(raw, split, num_nodes))]
    pickles = {path.parent for path in folder.glob("split/*/*.pt")}
    notes = tuple(f"{path} is left out, as pickles are never loaded" for path in sorted(pickles))
    return Layout(name, num_nodes, edges, features, tasks, undirected, notes)


# A domain, a type and a name, with a table or the node count of each graph.
_Parts = Iterator[tuple[str, TypeName, str, Table | list[Any]]]


def _plain_text(counts: Path) -> _Parts:
    yield "node", None, "count", [row[0] for row in _small_csv(counts)]
    yield from _text_tables(counts.parent, "node", None)
    yield from _text_tables(counts.parent, "edge", None)


def _typed_text(counts: Path) -> _Parts:
    raw = counts.parent
    for node_type, *values in zip(*_small_csv(counts), strict=True):
        yield "node", node_type, "count", values
        yield from _text_tables(raw / "node-feat" / node_type, "node", node_type)
    for triplet in _small_csv(raw / "triplet-type-list.csv.gz"):
        yield from _text_tables(raw / "relations" / "___".join(triplet), "edge", ":".join(triplet))


def _text_tables(folder: Path, domain: str, type_name: TypeName) -> _Parts:
    if domain == "edge":
        yield domain, type_name, "index", CsvFile(folder / "edge.csv.gz", np.int64)
    if (path := folder / f"{domain}-feat.csv.gz").exists():
        yield domain, type_name, "feat", CsvFile(path, np.float32)
    for path in sorted(folder.glob(f"{domain}_*.csv.gz")):
        yield domain, type_name, path.name[len("node_") : -len(".csv.gz")], CsvFile(path)


def _plain_binary(path: Path) -> _Parts:
    yield "node", None, "count", ArrayFile(path, "num_nodes_list").read().tolist()
    for member in members(path):
        yield from _binary_table(member, None, ArrayFile(path, member))


def _typed_binary(counts: Path) -> _Parts:
    for node_type in members(counts):
        yield "node", node_type, "count", ArrayFile(counts, node_type).read().tolist()
    for path in sorted(counts.parent.glob("*_*.npz")):
        for member in members(path):
            name, type_name = path.stem.removesuffix("_dict"), member.replace("___", ":")
            yield from _binary_table(name, type_name, ArrayFile(path, member))


def _binary_table(name: str, type_name: TypeName, array: ArrayFile) -> _Parts:
    domain, _, key = name.partition("_")
    if name == "edge_index":
        yield domain, type_name, key, edge_array(array, rows_are_edges=False)
    elif domain in ("node", "edge"):
        yield domain, type_name, key, array


def _task(raw: Path, split: Path, num_nodes: dict[TypeName, int]) -> TaskLayout | None:
    """Link tasks keep their splits in pickles, so only node tasks are found."""
    sets: dict[str, dict[TypeName, Items]] = {}
    for node_type, count in num_nodes.items():
        seeds = {
            set_name: node_ids(CsvFile(path, np.int64).map(lambda _, ids: ids.ravel()), count)
            for set_name, stem in zip(SET_NAMES, ("train", "valid", "test"), strict=True)
            if (path := split / (node_type or "") / f"{stem}.csv.gz").exists()
        }
        for set_name, ids in seeds.items():
            sets.setdefault(set_name, {})[node_type] = [("seeds", ids)]
        if labels := _labels(raw, node_type):
            for set_name, rows in zip(
                seeds, rows_at(labels, count, [*seeds.values()]), strict=True
            ):
                sets[set_name][node_type].append(("labels", class_ids(rows)))
    metadata = {"name": "node_classification", "split": split.name, "num_classes": None}
    return TaskLayout(metadata, sets) if sets else None


def _labels(raw: Path, node_type: TypeName) -> Table | None:
    folder = raw if node_type is None else raw / "node-label" / node_type
    if (path := folder / "node-label.csv.gz").exists():
        return CsvFile(path, np.float64, missing_is_nan=True)
    member = node_type or "node_label"
    if (path := raw / "node-label.npz").exists() and member in members(path):
        return ArrayFile(path, member)
    return None


def _small_csv(path: Path) -> list[list[str]]:
    try:
        with gzip.open(path, "rt", encoding="utf-8-sig", newline="") as file:
            return [row for row in csv.reader(file) if row]
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DatasetError(f"{path}: not a whole gzip file ({error})") from None
