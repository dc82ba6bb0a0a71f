"""Reads raw files that add to a dataset, whose nodes keep their numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from featstore.datasets.formats.sparse import SparseMatrix
from featstore.datasets.lazy_array import DatasetError, MemoryArray
from featstore.datasets.memory_limit import MemoryLimit
from featstore.datasets.original_ids import index_of, read_ids
from featstore.datasets.spec import DatasetSpec, FeatureSpec, TaskSpec, TypeName, end_types
from featstore.datasets.tabular.edge_table import EdgeTable
from featstore.datasets.tabular.input_file import InputFile, Role, Source
from featstore.datasets.tabular.node_ids import NodeNumbering
from featstore.datasets.tabular.node_table import NodeTable
from featstore.datasets.tabular.options import ReadOptions
from featstore.datasets.tabular.raw_files import (
    DEFAULT_TYPE,
    FileOptions,
    InputsByType,
    RawFilesReader,
)
from featstore.datasets.tabular.tabular_file import TabularFile


class GrownNumbering(NodeNumbering):
    """The nodes of one type in a dataset, and after them the new ones in the order they come."""

    def __init__(self, old: DatasetSpec, node_type: TypeName, limit: MemoryLimit) -> None:
        self.first_new, files = old.num_nodes[node_type], old.id_files.get(node_type)
        self._old_ids = read_ids(files) if files else pa.array(np.arange(self.first_new))
        self._ids_were_rows = not files
        super().__init__(pa.int64() if self._old_ids.type == pa.int64() else pa.string(), limit)
        self.ids = index_of(self._old_ids, limit)
        # A new node must bring its features, if the old ones have any.
        self.is_open = not any((f.domain, f.type) == ("node", node_type) for f in old.features)
        self._origin = "the dataset's nodes, and no new row of features is given for it"

    def add_listed(self, values: pa.Array, start: int) -> None:
        assert self.ids and self.table  # noqa: PT018
        known = self.ids.rows(values)
        if (is_old := (known >= 0) & (known < self.first_new)).any():
            at = int(is_old.argmax())
            cause = f"the dataset has the id {values[at].as_py()!r} already; list only new nodes"
            raise self.table.file.unclear(cause, {}, start + at)
        super().add_listed(values, start)

    def add_unnamed(self, count: int, origin: str) -> None:
        """Adds nodes whose ids count on from the dataset's."""
        assert self.ids
        ids = self._old_ids.to_numpy() if self.kind == pa.int64() else None
        if ids is None or (np.diff(ids) != 1).any():
            raise DatasetError(f"{origin}: has no ids; list the id of each row with --node-ids")
        first = int(ids[-1]) + 1 if len(ids) else 0
        self.ids.rows(pa.array(np.arange(first, first + count)), add=True)
        self.is_open = False

    def close(self, edges: TabularFile | None = None) -> None:
        if self.is_open and self._ids_were_rows:
            self._keep_dense_ids()
        self.is_open = False

    def notes(self) -> list[str]:
        return []

    def ids_to_save(self) -> pa.Array | None:
        """Returns the ids that the dataset's files lack, unless every id is still its row."""
        if (ids := self.originals()) is None or not self._ids_were_rows:
            return ids if ids is None or not len(ids) else ids[self.first_new :]
        return None if np.array_equal(ids, np.arange(len(ids))) else ids


class AddedFilesReader(RawFilesReader):
    """Its `spec` counts all the nodes, but has only the new edges, rows and items."""

    nodes: dict[TypeName, GrownNumbering]  # type: ignore[assignment]

    def __init__(
        self,
        old: DatasetSpec,
        files: FileOptions,
        dtype: str | None,
        scratch: Path,
        limit: MemoryLimit,
        report: Callable[[str], None],
    ) -> None:
        if not (files.inputs() or files.num_nodes):
            raise DatasetError("--append needs --edges, --features, --labels or --num-nodes")
        filled = _without_empty_files(files, limit, report)
        if not filled.edges and list(old.num_nodes) == [DEFAULT_TYPE]:
            filled = filled.with_type(DEFAULT_TYPE)
        self._old, self._is_partial = old, filled.inputs() != files.inputs() or not filled.edges
        super().__init__(filled, dtype, scratch, limit, report)

    def _node_types(self) -> list[TypeName]:
        """A type may gain nodes, or labels, and no edges."""
        files = self._files
        ends = map(end_types, files.edges)
        return list(dict.fromkeys(chain(*ends, *files.by_node_type(), files.num_nodes)))

    def _options_that_need_columns(self) -> Sequence[str]:
        """A daily command may name the columns of a file that has no rows today.

        The features are compared with the dataset's anyway, so only these could go wrong unseen.
        """
        if not self._is_partial:
            return super()._options_that_need_columns()
        return ("id_column", "label_column") if self._files.features or self._files.labels else ()

    def _close(self, node_type: TypeName) -> None:
        self.nodes[node_type].close()

    def _table(self, source: Source, options: ReadOptions) -> TabularFile:
        """A few rows may not show that a column holds categories, but the dataset knows it."""
        file = super()._table(source, options)
        names = (f.name for f in self._old.features if "vocabulary" in f.metadata)
        known = [name for name in names if file.find(name)]
        file.options = replace(file.options, categorical=[*file.options.categorical, *known])
        return file

    def _read_nodes(self, node_type: TypeName) -> NodeNumbering:
        if node_type not in self._old.num_nodes:
            known = list(self._old.num_nodes)
            raise DatasetError(f"the dataset's types of nodes are {known}, and not {node_type!r}")
        given, nodes = self._by_type[node_type], GrownNumbering(self._old, node_type, self._limit)
        main = self._main_table(node_type)
        if isinstance(main, NodeTable):
            if main.roles.ids:
                nodes.use_listing(main.roles)
            main.read(nodes, bool(main.roles.ids), self._scratch, self._limit)
            if not main.roles.ids:
                nodes.add_unnamed(main.num_rows, str(main.file.path))
        elif main:
            nodes.add_unnamed(main.count_rows(), str(main))
        if (stated := self._files.num_nodes.get(node_type)) is not None:
            if not main:
                nodes.add_unnamed(stated - nodes.count, "--num-nodes")
            if stated != nodes.count:
                raise DatasetError(f"--num-nodes disagrees with {nodes.count:,}, from the files")
        for table in given.tables():
            if table is not main:
                table.read(nodes, False, self._scratch, self._limit)
        return nodes

    def _check_links(self, _: TypeName, tables: list[EdgeTable], labels: NodeTable | None) -> None:
        """Checks nothing, as one day's files may well meet only through the dataset."""

    def _node_features(self, node_type: TypeName) -> Iterator[FeatureSpec]:
        nodes = self.nodes[node_type]
        for spec in super()._node_features(node_type):
            if isinstance(table := spec.table, MemoryArray) and table.count_rows() == nodes.count:
                spec = replace(spec, table=MemoryArray(table.read()[nodes.first_new :], table.path))
            yield spec

    def _tasks(
        self, node_type: TypeName, labels: NodeTable | None, uses_set_columns: bool
    ) -> list[TaskSpec]:
        nodes = self.nodes[node_type]
        for table in self._by_type[node_type].tables():
            if table.nodes is None:
                if table.num_rows != (added := nodes.count - nodes.first_new):
                    cause = f"has {table.num_rows:,} rows for {added:,} new nodes"
                    raise DatasetError(f"{table.file.path}: {cause}")
                table.nodes = np.arange(nodes.first_new, nodes.count)
        return super()._tasks(node_type, labels, uses_set_columns)


def _without_empty_files(
    files: FileOptions, limit: MemoryLimit, report: Callable[[str], None]
) -> FileOptions:
    """Leaves out the tables with no rows, as a daily export writes one for a quiet day."""
    for_file = dict(files.for_file)

    def has_rows(given: InputFile, role: Role) -> bool:
        source = given.open(role, files.options_for(given, role), limit)
        if isinstance(source, SparseMatrix) or (
            source.columns if isinstance(source, TabularFile) else any(map(len, source.chunks()))
        ):
            return True
        report(f"{given.path}: has no rows")
        for path in given.paths:
            for_file.pop(path, None)
        return False

    def kept(by_type: InputsByType, role: Role) -> InputsByType:
        return {name: given for name, given in by_type.items() if has_rows(given, role)}

    features, labels = kept(files.features, "features"), kept(files.labels, "labels")
    return replace(
        files,
        edges=kept(files.edges, "edges"),
        features=features,
        labels=labels,
        node_ids=kept(files.node_ids, "ids"),
        sets={name: kept(by_type, "ids") for name, by_type in files.sets.items()},
        regression=files.regression and bool(features or labels),
        for_file=for_file,
    )
