"""Writes any layout as an OnDiskDataset, with its graph ready to sample."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import yaml

from featstore.datasets import graphs, ondisk
from featstore.datasets.arrays import ArrayFile, write_npy
from featstore.datasets.derived import BUNDLED, entry_name
from featstore.datasets.edges import marked, missing_loops, reverse, unpaired
from featstore.datasets.layout import (
    FeatureLayout,
    Layout,
    TaskLayout,
    TypeName,
    check_lengths,
    ends,
    label,
)
from featstore.datasets.limit import MemoryLimit
from featstore.datasets.splits import Shares
from featstore.datasets.tables import Array, DatasetError, cast, progress
from featstore.ids import index_dtype
from featstore.storage.atomic import Draft


@dataclass(frozen=True)
class Options:
    """Those of `featstore convert`, under the same names."""

    undirected: bool | None = None
    self_loops: bool = False
    dtype: str | None = None
    split: Shares | None = None
    seed: int = 0
    memory_limit: int | None = None
    overwrite: bool = False


class Writer:
    def __init__(self, layout: Layout, options: Options, limit: MemoryLimit, draft: Draft) -> None:
        self._layout, self._options, self._limit, self._draft = layout, options, limit, draft
        self._edge_counts: dict[TypeName, int] = {}
        self._reversed: dict[TypeName, Array | None] = {}
        """For each edge type that gains reverses, which edges get one: see `marked`."""

    def write(self) -> None:
        layout = self._layout
        for feature in layout.features:  # What can be refused at once is, before hours of work.
            if isinstance(feature.table, ArrayFile):
                layout.check_rows(feature, feature.table.shape[0], {})
        graph: dict[str, Any] = {
            "nodes": [_typed(name, {"num": count}) for name, count in layout.num_nodes.items()],
            "edges": [self._edges(edge_type) for edge_type in layout.edges],
        }
        if in_graph := [self._feature(f) for f in layout.features if f.in_graph]:
            graph["feature_data"] = in_graph
        metadata = {
            "dataset_name": layout.name,
            "featstore": {"version": ondisk.FORMAT_VERSION},
            "graph": graph,
            "feature_data": [self._feature(f) for f in layout.features if not f.in_graph],
            "tasks": [self._task(i, task) for i, task in enumerate(layout.tasks)],
        }
        text = yaml.safe_dump(metadata, sort_keys=False)
        (self._draft.folder / ondisk.METADATA).write_text(text)
        self._bundle_graph()

    def _bundle_graph(self) -> None:
        """Builds what the first `open_dataset` would."""
        folder, limit = self._draft.folder, self._limit
        layout = ondisk.read(folder)
        for edge_type in layout.edges:
            what, files, build = graphs.csc_recipe(layout, edge_type, None, False, limit)
            entry = folder / BUNDLED / entry_name(folder, what, files)
            entry.mkdir(parents=True)
            build(entry, self._draft.scratch)
            if edge_type in self._reversed:  # Opening it as undirected would build the same graph.
                what, files, _ = graphs.csc_recipe(layout, edge_type, True, False, limit)
                with suppress(OSError):  # Not every file system has links.
                    entry.with_name(entry_name(folder, what, files)).symlink_to(entry.name)

    def _edges(self, edge_type: TypeName) -> dict[str, Any]:
        layout, limit, scratch = self._layout, self._limit, self._draft.scratch
        edges = graphs.checked_edges(layout, edge_type)
        reverses = graphs.reverses_for(layout, edge_type, self._options.undirected)
        loops = self._options.self_loops and len(set(ends(edge_type))) == 1
        if loops and layout.has_edge_features(edge_type):
            raise DatasetError(
                f"{edges}: its edges have features, which --self-loops cannot invent"
            )
        added: list[Iterator[Array]] = []
        if loops or reverses != "none":
            edges = parsed = graphs.parsed_edges(edges, scratch / "edges.npy")
            self._edge_counts[edge_type] = parsed.shape[0]
            if reverses != "none":
                bits = unpaired(parsed, scratch, limit) if reverses == "missing" else None
                self._reversed[edge_type] = bits
                added.append(map(reverse, marked(parsed, bits)))
            if loops:
                added.append(missing_loops(parsed, layout.end_counts(edge_type)[0], limit))
        # GraphBolt numbers all types of nodes together, in the dtype of the edges.
        dtype = index_dtype(sum(layout.num_nodes.values()))
        chunks = (chunk.astype(dtype, copy=False) for chunk in chain(edges.chunks(), *added))
        path = f"{label('edges', edge_type)}.npy"
        count = write_npy(self._draft.folder / path, progress(chunks, path), transpose=True)
        self._edge_counts.setdefault(edge_type, count)
        (scratch / "edges.npy").unlink(missing_ok=True)
        return _typed(edge_type, {"format": "numpy", "path": path})

    def _feature(self, feature: FeatureLayout) -> dict[str, Any]:
        table, dtype = feature.rows(), self._options.dtype
        is_input = feature.domain == "node" and not feature.in_graph
        if (
            dtype
            and is_input
            and (feature.name == "feat" or next(table.chunks()).dtype.kind == "f")
        ):
            table = cast(table, dtype)

        def chunks() -> Iterator[Array]:
            rows = 0
            for chunk in table.chunks():
                rows += len(chunk)
                yield chunk
            self._layout.check_rows(feature, rows, self._edge_counts)
            if feature.domain == "edge" and feature.type in self._reversed:
                yield from marked(table, self._reversed[feature.type])

        path = f"{'graph-features' if feature.in_graph else 'features'}/{feature.label}.npy"
        total = self._layout.num_nodes[feature.type] if feature.domain == "node" else None
        write_npy(self._draft.folder / path, progress(chunks(), path, total))
        entry = {"domain": feature.domain, "name": feature.name, "format": "numpy", "path": path}
        return {**_typed(feature.type, entry), "in_memory": feature.in_graph, **feature.metadata}

    def _task(self, index: int, task: TaskLayout) -> dict[str, Any]:
        folder, labels = self._draft.folder, []
        sets: dict[str, list[dict[str, Any]]] = {name: [] for name in task.sets}
        for set_name, by_type in task.sets.items():
            for type_name, items in by_type.items():
                data, lengths = [], []
                for i, (name, table) in enumerate(self._layout.checked(items, type_name)):
                    path = f"tasks/{label(index, set_name, type_name, name or i)}.npy"
                    lengths.append(write_npy(folder / path, table.chunks()))
                    data.append({"name": name, "format": "numpy", "path": path})
                    if name == "labels":
                        labels.append(ArrayFile(folder / path).chunks())
                check_lengths(items, lengths)
                sets[set_name].append(_typed(type_name, {"data": data}))
        return {**task.settled_metadata(chain(*labels)), **sets}


def _typed(type_name: TypeName, entry: dict[str, Any]) -> dict[str, Any]:
    """GraphBolt takes a graph for typed if the key is there at all."""
    return entry if type_name is None else {"type": type_name, **entry}
