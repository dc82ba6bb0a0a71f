"""Lets the edges of an append take the place of the reverses and loops that were added before.

A whole conversion adds no reverse or loop that any day lists. So a dataset records which of its
edges are only implied, and a new edge that equals one of those is not stored a second time.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pyarrow as pa

from featstore.datasets import graphs
from featstore.datasets.lazy_array import Array, LazyArray, MemoryArray
from featstore.datasets.memory_limit import MemoryLimit
from featstore.datasets.spec import DatasetSpec, FeatureSpec, TypeName
from featstore.datasets.tabular.id_map import IdMap


def without_implied(added: DatasetSpec, old: DatasetSpec, limit: MemoryLimit) -> DatasetSpec:
    """Leaves out the new edges that `old` holds as implied ones, and marks those as listed."""
    for edge_type in added.edges.keys() & old.implied.keys():
        added = _without_implied(added, old, edge_type, limit)
    return added


def _without_implied(
    added: DatasetSpec, old: DatasetSpec, edge_type: TypeName, limit: MemoryLimit
) -> DatasetSpec:
    table = graphs.checked_edges(added, edge_type)
    edges, bounds = table.read(), np.sort(old.implied[edge_type].read())
    limit.check(64 * len(edges), "merging the new edges")
    old_rows, new_rows = _matches(old.edges[edge_type], bounds, edges, limit)
    is_kept = np.ones(len(edges), bool)
    is_kept[new_rows] = False

    def kept(rows: LazyArray) -> LazyArray:
        return rows.map(lambda start, chunk: chunk[is_kept[start : start + len(chunk)]])

    def kept_feature(feature: FeatureSpec) -> FeatureSpec:
        if feature.key[:2] != ("edge", edge_type) or not len(new_rows):
            return feature
        added.check_rows(feature, feature.table.count_rows(), {edge_type: len(edges)})
        before = next(own for own in old.features if own.key == feature.key)
        stored, given = _bytes_at(before.table, old_rows), _bytes_at(feature.table, new_rows)
        for row, ours, theirs in zip(new_rows.tolist(), stored, given, strict=True):
            if ours != theirs:
                raise table.error(
                    row,
                    f"--undirected added this edge before, with another {feature.name!r}, and an "
                    "append changes no old row; convert all the files together instead",
                )
        return replace(feature, table=kept(feature.table))

    now_listed = MemoryArray(np.concatenate([old_rows, old_rows + 1]), table.path)
    return replace(
        added,
        edges=added.edges | {edge_type: kept(MemoryArray(edges, table.path))},
        features=[*map(kept_feature, added.features)],
        implied=added.implied | {edge_type: now_listed},
    )


def _matches(old: LazyArray, bounds: Array, new: Array, limit: MemoryLimit) -> tuple[Array, Array]:
    """Returns the rows of equal edges, among the implied and the new. Repeats pair off in order."""
    index = IdMap(pa.int64(), limit)
    new_keys = index.rows(_pair_keys(new), add=True)
    rows, edges, keys = [np.empty(0, np.int64)], [new[:0]], [new_keys[:0]]
    for start, chunk in old.enumerate_chunks():
        first, last = bounds.searchsorted([start, start + len(chunk)], "right")
        if first % 2 or first < last:  # Otherwise all of these edges were listed.
            found = index.rows(_pair_keys(chunk))
            hits = np.flatnonzero(found >= 0)
            hits = hits[bounds.searchsorted(start + hits, "right") % 2 == 1]
            rows.append(start + hits)
            edges.append(chunk[hits])
            keys.append(found[hits])
    alike = np.flatnonzero(np.isin(new_keys, np.concatenate(keys)))
    _, ours, theirs = np.intersect1d(
        _numbered(np.concatenate(edges)), _numbered(new[alike]), True, return_indices=True
    )
    return np.concatenate(rows)[ours], alike[theirs]


def _pair_keys(edges: Array) -> pa.Array:
    """Returns a number for each edge, which its repeats and its reverse share, and few others."""
    return pa.array(graphs.random_per_pair(edges, 0).view(np.int64))


def _numbered(edges: Array) -> Array:
    """Returns one value for each edge, made of its ends and the number of its earlier repeats."""
    order = np.lexsort(edges.T)
    is_first = np.diff(edges[order], axis=0, prepend=-1).any(axis=1)
    places, repeats = np.arange(len(edges)), np.empty(len(edges), np.int64)
    repeats[order] = places - np.maximum.accumulate(places * is_first)
    return np.column_stack([edges, repeats]).ravel().view("V24")


def _bytes_at(table: LazyArray, rows: Array) -> list[bytes]:
    order = rows.argsort()
    ascending, found = rows[order], []
    for start, chunk in table.enumerate_chunks():
        first, last = ascending.searchsorted([start, start + len(chunk)])
        found += [row.tobytes() for row in chunk[ascending[first:last] - start]]
    return [found[place] for place in order.argsort()]
