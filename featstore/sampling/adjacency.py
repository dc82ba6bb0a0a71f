"""The edges of one relation, as compressed columns that have been checked once for all."""

from __future__ import annotations

import mmap
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from featstore.ids import MOST_ROWS, as_integers, index_dtype
from featstore.runtime import pages
from featstore.sampling import mapped
from featstore.sampling.sorting import copied, sort_by_column
from featstore_kernels.bounds import first_outside
from featstore_kernels.csc import Integers, first_fall

_ARRAYS = "indptr", "indices", "edge_ids"
_map_again = mapped.map_again  # Graphs that were pickled by 0.2.0 ask for it under this name.


@dataclass(frozen=True, eq=False)
class Adjacency:
    """The edges into node `v` come from `indices[indptr[v] : indptr[v + 1]]`."""

    indptr: Integers
    indices: Integers
    edge_ids: Integers | None
    """Each edge's id, where that is not its position."""
    files: dict[str, mapped.MappedFile] = field(init=False, default_factory=dict)
    """By the name of the array, for those that stay on disk."""

    def __post_init__(self) -> None:
        for name in _ARRAYS:
            if pages.memmap_of(array := getattr(self, name)) is not None:
                self.files[name] = mapped.MappedFile(array)

    @classmethod
    def from_csc(
        cls, indptr: Any, indices: Any, edge_ids: Any, num_sources: int, num_targets: int
    ) -> Adjacency:
        _check_counts(num_sources, num_targets)
        indptr, indices = vector(indptr, "indptr"), vector(indices, "indices")
        if len(indptr) != num_targets + 1:
            raise ValueError(f"indptr needs {num_targets} + 1 entries, but has {len(indptr)}")
        if indptr[0] != 0 or indptr[-1] != len(indices):
            raise ValueError(
                f"indptr must run from 0 to the number of edges, {len(indices)}, "
                f"but runs from {indptr[0]} to {indptr[-1]}"
            )
        if (node := first_fall(np.asarray(indptr))) >= 0:
            raise ValueError(f"indptr must not decrease, but does after node {node}")
        if (edge := first_outside(np.asarray(indices), num_sources)) >= 0:
            target = np.searchsorted(indptr, edge, side="right") - 1
            raise _bad_edge(edge, indices[edge], target, indices[edge], num_sources)
        if edge_ids is not None:
            edge_ids = vector(edge_ids, "edge_ids")
            if len(edge_ids) != len(indices):
                raise ValueError(f"there are {len(indices)} edges, but {len(edge_ids)} edge_ids")
            largest = max(int(edge_ids.max(initial=0)), -int(edge_ids.min(initial=0)))
            edge_ids = _keep(edge_ids, largest)
        return cls(_keep(indptr, len(indices)), _keep(indices, num_sources), edge_ids)

    @classmethod
    def from_edges(
        cls, src: Any, dst: Any, num_sources: int, num_targets: int, undirected: bool
    ) -> Adjacency:
        _check_counts(num_sources, num_targets)
        src, dst = np.asarray(vector(src, "src")), np.asarray(vector(dst, "dst"))
        if len(src) != len(dst):
            raise ValueError(f"src has {len(src)} entries, but dst has {len(dst)}")
        for ends, count in ((src, num_sources), (dst, num_targets)):
            if (edge := first_outside(ends, count)) >= 0:
                raise _bad_edge(edge, src[edge], dst[edge], ends[edge], count)
        return cls(*sort_by_column(src, dst, num_sources, num_targets, undirected))

    def only(self, positions: Integers) -> Adjacency:
        """The edges at these ascending positions, under the ids that they have here."""
        ids = positions if self.edge_ids is None else self.edge_ids[positions]
        arrays = np.searchsorted(positions, self.indptr), self.indices[positions], ids
        indptr, indices, ids = (_keep(array, int(array.max(initial=0))) for array in arrays)
        return Adjacency(indptr, indices, ids)

    @property
    def arrays(self) -> list[Integers]:
        return [self.indptr, self.indices, *([] if self.edge_ids is None else [self.edge_ids])]

    @property
    def is_mapped(self) -> bool:
        return bool(self.files)

    def __reduce__(self) -> tuple[Any, ...]:
        in_files = {name: file.portable() for name, file in self.files.items()}
        return Adjacency, tuple(in_files.get(name, getattr(self, name)) for name in _ARRAYS)


def lockable(array: Integers) -> Integers:
    """One of an `Adjacency`'s arrays, or a copy of it if it is a file's or may share its pages."""
    whole = pages.memmap_of(array)
    if whole is None and array.nbytes >= pages.HUGE_PAGE:
        return array
    copy = pages.zeros(len(array), np.int32 if np.can_cast(array.dtype, np.int32) else np.int64)
    if whole is not None:
        whole.base.madvise(mmap.MADV_SEQUENTIAL)
    copy[:] = array
    if whole is not None:
        mapped.for_random_reads(array)
    return copy


def vector(values: Any, name: str) -> Integers:
    array = as_integers(values, name)
    if isinstance(values, np.memmap) and array.size:
        array = values
    mapped.refuse_cut_short(array)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one dimension, but has shape {array.shape}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def two_rows(edges: Any, name: str) -> tuple[Any, Any]:
    """The sources and the destinations of an `edge_index`, or of a pair of arrays."""
    if len(edges) != 2:
        shape = tuple(getattr(edges, "shape", (len(edges),)))
        raise ValueError(
            f"{name} must have two rows, the sources and the destinations, but has shape {shape}; "
            "transpose edges of shape (n, 2)"
        )
    sources, targets = edges
    return sources, targets


def _check_counts(*counts: int) -> None:
    """The range check is unsigned, so every id would pass for a negative count."""
    if min(counts) < 0:
        raise ValueError(f"the number of nodes must not be negative, but is {min(counts)}")
    if max(counts) > MOST_ROWS:
        raise ValueError(f"a graph has at most {MOST_ROWS:,} nodes of a type, not {max(counts):,}")


def _keep(array: Integers, largest: int) -> Integers:
    """A mapped file as it is. Otherwise a narrow copy, safe from later edits."""
    if mapped.can_stay_mapped(array):
        return mapped.for_random_reads(array)
    return copied(array, index_dtype(largest))


def _bad_edge(edge: int, source: Any, target: Any, node: Any, count: int) -> ValueError:
    return ValueError(
        f"edge {edge} ({source} -> {target}) names node {node}, but there are {count} nodes"
    )
