"""The usual reads of a table whose rows are all in host memory, in as few steps as can be."""

from __future__ import annotations

import torch
from torch import Tensor

from featstore.cache.outputs import Outputs
from featstore.runtime.device import HOST
from featstore.storage.source import Source
from featstore_kernels.aggregate import WIDENED, aggregate
from featstore_kernels.bounds import first_outside
from featstore_kernels.gather import SegmentTable, gather


class InPlace:
    """Returns None for whatever is unusual or wrong, and leaves that to the tiers."""

    def __init__(self, source: Source, table: SegmentTable, outputs: Outputs) -> None:
        self._table, self._outputs = table, outputs
        self._dtype, self._row_shape = source.dtype, tuple(source.row_shape)

    def read(self, ids: Tensor, dtype: torch.dtype | None) -> Tensor | None:
        if not (ids.dtype is torch.int64 and ids.is_cpu and ids.is_contiguous()):
            return None
        if not ids.data_ptr():  # Some tensors have no memory, as under torch.func.
            return None
        shape = (*ids.shape, *self._row_shape)
        if first_outside(ids.numpy().reshape(-1), self._table.num_rows) >= 0:
            return None
        if dtype is None or dtype is self._dtype:
            gather(self._table, ids, out := self._outputs.tensor(HOST, shape, self._dtype))
        elif dtype is WIDENED.get(self._dtype):
            out = self._outputs.tensor(HOST, shape, dtype)
            aggregate(self._table, self._dtype, ids, out)
        else:
            return None
        return out
