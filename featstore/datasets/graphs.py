"""From a layout's edges to the graph that is sampled."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np

from featstore.datasets.arrays import ArrayFile, write_npy
from featstore.datasets.layout import Layout, TypeName, ends, label
from featstore.datasets.limit import MemoryLimit
from featstore.datasets.tables import Array, Table, node_ids, progress

Reverses = Literal["none", "missing", "all"]
"""Which edges are joined by their reverse."""


def reverses_for(layout: Layout, edge_type: TypeName, undirected: bool | None) -> Reverses:
    if undirected is False or len(set(ends(edge_type))) == 2:
        return "none"
    if layout.stores_one_direction:
        return "all"
    return "missing" if undirected else "none"


def with_reverse_relations(layout: Layout) -> Layout:
    """Gives each relation between two node types a reverse, unless one is named as such."""
    edges, features = dict(layout.edges), list(layout.features)
    for edge_type, table in layout.edges.items():
        source, destination = ends(edge_type)
        if edge_type is None or source == destination:
            continue
        relation = edge_type.split(":")[1]
        bare = relation.removeprefix("rev_").removesuffix("_rev")
        names = {bare, f"rev_{bare}", f"{bare}_rev"} - {relation}
        if not any(f"{destination}:{name}:{source}" in edges for name in names):
            reverse_type = f"{destination}:rev_{relation}:{source}"
            edges[reverse_type] = table.map(lambda _, rows: rows[:, ::-1].copy())
            features += [
                replace(feature, type=reverse_type)
                for feature in layout.features
                if (feature.domain, feature.type) == ("edge", edge_type)
            ]
    return replace(layout, edges=edges, features=features)


def csc_recipe(
    layout: Layout, edge_type: TypeName, undirected: bool | None, keep_ids: bool, limit: MemoryLimit
) -> tuple[str, tuple[Path, ...], Callable[[Path, Path], None]]:
    """The arguments of `DerivedCache.get` for one edge type's graph."""
    edges, shape = checked_edges(layout, edge_type), layout.end_counts(edge_type)
    reverses = reverses_for(layout, edge_type, undirected)
    keep_ids = keep_ids or layout.has_edge_features(edge_type)
    what = label("csc", edge_type, *shape, f"{reverses}_reversed", "ids" if keep_ids else None)
    return what, edges.files, partial(_build_csc, edges, shape, reverses, keep_ids, limit)


def checked_edges(layout: Layout, edge_type: TypeName) -> Table:
    return node_ids(layout.edges[edge_type], *layout.end_counts(edge_type))


def parsed_edges(edges: Table, path: Path) -> ArrayFile:
    """Saves edges that will be read more than once."""
    write_npy(path, progress(edges.chunks(), f"reading {edges.files[0].name}"))
    return ArrayFile(path)


def _build_csc(
    edges: Table,
    shape: tuple[int, int],
    reverses: Reverses,
    keep_ids: bool,
    limit: MemoryLimit,
    folder: Path,
    scratch: Path,
) -> None:
    """Fills a cache entry. An added reverse has the id of its edge, and so shares its features."""
    from featstore.datasets.edges import marked, reverse, unpaired, with_ids, write_csc

    given = 0

    def counted(start: int, chunk: Array) -> Array:
        nonlocal given
        given = start + len(chunk)
        return chunk

    edges = edges.map(counted)
    bits = None
    if keep_ids or reverses != "none":
        edges = parsed = parsed_edges(edges, scratch / "edges.npy")
        bits = unpaired(parsed, scratch, limit) if reverses == "missing" else None
        edges = with_ids(parsed) if keep_ids else parsed
    added = () if reverses == "none" else map(reverse, marked(edges, bits))
    write_csc(
        folder, progress(chain(edges.chunks(), added), "sorting edges"), shape, scratch, limit
    )
    (folder / "counts.json").write_text(json.dumps({"source_edges": given}))


def mapped_csc(entry: Path) -> list[Array]:
    """indptr, indices and, if they were kept, edge_ids."""
    files = [entry / "indptr.npy", entry / "indices.npy", *entry.glob("edge_ids.npy")]
    return [np.load(ArrayFile(file).path, mmap_mode="r") for file in files]


def source_edge_count(entry: Path) -> int:
    return int(json.loads((entry / "counts.json").read_text())["source_edges"])
