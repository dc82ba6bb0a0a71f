"""What every kind of shard has in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence

import torch
from torch import Tensor

from featstore.dtypes import Ids
from featstore.ids import MOST_ROWS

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


class Watch(ABC):
    """Tells whether a shard's rows are still those that were last seen."""

    @abstractmethod
    def has_changed(self) -> bool:
        """Whether someone else has changed the shard. Every read asks, so this must be quick.

        Raises:
            OSError: If it has changed in a way that no read can follow.
        """

    def catch_up(self) -> bool:
        """Accepts the shard as it is now. Returns False if it must be opened again instead."""
        return False

    def guard(self) -> object:
        """Before rows are copied: while the result lives, any change will show, or be refused."""
        return None

    def can_sign(self) -> bool:
        """Whether our writes can be marked, so that other ranks know them from an outsider's."""
        return True

    def join_group(self, signature: int, accepted: Container[int]) -> None:  # noqa: B027
        """From now on our writes bear `signature`, and a write with an `accepted` one is no change.

        A group that only reads accepts none, and one that cannot sign accepts all.
        """


class Shard(ABC):
    """Consecutive rows of a table. Rows travel as uint8 tensors of shape `[n, row_bytes]`."""

    on_disk = False
    segment: Tensor | None = None
    """All the rows, if they are one flat buffer that kernels can read in place."""
    watch: Watch | None = None
    may_be_cached = True
    """False if its rows can change without a sign, so that a copy of them could go stale."""

    def __init__(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, refusal: str | None
    ) -> None:
        check_shape(name, shape, dtype)
        self.name = name
        self.num_rows = shape[0]
        self.row_shape = torch.Size(shape[1:])
        self.dtype = dtype
        self.row_bytes = math.prod(self.row_shape) * dtype.itemsize
        self.refusal = refusal
        """Why the shard cannot be written, if it cannot."""

    @property
    def size(self) -> int:
        return self.num_rows * self.row_bytes

    @property
    def on_gpu(self) -> bool:
        return self.segment is not None and self.segment.is_cuda

    @property
    def writes_to_a_file(self) -> bool:
        return self.on_disk and self.refusal is None

    def lockable_memory(self) -> Tensor | None:
        """The whole allocation around `segment`, if it may be page-locked."""
        return None

    def read_at_hand(self, first: int, out: Tensor) -> int:
        """Fills the start of `out` with rows from `first` on, if that is quicker than fetching.

        Returns how many.
        """
        return 0

    def check_layout(self) -> None:  # noqa: B027
        """Raises OSError if the rows fetched so far may have come from the wrong places."""

    @abstractmethod
    def write(self, rows: Ids, values: Tensor) -> None:
        """Stores host `values` at the sorted, distinct `rows`."""

    def flush(self) -> None:  # noqa: B027 (most shards have nothing to do)
        """Makes earlier writes durable."""

    def close(self) -> None:
        self.flush()


class MemoryShard(Shard):
    """A shard that is read without the disk reader."""

    @abstractmethod
    def fetch(self, rows: Ids, out: Tensor, positions: Ids) -> None:
        """`out[positions] = shard[rows]`, for `out` on the host."""
