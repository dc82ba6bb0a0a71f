"""The tensors that a table's reads return."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from featstore.dtypes import carrier_dtype
from featstore.runtime.device import Device
from featstore.runtime.pages import BufferPool

_IDLE_OUTPUTS = 6
_SMALLEST_POOLED = 1 << 20  # For less, malloc is quicker than the pool's bookkeeping.


class Outputs(BufferPool):
    def __init__(self) -> None:
        super().__init__(_IDLE_OUTPUTS)

    def tensor(self, device: Device, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if device.is_gpu or math.prod(shape) * dtype.itemsize < _SMALLEST_POOLED:
            return device.empty(shape, dtype)
        out = torch.from_numpy(self.empty(shape, carrier_dtype(dtype)))
        return out if out.dtype == dtype else out.view(dtype)
