"""GraphBolt's OnDiskDataset: a metadata.yaml that names the other files."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from featstore.datasets.array_files import ArrayFile, CsvFile, JoinedFiles, edge_array
from featstore.datasets.lazy_array import Array, DatasetError, LazyArray
from featstore.datasets.spec import (
    SET_NAMES,
    DatasetSpec,
    FeatureSpec,
    Items,
    TaskSpec,
    TypeName,
    end_types,
    file_stem,
)
from featstore.ids import MOST_ROWS

METADATA = "metadata.yaml"
FORMAT_VERSION, UNAPPENDED_VERSION = 2, 1
"""The versions of what `featstore convert` adds to GraphBolt's format.

In version 2 a `path` may be a list of files, whose rows follow one another.
"""
_FEATURE_KEYS = {"domain", "type", "name", "format", "path", "in_memory"}
_OLD_ITEM_NAMES: dict[str | None, str] = {"seed_nodes": "seeds", "node_pairs": "seeds"}


class _Entry:
    """A mapping in metadata.yaml. Its errors say where in the file it is."""

    def __init__(self, fields: object, file: Path, place: str = "") -> None:
        self.file, self._place = file, place
        if not isinstance(fields, dict):
            raise self.error("expected keys and values")
        self.fields: dict[str, Any] = fields

    def error(self, cause: str) -> DatasetError:
        return DatasetError(f"{self.file}{', ' if self._place else ''}{self._place}: {cause}")

    def get(self, key: str, kind: type, *, optional: bool = False) -> Any:
        value = self.fields.get(key)
        if value is None and not optional:
            raise self.error(f"'{key}' is missing")
        if value is not None and type(value) is not kind:
            raise self.error(f"'{key}' must be of type {kind.__name__}, not {value!r}")
        return value

    def entries(self, key: str, *, optional: bool = True) -> list[_Entry]:
        values = self.get(key, list, optional=optional) or []
        prefix = f"{self._place}.{key}" if self._place else key
        return [_Entry(value, self.file, f"{prefix}[{i}]") for i, value in enumerate(values)]

    def type_among(self, known: set[TypeName]) -> TypeName:
        name: TypeName = self.get("type", str, optional=True)
        if name not in known:
            raise self.error(f"the type {name!r} is not one of {sorted(known, key=str)}")
        return name

    def path(self, name: str | None = None) -> Path:
        path: Path = self.file.parent / (name or self.get("path", str))
        if not os.path.isfile(path):
            raise self.error(f"{path} does not exist")
        return path

    def array(self, as_rows: Callable[[ArrayFile], LazyArray] = lambda file: file) -> LazyArray:
        if (name := self.get("format", str)) == "torch":
            raise self.error("torch files are pickles, which are never loaded; use numpy.save")
        if name != "numpy":
            raise self.error(f"unknown format {name!r}")
        names = self.fields.get("path")
        if not (isinstance(names, list) and names and all(type(n) is str for n in names)):
            return as_rows(ArrayFile(self.path()))
        return JoinedFiles([as_rows(ArrayFile(self.path(name))) for name in names])


def appended_folder(number: int) -> str:
    return f"appended/{number}"


def ids_file(node_type: TypeName) -> str:
    return f"node-{file_stem('ids', node_type)}.parquet"


def implied_file(edge_type: TypeName) -> str:
    return f"{file_stem('implied', edge_type)}.npy"


def read(folder: Path) -> DatasetSpec:
    file = folder / METADATA
    try:
        fields = yaml.safe_load(file.read_bytes())
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # ValueError: a bad date.
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise DatasetError(f"{file}{place}: not YAML: {getattr(error, 'problem', error)}") from None
    return parse(fields, folder)


def parse(fields: object, folder: Path) -> DatasetSpec:
    top = _Entry(fields, file := folder / METADATA)
    if "graph_topology" in top.fields and "graph" not in top.fields:
        raise top.error("its graph is a pickle; open the folder that was preprocessed instead")
    ours = _Entry(top.get("featstore", dict, optional=True) or {"version": 1}, file, "featstore")
    if ours.get("version", int) > FORMAT_VERSION:
        raise ours.error("written by a newer featstore; upgrade this one")
    graph = _Entry(top.get("graph", dict), file, "graph")

    num_nodes: dict[TypeName, int] = {}
    for entry in graph.entries("nodes", optional=False):
        node_type = entry.get("type", str, optional=True)
        if num_nodes and (node_type in num_nodes or None in (node_type, *num_nodes)):
            raise entry.error("each entry needs a 'type' of its own")
        num_nodes[node_type] = entry.get("num", int)
        if num_nodes[node_type] < 0:
            raise entry.error("'num' is negative")
        if num_nodes[node_type] > MOST_ROWS:
            raise entry.error(f"'num' can be {MOST_ROWS:,} at most")

    edges: dict[TypeName, LazyArray] = {}
    for entry in graph.entries("edges", optional=False):
        edge_type = entry.get("type", str, optional=None in num_nodes)
        if edge_type in edges:
            raise entry.error("each entry needs a 'type' of its own")
        if not set(end_types(edge_type)) <= set(num_nodes) or (edge_type or "::").count(":") != 2:
            raise entry.error(f"{edge_type!r} is not source:relation:destination of known types")
        edges[edge_type] = _edges(entry)
    if not edges:
        raise graph.error("'edges' is empty")

    types: dict[str, set[TypeName]] = {"node": set(num_nodes), "edge": set(edges), "graph": {None}}
    features: dict[tuple[str, bool], FeatureSpec] = {}
    for parent in (graph, top):
        for entry in parent.entries("feature_data"):
            feature = _feature(entry, types, in_graph=parent is graph)
            if features.setdefault((feature.file_stem, feature.in_graph), feature) is not feature:
                raise entry.error(f"the feature {feature.name!r} is listed twice")
    tasks = [_task(entry, set(num_nodes)) for entry in top.entries("tasks")]
    name = str(top.fields.get("dataset_name") or folder.resolve().name)
    counts = ours.entries("isolated_nodes")
    isolated = {entry.type_among(set(num_nodes)): entry.get("num", int) for entry in counts}
    spec = DatasetSpec(name, num_nodes, edges, list(features.values()), tasks, isolated=isolated)
    appends = range(1, 1 + (ours.get("appends", int, optional=True) or 0))
    folders = [folder, *(folder / appended_folder(number) for number in appends)]
    id_files = {n: [p for f in folders if (p := f / ids_file(n)).is_file()] for n in num_nodes}
    recipe = ours.get("recipe", dict, optional=True)
    implied: dict[TypeName, LazyArray] = {
        edge_type: JoinedFiles([ArrayFile(path) for path in paths])
        for edge_type in (edges if recipe else ())
        if (paths := [p for f in folders if (p := f / implied_file(edge_type)).is_file()])
    }
    return replace(spec, id_files=id_files, recipe=recipe, implied=implied)


def _edges(entry: _Entry) -> LazyArray:
    if entry.get("format", str) != "csv":
        return entry.array(lambda file: edge_array(file, rows_are_edges=False))
    table = CsvFile(entry.path(), np.int64)

    def two_columns(start: int, chunk: Array) -> Array:
        if len(chunk) and chunk.shape[1] != 2:
            raise table.error(0, f"edges need 2 columns, not {chunk.shape[1]}")
        return chunk.reshape(-1, 2)

    return table.map(two_columns)


def _feature(entry: _Entry, types: dict[str, set[TypeName]], in_graph: bool) -> FeatureSpec:
    if (domain := entry.get("domain", str)) not in types:
        raise entry.error(f"the domain {domain!r} is not one of {list(types)}")
    extra = {key: value for key, value in entry.fields.items() if key not in _FEATURE_KEYS}
    type_name = entry.type_among(types[domain])
    return FeatureSpec(domain, type_name, entry.get("name", str), entry.array(), extra, in_graph)


def _task(task: _Entry, node_types: set[TypeName]) -> TaskSpec:
    sets: dict[str, dict[TypeName, Items]] = {}
    for set_name in SET_NAMES:
        for entry in task.entries(set_name):
            # A link task may predict a relation that the graph does not hold.
            written = str(entry.fields.get("type"))
            is_relation = set(end_types(written)) <= node_types
            type_name = entry.type_among(node_types | ({written} if is_relation else set()))
            if type_name in sets.setdefault(set_name, {}):
                raise entry.error("each entry needs a 'type' of its own")
            sets[set_name][type_name] = items = []
            for data in entry.entries("data", optional=False):
                name = data.get("name", str, optional=True)
                items.append((_OLD_ITEM_NAMES.get(name, name), data.array()))
            names = {name for name, _ in items if name}
            if not (len(names) == len(items) > 0 or (not names and 1 <= len(items) <= 3)):
                raise entry.error("'data' needs entries, each with a 'name' of its own")
    metadata = {key: value for key, value in task.fields.items() if key not in SET_NAMES}
    return TaskSpec(metadata, sets)
