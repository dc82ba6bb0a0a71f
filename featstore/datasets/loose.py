"""A dataset out of loose files: edges, and perhaps features, labels and splits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import pyarrow as pa

from featstore.datasets import roles, sparse
from featstore.datasets.arrays import ArrayFile
from featstore.datasets.classes import read_labels
from featstore.datasets.layout import FeatureLayout, Items, Layout, TaskLayout, TypeName, ends
from featstore.datasets.limit import MemoryLimit
from featstore.datasets.nodes import NAMES_HINT, Mention, Nodes
from featstore.datasets.roles import Selection, as_sheet
from featstore.datasets.sheets import Sheet
from featstore.datasets.sources import Source
from featstore.datasets.tables import Array, Computed, DatasetError, InMemory, Table

Sources = dict[TypeName, Source]


@dataclass(frozen=True)
class Files:
    """The options of `featstore convert --edges`, under the same names."""

    edges: Sources
    features: Sources = field(default_factory=dict)
    labels: Sources = field(default_factory=dict)
    node_ids: Sources = field(default_factory=dict)
    num_nodes: dict[TypeName, int] = field(default_factory=dict)
    sets: dict[str, Sources] = field(default_factory=dict)
    """Under the names of a task's sets."""
    edge_columns: tuple[str, str] | None = None
    label_column: str | None = None
    regression: bool = False
    id_column: bool | None = None
    header: bool | None = None
    string_ids: bool = False

    def by_node_type(self) -> list[Sources]:
        return [self.features, self.labels, self.node_ids, *self.sets.values()]


class LooseFiles:
    """Reads the files as far as it takes to number the nodes. `report` hears how they were read."""

    def __init__(self, files: Files, limit: MemoryLimit, report: Callable[[str], None]) -> None:
        self._files, self._limit, self._report = files, limit, report
        node_types = dict.fromkeys(end for edge_type in files.edges for end in ends(edge_type))
        for edge_type in files.edges:
            if (edge_type or "::").count(":") != 2 or (edge_type is None and len(files.edges) > 1):
                raise DatasetError(
                    "give each edge file its type, as SOURCE:RELATION:DESTINATION=FILE"
                )
        for name in chain(*files.by_node_type(), files.num_nodes):
            if name not in node_types:
                which = f"the type {name!r}" if name else "nodes with no type; write TYPE=FILE"
                raise DatasetError(f"no edge file has {which}")

        self._edges = {
            edge_type: roles.edge_columns(self._open(source, "edges"), files.edge_columns)
            for edge_type, source in files.edges.items()
        }
        self._features: dict[TypeName, Selection | Table] = {}
        self._labels: dict[TypeName, Selection] = {}
        for node_type in node_types:
            self._open_features_and_labels(node_type)
        if files.regression and not self._labels:
            raise DatasetError("--regression needs labels; give --labels or --label-column")
        self.nodes = {node_type: self._number(node_type) for node_type in node_types}

    def layout(self, name: str) -> Layout:
        features = []
        for node_type, source in self._features.items():
            if isinstance(source, Selection):
                source = source.sheet.numbers(source.values, np.float32)
            features.append(FeatureLayout("node", node_type, "feat", source))
        for edge_type, selection in self._edges.items():
            for column in selection.values:
                if column.is_text:
                    self._report(f"{selection.sheet.path}: {column} is text, and is left out")
                    continue
                table = selection.sheet.numbers([column], None)
                key = column.name or f"column{column.index + 1}"
                features.append(FeatureLayout("edge", edge_type, key, table))
        edges = {edge_type: self._edge_rows(edge_type) for edge_type in self._edges}
        counts = {node_type: nodes.count for node_type, nodes in self.nodes.items()}
        tasks = [task for node_type in counts if (task := self._task(node_type))]
        return Layout(name, counts, edges, features, tasks)

    def _open(self, source: Source, role: str) -> Sheet | Table:
        return source.open(role, self._files.header, self._limit)

    def _open_features_and_labels(self, node_type: TypeName) -> None:
        files = self._files
        features, labels = files.features.get(node_type), files.labels.get(node_type)
        together = features is not None and features == labels and features.path.suffix != ".npz"
        if features:
            source = self._open(features, "features")
            column = files.label_column if together or not labels else None
            if isinstance(source, Sheet) or column or together or files.id_column:
                sheet = as_sheet(source)
                has_ids = files.id_column if isinstance(source, Sheet) else bool(files.id_column)
                selection, found = roles.feature_columns(sheet, has_ids, column)
                if together and not found:
                    selection, found = roles.feature_columns(sheet, has_ids, "-1")
                if not selection.values:
                    raise DatasetError(f"{sheet.path}: has no columns of features")
                self._features[node_type] = selection
                self._report(_describe(selection, "features"))
                if found:
                    self._labels[node_type] = found
            else:
                self._features[node_type] = source
        if labels and not together:
            sheet = as_sheet(self._open(labels, "labels"))
            self._labels[node_type] = roles.label_columns(sheet, files.label_column)
        if node_type in self._labels:
            self._report(_describe(self._labels[node_type], "labels"))

    def _number(self, node_type: TypeName) -> Nodes:
        """The first of these fixes the nodes: a list, features, labels, a count, the edges."""
        files = self._files
        features, labels = self._features.get(node_type), self._labels.get(node_type)
        mentions: list[Mention] = []
        for edge_type, edges in self._edges.items():
            pairs = zip(edges.ids, ends(edge_type), strict=True)
            if columns := [column for column, end in pairs if end == node_type]:
                mentions.append((edges.sheet, columns))
        if labels and labels.ids:
            mentions.append((labels.sheet, labels.ids))

        listing = features if isinstance(features, Selection) and features.ids else None
        if source := files.node_ids.get(node_type):
            if listing:
                raise DatasetError(
                    f"{listing.sheet.path}: has ids in {listing.ids[0]}; "
                    "leave out --node-ids, or say --no-id-column"
                )
            listing = self._id_list(source)
        id_columns = [column for _, columns in mentions for column in columns]
        kind = roles.id_kind(id_columns + (listing.ids if listing else []), files.string_ids)

        if listing:
            nodes = Nodes.listed(listing.sheet, listing.ids[0], kind, self._limit)
        elif positional := features or (labels if labels and not labels.ids else None):
            nodes = Nodes.numbered(*_count_rows(positional), mentions)
        elif node_type in files.num_nodes:
            nodes = Nodes.numbered(files.num_nodes[node_type], "--num-nodes", mentions)
        elif sizes := self._matrix_sizes(node_type):
            nodes = Nodes.numbered(*max(sizes), mentions)
        else:
            nodes = Nodes.mentioned(mentions, kind, self._limit)
        if files.num_nodes.get(node_type, nodes.count) != nodes.count:
            raise DatasetError(f"--num-nodes disagrees with {nodes.count:,}, from the files")
        return nodes

    def _matrix_sizes(self, node_type: TypeName) -> list[tuple[int, str]]:
        """An adjacency matrix counts the nodes that have no edges too."""
        return [
            (size, str(source.path))
            for edge_type, source in self._files.edges.items()
            if not source.detail
            for size, end in zip(sparse.stated_shape(source.path), ends(edge_type), strict=False)
            if end == node_type
        ]

    def _id_list(self, source: Source) -> Selection:
        return roles.listed_ids(as_sheet(self._open(source, "ids")))

    def _edge_rows(self, edge_type: TypeName) -> Table:
        sheet, columns = self._edges[edge_type].sheet, self._edges[edge_type].ids
        nodes = [self.nodes[end] for end in ends(edge_type)]
        self._report(f"{sheet.path}: edges run from {columns[0]} to {columns[1]}")

        def chunks() -> Iterator[Array]:
            for start, arrays in sheet.batches(columns, *(n.kind for n in nodes), hint=NAMES_HINT):
                ids = zip(nodes, arrays, strict=True)
                yield np.column_stack([end.rows(values, sheet, start) for end, values in ids])

        return Computed(chunks, sheet.numbers(columns, np.int64))

    def _task(self, node_type: TypeName) -> TaskLayout | None:
        """With no sets given, every labelled node is in the training set."""
        nodes, selection = self.nodes[node_type], self._labels.get(node_type)
        given = {name: of[node_type] for name, of in self._files.sets.items() if node_type in of}
        if selection is None:
            if given:
                raise DatasetError("--train, --valid and --test need labels")
            return None
        labels = read_labels(selection, self._files.regression, self._limit)
        path = selection.sheet.path
        if selection.ids:
            rows = nodes.read(selection.sheet, selection.ids[0])
        elif len(rows := np.arange(len(labels.values))) != nodes.count:
            raise DatasetError(f"{path}: has {len(rows):,} labels for {nodes.count:,} nodes")
        label_row = np.full(nodes.count, -1)
        label_row[rows[labels.known]] = np.flatnonzero(labels.known)

        def items(seeds: Array) -> dict[TypeName, Items]:
            columns = {"seeds": seeds, "labels": labels.values[label_row[seeds]]}
            return {node_type: [(name, InMemory(column, path)) for name, column in columns.items()]}

        sets, taken = {}, np.zeros(nodes.count, bool)
        for set_name, source in given.items():
            listing = self._id_list(source)
            seeds, sheet = self._seeds(listing, nodes), listing.sheet
            for bad, cause in (
                (label_row[seeds] < 0, "has no label"),
                (taken[seeds], "is in two sets"),
            ):
                if bad.any():
                    at = int(bad.argmax())
                    row = int(seeds[at]) if roles.is_mask(listing.ids[0]) else at
                    raise DatasetError(f"{sheet.place(row)}: this node {cause}")
            taken[seeds] = True
            sets[set_name] = items(seeds)
        return TaskLayout(
            labels.metadata, sets or {"train_set": items(np.flatnonzero(label_row >= 0))}
        )

    def _seeds(self, listing: Selection, nodes: Nodes) -> Array:
        if not roles.is_mask(listing.ids[0]):
            return nodes.read(listing.sheet, listing.ids[0])
        table = listing.sheet.numbers(listing.ids, np.int64)
        if len(mask := table.read()) != nodes.count:
            raise DatasetError(
                f"{listing.sheet.path}: masks {len(mask):,} of {nodes.count:,} nodes"
            )
        table.require((mask == 0) | (mask == 1), 0, mask, "a mask holds 0 and 1, not {}")
        return np.flatnonzero(mask)


def _count_rows(source: Selection | Table) -> tuple[int, str]:
    if isinstance(source, ArrayFile):
        return source.shape[0], str(source)
    if isinstance(source, Table):
        return sum(map(len, source.chunks())), str(source)
    column = source.values[0]
    kind = pa.string() if column.is_text else pa.float64()
    batches = source.sheet.batches([column], kind, complete=False)
    return sum(len(values) for _, (values,) in batches), str(source.sheet.path)


def _describe(selection: Selection, what: str) -> str:
    first, last = selection.values[0], selection.values[-1]
    where = f"{first}" if first is last else f"{first} to {last}"
    ids = f"ids in {selection.ids[0]}" if selection.ids else "a row for each node in order"
    return f"{selection.sheet.path}: {what} in {where}, {ids}"
