"""Correspondence between torch and NumPy types. Rows move as bytes, so any torch type will do."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

Ids = NDArray[np.int64]
Bytes = NDArray[np.uint8]

_SHARED_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 float32 float64 complex64 complex128"
)
_TO_NUMPY: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name) for name in _SHARED_NAMES.split() if hasattr(torch, name)
}
_TO_TORCH = {numpy_dtype: dtype for dtype, numpy_dtype in _TO_NUMPY.items()}


def carrier_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """NumPy's type of the same name, or an integer of the same size where it has none."""
    return _TO_NUMPY[dtype] if dtype in _TO_NUMPY else np.dtype(f"i{dtype.itemsize}")


def stored_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """The type in a `.npy` header. One that NumPy lacks is a record of one field of that name."""
    if dtype in _TO_NUMPY:
        return _TO_NUMPY[dtype]
    return np.dtype([(str(dtype).removeprefix("torch."), carrier_dtype(dtype))])


def scaled_dtype(row_shape: tuple[int, ...]) -> np.dtype[Any]:
    """The record for a whole row of int8 with its scale. The values are `int8 * scale`.

    The fields' names stand for the format's version: any other record is refused.
    """
    padding = [("padding", "u1", (spare,))] if (spare := -math.prod(row_shape) % 4) else []
    return np.dtype([("int8", "i1", row_shape), *padding, ("scale", "<f4")])


def scaled_shape(dtype: np.dtype[Any]) -> tuple[int, ...] | None:
    """The shape that `scaled_dtype` made `dtype` from, or None for any other type."""
    if "int8" in (dtype.names or ()) and dtype == scaled_dtype(shape := dtype["int8"].shape):
        return shape
    return None


def torch_dtype(dtype: torch.dtype | DTypeLike) -> torch.dtype:
    """The torch type that `dtype` names, in either byte order."""
    if isinstance(dtype, torch.dtype):
        return dtype
    if isinstance(dtype, str) and isinstance(named := getattr(torch, dtype, None), torch.dtype):
        return named
    given = np.dtype(dtype)
    if (native := given.newbyteorder("=")) in _TO_TORCH:
        return _TO_TORCH[native]
    if scaled_shape(given) is not None:
        raise TypeError("rows of int8 with scales are read from their .npy file; pass its path")
    named = getattr(torch, given.names[0] if given.names else given.name, None)
    if isinstance(named, torch.dtype) and (
        native == stored_dtype(named) if given.names else named.itemsize == given.itemsize
    ):
        return named
    raise TypeError(f"NumPy's {given} has no torch equivalent; features must be numbers or bools")
