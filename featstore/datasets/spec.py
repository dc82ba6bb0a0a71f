"""A description of what a dataset holds and where, whichever format it came in.

Each reader in `formats` and `tabular` makes one. `open_dataset` and `convert` then read its arrays.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from featstore.datasets.lazy_array import Array, DatasetError, LazyArray, node_ids
from featstore.dtypes import scaled_shape, torch_dtype

TypeName = str | None
"""A node type, or an edge type as "source:relation:destination". None in a graph without types."""
Items = list[tuple[str | None, LazyArray]]
"""The named columns of an item set, such as its seeds and its labels."""
SET_NAMES = ("train_set", "validation_set", "test_set")
UNSPLIT = "unsplit"
"""The name of a task's only set, until its nodes are dealt out."""
TIME_UNIT = "time_unit"
"""A feature with this key in its metadata holds times."""
_LONGEST_STEM = 150


@dataclass(frozen=True)
class FeatureSpec:
    domain: str
    type: TypeName
    name: str
    table: LazyArray
    metadata: dict[str, Any] = field(default_factory=dict)
    in_graph: bool = False
    """Whether GraphBolt keeps this feature on the graph, for samplers, and not in the store."""

    @property
    def key(self) -> tuple[str, TypeName, str, bool]:
        return self.domain, self.type, self.name, self.in_graph

    @property
    def file_stem(self) -> str:
        return file_stem(self.domain, self.type, self.name)

    def rows(self) -> LazyArray:
        """Returns the rows as GraphBolt serves them: in a store, a scalar is a row of one value."""

        def shaped(start: int, chunk: Array) -> Array:
            if scaled_shape(chunk.dtype) is not None:  # Each record is a whole row.
                return chunk
            try:
                torch_dtype(chunk.dtype)
            except TypeError as error:
                raise DatasetError(f"{self.table}: {error}") from None
            return chunk[:, None] if chunk.ndim == 1 and not self.in_graph else chunk

        return self.table.map(shaped)


@dataclass(frozen=True)
class TaskSpec:
    metadata: dict[str, Any]
    """If `num_classes` is None here, `complete_metadata` counts it from the labels."""
    sets: dict[str, dict[TypeName, Items]]

    def complete_metadata(self, labels: Iterable[Array]) -> dict[str, Any]:
        metadata = dict(self.metadata)
        if metadata.get("num_classes", 0) is None:
            del metadata["num_classes"]
            counts = [_count_classes(chunk) for chunk in labels]
            if counts and None not in counts:
                metadata["num_classes"] = max(filter(None, counts), default=0)
        return metadata


@dataclass(frozen=True)
class DatasetSpec:
    name: str
    num_nodes: dict[TypeName, int]
    edges: dict[TypeName, LazyArray]
    """Each array has a (source, destination) row for each edge."""
    features: list[FeatureSpec]
    tasks: list[TaskSpec]
    stores_one_direction: bool = False
    """Whether the graph is undirected, and the files list each edge once."""
    notes: tuple[str, ...] = ()
    """Messages for the user about files that are left out."""
    isolated: dict[TypeName, int] = field(default_factory=dict)
    """The number of nodes with no edge, where the files state it."""
    id_files: dict[TypeName, list[Path]] = field(default_factory=dict)
    """The files that together list the original id of each node, for the types that have any."""
    recipe: dict[str, Any] | None = None
    """The options that it was converted with, which an append must follow."""
    implied: dict[TypeName, LazyArray] = field(default_factory=dict)
    """The rows at which runs of added reverses and loops start or stop, in any order.

    No file has listed the edge in row `r` if an odd number of these are at most `r`.
    """

    def end_counts(self, edge_type: TypeName) -> tuple[int, int]:
        source, destination = end_types(edge_type)
        return self.num_nodes[source], self.num_nodes[destination]

    def tables(self) -> list[LazyArray]:
        sets = (by_type for task in self.tasks for by_type in task.sets.values())
        items = (table for by_type in sets for items in by_type.values() for _, table in items)
        return [*self.edges.values(), *(feature.table for feature in self.features), *items]

    def has_edge_features(self, edge_type: TypeName) -> bool:
        return any(f.domain == "edge" and f.type == edge_type for f in self.features)

    def checked_items(self, items: Items, type_name: TypeName) -> Items:
        """Returns the items with a check that their seeds are nodes of the graph."""
        counts = [self.num_nodes[end] for end in dict.fromkeys(end_types(type_name))]
        return [(n, node_ids(table, *counts) if n == "seeds" else table) for n, table in items]

    def check_rows(self, feature: FeatureSpec, rows: int, edges: dict[TypeName, int]) -> None:
        """Raises unless the feature has a row for each node, or each edge counted in `edges`."""
        wanted = {"node": self.num_nodes, "edge": edges}.get(feature.domain, {}).get(feature.type)
        if wanted is not None and rows != wanted:
            raise DatasetError(
                f"{feature.table}: has {rows:,} rows, but there are {wanted:,} {feature.domain}s"
            )


def check_lengths(items: Items, lengths: list[int]) -> None:
    for (_, table), length in zip(items, lengths, strict=True):
        if length != lengths[0]:
            raise DatasetError(
                f"{table}: has {length:,} rows, but {items[0][1]} has {lengths[0]:,}"
            )


def end_types(type_name: TypeName) -> tuple[TypeName, TypeName]:
    """Returns an edge type's source and destination types. A node type is returned twice."""
    if type_name is None:
        return None, None
    parts = type_name.split(":")
    return parts[0], parts[-1]


def file_stem(*parts: object) -> str:
    """Returns a file name that differs for different parts, whatever characters they hold."""
    words = (quote(str(part), safe=":").replace("-", "%2D") for part in parts if part is not None)
    stem = "-".join(words).replace(":", "+")
    if len(stem) > _LONGEST_STEM:  # A relation may be a URL, and a name has 255 bytes at most.
        return f"{stem[:100]}~{hashlib.sha256(stem.encode()).hexdigest()[:32]}"
    return stem


def _count_classes(labels: Array) -> int | None:
    if labels.dtype.kind not in "iu":
        return None
    return int(np.max(labels, initial=-1)) + 1 if labels.ndim == 1 else labels.shape[1]
