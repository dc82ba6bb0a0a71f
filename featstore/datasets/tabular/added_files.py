"""Reads raw files that add to a dataset, whose nodes keep their numbers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from featstore.datasets.lazy_array import DatasetError, MemoryArray
from featstore.datasets.memory_limit import MemoryLimit
from featstore.datasets.original_ids import index_of, read_ids
from featstore.datasets.spec import DatasetSpec, FeatureSpec, TaskSpec, TypeName
from featstore.datasets.tabular.edge_table import EdgeTable
from featstore.datasets.tabular.input_file import Source
from featstore.datasets.tabular.node_ids import NodeNumbering
from featstore.datasets.tabular.node_table import NodeTable
from featstore.datasets.tabular.options import ReadOptions
from featstore.datasets.tabular.raw_files import RawFilesReader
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

    def close(self, edges: TabularFile) -> None:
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

    def __init__(self, old: DatasetSpec, *arguments: Any) -> None:
        self._old = old
        super().__init__(*arguments)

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
