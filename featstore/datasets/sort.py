"""A stable external sort of integer records by their first column, in linear time.

Each run of records is grouped into bins of neighbouring keys and spilled. Then a few bins at a
time are collected from all the runs, and counted into place. Both steps stay in the CPU's cache.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from featstore.datasets.lazy_array import Array, ahead
from featstore.datasets.memory_limit import MemoryLimit
from featstore_kernels.csc import count_keys, fill_buckets, start_buckets

_BIN_BITS = 9


def sort_records(
    chunks: Iterable[Array], keys: range, scratch: Path, limit: MemoryLimit
) -> Iterator[tuple[Array, Array]]:
    """Yields (offsets, records) for consecutive ranges that cover `keys`.

    The records of a range's key number i are `records[offsets[i] : offsets[i + 1]]`.
    """
    shift = max((len(keys) - 1).bit_length() - _BIN_BITS, 0)
    num_bins = -(-len(keys) >> shift)
    with tempfile.TemporaryFile(dir=scratch) as spill:
        starts, written = [], 0
        for run in ahead(_runs(chunks, limit.run_bytes)):
            offsets, grouped = _group(run, keys.start, shift, num_bins)
            spill.write(grouped.reshape(-1).data)
            starts.append(written + offsets)
            written += len(run)
        spill.flush()
        bounds = np.array(starts)
        record_bytes = run.shape[1] * run.itemsize
        dtype, width = run.dtype, run.shape[1]
        del run, grouped

        def read(places: Array) -> Array:
            records = np.empty((np.diff(places).sum(), width), dtype)
            rest = records.reshape(-1).view(np.uint8).data
            for start, stop in places.tolist():
                while start < stop:
                    size = min((stop - start) * record_bytes, record_bytes << 20)
                    if os.preadv(spill.fileno(), [rest[:size]], start * record_bytes) != size:
                        raise OSError(f"a scratch file in {scratch} was cut short")
                    rest, start = rest[size:], start + size // record_bytes
            return records

        # Offsets take room too, which matters where most keys have no records.
        sizes = np.diff(bounds).sum(axis=0) * record_bytes + (8 << shift)
        for first, last in pairwise(_cuts(sizes, limit.run_bytes // 8)):
            some = keys[first << shift : last << shift]
            places = bounds[:, [first, last]]
            size = int(sizes[first:last].sum())
            if size > 2 * limit.run_bytes and len(some) > 1:
                pieces = (read(place[None]) for place in places)
                yield from sort_records(pieces, some, scratch, limit)
            else:
                limit.check(3 * (size - 2 * limit.run_bytes), "a node with so many edges")
                yield _group(read(places), some.start, 0, len(some))


def _runs(chunks: Iterable[Array], run_bytes: int) -> Iterator[Array]:
    held: list[Array] = []
    for chunk in chunks:
        if sum(part.nbytes for part in held) >= run_bytes:
            yield np.concatenate(held)
            held = []
        held.append(chunk)
    yield np.concatenate(held)


def _cuts(sizes: Array, target: int) -> list[int]:
    """Where to cut a list so that each part totals at most `target`, or is a single item."""
    cuts, total = [0], 0
    for i, size in enumerate(sizes.tolist()):
        if total and total + size > target:
            cuts.append(i)
            total = 0
        total += size
    return [*cuts, len(sizes)]


def _group(records: Array, first_key: int, shift: int, groups: int) -> tuple[Array, Array]:
    """Sorts the records into `groups` bins. Returns the bins' offsets, and the sorted records."""
    records = np.ascontiguousarray(records)
    offsets, grouped, keys = np.zeros(groups + 1, np.int64), np.empty_like(records), records[:, 0]
    cursors = offsets[1:]  # Each cursor ends where the next bin starts.
    count_keys(keys, first_key, shift, cursors)
    start_buckets(cursors[None], 0)
    whole = np.dtype([("", records.dtype)] * records.shape[1])  # A record moves as one item.
    field = records.view(whole).reshape(-1), grouped.view(whole).reshape(-1)
    fill_buckets(keys, first_key, shift, cursors, (field,))
    return offsets, grouped
