"""Stores a table of numbers in another type, and measures the error that this causes."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from featstore.datasets.lazy_array import Array, DatasetError, LazyArray
from featstore.dtypes import scaled_dtype, scaled_shape

DTYPES = ("float64", "float32", "float16", "bfloat16", "int8")
_BFLOAT16 = np.dtype([("bfloat16", "i2")])
_LARGEST_CODE = 127
_MOST_TYPICAL_ERROR = 0.25
"""As a part of a column's standard deviation. Normally distributed rows stay below 0.01."""


def holds_floats(dtype: np.dtype[np.generic]) -> bool:
    return dtype.kind == "f" or dtype == _BFLOAT16 or scaled_shape(dtype) is not None


class Narrowed(LazyArray):
    """A table as one of `DTYPES`. A value may be rounded, but may not overflow.

    In int8 each row has a scale of its own, so an outlier coarsens only its own row, and zeros
    stay zeros.
    """

    def __init__(self, table: LazyArray, dtype: str) -> None:
        if dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
        self.files, self._table, self._dtype = table.files, table, dtype
        self.error_meter = ErrorMeter()
        """It has the whole table's error once `chunks` has ended."""

    def chunks(self) -> Iterator[Array]:
        self.error_meter = meter = ErrorMeter()
        for start, chunk in self._table.enumerate_chunks():
            values = _numbers(chunk)
            if values.dtype.kind == "c":
                raise DatasetError(f"{self._table}: {self._dtype} cannot hold complex numbers")
            if values.dtype.name == self._dtype and values.dtype.kind == "f":
                yield values
                continue
            with np.errstate(over="ignore", invalid="ignore"):
                stored = _stored(values, self._dtype)
                kept = _numbers(stored)
            if not (is_finite := np.isfinite(kept)).all():
                self._check(start, values, is_finite)
                values, kept = np.where(is_finite, values, 0), np.where(is_finite, kept, 0)
            meter.add(values, kept)
            yield stored
        if self._dtype == "int8" and (error := meter.typical_error()) > _MOST_TYPICAL_ERROR:
            raise DatasetError(
                f"{self._table}: in int8, a typical column's error would be {error:.0%} of its "
                "standard deviation, as much larger values share its rows; standardise the "
                "columns, or use bfloat16 or float16"
            )

    def _check(self, start: int, values: Array, is_finite: Array) -> None:
        """Raises unless the values that came out as NaN or infinity were that already."""
        check, was_finite = self._table.check_values, np.isfinite(values)
        if self._dtype == "int8":
            check(was_finite, start, values, "int8 cannot hold {}; use bfloat16 or float16")
            # A whole row overflows with its scale, and its largest value is to blame.
            sizes = np.abs(values)
            is_finite = is_finite | (sizes < sizes[~is_finite].max())
        check(is_finite | ~was_finite, start, values, f"{{}} is too large for {self._dtype}")


class ErrorMeter:
    """Sums, for each column, how its values vary and how far the kept values are from them."""

    def __init__(self) -> None:
        self._rows, self._largest = 0, 0.0
        self._origin: Array | None = None
        """The first row. Sums are taken around it, so that a large mean hides no variance."""
        self._sums: Array = np.zeros((3, 1))
        """Of the values, of their squares, and of the squared errors."""

    def add(self, values: Array, kept: Array) -> None:
        if not values.size:
            return
        values = values.reshape(len(values), -1).astype(np.float64)
        errors = values - kept.reshape(values.shape)
        self._origin = values[0].copy() if self._origin is None else self._origin
        values -= self._origin
        squares = (np.einsum("ij,ij->j", part, part) for part in (values, errors))
        self._sums = self._sums + np.array([values.sum(axis=0), *squares])
        self._rows += len(values)
        self._largest = max(self._largest, errors.max(), -errors.min())

    def typical_error(self) -> float:
        """Returns the median of the columns' errors, each as a part of its standard deviation."""
        _, errors = self._by_column()
        return float(np.median(errors)) if len(errors) else 0.0

    def __str__(self) -> str:
        if not self._largest:
            return "no value has changed"
        columns, errors = self._by_column()
        largest = f"no value is off by more than {self._largest:.3g}"
        if not len(errors):
            return largest
        return (
            f"{largest}; the RMS error is {self.typical_error():.2%} of a typical column's "
            f"standard deviation, and {errors.max():.2%} in the worst, column "
            f"{columns[errors.argmax()]}"
        )

    def _by_column(self) -> tuple[Array, Array]:
        """Returns the columns that vary, and each one's RMS error over its standard deviation."""
        mean, mean_square, error = self._sums / max(self._rows, 1)
        variance = mean_square - mean**2
        columns = np.flatnonzero(variance > 0)
        return columns, np.sqrt(error[columns] / variance[columns])


def _stored(values: Array, dtype: str) -> Array:
    if dtype == "int8":
        return _to_int8(values.astype(np.float32, copy=False))
    if dtype == "bfloat16":
        return _to_bfloat16(values.astype(np.float32, copy=False))
    return values.astype(dtype)


def _to_int8(values: Array) -> Array:
    flat = values.reshape(len(values), math.prod(values.shape[1:]))
    scales = np.abs(flat).max(axis=1, initial=0) / np.float32(_LARGEST_CODE)
    codes = np.rint(flat / np.where(scales > 0, scales, 1)[:, None])
    rows = np.zeros(len(values), scaled_dtype(values.shape[1:]))
    rows["scale"] = scales
    # A subnormal scale is so coarse that a code can come out too large.
    rows["int8"] = codes.clip(-_LARGEST_CODE, _LARGEST_CODE).reshape(values.shape)
    return rows


def _to_bfloat16(values: Array) -> Array:
    """Keeps the high half of each float32, rounded to the nearest and then to even."""
    bits = np.where(np.isnan(values), np.float32("nan"), values).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(_BFLOAT16)


def _numbers(stored: Array) -> Array:
    """Returns what the rows stand for, in a type that NumPy can compute with."""
    numbers: Array = stored
    if stored.dtype == _BFLOAT16:
        numbers = (stored.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    elif scaled_shape(stored.dtype) is not None:
        numbers = (stored["int8"].T * stored["scale"].T).T
    return numbers
