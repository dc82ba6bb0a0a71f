"""The labels of a set of nodes, out of a table with a row for every node."""

from __future__ import annotations

from functools import cache

import numpy as np

from featstore.datasets.tables import Array, Computed, DatasetError, Table


def rows_at(table: Table, num_nodes: int, sets: list[Table]) -> list[Table]:
    """`table[seeds]` for each set of seeds, in one pass over the table for them all."""

    @cache
    def read() -> list[Array]:
        parts = [seeds.read() for seeds in sets]
        order = np.argsort(ids := np.concatenate(parts))
        ids = ids[order]
        for start, chunk in table.numbered():
            if start == 0:
                rows = np.empty((len(ids), *chunk.shape[1:]), chunk.dtype)
            inside = slice(*np.searchsorted(ids, [start, start + len(chunk)]))
            rows[order[inside]] = chunk[ids[inside] - start]
        if (count := start + len(chunk)) != num_nodes:
            raise DatasetError(f"{table}: has {count:,} rows, but there are {num_nodes:,} nodes")
        return np.split(rows, np.cumsum(list(map(len, parts[:-1])), dtype=int))

    def of_set(number: int) -> Table:
        return Computed(lambda: [read()[number]], sets[number], table)

    return list(map(of_set, range(len(sets))))


def rows_between(table: Table, first: int, stop: int) -> Table:
    return table.map(lambda start, chunk: chunk[max(first - start, 0) : max(stop - start, 0)])


def class_ids(labels: Table) -> Table:
    """Labels as int64, whatever they were stored as. A single column is flattened."""

    def convert(start: int, chunk: Array) -> Array:
        labels.require(chunk == np.floor(chunk), start, chunk, "its label, {}, is not a class")
        return (chunk[:, 0] if chunk.shape[1:] == (1,) else chunk).astype(np.int64)

    return labels.map(convert)
