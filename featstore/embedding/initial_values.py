"""An embedding's initial values, and the names and types of its two tables."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featstore.dtypes import Ids
from featstore.stats import Counters
from featstore.storage.arrays import as_bytes
from featstore.storage.source import RowSource, load_rows
from featstore_kernels.random import draw_normal

WEIGHT, STATE = "weight", "state"
Shapes = dict[str, tuple[int, ...]]
"""The shape of one row of `WEIGHT` and, if the optimizer has any, of `STATE`."""
Tables = dict[str, NDArray[np.float32]]
Filler = Callable[[str, Ids, Tensor], object]
"""Given a table's name and some of its rows, puts their values into a tensor on the host."""


class RandomRows(NamedTuple):
    """Random initial rows. Each depends only on `key` and its id, so none needs to be stored."""

    key: int
    std: float
    state: float

    def fill(self, name: str, rows: Ids, out: Tensor) -> None:
        if name == WEIGHT and self.std:
            draw_normal(self.key, self.std, rows, out.numpy())
        else:
            out.fill_(self.state if name == STATE else 0)


def copy_from(source: RowSource, first: int, out: Tensor) -> None:
    """`out[:] = source[first : first + len(out)]`, which must have the same shape."""
    stored = out if source.dtype is torch.float32 else torch.empty_like(out, dtype=source.dtype)
    load_rows(source, {first: as_bytes(stored, source.row_bytes)}, Counters())
    out.copy_(stored)
