"""The table of addresses that the gather and scatter kernels read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

Backend = Literal["numba", "triton"]
WIDEST_ACCESS = 16


class SegmentTable:
    """Buffers of rows, numbered consecutively as if they were one table.

    Args:
        segments: each a contiguous `[rows, ...]` tensor that `device` can address, or a number of
            absent rows, which kernels skip. Empty segments are allowed.
        device: where the kernels run.
        backend: Triton on a GPU and Numba on the CPU, unless Triton's interpreter is wanted.
    """

    def __init__(
        self,
        segments: Sequence[Tensor | int],
        row_bytes: int,
        device: torch.device | str = "cpu",
        backend: Backend | None = None,
    ) -> None:
        counts = [len(part) if isinstance(part, Tensor) else part for part in segments]
        *starts, self.num_rows = itertools.accumulate(counts, initial=0)
        filled = [i for i, count in enumerate(counts) if count]
        addresses = [part.data_ptr() if isinstance(part, Tensor) else 0 for part in segments]

        self.segments = tuple(segments)  # An address alone keeps no buffer alive.
        self.row_bytes = row_bytes
        self.num_segments = len(filled)
        self.search_steps = (self.num_segments - 1).bit_length()
        self.alignment = math.gcd(WIDEST_ACCESS, row_bytes, *(addresses[i] for i in filled))
        self.reaches_host = any(isinstance(p, Tensor) and p.is_cpu and len(p) for p in segments)
        self.entries = torch.tensor(
            [[starts[i] for i in filled], [addresses[i] for i in filled]],
            dtype=torch.int64,
            device=device,
        )
        self.layout = self.entries.data_ptr(), self.num_segments, row_bytes, self.num_rows
        """As the CPU's kernels take it."""
        self.backend: Backend = backend or ("triton" if self.entries.is_cuda else "numba")
