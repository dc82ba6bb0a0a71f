"""Makes a dataset of a user's raw files: edges, and perhaps features, labels and splits."""

from __future__ import annotations

import shlex
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from featstore.datasets.formats.sparse import SparseMatrix
from featstore.datasets.graphs import LinkedNodes
from featstore.datasets.lazy_array import Array, DatasetError, LazyArray
from featstore.datasets.memory_limit import MemoryLimit
from featstore.datasets.spec import DatasetSpec, FeatureSpec, TaskSpec, TypeName, end_types
from featstore.datasets.tabular import column_roles, node_tasks
from featstore.datasets.tabular.column_roles import ColumnRoles
from featstore.datasets.tabular.edge_table import EdgeTable
from featstore.datasets.tabular.input_file import InputFile, Role, Source, as_table
from featstore.datasets.tabular.node_ids import NodeNumbering
from featstore.datasets.tabular.node_table import NodeTable
from featstore.datasets.tabular.options import ReadOptions
from featstore.datasets.tabular.tabular_file import TabularFile
from featstore.datasets.tabular.text_file import TextFile

InputsByType = dict[TypeName, InputFile]
DEFAULT_TYPE = "node"
"""The type of all nodes, where a column of relations gives types to the edges alone."""
_COLUMN_OPTIONS = (
    *("relation_column", "id_column", "label_column", "time_column"),
    *("feature_columns", "ignore_columns", "categorical"),
)


@dataclass(frozen=True)
class FileOptions(ReadOptions):
    """The options of `featstore convert` that describe raw files, under the same names."""

    edges: InputsByType
    features: InputsByType = field(default_factory=dict)
    labels: InputsByType = field(default_factory=dict)
    node_ids: InputsByType = field(default_factory=dict)
    num_nodes: dict[TypeName, int] = field(default_factory=dict)
    sets: dict[str, InputsByType] = field(default_factory=dict)
    """The files of --train, --valid and --test, by the name of their set."""
    regression: bool = False
    first_id: int | None = None
    drop_unknown: bool = False
    allow_disconnected: bool = False

    def by_node_type(self) -> list[InputsByType]:
        return [self.features, self.labels, self.node_ids, *self.sets.values()]

    def inputs(self) -> list[InputFile]:
        return [file for by_type in (self.edges, *self.by_node_type()) for file in by_type.values()]

    def options_for(self, source: InputFile, role: Role) -> ReadOptions:
        options = self
        if role != "features" and self.features and isinstance(self.id_column, bool):
            options = replace(self, id_column=None)
        has_others = len({file.path for file in self.inputs()}) > 1
        return replace(options.for_table(source.paths), scope=source.path if has_others else None)

    def with_node_types(self) -> FileOptions:
        """Names the one type of nodes, if relations are to make a typed graph of it."""
        source = self.edges.get(None)
        if not source or self.options_for(source, "edges").relation_column is None:
            return self
        return replace(
            self.with_type(DEFAULT_TYPE), edges={f"{DEFAULT_TYPE}::{DEFAULT_TYPE}": source}
        )

    def with_type(self, node_type: str) -> FileOptions:
        """Gives this type to the files of nodes that have none."""

        def typed(by_type: dict[TypeName, Any]) -> dict[TypeName, Any]:
            return {name or node_type: value for name, value in by_type.items()}

        own = ("features", "labels", "node_ids", "num_nodes")
        changes: dict[str, Any] = {name: typed(getattr(self, name)) for name in own}
        changes["sets"] = {name: typed(by_type) for name, by_type in self.sets.items()}
        return replace(self, **changes)


@dataclass
class _NodeFiles:
    """What the user gave for one type of nodes."""

    listing: NodeTable | None = None
    """The table of --node-ids."""
    features: NodeTable | LazyArray | None = None
    labels: NodeTable | None = None
    """This may be the table of features."""

    def tables(self) -> list[NodeTable]:
        given = (self.listing, self.features, self.labels)
        return list(dict.fromkeys(table for table in given if isinstance(table, NodeTable)))


class RawFilesReader:
    """Parses each file once into `scratch`, and checks that the files fit together.

    `dtype` is the user's choice for node features, and `report` is called with each line that
    tells the user how a file was understood.
    """

    def __init__(
        self,
        files: FileOptions,
        dtype: str | None,
        scratch: Path,
        limit: MemoryLimit,
        report: Callable[[str], None],
    ) -> None:
        _check_types(files)
        self._files = files = files.with_node_types()
        self._dtype, self._scratch, self._limit, self._report = dtype, scratch, limit, report
        self._opened: list[TabularFile] = []
        self._matrix_sizes: dict[TypeName, tuple[int, str]] = {}
        node_types = self._node_types()
        self._edges = [self._open_edges(*typed) for typed in files.edges.items()]
        self._by_type = {node_type: self._open_nodes(node_type) for node_type in node_types}
        self._check_options()
        tables: list[EdgeTable | NodeTable] = [*self._edges]
        tables += [table for given in self._by_type.values() for table in given.tables()]
        for line in chain(*(table.roles.describe() for table in tables)):
            report(line)

        self.nodes = {node_type: self._read_nodes(node_type) for node_type in node_types}
        for edges in self._edges:
            edges.read([self.nodes[end] for end in end_types(edges.type)], scratch)
        for node_type in node_types:
            self._close(node_type)
        self._check_whole()
        for line in chain(
            *(each.notes() for each in tables), *(n.notes() for n in self.nodes.values())
        ):
            report(line)

    def spec(self, name: str, uses_set_columns: bool) -> DatasetSpec:
        """Describes the dataset. A task with no sets has all its labelled nodes in `UNSPLIT`."""
        features, tasks = list[FeatureSpec](), list[TaskSpec]()
        for node_type, given in self._by_type.items():
            features += self._node_features(node_type)
            tasks += self._tasks(node_type, given.labels, uses_set_columns)
        edges: dict[TypeName, LazyArray] = {}
        for table in self._edges:
            for edge_type, ends, own in table.by_relation():
                if edges.setdefault(edge_type, ends) is not ends:
                    raise DatasetError(f"{table.file.path}: another file has {edge_type!r} too")
                features += own
        counts = {node_type: nodes.count for node_type, nodes in self.nodes.items()}
        return DatasetSpec(name, counts, edges, features, tasks)

    def feature_columns(self) -> dict[TypeName, int]:
        """Returns a checksum of the names of the columns of each `feat`, where they have names."""
        tables = {name: given.features for name, given in self._by_type.items()}
        names = {
            name: [column.name for column in table.roles.numbers]
            for name, table in tables.items()
            if isinstance(table, NodeTable)
        }
        return {name: zlib.crc32(repr(own).encode()) for name, own in names.items() if any(own)}

    def _node_types(self) -> list[TypeName]:
        files = self._files
        node_types = dict.fromkeys(end for edge_type in files.edges for end in end_types(edge_type))
        for name in chain(*files.by_node_type(), files.num_nodes):
            if name not in node_types:
                which = f"the type {name!r}" if name else "nodes with no type; write TYPE=FILE"
                raise DatasetError(f"no edge file has {which}")
        return list(node_types)

    def _open(self, source: InputFile, role: Role) -> tuple[Source, ReadOptions]:
        options = self._files.options_for(source, role)
        return source.open(role, options, self._limit), options

    def _table(self, source: Source, options: ReadOptions) -> TabularFile:
        self._opened.append(file := as_table(source, options))
        return file

    def _open_edges(self, edge_type: TypeName, given: InputFile) -> EdgeTable:
        (source, options), ends = self._open(given, "edges"), end_types(edge_type)
        is_bipartite = isinstance(source, TextFile) and source.first_line.startswith("% bip")
        if isinstance(source, SparseMatrix):
            for end, size in zip(ends, source.shape, strict=False):
                stated = size, str(given.path)
                self._matrix_sizes[end] = max(self._matrix_sizes.get(end, stated), stated)
            is_bipartite = len(set(source.shape)) > 1
            source, options = source.edges(), replace(options, edge_columns=("1", "2"))
        file = self._table(source, options)
        roles = column_roles.edge_roles(file, ends)
        is_named_so = column_roles.has_two_kinds_of_ends(roles) and not options.edge_columns
        if ends[0] == ends[1] and (is_bipartite or is_named_so):
            typed = shlex.quote(f"left:to:right={given.path}")
            cause = f"joins two kinds of nodes, so give them types, as in --edges {typed}"
            choice = {"if they are one kind": ["--edge-columns", *map(file.argument, roles.ids)]}
            raise file.unclear(cause, {} if is_bipartite else choice)
        return EdgeTable(roles, edge_type, self._files.drop_unknown)

    def _open_nodes(self, node_type: TypeName) -> _NodeFiles:
        files, given = self._files, _NodeFiles()
        features, labels = files.features.get(node_type), files.labels.get(node_type)
        is_archive = features and features.path.suffix in (".npz", ".safetensors")
        together = features is not None and features == labels and not is_archive

        def table(roles: ColumnRoles) -> NodeTable:
            return NodeTable(roles, self._dtype, files.regression)

        if features:
            source, options = self._open(features, "features")
            source = source.dense_rows(self._limit) if isinstance(source, SparseMatrix) else source
            wants_labels = together or not labels
            picks = (options.feature_columns, options.ignore_columns, options.id_column)
            is_cut = (
                together or (wants_labels and options.label_column) or any(map(_by_place, picks))
            )
            if isinstance(source, LazyArray) and not is_cut:
                given.features = source
            else:
                if not wants_labels and not files.for_file.get(features.path):
                    options = replace(options, label_column=_by_name(options.label_column))
                file = self._table(source, options)
                given.features = table(column_roles.feature_roles(file, wants_labels, together))
                given.labels = given.features if given.features.roles.labels else None
        if labels and not together:
            given.labels = table(
                column_roles.label_roles(self._table(*self._open(labels, "labels")))
            )
        if source_of_ids := files.node_ids.get(node_type):
            if isinstance(given.features, NodeTable) and given.features.roles.ids:
                roles = given.features.roles
                cause = f"has ids in {roles.ids[0]}, and --node-ids gives others"
                raise roles.file.unclear(cause, {"if it is a feature": ["--no-id-column"]})
            file = self._table(*self._open(source_of_ids, "ids"))
            given.listing = table(column_roles.listed_ids(file))
        return given

    def _check_options(self) -> None:
        """Refuses an option that would have no effect, or would reach a file by accident."""
        files = self._files
        if files.regression and not any(given.labels for given in self._by_type.values()):
            raise DatasetError("--regression needs labels; give --labels or --label-column")
        known = [*(file.paths for file in files.inputs()), *(file.files for file in self._opened)]
        for path in files.for_file.keys() - set(chain(*known)):
            raise DatasetError(f"--for {shlex.quote(str(path))}: no such file is among the inputs")
        for option, file in (
            (o, f) for o in self._options_that_need_columns() for f in self._opened
        ):
            for name in _names(getattr(file.options, option)):
                reached = self._opened if name in _names(getattr(files, option)) else [file]
                if not any(other.find(name) for other in reached):
                    flag = f"--{option.replace('_', '-')}"
                    raise reached[-1].unclear(f"has no column {name!r}, which {flag} names", {})
        texts = [file for file in self._opened if isinstance(file, TextFile)]
        for file in texts if files.header and len(texts) > 1 else ():
            if file.shows_header is False and "header" not in files.for_file.get(file.path, {}):
                choices = {"if it has none": ["--no-header"], "if it has one": ["--header"]}
                raise file.unclear(
                    "--header reaches this file too, which starts with data", choices
                )

    def _options_that_need_columns(self) -> Sequence[str]:
        return _COLUMN_OPTIONS

    def _edges_of(self, node_type: TypeName) -> list[EdgeTable]:
        return [edges for edges in self._edges if node_type in end_types(edges.type)]

    def _main_table(self, node_type: TypeName) -> NodeTable | LazyArray | None:
        """Returns the table whose rows are the nodes, if there is one."""
        given = self._by_type[node_type]
        positional = given.labels if given.labels and not given.labels.roles.ids else None
        return given.listing or given.features or positional

    def _read_nodes(self, node_type: TypeName) -> NodeNumbering:
        """Reads a type's tables of nodes, and fixes the nodes if one of them lists them."""
        files, given = self._files, self._by_type[node_type]
        columns = [
            (edges.file, column)
            for edges in self._edges
            for column, end in zip(edges.roles.ids, end_types(edges.type), strict=True)
            if end == node_type
        ] + [(table.file, column) for table in given.tables() for column in table.roles.ids]
        has_names = any(file.options.string_ids or column.holds_names for file, column in columns)
        nodes = NodeNumbering(pa.string() if has_names else pa.int64(), self._limit)

        main = self._main_table(node_type)
        stated = (
            (files.num_nodes[node_type], "--num-nodes") if node_type in files.num_nodes else None
        )
        counted = stated or self._matrix_sizes.get(node_type)
        first_id = 0 if counted and files.first_id is None else files.first_id
        if isinstance(main, NodeTable):
            nodes.table = main.roles
            if main.roles.ids:
                nodes.use_listing(main.roles)
            main.read(nodes, bool(main.roles.ids), self._scratch, self._limit)
            counted = None if main.roles.ids else (main.num_rows, str(main.file.path))
        elif main:
            counted = main.count_rows(), str(main)
        if counted:
            for file, column in (
                pair for pair in columns if pair[1].kind == "text" or pair[1].has_zeros
            ):
                cause = f"{column} holds names, but {counted[1]} has no ids"
                error = file.unclear(f"{cause}; list the id of each row with --node-ids", {})
                raise nodes.with_advice(error, {})
            nodes.use_count(*counted, first_id)
        if stated and stated[0] != nodes.count:
            raise DatasetError(f"--num-nodes disagrees with {nodes.count:,}, from the files")
        for table in given.tables():
            if table is not main:
                table.read(nodes, False, self._scratch, self._limit)
        return nodes

    def _close(self, node_type: TypeName) -> None:
        self.nodes[node_type].close(self._edges_of(node_type)[0].file)

    def _check_whole(self) -> None:
        """Checks that the ids of each file meet those of the others."""
        for edges in self._edges:
            if edges.dropped:
                kept = edges.ends().count_rows()
                if not kept:
                    error = edges.file.unclear("none of its edges joins two known nodes", {})
                    raise self.nodes[end_types(edges.type)[0]].with_advice(error, {})
                dropped = f"dropped {edges.dropped:,} of {edges.dropped + kept:,} edges"
                self._report(f"{edges.file.path}: {dropped}, whose ends are not among the nodes")
        for node_type, given in self._by_type.items():
            tables = self._edges_of(node_type)
            if (given.labels or len(tables) > 1) and not self._files.allow_disconnected:
                self._check_links(node_type, tables, given.labels)
            for table in given.tables():
                self.nodes[node_type].check_rivals(table.roles)

    def _check_links(
        self, node_type: TypeName, tables: list[EdgeTable], labels: NodeTable | None
    ) -> None:
        nodes, marks = self.nodes[node_type], []
        allow = {"if that is right": ["--allow-disconnected"]}
        for edges in tables:
            linked = LinkedNodes({node_type: nodes.count}, self._limit)
            for ends in edges.ends().chunks():
                linked.add(edges.type, ends)
            marks.append(linked.mask(node_type))
        for i, edges in enumerate(tables if len(tables) > 1 and not nodes.table else ()):
            if not any((marks[i] & other).any() for other in marks if other is not marks[i]):
                cause = f"none of its ids of the type {node_type!r} is in another file of edges"
                raise edges.file.unclear(cause, {}).with_choices(allow)
        if labels:
            rows = node_tasks.nodes_of_rows(labels, nodes)[labels.labels.known]
            linked_rows = int(np.any([mark[rows] for mark in marks], axis=0).sum())
            # Labels that brought their own nodes are suspect long before none has an edge.
            if not linked_rows or (nodes.renumbering is not None and 2 * linked_rows < len(rows)):
                cause = f"only {linked_rows:,}" if linked_rows else "none"
                cause += f" of its {len(rows):,} labelled nodes has an edge"
                raise labels.file.unclear(cause, labels.roles.id_choices()).with_choices(allow)
            if labels.roles.ids and nodes.ids is None:
                _check_same_start(labels, nodes, np.any(marks, axis=0))

    def _node_features(self, node_type: TypeName) -> Iterator[FeatureSpec]:
        given, nodes = self._by_type[node_type], self.nodes[node_type]
        if isinstance(given.features, LazyArray):
            yield FeatureSpec("node", node_type, "feat", given.features)
        for table in given.tables():
            for feature in table.features:
                if lacking := table.nodes is not None and nodes.count - table.num_rows:
                    self._report(
                        f"{table.file.path}: {lacking:,} nodes that it lacks get its first time"
                    )
                for spec in feature.specs("node", node_type):
                    yield (
                        spec
                        if table.nodes is None
                        else node_tasks.in_node_order(spec, table, nodes)
                    )

    def _tasks(
        self, node_type: TypeName, labels: NodeTable | None, uses_set_columns: bool
    ) -> list[TaskSpec]:
        nodes, given = self.nodes[node_type], self._files.sets
        sources = {
            name: by_type[node_type] for name, by_type in given.items() if node_type in by_type
        }
        with_sets = [table for table in self._by_type[node_type].tables() if table.roles.sets]
        if with_sets and (sources or not uses_set_columns or not labels):
            reason = "other sets are asked for" if labels else "there are no labels"
            self._report(f"{with_sets[-1].file.path}: its sets are not used, as {reason}")
        if labels is None:
            if sources:
                raise DatasetError("--train, --valid and --test need labels")
            return []
        sets = {
            name: node_tasks.read_sets(*self._open(source, "ids"), nodes)
            for name, source in sources.items()
        }
        if with_sets and uses_set_columns and not sources:
            sets = node_tasks.sets_in_columns(with_sets[-1], nodes)
        if unlabelled := int((~labels.labels.known).sum()):
            self._report(
                f"{labels.file.path}: {unlabelled:,} rows have no label, and are in no set"
            )
        return node_tasks.tasks(node_type, labels, nodes, sets)


def _check_same_start(labels: NodeTable, nodes: NodeNumbering, is_linked: Array) -> None:
    """Stops if the edges and the labels each cover all nodes but one, at opposite ends."""
    # A table of all nodes vouches for both, and a few nodes may fall this way by chance.
    if nodes.table or not 4 < labels.num_rows == nodes.count - 1:
        return
    rows = node_tasks.nodes_of_rows(labels, nodes)
    for lacks_edges, lacks_label, shift in ((-1, 0, "higher"), (0, nodes.count - 1, "lower")):
        if not is_linked[lacks_edges] and is_linked[lacks_label] and lacks_label not in rows:
            cause = f"its ids start and end one {shift} than those of the edges"
            error = labels.file.unclear(f"{cause}; count from the same id in both files", {})
            raise error.with_choices({"if they are the same ids": ["--allow-disconnected"]})


def _check_types(files: FileOptions) -> None:
    for edge_type in files.edges:
        if (edge_type or "::").count(":") != 2 or (edge_type is None and len(files.edges) > 1):
            raise DatasetError("give each edge file its type, as SOURCE:RELATION:DESTINATION=FILE")


def _names(option: Any) -> list[str]:
    """Returns the columns that an option's value names."""
    return (
        [option]
        if isinstance(option, str)
        else list(option)
        if option not in (None, True, False)
        else []
    )


def _by_name(names: Any) -> list[str]:
    return [name for name in _names(names) if not name.lstrip("-").isdigit()]


def _by_place(option: Any) -> bool:
    """Whether an option picks columns by their positions, and so applies to an array."""
    return option is True or _by_name(option) != _names(option)
