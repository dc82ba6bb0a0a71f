"""Edge lists of any length: finding the reverses and loops they lack, and building their CSC."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from featstore.datasets.arrays import ArrayFile, NpyWriter
from featstore.datasets.limit import MemoryLimit
from featstore.datasets.sort import sort_records
from featstore.datasets.tables import Array, Table, ahead, progress, spans
from featstore.ids import index_dtype
from featstore_kernels.intrinsics import kernel
from featstore_kernels.random import random_bits

_PAIRING_SEED = -1
"""Not a seed of a split, whose training edges would then crowd into a few keys."""


def write_csc(
    folder: Path, edges: Iterable[Array], shape: tuple[int, int], scratch: Path, limit: MemoryLimit
) -> None:
    """Takes rows of (source, destination), or (source, destination, edge id)."""
    blocks = sort_records(map(reverse, edges), range(shape[1]), scratch, limit)
    with ExitStack() as stack:
        indptr = stack.enter_context(NpyWriter(folder / "indptr.npy"))
        indices = stack.enter_context(NpyWriter(folder / "indices.npy"))
        edge_ids = None
        indptr.append(np.zeros(1, np.int64))
        for offsets, records in progress(
            ahead(blocks), "writing the graph", rows=lambda b: len(b[1])
        ):
            indptr.append(indices.rows + offsets[1:])
            indices.append(records[:, 1].astype(index_dtype(shape[0])))
            if records.shape[1] == 3:
                edge_ids = edge_ids or stack.enter_context(NpyWriter(folder / "edge_ids.npy"))
                edge_ids.append(records[:, 2])


def reverse(edges: Array) -> Array:
    records = edges.copy()
    _swap_ends(records)
    return records


@kernel
def _swap_ends(edges: Array) -> None:
    for i in range(len(edges)):
        edges[i, 0], edges[i, 1] = edges[i, 1], edges[i, 0]


def with_ids(edges: ArrayFile) -> Table:
    """Adds each edge's row number as a third column."""
    dtype = index_dtype(edges.shape[0])
    return edges.map(
        lambda start, rows: np.column_stack(
            [rows, np.arange(start, start + len(rows), dtype=dtype)]
        )
    )


def unpaired(edges: ArrayFile, scratch: Path, limit: MemoryLimit) -> Array:
    """A bit for each edge, set if it has no reverse. Repeats pair off one to one, in order."""
    count = edges.shape[0]
    limit.reserve(count // 8, f"{edges}: pairing {count:,} edges")
    bits = np.zeros(count // 8 + 1, np.uint8)
    # An edge and its reverse get the same key, which few others share.
    num_keys = count // 2 + 1
    keyed = (_keyed_by_pair(chunk, num_keys) for chunk in with_ids(edges).chunks())
    shown = progress(keyed, "pairing edges", count)
    for offsets, records in sort_records(shown, range(num_keys), scratch, limit):
        _mark_unpaired(offsets, records, bits)
    return bits


def marked(table: Table, bits: Array | None) -> Iterator[Array]:
    """The rows whose bit is set, or all of them."""
    for start, chunk in table.numbered():
        if bits is not None:
            mask = np.unpackbits(
                bits[start // 8 : (start + len(chunk)) // 8 + 1], bitorder="little"
            )
            chunk = chunk[mask[start % 8 :][: len(chunk)].view(bool)]
        yield chunk


def missing_loops(edges: Table, num_nodes: int, limit: MemoryLimit) -> Iterator[Array]:
    limit.check(num_nodes, f"finding the loops of {num_nodes:,} nodes")
    missing = np.ones(num_nodes, bool)
    for chunk in edges.chunks():
        missing[chunk[chunk[:, 0] == chunk[:, 1], 0]] = False
    for start, stop in spans(num_nodes, 16):
        nodes = (start + np.flatnonzero(missing[start:stop])).astype(chunk.dtype)
        yield np.stack([nodes, nodes], axis=1)


def pair_draws(edges: Array, seed: int, ordered: bool) -> Array:
    """A uniform number for each edge, shared by its repeats and, unless `ordered`, its reverse."""
    draws = np.empty(len(edges), np.float64)
    _draw_for_pairs(edges, seed, ordered, draws)
    return draws


@kernel
def _draw_for_pairs(edges: Array, seed: int, ordered: bool, draws: Array) -> None:
    for i in range(len(edges)):
        first, second = edges[i, 0], edges[i, 1]
        if first > second and not ordered:
            first, second = second, first
        draws[i] = (random_bits(random_bits(seed, first), second) >> np.uint64(11)) * 2.0**-53


def _keyed_by_pair(edges: Array, num_keys: int) -> Array:
    keys = pair_draws(edges, _PAIRING_SEED, ordered=False) * num_keys
    return np.column_stack([keys.astype(edges.dtype), edges])


@kernel
def _mark_unpaired(offsets: Array, records: Array, bits: Array) -> None:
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
    forward = records[i, 1] == source and records[i, 2] == destination
    backward = records[i, 1] == destination and records[i, 2] == source
    return int(forward) - int(backward)
