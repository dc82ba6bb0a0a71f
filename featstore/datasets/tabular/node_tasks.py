"""Makes node tasks of labels, and of the sets that files or columns give."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from featstore.datasets.array_files import ArrayFile
from featstore.datasets.lazy_array import Array, DatasetError, FileRows, MemoryArray
from featstore.datasets.spec import UNSPLIT, FeatureSpec, Items, TaskSpec, TypeName
from featstore.datasets.tabular import column_roles
from featstore.datasets.tabular.input_file import Source, as_table
from featstore.datasets.tabular.node_ids import NodeNumbering
from featstore.datasets.tabular.node_table import NodeTable, check_distinct
from featstore.datasets.tabular.options import ReadOptions
from featstore.datasets.tabular.tabular_file import Read


@dataclass(frozen=True)
class GivenSet:
    """The nodes of one set in one split, and the row of `file` that gives each."""

    nodes: Array
    file: FileRows
    rows: Array


def nodes_of_rows(table: NodeTable, nodes: NodeNumbering) -> Array:
    if table.nodes is not None:
        return nodes.final_rows(table.nodes)
    if table.num_rows != nodes.count:
        raise DatasetError(
            f"{table.file.path}: has {table.num_rows:,} rows for {nodes.count:,} nodes"
        )
    return np.arange(nodes.count)


def in_node_order(time: FeatureSpec, table: NodeTable, nodes: NodeNumbering) -> FeatureSpec:
    """Orders the times of a file of labels by node. A node that it lacks has always been there."""
    values = time.table.read()
    ordered = np.full((nodes.count, *values.shape[1:]), values.min())
    ordered[nodes_of_rows(table, nodes)] = values
    return replace(time, table=MemoryArray(ordered, table.file.path))


def read_sets(source: Source, options: ReadOptions, nodes: NodeNumbering) -> list[GivenSet]:
    """Reads a file of ids, or one with a mask for each split."""
    if isinstance(source, ArrayFile) and source.shape[1:] == (nodes.count,) != source.shape[:1]:
        source = source.transposed()
    roles = column_roles.listed_ids(file := as_table(source, options))
    masks = [column for column in file.columns if column.name != ""]
    if not all(map(column_roles.is_mask, masks)):
        if len(masks) > 1 and not masks[0].name and isinstance(source, ArrayFile):
            raise DatasetError(f"{source}: a set is a list of ids or masks, not {source.shape}")
        for mask in filter(lambda c: column_roles.is_mask(c) and c.words & {"mask"}, masks):
            cause = f"{mask} is a mask beside ids; give the file as --labels, or list only ids"
            raise file.unclear(cause, {})
        batches = file.batches([Read(roles.ids[0], nodes.kind, is_id=True)])
        found = np.concatenate([nodes.checked_rows(ids, file, start) for start, (ids,) in batches])
        check_distinct(found, roles)
        return [GivenSet(found, file, np.arange(len(found)))]
    batches = file.batches([Read(column, pa.int64()) for column in masks])
    bits = np.concatenate([np.column_stack(arrays) for _, arrays in batches])
    if len(bits) != nodes.count:
        raise DatasetError(f"{file.path}: masks {len(bits):,} of {nodes.count:,} nodes")
    file.check_values((bits == 0) | (bits == 1), 0, bits, "a mask holds 0 and 1, not {}")
    return [GivenSet(rows, file, rows) for rows in map(np.flatnonzero, bits.T)]


def sets_in_columns(table: NodeTable, nodes: NodeNumbering) -> dict[str, list[GivenSet]]:
    own = nodes_of_rows(table, nodes)
    return {
        name: [GivenSet(own[rows], table.file, rows) for rows in splits]
        for name, splits in table.splits().items()
    }


def tasks(
    node_type: TypeName, table: NodeTable, nodes: NodeNumbering, sets: dict[str, list[GivenSet]]
) -> list[TaskSpec]:
    """Returns a task for each split. A set that is given once serves them all."""
    labels, path = table.labels, table.file.path
    label_row = np.full(nodes.count, -1)
    label_row[nodes_of_rows(table, nodes)[labels.known]] = np.flatnonzero(labels.known)

    def items(seeds: Array) -> dict[TypeName, Items]:
        own = MemoryArray(labels.values[label_row[seeds]], path)
        return {node_type: [("seeds", MemoryArray(seeds, path)), ("labels", own)]}

    if not sets:
        return [TaskSpec(labels.metadata, {UNSPLIT: items(np.flatnonzero(label_row >= 0))})]
    count, found = max(map(len, sets.values())), []
    for splits in sets.values():
        if len(splits) not in (1, count):
            raise DatasetError(
                f"{splits[0].file}: has {len(splits)} splits, and another set {count}"
            )
    for number in range(count):
        split = {name: splits[number % len(splits)] for name, splits in sets.items()}
        taken = np.zeros(nodes.count, bool)
        for given in split.values():
            faults = {
                "has no label": label_row[given.nodes] < 0,
                "is in two sets": taken[given.nodes],
            }
            for cause, is_bad in faults.items():
                if is_bad.any():
                    raise given.file.error(int(given.rows[is_bad.argmax()]), f"this node {cause}")
            taken[given.nodes] = True
        metadata = labels.metadata | ({"split": number} if count > 1 else {})
        found.append(TaskSpec(metadata, {name: items(s.nodes) for name, s in split.items()}))
    return found
