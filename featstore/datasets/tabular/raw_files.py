"""Makes a dataset of a user's raw files: edges, and perhaps features, labels and splits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import pyarrow as pa

from featstore.datasets.lazy_array import Array, ComputedArray, DatasetError, LazyArray, MemoryArray
from featstore.datasets.memory_limit import MemoryLimit
from featstore.datasets.spec import DatasetSpec, FeatureSpec, Items, TaskSpec, TypeName, end_types
from featstore.datasets.tabular import column_roles
from featstore.datasets.tabular.column_roles import ColumnRoles, as_tabular, read_labels
from featstore.datasets.tabular.input_file import InputFile, sparse_shape
from featstore.datasets.tabular.node_ids import NAMES_HINT, IdColumns, NodeNumbering
from featstore.datasets.tabular.tabular_file import TabularFile

InputsByType = dict[TypeName, InputFile]


@dataclass(frozen=True)
class FileOptions:
    """The options of `featstore convert` that describe raw files, under the same names."""

    edges: InputsByType
    features: InputsByType = field(default_factory=dict)
    labels: InputsByType = field(default_factory=dict)
    node_ids: InputsByType = field(default_factory=dict)
    num_nodes: dict[TypeName, int] = field(default_factory=dict)
    sets: dict[str, InputsByType] = field(default_factory=dict)
    """The files of --train, --valid and --test, by the name of their set."""
    edge_columns: tuple[str, str] | None = None
    label_column: str | None = None
    regression: bool = False
    id_column: bool | None = None
    header: bool | None = None
    string_ids: bool = False

    def by_node_type(self) -> list[InputsByType]:
        return [self.features, self.labels, self.node_ids, *self.sets.values()]


class RawFilesReader:
    """Reads the files as far as it takes to number the nodes. `spec` then describes the rest.

    `report` is called with each line that tells the user how a file was understood.
    """

    def __init__(
        self, files: FileOptions, limit: MemoryLimit, report: Callable[[str], None]
    ) -> None:
        self._files, self._limit, self._report = files, limit, report
        node_types = dict.fromkeys(end for edge_type in files.edges for end in end_types(edge_type))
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
            edge_type: column_roles.edge_columns(self._open(source, "edges"), files.edge_columns)
            for edge_type, source in files.edges.items()
        }
        self._features: dict[TypeName, ColumnRoles | LazyArray] = {}
        self._labels: dict[TypeName, ColumnRoles] = {}
        for node_type in node_types:
            self._open_features_and_labels(node_type)
        if files.regression and not self._labels:
            raise DatasetError("--regression needs labels; give --labels or --label-column")
        self.nodes = {node_type: self._number_nodes(node_type) for node_type in node_types}

    def spec(self, name: str) -> DatasetSpec:
        features = []
        for node_type, source in self._features.items():
            if isinstance(source, ColumnRoles):
                source = source.file.numbers(source.values, np.float32)
            features.append(FeatureSpec("node", node_type, "feat", source))
        for edge_type, roles in self._edges.items():
            for column in roles.values:
                if column.is_text:
                    self._report(f"{roles.file.path}: {column} is text, and is left out")
                    continue
                table = roles.file.numbers([column], None)
                key = column.name or f"column{column.index + 1}"
                features.append(FeatureSpec("edge", edge_type, key, table))
        edges = {edge_type: self._edge_rows(edge_type) for edge_type in self._edges}
        counts = {node_type: nodes.count for node_type, nodes in self.nodes.items()}
        tasks = [task for node_type in counts if (task := self._task(node_type))]
        return DatasetSpec(name, counts, edges, features, tasks)

    def _open(self, source: InputFile, role: str) -> TabularFile | LazyArray:
        return source.open(role, self._files.header, self._limit)

    def _open_features_and_labels(self, node_type: TypeName) -> None:
        files = self._files
        features, labels = files.features.get(node_type), files.labels.get(node_type)
        together = features is not None and features == labels and features.path.suffix != ".npz"
        if features:
            source = self._open(features, "features")
            column = files.label_column if together or not labels else None
            if isinstance(source, TabularFile) or column or together or files.id_column:
                file = as_tabular(source)
                has_ids = files.id_column if file is source else bool(files.id_column)
                roles, found = column_roles.feature_columns(file, has_ids, column)
                if together and not found:
                    roles, found = column_roles.feature_columns(file, has_ids, "-1")
                if not roles.values:
                    raise DatasetError(f"{file.path}: has no columns of features")
                self._features[node_type] = roles
                self._report(_describe(roles, "features"))
                if found:
                    self._labels[node_type] = found
            else:
                self._features[node_type] = source
        if labels and not together:
            file = as_tabular(self._open(labels, "labels"))
            self._labels[node_type] = column_roles.label_columns(file, files.label_column)
        if node_type in self._labels:
            self._report(_describe(self._labels[node_type], "labels"))

    def _number_nodes(self, node_type: TypeName) -> NodeNumbering:
        """Numbers a type's nodes by the first of the rules under "Ids" in docs/datasets.md."""
        files = self._files
        features, labels = self._features.get(node_type), self._labels.get(node_type)
        id_columns: list[IdColumns] = []
        for edge_type, edges in self._edges.items():
            pairs = zip(edges.ids, end_types(edge_type), strict=True)
            if columns := [column for column, end in pairs if end == node_type]:
                id_columns.append((edges.file, columns))
        if labels and labels.ids:
            id_columns.append((labels.file, labels.ids))

        listing = features if isinstance(features, ColumnRoles) and features.ids else None
        if source := files.node_ids.get(node_type):
            if listing:
                raise DatasetError(
                    f"{listing.file.path}: has ids in {listing.ids[0]}; "
                    "leave out --node-ids, or say --no-id-column"
                )
            listing = self._id_list(source)
        all_ids = [column for _, columns in id_columns for column in columns]
        kind = column_roles.id_type(all_ids + (listing.ids if listing else []), files.string_ids)

        if listing:
            nodes = NodeNumbering.from_listing(listing.file, listing.ids[0], kind, self._limit)
        elif positional := features or (labels if labels and not labels.ids else None):
            nodes = NodeNumbering.from_count(*_count_rows(positional), id_columns)
        elif node_type in files.num_nodes:
            nodes = NodeNumbering.from_count(files.num_nodes[node_type], "--num-nodes", id_columns)
        elif sizes := self._matrix_sizes(node_type):
            nodes = NodeNumbering.from_count(*max(sizes), id_columns)
        else:
            nodes = NodeNumbering.from_id_columns(id_columns, kind, self._limit)
        if files.num_nodes.get(node_type, nodes.count) != nodes.count:
            raise DatasetError(f"--num-nodes disagrees with {nodes.count:,}, from the files")
        return nodes

    def _matrix_sizes(self, node_type: TypeName) -> list[tuple[int, str]]:
        """Returns the node count that each adjacency matrix states, with the matrix's path."""
        return [
            (size, str(source.path))
            for edge_type, source in self._files.edges.items()
            if not source.detail
            for size, end in zip(sparse_shape(source.path), end_types(edge_type), strict=False)
            if end == node_type
        ]

    def _id_list(self, source: InputFile) -> ColumnRoles:
        return column_roles.listed_ids(as_tabular(self._open(source, "ids")))

    def _edge_rows(self, edge_type: TypeName) -> LazyArray:
        file, columns = self._edges[edge_type].file, self._edges[edge_type].ids
        nodes = [self.nodes[end] for end in end_types(edge_type)]
        self._report(f"{file.path}: edges run from {columns[0]} to {columns[1]}")

        def chunks() -> Iterator[Array]:
            for start, arrays in file.batches(columns, *(n.kind for n in nodes), hint=NAMES_HINT):
                ids = zip(nodes, arrays, strict=True)
                yield np.column_stack([end.rows(values, file, start) for end, values in ids])

        return ComputedArray(chunks, file)

    def _task(self, node_type: TypeName) -> TaskSpec | None:
        """Makes a node type's task. If no sets are given, all labelled nodes are for training."""
        nodes, roles = self.nodes[node_type], self._labels.get(node_type)
        given = {name: of[node_type] for name, of in self._files.sets.items() if node_type in of}
        if roles is None:
            if given:
                raise DatasetError("--train, --valid and --test need labels")
            return None
        labels = read_labels(roles, self._files.regression, self._limit)
        path = roles.file.path
        if roles.ids:
            rows = nodes.read(roles.file, roles.ids[0])
        elif len(rows := np.arange(len(labels.values))) != nodes.count:
            raise DatasetError(f"{path}: has {len(rows):,} labels for {nodes.count:,} nodes")
        label_row = np.full(nodes.count, -1)
        label_row[rows[labels.known]] = np.flatnonzero(labels.known)

        def items(seeds: Array) -> dict[TypeName, Items]:
            own = MemoryArray(labels.values[label_row[seeds]], path)
            return {node_type: [("seeds", MemoryArray(seeds, path)), ("labels", own)]}

        sets, taken = {}, np.zeros(nodes.count, bool)
        for set_name, source in given.items():
            listing = self._id_list(source)
            seeds, file = self._seeds(listing, nodes), listing.file
            faults = {"has no label": label_row[seeds] < 0, "is in two sets": taken[seeds]}
            for cause, bad in faults.items():
                if bad.any():
                    at = int(bad.argmax())
                    row = int(seeds[at]) if column_roles.is_mask(listing.ids[0]) else at
                    raise file.error(row, f"this node {cause}")
            taken[seeds] = True
            sets[set_name] = items(seeds)
        sets = sets or {"train_set": items(np.flatnonzero(label_row >= 0))}
        return TaskSpec(labels.metadata, sets)

    def _seeds(self, listing: ColumnRoles, nodes: NodeNumbering) -> Array:
        if not column_roles.is_mask(listing.ids[0]):
            return nodes.read(listing.file, listing.ids[0])
        table = listing.file.numbers(listing.ids, np.int64)
        if len(mask := table.read()) != nodes.count:
            raise DatasetError(f"{listing.file.path}: masks {len(mask):,} of {nodes.count:,} nodes")
        table.check_values((mask == 0) | (mask == 1), 0, mask, "a mask holds 0 and 1, not {}")
        return np.flatnonzero(mask)


def _count_rows(source: ColumnRoles | LazyArray) -> tuple[int, str]:
    """Returns the number of rows, and the file's name for error messages."""
    if isinstance(source, LazyArray):
        return source.count_rows(), str(source)
    column = source.values[0]
    kind = pa.string() if column.is_text else pa.float64()
    batches = source.file.batches([column], kind, complete=False)
    return sum(len(values) for _, (values,) in batches), str(source.file.path)


def _describe(roles: ColumnRoles, what: str) -> str:
    first, last = roles.values[0], roles.values[-1]
    where = f"{first}" if first is last else f"{first} to {last}"
    ids = f"ids in {roles.ids[0]}" if roles.ids else "a row for each node in order"
    return f"{roles.file.path}: {what} in {where}, {ids}"
