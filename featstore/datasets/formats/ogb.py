"""The Open Graph Benchmark's node and link datasets, as they are downloaded."""

from __future__ import annotations

import csv
import gzip
import re
import zlib
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from featstore.datasets.array_files import ArrayFile, CsvFile, edge_array, npz_members
from featstore.datasets.lazy_array import (
    Array,
    ComputedArray,
    DatasetError,
    LazyArray,
    class_ids,
    node_ids,
)
from featstore.datasets.spec import SET_NAMES, DatasetSpec, FeatureSpec, Items, TaskSpec, TypeName

# These datasets list each undirected edge once, and their files do not say so. They are recognised
# by name or, as folders get renamed, by their number of nodes.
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


def read(folder: Path) -> DatasetSpec:
    raw, name = folder / "raw", folder.resolve().name
    counts_file = next(raw / file for file in _COUNTS if (raw / file).is_file())
    num_nodes = _node_counts(counts_file)
    is_text = counts_file.suffix == ".gz"
    tables = list(_text_tables(raw, num_nodes) if is_text else _binary_tables(counts_file))
    edges = {each.type: each.table for each in tables if each.name == "index"}
    features = [each for each in tables if each.name != "index"]
    undirected = None in num_nodes and (
        re.split("[-_]", name)[-1] in _UNDIRECTED or num_nodes[None] in _UNDIRECTED.values()
    )
    splits = sorted(path for path in folder.glob("split/*") if path.is_dir())
    tasks = [task for split in splits if (task := _task(raw, split, num_nodes))]
    pickles = {path.parent for path in folder.glob("split/*/*.pt")}
    notes = tuple(f"{path} is left out, as pickles are never loaded" for path in sorted(pickles))
    return DatasetSpec(name, num_nodes, edges, features, tasks, undirected, notes)


def _node_counts(path: Path) -> dict[TypeName, int]:
    """Reads one of the files in `_COUNTS`, which give a count for each graph of the dataset."""
    counts: dict[TypeName, list[Any]]
    if path.name == "num-node-list.csv.gz":
        counts = {None: [row[0] for row in _small_csv(path)]}
    elif path.name == "num-node-dict.csv.gz":
        counts = {name: values for name, *values in zip(*_small_csv(path), strict=True)}
    elif path.name == "data.npz":
        counts = {None: ArrayFile(path, "num_nodes_list").read().tolist()}
    else:
        counts = {name: ArrayFile(path, name).read().tolist() for name in npz_members(path)}
    for values in counts.values():
        if len(values) != 1:
            raise DatasetError(f"{path}: lists {len(values):,} graphs, and only one is read")
    return {name: int(values[0]) for name, values in counts.items()}


def _text_tables(raw: Path, node_types: Collection[TypeName]) -> Iterator[FeatureSpec]:
    """Yields the features, and each type's edges as an edge feature named "index"."""
    folders: list[tuple[str, TypeName, Path]] = [("node", None, raw), ("edge", None, raw)]
    if None not in node_types:
        folders = [("node", name, raw / "node-feat" / str(name)) for name in node_types]
        for triplet in _small_csv(raw / "triplet-type-list.csv.gz"):
            folders.append(("edge", ":".join(triplet), raw / "relations" / "___".join(triplet)))
    for domain, type_name, folder in folders:
        if domain == "edge":
            yield FeatureSpec(domain, type_name, "index", CsvFile(folder / "edge.csv.gz", np.int64))
        if (path := folder / f"{domain}-feat.csv.gz").exists():
            yield FeatureSpec(domain, type_name, "feat", CsvFile(path, np.float32))
        for path in sorted(folder.glob(f"{domain}_*.csv.gz")):
            name = path.name.removeprefix(f"{domain}_").removesuffix(".csv.gz")
            yield FeatureSpec(domain, type_name, name, CsvFile(path))


def _binary_tables(counts_file: Path) -> Iterator[FeatureSpec]:
    """Does as `_text_tables`, for one data.npz or, with types, an archive for each feature."""
    is_typed = counts_file.name != "data.npz"
    for path in sorted(counts_file.parent.glob("*_*.npz")) if is_typed else [counts_file]:
        for member in npz_members(path):
            array = ArrayFile(path, member)
            name = path.stem.removesuffix("_dict") if is_typed else member
            domain, _, key = name.partition("_")
            table = edge_array(array, rows_are_edges=False) if name == "edge_index" else array
            if domain in ("node", "edge"):
                type_name = member.replace("___", ":") if is_typed else None
                yield FeatureSpec(domain, type_name, key, table)


def _task(raw: Path, split: Path, num_nodes: dict[TypeName, int]) -> TaskSpec | None:
    """Reads a node task. For a link task, whose splits are pickles, it returns None."""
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
            labels_of_sets = _rows_at(labels, count, list(seeds.values()))
            for set_name, rows in zip(seeds, labels_of_sets, strict=True):
                sets[set_name][node_type].append(("labels", class_ids(rows)))
    metadata = {"name": "node_classification", "split": split.name, "num_classes": None}
    return TaskSpec(metadata, sets) if sets else None


def _labels(raw: Path, node_type: TypeName) -> LazyArray | None:
    folder = raw if node_type is None else raw / "node-label" / node_type
    if (path := folder / "node-label.csv.gz").exists():
        return CsvFile(path, np.float64, missing_is_nan=True)
    member = node_type or "node_label"
    if (path := raw / "node-label.npz").exists() and member in npz_members(path):
        return ArrayFile(path, member)
    return None


def _small_csv(path: Path) -> list[list[str]]:
    try:
        with gzip.open(path, "rt", encoding="utf-8-sig", newline="") as file:
            return [row for row in csv.reader(file) if row]
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DatasetError(f"{path}: not a whole gzip file ({error})") from None


def _rows_at(table: LazyArray, num_nodes: int, sets: list[LazyArray]) -> list[LazyArray]:
    """Returns `table[seeds]` for each set of seeds, and reads the table once for them all."""

    @cache
    def read() -> list[Array]:
        parts = [seeds.read() for seeds in sets]
        order = np.argsort(ids := np.concatenate(parts))
        ids = ids[order]
        for start, chunk in table.enumerate_chunks():
            if start == 0:
                rows = np.empty((len(ids), *chunk.shape[1:]), chunk.dtype)
            inside = slice(*np.searchsorted(ids, [start, start + len(chunk)]))
            rows[order[inside]] = chunk[ids[inside] - start]
        if (count := start + len(chunk)) != num_nodes:
            raise DatasetError(f"{table}: has {count:,} rows, but there are {num_nodes:,} nodes")
        return np.split(rows, np.cumsum(list(map(len, parts[:-1])), dtype=int))

    def of_set(number: int) -> LazyArray:
        return ComputedArray(lambda: [read()[number]], sets[number], table)

    return list(map(of_set, range(len(sets))))
