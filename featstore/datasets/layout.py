"""What a dataset holds and where, whichever format it came in. Making one reads no large file."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import numpy as np

from featstore.datasets.tables import Array, DatasetError, Table, node_ids

TypeName = str | None
"""A node type, or an edge type as "source:relation:destination". None in a graph without types."""
Items = list[tuple[str | None, Table]]
SET_NAMES = ("train_set", "validation_set", "test_set")
_IN_EVERY_TORCH = "?Bbhilefd"
"""NumPy's codes of the usual dtypes, which pass without the wait for importing torch."""


@dataclass(frozen=True)
class FeatureLayout:
    domain: str
    type: TypeName
    name: str
    table: Table
    metadata: dict[str, Any] = field(default_factory=dict)
    in_graph: bool = False
    """GraphBolt keeps it on the graph, for samplers, and not in the store."""

    @property
    def label(self) -> str:
        return label(self.domain, self.type, self.name)

    def rows(self) -> Table:
        """As GraphBolt serves them: in a store, a single value is a row of one."""

        def shaped(start: int, chunk: Array) -> Array:
            if chunk.dtype.char not in _IN_EVERY_TORCH:
                from featstore.dtypes import torch_dtype

                try:
                    torch_dtype(chunk.dtype)
                except TypeError as error:
                    raise DatasetError(f"{self.table}: {error}") from None
            return chunk[:, None] if chunk.ndim == 1 and not self.in_graph else chunk

        return self.table.map(shaped)


@dataclass(frozen=True)
class TaskLayout:
    metadata: dict[str, Any]
    """A `num_classes` of None is to be counted from the labels."""
    sets: dict[str, dict[TypeName, Items]]

    def settled_metadata(self, labels: Iterable[Array]) -> dict[str, Any]:
        metadata = dict(self.metadata)
        if metadata.get("num_classes", 0) is None:
            del metadata["num_classes"]
            counts = [_count_classes(chunk) for chunk in labels]
            if counts and None not in counts:
                metadata["num_classes"] = max(filter(None, counts), default=0)
        return metadata


@dataclass(frozen=True)
class Layout:
    name: str
    num_nodes: dict[TypeName, int]
    edges: dict[TypeName, Table]
    """A (source, destination) row for each edge."""
    features: list[FeatureLayout]
    tasks: list[TaskLayout]
    stores_one_direction: bool = False
    """The graph is undirected, and the files list each edge once."""
    notes: tuple[str, ...] = ()
    """What the files hold that is not read."""

    def end_counts(self, edge_type: TypeName) -> tuple[int, int]:
        source, destination = ends(edge_type)
        return self.num_nodes[source], self.num_nodes[destination]

    def tables(self) -> list[Table]:
        sets = (by_type for task in self.tasks for by_type in task.sets.values())
        items = (table for by_type in sets for items in by_type.values() for _, table in items)
        return [*self.edges.values(), *(feature.table for feature in self.features), *items]

    def has_edge_features(self, edge_type: TypeName) -> bool:
        return any(f.domain == "edge" and f.type == edge_type for f in self.features)

    def checked(self, items: Items, type_name: TypeName) -> Items:
        """The items, with their seeds held to the graph's nodes."""
        counts = [self.num_nodes[end] for end in dict.fromkeys(ends(type_name))]
        return [(n, node_ids(table, *counts) if n == "seeds" else table) for n, table in items]

    def check_rows(self, feature: FeatureLayout, rows: int, edges: dict[TypeName, int]) -> None:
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


def ends(type_name: TypeName) -> tuple[TypeName, TypeName]:
    """An edge type's source and destination types. A node type is both of its own ends."""
    if type_name is None:
        return None, None
    parts = type_name.split(":")
    return parts[0], parts[-1]


def label(*parts: object) -> str:
    """A file name that differs for different parts, whatever characters they hold."""
    words = (quote(str(part), safe=":").replace("-", "%2D") for part in parts if part is not None)
    return "-".join(words).replace(":", "+")


def _count_classes(labels: Array) -> int | None:
    if labels.dtype.kind not in "iu":
        return None
    return int(np.max(labels, initial=-1)) + 1 if labels.ndim == 1 else labels.shape[1]
