"""The edges of one relation as compressed columns, in memory or in mapped files.

They are checked once, and kernels trust them from then on. So they are copied, or else their file
is watched: one that was edited or cut short could crash the process.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from featstore.aggregation import check_indptr
from featstore.dtypes import Ids
from featstore.ids import MOST_ROWS, as_integers, first_outside, index_dtype
from featstore.runtime.pages import is_cut_short, memmap_of
from featstore.sampling.sorting import copied, merged_columns, sort_by_column, taken
from featstore_kernels.intrinsics import Integers

_ARRAYS = "indptr", "indices", "edge_ids"
_MAP_NORESERVE = 0x4000  # Python names it only from 3.13.


@dataclass(frozen=True, eq=False)
class Adjacency:
    """The edges into node `v` come from `indices[indptr[v] : indptr[v + 1]]`."""

    indptr: Integers
    indices: Integers
    edge_ids: Integers | None
    """Each edge's id, or None if the ids are the positions in `indices`."""
    files: dict[str, MappedFile] = field(init=False, default_factory=dict)
    """The files of the arrays that stay on disk, by the array's name."""

    def __post_init__(self) -> None:
        for name in _ARRAYS:
            if memmap_of(array := getattr(self, name)) is not None:
                self.files[name] = MappedFile(array)

    @classmethod
    def from_csc(
        cls, indptr: Any, indices: Any, edge_ids: Any, num_sources: int, num_targets: int
    ) -> Adjacency:
        _check_counts(num_sources, num_targets)
        indptr, indices = vector(indptr, "indptr"), vector(indices, "indices")
        check_indptr(np.asarray(indptr), len(indices), num_targets)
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

    def extended(self, added: Adjacency, num_sources: int) -> Adjacency:
        """These edges and then `added`, which may have more columns. Their ids follow ours."""
        assert added.edge_ids is not None
        ids = np.arange(len(self.indices)) if self.edge_ids is None else self.edge_ids
        first_id = int(ids.max(initial=-1)) + 1
        indptr, positions = merged_columns(self.indptr, added.indptr)

        def merged(old: Integers, new: Integers, largest: int) -> Integers:
            dtype = np.promote_types(old.dtype, index_dtype(largest))
            return _keep(np.insert(old.astype(dtype, copy=False), positions, new), largest)

        new_ids = added.edge_ids.astype(np.int64) + first_id
        return Adjacency(
            _keep(indptr, int(indptr[-1])),
            merged(self.indices, added.indices, num_sources),
            merged(ids, new_ids, max(first_id + len(new_ids), -int(ids.min(initial=0)))),
        )

    def degrees(self, nodes: Ids) -> Ids:
        return (self.indptr[nodes + 1] - self.indptr[nodes]).astype(np.int64)

    def positions_into(self, nodes: Ids, starts: Integers | None = None) -> Ids:
        """Where the edges into `nodes` are, or would be if their columns began at `starts`."""
        starts, degrees = self.indptr[nodes] if starts is None else starts, self.degrees(nodes)
        shifts = starts.astype(np.int64) + degrees - degrees.cumsum()
        positions: Ids = np.repeat(shifts, degrees) + np.arange(degrees.sum())
        return positions

    def ids_at(self, positions: Integers) -> Integers:
        return positions if self.edge_ids is None else taken(self.edge_ids, positions)

    def only(self, positions: Integers) -> Adjacency:
        """The edges at these ascending positions, under the ids that they have here."""
        ids = self.ids_at(positions)
        arrays = np.searchsorted(positions, self.indptr), self.indices[positions], ids
        indptr, indices, ids = (_keep(array, int(array.max(initial=0))) for array in arrays)
        return Adjacency(indptr, indices, ids)

    @property
    def arrays(self) -> list[Integers]:
        return [self.indptr, self.indices, *([] if self.edge_ids is None else [self.edge_ids])]

    def __reduce__(self) -> tuple[Any, ...]:
        return Adjacency, tuple(self.files.get(name, getattr(self, name)) for name in _ARRAYS)


class MappedFile:
    """Watches the file behind an array. Unlinking it, or renaming another over it, is no change."""

    def __init__(self, array: Integers) -> None:
        self._array, self._path = array, os.fspath(memmap_of(array).filename)
        self._fd = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._fd).atexit = False
        # A write through a mapping moves the file's time only if the page was already saved.
        with contextlib.suppress(OSError):
            os.fdatasync(self._fd)
        self._stamp = _stamp(self._fd)

    def check(self) -> None:
        if _stamp(self._fd) != self._stamp:
            raise _changed(self._path)

    def copy_on_write(self) -> Integers:
        """A copy of the array that takes memory only for the pages that are written."""
        pages = mmap.mmap(self._fd, 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        return np.frombuffer(pages, self._array.dtype, len(self._array), self._offset)

    @property
    def _offset(self) -> int:
        whole = memmap_of(self._array)
        return int(whole.offset + self._array.ctypes.data - whole.ctypes.data)

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickles as the array: mapped again, or with its values if the file has moved."""
        self.check()
        array = self._array
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(self._path), os.fstat(self._fd)):
                place = array.dtype, "r", self._offset, array.shape
                return _map_again, (self._stamp, self._path, *place)
        return np.asarray, (array,)


def vector(values: Any, name: str) -> Integers:
    """`values` as integers of one dimension. A mapped array stays mapped."""
    array = as_integers(values, name)
    if isinstance(values, np.memmap) and array.size:
        array = values
    if (whole := memmap_of(array)) is not None and is_cut_short(whole):
        raise _changed(whole.filename or "a file")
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
    if min(counts) < 0:  # The range check is unsigned, so it would then accept every id.
        raise ValueError(f"the number of nodes must not be negative, but is {min(counts)}")
    if max(counts) > MOST_ROWS:
        raise ValueError(f"a graph has at most {MOST_ROWS:,} nodes of a type, not {max(counts):,}")


def _keep(array: Integers, largest: int) -> Integers:
    """The array itself if its file can be watched, and otherwise a copy in the narrowest dtype."""
    whole = memmap_of(array) if isinstance(array, np.memmap) and array.flags.c_contiguous else None
    # A copy-on-write mapping can change without its file.
    path = whole is not None and whole.mode != "c" and whole.filename
    if path and os.path.isfile(path) and os.path.getsize(path) == memmap_of(array).base.size():
        return for_random_reads(array)
    return copied(array, index_dtype(largest))


def for_random_reads(array: Integers) -> Integers:
    memmap_of(array).base.madvise(mmap.MADV_RANDOM)  # Readahead would evict more than it saves.
    return np.asarray(array)


def _map_again(stamp: tuple[int, int], path: str, *place: Any) -> Integers:
    """Pickled graphs call this by name, so it must keep its name and its module."""
    if _stamp(path) != stamp:  # Its edges are not checked again.
        raise _changed(path)
    return for_random_reads(np.memmap(path, *place))


def _stamp(file: int | str) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


def _changed(path: str) -> ValueError:
    return ValueError(
        f"{path} has changed since it was mapped; load it again and build a new graph, or open "
        "the dataset again"
    )


def _bad_edge(edge: int, source: Any, target: Any, node: Any, count: int) -> ValueError:
    return ValueError(
        f"edge {edge} ({source} -> {target}) names node {node}, but there are {count} nodes"
    )
