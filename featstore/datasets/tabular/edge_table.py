"""Reads a table of edges: their ends as rows of nodes, their features and their relations."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featstore.datasets.array_files import NpyWriter, ScratchArray
from featstore.datasets.lazy_array import Array, LazyArray
from featstore.datasets.spec import FeatureSpec, TypeName, end_types
from featstore.datasets.tabular.column_features import (
    MOST_CATEGORIES,
    Vocabulary,
    features_of,
    read_once,
    scratch_writer,
)
from featstore.datasets.tabular.column_roles import ColumnRoles
from featstore.datasets.tabular.node_ids import NodeNumbering
from featstore.datasets.tabular.tabular_file import Read
from featstore.datasets.tabular.text_file import TextFile


class EdgeTable:
    """A table of edges. `read` saves it, and `ends` may be used once the nodes are all known."""

    def __init__(self, roles: ColumnRoles, edge_type: TypeName, drops_unknown: bool) -> None:
        self.roles, self.file, self.type = roles, roles.file, edge_type
        self.features = features_of(roles)
        self.dropped, self._drops_unknown = 0, drops_unknown
        self._relations = Vocabulary() if roles.relation else None
        self._ranges: dict[int, list[tuple[int, int]]] = {}
        """Where the saved edges of each relation are. Each batch is saved in their order."""

    def read(self, nodes: list[NodeNumbering], scratch: Path) -> None:
        """Reads the file. `nodes` number its sources and its destinations."""
        self._nodes = nodes
        reads = [Read(c, n.kind, is_id=True) for c, n in zip(self.roles.ids, nodes, strict=True)]
        if self.roles.relation:
            reads.append(Read(self.roles.relation, pa.string(), is_id=True))
        with scratch_writer(scratch) as writer:
            rows = read_once(
                self.file, reads, lambda *batch: self._save(writer, *batch), self.features, scratch
            )
        self._saved = ScratchArray(writer.path, self.file)
        self._check_first_row(reads[:2], rows)

    def notes(self) -> list[str]:
        own = self._relations.notes(self.file) if self._relations else []
        return list(chain(self.file.notes(), own, *(each.notes() for each in self.features)))

    def ends(self) -> ScratchArray:
        """Returns the (source, destination) of each edge that was kept."""
        if all(nodes.renumbering is None for nodes in self._nodes):
            return self._saved

        def renumbered(start: int, ends: Array) -> Array:
            pairs = zip(self._nodes, ends.T, strict=True)
            return np.column_stack([nodes.final_rows(rows) for nodes, rows in pairs])

        return self._saved.decoded(renumbered)

    def by_relation(self) -> Iterator[tuple[TypeName, LazyArray, list[FeatureSpec]]]:
        """Yields each type of edge in the file, with its ends and its features."""
        groups: dict[TypeName, list[tuple[int, int]] | None] = {self.type: None}
        if self._relations:
            source, destination = end_types(self.type)
            # A colon would end the relation's part of the type, so it is escaped as in a URL.
            groups = {
                f"{source}:{str(name).replace(':', '%3A')}:{destination}": self._ranges[code]
                for name, code in sorted(self._relations.codes.items())
                if code in self._ranges
            }
        ends = self.ends()
        for name, ranges in groups.items():
            features = [spec for each in self.features for spec in each.specs("edge", name, ranges)]
            yield name, ends if ranges is None else ends.only(ranges), features

    def _save(self, writer: NpyWriter, start: int, arrays: list[pa.Array]) -> Array | None:
        """Saves a batch's ends, and returns which of its rows were saved, in their order."""
        dtype = np.result_type(*(nodes.dtype for nodes in self._nodes))
        ends, kept = np.empty((len(arrays[0]), 2), dtype), None
        for i, nodes in enumerate(self._nodes):
            if self._drops_unknown:
                ends[:, i] = nodes.rows(arrays[i])
            else:
                choices = {"to drop such edges": ["--drop-unknown"]}
                ends[:, i] = nodes.checked_rows(arrays[i], self.file, start, choices)
        if self._drops_unknown:
            kept = np.flatnonzero((ends[:, 0] >= 0) & (ends[:, 1] >= 0))
            self.dropped += len(ends) - len(kept)
        if self._relations:
            kept = np.arange(len(ends)) if kept is None else kept
            kept = kept[self._group(self._relations, arrays[2].take(kept), writer.rows)]
        writer.append(ends if kept is None else ends[kept])
        return kept

    def _group(self, relations: Vocabulary, names: pa.Array, saved: int) -> Array:
        """Returns the order that groups a batch by relation, and notes where each group lands."""
        codes = relations.encode(names)
        if len(relations.codes) > MOST_CATEGORIES:
            cause = f"{self.roles.relation} has more than {MOST_CATEGORIES:,} relations"
            raise self.file.unclear(cause, {})
        counts = np.bincount(codes)
        stops = saved + np.cumsum(counts)
        for code in np.flatnonzero(counts).tolist():
            stop = int(stops[code])
            self._ranges.setdefault(code, []).append((stop - int(counts[code]), stop))
        return np.argsort(codes.astype(np.int16), kind="stable")

    def _check_first_row(self, reads: list[Read], rows: int) -> None:
        """Stops at a first line that counts the nodes and edges, and so looks like an edge."""
        file = self.file
        if not isinstance(file, TextFile) or file.has_header or file.options.header is not None:
            return
        nodes, edges = (column.sample[0] for column in self.roles.ids)
        if rows > 3 and edges == str(rows - 1) and all(r.type == pa.int64() for r in reads):
            batches = file.batches(reads)
            largest = (pc.max(ids[start == 0 :]).as_py() for start, two in batches for ids in two)
            if nodes.isdigit() and all((top or 0) <= int(nodes) for top in largest):
                choices = {**file.skipping(0), "if it is an edge": ["--no-header"]}
                raise file.unclear("may count the nodes and the edges", choices, 0)
