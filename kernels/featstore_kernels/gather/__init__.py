"""Moves rows between a batch and a table that is spread over any number of buffers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featstore_kernels.copying import LINE
from featstore_kernels.gather import numba_kernel
from featstore_kernels.intrinsics import address
from featstore_kernels.threads import program_limit, programs_for

Backend = Literal["numba", "triton"]
Ids = NDArray[np.int64]

# This is torch's grain size. A team waits for its last thread, which may not be running on a busy
# machine, so small batches are quicker on one thread.
_BYTES_PER_THREAD = 64 << 10

_WIDEST_ACCESS = 16
_WARPS = 4
_TILE_WORDS = 16 * 32 * _WARPS
_WIDEST_TILE = 512
_TALLEST_PICKED_TILE = 16  # Picking a tile's rows compares each of them with each scanned row.
_SCANNED_TILES = 8

# A GPU is slow to translate scattered host addresses, and sorted ones share their pages. As in
# WholeGraph, only narrow rows are sorted. The other two bounds spare small reads the launches.
_WIDEST_SORTED = 512
SMALLEST_SORTED_TABLE = 1 << 30
FEWEST_SORTED = 1 << 14
_BUCKET_BITS = 11  # The ends of so many buckets fit the processor's second cache.
_WORD_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class SegmentTable:
    """Buffers of rows, numbered consecutively as if they were one table.

    Args:
        segments: each a contiguous `[rows, ...]` tensor that `device` can address, or a number of
            absent rows, which kernels skip. Empty segments are allowed.
        device: where the kernels run. On a GPU, they go on the stream that is current now.
        backend: Triton on a GPU and Numba on the CPU, unless Triton's interpreter is wanted.
        address_of: where `device` finds a segment.
    """

    def __init__(
        self,
        segments: Sequence[Tensor | int],
        row_bytes: int,
        device: torch.device | str = "cpu",
        backend: Backend | None = None,
        address_of: Callable[[Tensor], int] = Tensor.data_ptr,
    ) -> None:
        counts = [len(part) if isinstance(part, Tensor) else part for part in segments]
        *starts, self.num_rows = itertools.accumulate(counts, initial=0)
        filled = [i for i, count in enumerate(counts) if count]
        addresses = [address_of(part) if isinstance(part, Tensor) else 0 for part in segments]

        self.segments = tuple(segments)  # An address alone keeps no buffer alive.
        self.row_bytes = row_bytes
        self.num_segments = len(filled)
        self.search_steps = (self.num_segments - 1).bit_length()
        self.alignment = math.gcd(_WIDEST_ACCESS, row_bytes, *(addresses[i] for i in filled))
        on_host = [isinstance(part, Tensor) and part.is_cpu for part in segments]
        self.host_rows = sum(itertools.compress(counts, on_host))
        self.has_gpu_rows = any(addresses[i] and not on_host[i] for i in filled)
        # Each segment's first row, its address or 0 if it is absent, and 1 if it is on the host.
        self.entries = torch.tensor(
            [[column[i] for i in filled] for column in (starts, addresses, on_host)],
            dtype=torch.int64,
            device="cpu",
        )
        if torch.device(device).type == "cuda":  # From pageable memory, the copy could block.
            self.entries = self.entries.pin_memory().to(device, non_blocking=True)
        self.layout = self.entries.data_ptr(), self.num_segments, row_bytes
        """The first three arguments of every CPU kernel that reads the table."""
        self.rows_per_thread = _BYTES_PER_THREAD / max(row_bytes, LINE)
        self.backend: Backend = backend or ("triton" if self.entries.is_cuda else "numba")

    def gains_from_order(self, count: int) -> bool:
        """Whether a GPU should move so many rows in the order of their addresses."""
        is_large = self.host_rows * self.row_bytes >= SMALLEST_SORTED_TABLE
        is_narrow = self.row_bytes <= _WIDEST_SORTED
        return self.backend == "triton" and is_large and is_narrow and count >= FEWEST_SORTED


def roughly_sorted(table: SegmentTable, rows: Ids) -> tuple[Ids, Ids]:
    """Returns `rows` with near ones together, and their positions, for `gather` on a GPU.

    For ids on the host, this one pass takes the place of a sort on the GPU and its launches.
    """
    ordered, positions = np.empty_like(rows), np.empty_like(rows)
    shift = max(table.num_rows.bit_length() - _BUCKET_BITS, 0)
    starts = np.zeros((table.num_rows >> shift) + 2, np.int64)
    numba_kernel.sort_into_buckets(rows, shift, starts, ordered, positions)
    return ordered, positions


def gather(table: SegmentTable, rows: Tensor, out: Tensor, positions: Tensor | None = None) -> None:
    """`out[positions[i]] = table[rows[i]]`, skipping rows of absent segments.

    Args:
        rows: int64 `[n]`, contiguous, each in `range(table.num_rows)`.
        out: contiguous `[m, ...]` with `table.row_bytes` bytes a row, of any dtype.
        positions: int64 `[n]`, contiguous and distinct, each in `range(m)`. By default `range(n)`,
            and a GPU then sorts the rows if it gains from that.
    """
    _move(table, rows, out, positions, False)


def scatter(
    table: SegmentTable, rows: Tensor, values: Tensor, positions: Tensor | None = None
) -> None:
    """`table[rows[i]] = values[positions[i]]`, skipping rows of absent segments.

    Args:
        rows: int64 `[n]`, contiguous and distinct, each in `range(table.num_rows)`.
        values: contiguous `[m, ...]` with `table.row_bytes` bytes a row, of any dtype.
        positions: int64 `[n]`, contiguous, each in `range(m)`. By default `range(n)`.
    """
    _move(table, rows, values, positions, True)


def assign(table: SegmentTable, rows: Ids, values: Tensor) -> None:
    """`table[rows[i]] = values[i]` on the CPU. If a row repeats, its last value wins.

    Args:
        rows: int64 `[n]`, contiguous, each in `range(table.num_rows)`.
        values: contiguous `[n, ...]` with `table.row_bytes` bytes a row. `can_assign` must hold.
    """
    if table.row_bytes:
        threads = int(len(rows) / table.rows_per_thread)
        numba_kernel.assign_rows(
            threads, *table.layout, address(rows), len(rows), values.data_ptr()
        )


def can_assign(table: SegmentTable, rows: Ids, values: Tensor) -> bool:
    """Whether `rows` and `values` have memory of their own, outside the table."""
    values_at = values.data_ptr()
    # Wrapper subclasses and autograd's lazy zeros have no memory, so they count from address 0.
    has_memory = values_at != values.storage_offset() * values.itemsize
    return has_memory and not numba_kernel.overlaps(*table.layout, table.num_rows, rows, values_at)


def _move(
    table: SegmentTable, rows: Tensor, batch: Tensor, positions: Tensor | None, into_table: bool
) -> None:
    count, (entries, num_segments, row_bytes) = rows.numel(), table.layout
    if not (count and row_bytes):
        return
    if table.backend == "triton":
        _move_on_gpu(table, rows, batch, positions, into_table)
        return
    numba_kernel.move_rows(
        int(count / table.rows_per_thread),
        entries,
        num_segments,
        row_bytes,
        rows.data_ptr(),
        count,
        batch.data_ptr(),
        0 if positions is None else positions.data_ptr(),
        into_table,
    )


def _move_on_gpu(
    table: SegmentTable, rows: Tensor, batch: Tensor, positions: Tensor | None, into_table: bool
) -> None:
    from featstore_kernels.gather.triton_kernel import move_rows  # Triton is optional.

    # A false alignment hint makes the GPU fault, so the hint comes from the real addresses.
    alignment = math.gcd(table.alignment, batch.data_ptr())
    word_bytes = min(alignment, 4)
    row_words = table.row_bytes // word_bytes
    tile_words = min(1 << (row_words - 1).bit_length(), _WIDEST_TILE)
    # Narrow accesses each need registers for an address, and a full tile of them spills.
    most_words = _TILE_WORDS if alignment == _WIDEST_ACCESS else _TILE_WORDS // 2
    tile_rows = min(most_words // tile_words, 32 * _WARPS * 2)
    # The cap on programs is for the bus. The GPU's own rows get programs of their own beside those.
    is_divided = table.host_rows and table.has_gpu_rows and batch.is_cuda and program_limit()
    tile_rows = min(tile_rows, _TALLEST_PICKED_TILE) if is_divided else tile_rows
    count, scanned_rows = rows.numel(), _SCANNED_TILES * tile_rows if is_divided else 0
    tiles = -(count // -(scanned_rows or tile_rows)) * -(row_words // -tile_words)
    programs = programs_for(tiles, table.host_rows > 0 or batch.is_cpu)
    if (into_table or positions is None) and table.gains_from_order(count):
        rows, order = rows.view(-1).sort()
        positions = order if positions is None else positions[order]
    move_rows[(programs + tiles if is_divided else programs,)](
        table.entries,
        table.num_segments,
        rows,
        rows if positions is None else positions,
        count,
        batch.view(-1).view(torch.uint8).view(_WORD_TYPES[word_bytes]),
        programs if is_divided else 0,
        WORD_BYTES=word_bytes,
        ALIGNMENT=alignment,
        ROW_WORDS=row_words,
        SEARCH_STEPS=table.search_steps,
        HAS_POSITIONS=positions is not None,
        INTO_TABLE=into_table,
        SCANNED_ROWS=scanned_rows,
        TILE_ROWS=tile_rows,
        TILE_WORDS=tile_words,
        num_warps=_WARPS,
    )
