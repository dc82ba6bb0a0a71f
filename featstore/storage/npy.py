"""NumPy's `.npy` format: reading a header, and creating a file whose rows start on a sector."""

from __future__ import annotations

import math
import os
import shutil
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from numpy.lib import format as npy_format

from featstore.dtypes import stored_dtype, torch_dtype
from featstore.storage.atomic import drafting, sync_path
from featstore.storage.shard import check_shape

DATA_OFFSET = 4096


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    data_offset: int
    fortran_order: bool = False

    @property
    def file_size(self) -> int:
        return self.data_offset + math.prod(self.shape) * self.dtype.itemsize


def read_layout(file: BinaryIO, path: str) -> Layout:
    try:
        if (version := npy_format.read_magic(file)) == (1, 0):
            shape, fortran_order, dtype = npy_format.read_array_header_1_0(file)
        elif version in ((2, 0), (3, 0)):
            shape, fortran_order, dtype = npy_format.read_array_header_2_0(file)
        else:
            raise ValueError(f"unknown version {version}")
    except Exception as error:  # NumPy lets several kinds of parser error through.
        raise ValueError(
            f"{path} is not a whole .npy file ({error}). "
            "For a file with no header, use fs.RawFile(path, dtype, row_shape)."
        ) from None
    if not shape or any(size < 0 or isinstance(size, bool) for size in shape):
        raise ValueError(f"{path} has shape {shape}, which is not a table of rows")
    return Layout(shape, dtype, file.tell(), fortran_order)


def header(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    fortran_order: bool = False,
    size: int = DATA_OFFSET,
) -> bytes:
    """All that comes before a file's rows, padded to `size` bytes if it is shorter."""
    description = npy_format.dtype_to_descr(dtype)
    fields = {"descr": description, "fortran_order": fortran_order, "shape": shape}
    magic = npy_format.magic(1, 0)
    length = size - len(magic) - 2
    return magic + struct.pack("<H", length) + repr(fields).ljust(length - 1).encode() + b"\n"


def create(path: str | os.PathLike[str], shape: Sequence[int], dtype: torch.dtype) -> None:
    """Creates a file of zeros, never over an existing one.

    Its space is reserved now, so that a full disk is not found out half-way through a job.
    """
    layout = Layout(tuple(map(int, shape)), stored_dtype(torch_dtype(dtype)), DATA_OFFSET)
    if not layout.shape or min(layout.shape) < 0:
        raise ValueError(f"shape must be (rows, ...) with no negative size, not {tuple(shape)}")
    check_shape(os.fspath(path), layout.shape, torch_dtype(dtype))
    with open(path, "xb", buffering=0) as file:
        try:
            file.write(header(layout.shape, layout.dtype))
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, layout.file_size)
            file.truncate(layout.file_size)
            os.fsync(file.fileno())
            sync_path(Path(path).parent)
        except OSError as error:
            os.unlink(path)
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextmanager
def creating(
    path: str | os.PathLike[str], shape: Sequence[int], dtype: torch.dtype, overwrite: bool
) -> Iterator[None]:
    """As `create`, but it may replace a file, and it is undone if the block raises."""
    target = Path(path).resolve()
    if not (overwrite and target.is_file()):
        create(path, shape, dtype)
        try:
            yield
        except BaseException:
            os.unlink(path)
            raise
        return
    with drafting(target) as draft:
        new, old = draft.folder / target.name, draft.scratch / target.name
        create(new, shape, dtype)
        shutil.copymode(target, new)
        try:
            os.link(target, old)
        except OSError:  # This file system has no hard links.
            target.rename(old)
        try:
            new.replace(target)
            sync_path(target.parent)
            yield
        except BaseException:
            old.replace(target)
            raise
