"""Turns edge lists of any length into CSC, and finds the reverses and loops that they lack."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np

from featstore.datasets.array_files import ArrayFile, NpyWriter, save_npy
from featstore.datasets.lazy_array import Array, LazyArray, ahead, chunk_ranges, node_ids, progress
from featstore.datasets.memory_limit import MemoryLimit
from featstore.datasets.sort import sort_records
from featstore.datasets.spec import DatasetSpec, TypeName, end_types, file_stem
from featstore.ids import index_dtype
from featstore_kernels.compiling import kernel
from featstore_kernels.random import random_bits

Reverses = Literal["none", "missing", "all"]
"""Which edges get a reverse added."""
_PAIRING_SEED = -1
"""No split has this seed. If one did, its training edges would crowd into a few sort keys."""


def reverses_for(spec: DatasetSpec, edge_type: TypeName, undirected: bool | None) -> Reverses:
    if undirected is False or len(set(end_types(edge_type))) == 2:
        return "none"
    if spec.stores_one_direction:
        return "all"
    return "missing" if undirected else "none"


def with_reverse_relations(spec: DatasetSpec) -> DatasetSpec:
    """Gives each relation between two node types a reverse, unless one is named as such."""
    edges, features = dict(spec.edges), list(spec.features)
    for edge_type, table in spec.edges.items():
        source, destination = end_types(edge_type)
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
                for feature in spec.features
                if (feature.domain, feature.type) == ("edge", edge_type)
            ]
    return replace(spec, edges=edges, features=features)


def csc_recipe(
    spec: DatasetSpec,
    edge_type: TypeName,
    undirected: bool | None,
    keep_ids: bool,
    limit: MemoryLimit,
) -> tuple[str, tuple[Path, ...], Callable[[Path, Path], None]]:
    """Returns the arguments of `DerivedCache.get` for the CSC of one edge type.

    An added reverse has the id of its edge, and so shares its features.
    """
    given, shape = checked_edges(spec, edge_type), spec.end_counts(edge_type)
    reverses = reverses_for(spec, edge_type, undirected)
    keep_ids = keep_ids or spec.has_edge_features(edge_type)

    def build(folder: Path, scratch: Path) -> None:
        edges, saved, bits = given, None, None
        if keep_ids or reverses != "none":
            saved = save_npy(given, scratch / "edges.npy")
            bits = mark_unpaired_edges(saved, scratch, limit) if reverses == "missing" else None
            edges = _with_ids(saved) if keep_ids else saved
        added = () if reverses == "none" else map(reverse, marked_rows(edges, bits))
        chunks = progress(chain(edges.chunks(), added), "sorting edges")
        written = write_csc(folder, chunks, shape, scratch, limit)
        counts = {"source_edges": saved.count_rows() if saved else written}
        (folder / "counts.json").write_text(json.dumps(counts))

    what = file_stem("csc", edge_type, *shape, f"{reverses}_reversed", "ids" if keep_ids else None)
    return what, given.files, build


def checked_edges(spec: DatasetSpec, edge_type: TypeName) -> LazyArray:
    return node_ids(spec.edges[edge_type], *spec.end_counts(edge_type))


def map_csc(entry: Path) -> tuple[list[Array], int]:
    """Maps a cache entry's indptr, indices and any edge_ids, and counts the source's edges."""
    count = json.loads((entry / "counts.json").read_text())["source_edges"]
    files = [entry / "indptr.npy", entry / "indices.npy", *entry.glob("edge_ids.npy")]
    # `ArrayFile` names a damaged file in its error, which NumPy does not.
    return [np.load(ArrayFile(file).path, mmap_mode="r") for file in files], int(count)


def write_csc(
    folder: Path, edges: Iterable[Array], shape: tuple[int, int], scratch: Path, limit: MemoryLimit
) -> int:
    """Writes the CSC of rows of (source, destination[, edge id]), and returns their number."""
    blocks = ahead(sort_records(map(reverse, edges), range(shape[1]), scratch, limit))
    with ExitStack() as stack:
        indptr = stack.enter_context(NpyWriter(folder / "indptr.npy"))
        indices = stack.enter_context(NpyWriter(folder / "indices.npy"))
        edge_ids = None
        indptr.append(np.zeros(1, np.int64))
        for offsets, records in progress(blocks, "writing the graph", rows=lambda b: len(b[1])):
            indptr.append(indices.rows + offsets[1:])
            indices.append(records[:, 1].astype(index_dtype(shape[0])))
            if records.shape[1] == 3:
                edge_ids = edge_ids or stack.enter_context(NpyWriter(folder / "edge_ids.npy"))
                edge_ids.append(records[:, 2])
    return indices.rows


def reverse(edges: Array) -> Array:
    records = edges.copy()
    _swap_ends(records)
    return records


@kernel
def _swap_ends(edges: Array) -> None:
    for i in range(len(edges)):
        edges[i, 0], edges[i, 1] = edges[i, 1], edges[i, 0]


def _with_ids(edges: ArrayFile) -> LazyArray:
    """Adds each edge's row number as a third column."""
    dtype = index_dtype(edges.shape[0])
    return edges.map(
        lambda at, rows: np.column_stack([rows, np.arange(at, at + len(rows), dtype=dtype)])
    )


def mark_unpaired_edges(edges: ArrayFile, scratch: Path, limit: MemoryLimit) -> Array:
    """Returns a bit for each edge, set if it has no reverse. Repeats pair off in order."""
    count = edges.shape[0]
    limit.reserve(count // 8, f"{edges}: pairing {count:,} edges")
    bits = np.zeros(count // 8 + 1, np.uint8)
    # An edge and its reverse get the same key, which few others share.
    num_keys = count // 2 + 1
    keyed = (_keyed_by_pair(chunk, num_keys) for chunk in _with_ids(edges).chunks())
    shown = progress(keyed, "pairing edges", count)
    for offsets, records in sort_records(shown, range(num_keys), scratch, limit):
        _mark_unpaired(offsets, records, bits)
    return bits


def marked_rows(table: LazyArray, bits: Array | None) -> Iterator[Array]:
    """Yields the rows whose bit is set, or all rows if `bits` is None."""
    for start, chunk in table.enumerate_chunks():
        if bits is not None:
            packed = bits[start // 8 : (start + len(chunk)) // 8 + 1]
            mask = np.unpackbits(packed, bitorder="little")
            chunk = chunk[mask[start % 8 :][: len(chunk)].view(bool)]
        yield chunk


def missing_loops(
    edges: LazyArray, num_nodes: int, limit: MemoryLimit, first: int = 0
) -> Iterator[Array]:
    """Yields an edge from each node from `first` on to itself, unless `edges` has one."""
    limit.check(num_nodes, f"finding the loops of {num_nodes:,} nodes")
    missing = np.ones(num_nodes, bool)
    missing[:first] = False
    for chunk in edges.chunks():
        missing[chunk[chunk[:, 0] == chunk[:, 1], 0]] = False
    for start, stop in chunk_ranges(num_nodes, 16):
        nodes = (start + np.flatnonzero(missing[start:stop])).astype(chunk.dtype)
        yield np.stack([nodes, nodes], axis=1)


class LinkedNodes:
    """A bit for each node of some types, which is set once an edge has touched the node."""

    def __init__(self, num_nodes: dict[TypeName, int], limit: MemoryLimit) -> None:
        limit.check(sum(num_nodes.values()) // 8, "finding the nodes with no edge")
        self._counts = num_nodes
        self._bits = {name: np.zeros(count // 8 + 1, np.uint8) for name, count in num_nodes.items()}

    def add(self, edge_type: TypeName, edges: Array) -> Array:
        """Notes the ends of edges whose ids have been checked, and returns the edges."""
        for side, node_type in enumerate(end_types(edge_type)):
            if node_type in self._bits:
                _set_bits(np.ascontiguousarray(edges), side, self._bits[node_type])
        return edges

    def mask(self, node_type: TypeName) -> Array:
        count = self._counts[node_type]
        return np.unpackbits(self._bits[node_type], count=count, bitorder="little").view(bool)

    def count_isolated(self, node_type: TypeName) -> int:
        bits = self._bits[node_type]
        parts = (bits[start:stop] for start, stop in chunk_ranges(len(bits), 8))
        linked = sum(np.count_nonzero(np.unpackbits(part)) for part in parts)
        return self._counts[node_type] - int(linked)


@kernel
def _set_bits(edges: Array, side: int, bits: Array) -> None:
    for i in range(len(edges)):
        bits[edges[i, side] >> 3] |= 1 << (edges[i, side] & 7)


def random_per_pair(edges: Array, seed: int) -> Array:
    """Returns a uniform number for each edge. Its repeats and its reverse get the same one."""
    draws = np.empty(len(edges), np.float64)
    _draw_for_pairs(edges, seed, draws)
    return draws


@kernel
def _draw_for_pairs(edges: Array, seed: int, draws: Array) -> None:
    for i in range(len(edges)):
        first, second = edges[i, 0], edges[i, 1]
        if first > second:
            first, second = second, first
        draws[i] = (random_bits(random_bits(seed, first), second) >> np.uint64(11)) * 2.0**-53


def _keyed_by_pair(edges: Array, num_keys: int) -> Array:
    keys = random_per_pair(edges, _PAIRING_SEED) * num_keys
    return np.column_stack([keys.astype(edges.dtype), edges])


@kernel
def _mark_unpaired(offsets: Array, records: Array, bits: Array) -> None:
    """Takes sorted rows of (key, source, destination, edge id), and sets a visited key to -1."""
    for key in range(len(offsets) - 1):
        stop = offsets[key + 1]
        for i in range(offsets[key], stop):
            source, destination = records[i, 1], records[i, 2]
            if records[i, 0] < 0 or source == destination:
                continue
            surplus = 0
            for j in range(i, stop):
                surplus += _direction(records, j, source, destination)
            # The last edges of the commoner direction are the ones left over.
            for j in range(stop - 1, i - 1, -1):
                direction = _direction(records, j, source, destination)
                if direction:
                    records[j, 0] = -1
                if direction * surplus > 0:
                    surplus -= direction
                    bits[records[j, 3] >> 3] |= 1 << (records[j, 3] & 7)


@kernel
def _direction(records: Array, i: int, source: int, destination: int) -> int:
    """Returns 1 if record `i` is this edge, -1 if it is the reverse, and 0 otherwise."""
    forward = records[i, 1] == source and records[i, 2] == destination
    backward = records[i, 1] == destination and records[i, 2] == source
    return int(forward) - int(backward)
