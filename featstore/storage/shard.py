"""What every kind of shard has in common."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from featstore.dtypes import Ids
from featstore.ids import MOST_ROWS
from featstore.storage.watches import Watch

MOST_ROW_BYTES = 1 << 30  # A row is one request, and Linux reads less than 2 GiB at a time.


def check_shape(name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
    if not shape:
        raise ValueError(f"{name} is a single value, not a table of rows")
    if shape[0] > MOST_ROWS:
        raise ValueError(f"{name}: a feature can have {MOST_ROWS:,} rows, not {shape[0]:,}")
    if math.prod(filter(None, shape[1:])) * dtype.itemsize > MOST_ROW_BYTES:
        raise ValueError(
            f"{name}: a row can have {MOST_ROW_BYTES:,} bytes, too few for {dtype} "
            f"{tuple(shape[1:])}"
        )


class RowType(NamedTuple):
    """What a row is to a user. To the caches, a row of int8 with its scale is only bytes."""

    dtype: torch.dtype
    shape: torch.Size
    is_scaled: bool = False

    def describe(self, *num_rows: int) -> str:
        return f"{'scaled int8' if self.is_scaled else self.dtype} {(*num_rows, *self.shape)}"


class Shard:
    """Consecutive rows of a table. Rows travel as uint8 tensors of shape `[n, row_bytes]`."""

    on_disk = False
    segment: Tensor | None = None
    """All the rows, if they are one flat buffer that kernels can read in place."""
    watch: Watch | None = None
    may_be_cached = True
    """False if its rows can change without a sign, so that a copy of them could go stale."""
    room_ahead = 0
    """How many rows it can `hold`, if it has a cache of its own."""

    def __init__(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, read_only_reason: str | None
    ) -> None:
        check_shape(name, shape, dtype)
        self.name = name
        self.num_rows = shape[0]
        self.row_shape = torch.Size(shape[1:])
        self.dtype = dtype
        self.row_bytes = math.prod(self.row_shape) * dtype.itemsize
        self.row_type = RowType(dtype, self.row_shape)
        self.read_only_reason = read_only_reason
        """Why the shard cannot be written, if it cannot."""

    @property
    def size(self) -> int:
        return self.num_rows * self.row_bytes

    @property
    def on_gpu(self) -> bool:
        return self.segment is not None and self.segment.is_cuda

    @property
    def writes_to_a_file(self) -> bool:
        return self.on_disk and self.read_only_reason is None

    def lockable_memory(self) -> Tensor | None:
        """The whole allocation around `segment`, if it may be page-locked."""
        return None

    def read_from_page_cache(self, first: int, out: Tensor) -> int:
        """Fills `out` with rows from `first` on, while no disk is needed. Returns how many."""
        return 0

    def fetch(self, rows: Ids, out: Tensor, positions: Ids) -> int:
        """`out[positions] = shard[rows]` on the host. Returns how many rows waited for a disk.

        A source does not call it for plain files, which it gives to the disk reader all at once.
        """
        raise NotImplementedError

    def hold(self, rows: Ids) -> contextlib.AbstractContextManager[object]:
        """Reads sorted, distinct rows into its own cache, and keeps them for the `with` block."""
        return contextlib.nullcontext()

    def check_layout(self) -> None:
        """Raises OSError if the rows fetched so far may have come from the wrong places."""

    def write(self, rows: Ids, values: Tensor) -> None:
        """Stores host `values` at the sorted, distinct `rows`."""
        raise NotImplementedError

    def flush(self) -> None:
        """Makes earlier writes durable."""

    def close(self) -> None:
        self.flush()
