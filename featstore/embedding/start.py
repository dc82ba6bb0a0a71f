"""What a row is before its first step."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from featstore.dtypes import Ids
from featstore_kernels.normal import draw_normal

WEIGHT, STATE = "weight", "state"
Shapes = dict[str, tuple[int, ...]]
"""Of one row of `WEIGHT` and, if the optimizer has any, of `STATE`."""
Values = dict[str, Any]
"""For each of those tables, an array of rows or one number for them all."""


class Start(NamedTuple):
    """Any row can be drawn alone, so the partition does not matter and none needs storing."""

    key: int
    std: float
    state: float
    width: int

    def values(self, rows: Ids) -> Values:
        if not self.std:
            return {WEIGHT: 0.0, STATE: self.state}
        weights = np.empty((len(rows), self.width), np.float32)
        draw_normal(self.key, self.std, rows, weights)
        return {WEIGHT: weights, STATE: self.state}
