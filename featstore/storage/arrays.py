"""Shards that are a user's tensor or array, used in place."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featstore.dtypes import Ids, carrier_dtype, torch_dtype
from featstore.runtime.pages import Borrowed, memmap_of
from featstore.runtime.tracing import check_has_memory, refuse_tracers
from featstore.storage.page_cache import fault_in_pages
from featstore.storage.shard import Shard
from featstore.storage.watches import ArrayWatch, MemmapWatch, TensorWatch
from featstore_kernels.gather import SegmentTable, gather, scatter

_COPY_BYTES = 1 << 20
_MAPS = Path("/proc/self/maps")


def shard_of_tensor(tensor: Tensor, name: str) -> Shard:
    if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
        raise TypeError(f"{name} must be a dense tensor on the CPU or a CUDA device")
    refuse_tracers()
    check_has_memory(tensor, name)
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(f"{name} is a lazy view; call resolve_conj() or resolve_neg() on it")
    shard: Shard
    if tensor.is_cuda:
        shard = GpuShard(tensor.detach(), name)
    else:
        array = tensor.detach().view(torch_dtype(carrier_dtype(tensor.dtype))).numpy()
        shard = _shard_on(array, name, tensor.dtype)
    shard.watch = watch = TensorWatch(tensor)
    shard.may_be_cached &= watch.sees_changes
    return shard


def shard_of_array(array: NDArray[Any], name: str) -> Shard:
    # A view of our own stays writable while the watch makes the user's array read-only.
    shard = _shard_on(array.view(), name, torch_dtype(array.dtype))
    if shard.memmap is None:
        shard.watch = watch = ArrayWatch(array)
        shard.may_be_cached &= watch.sees_changes
    else:
        shard.watch, shard.may_be_cached = MemmapWatch(shard.memmap), False
    return shard


def _shard_on(array: NDArray[Any], name: str, dtype: torch.dtype) -> StridedShard:
    if array.flags.c_contiguous and array.dtype.isnative:
        return FlatShard(array, name, dtype)
    shard = StridedShard(array, name, dtype)
    shard.may_be_cached = False  # It is read in place each time, so no write to it is missed.
    return shard


def as_bytes(tensor: Tensor, row_bytes: int) -> Tensor:
    """A contiguous tensor's rows as uint8."""
    if not tensor.numel():
        return tensor.new_empty((len(tensor), row_bytes), dtype=torch.uint8)
    flat = tensor.as_strided((tensor.numel(),), (1,))  # A lone element may have any stride.
    return flat.view(torch.uint8).view(-1, row_bytes)


class StridedShard(Shard):
    """An array with any strides and byte order, which NumPy reads and writes."""

    def __init__(self, array: NDArray[Any], name: str, dtype: torch.dtype) -> None:
        read_only_reason = None if array.flags.writeable else "it is a read-only array"
        strides = zip(array.shape, array.strides, strict=True)
        if array.size and any(size > 1 and not stride for size, stride in strides):
            read_only_reason = "it is an expanded view, whose elements share memory"
        super().__init__(name, array.shape, dtype, read_only_reason)
        self.array, self.memmap = array, memmap_of(array)
        self._native = array.dtype.newbyteorder("=")

    def fetch(self, rows: Ids, out: Tensor, positions: Ids) -> int:
        step = _COPY_BYTES // self.row_bytes + 1
        for start in range(0, len(rows), step):
            part = np.ascontiguousarray(self.array[rows[start : start + step]], self._native)
            part = part.reshape(-1).view(np.uint8).reshape(len(part), -1)
            out.numpy()[positions[start : start + step]] = part
        return 0

    @property
    def writes_to_a_file(self) -> bool:
        return self.memmap is not None and self.memmap.mode != "c" and self.read_only_reason is None

    def write(self, rows: Ids, values: Tensor) -> None:
        if self.writes_to_a_file:
            fault_in_pages(self.array, rows, self.name, for_writing=True)
        self._store(rows, values)

    def flush(self) -> None:
        if self.memmap is not None and self.read_only_reason is None:
            self.memmap.flush()

    def _store(self, rows: Ids, values: Tensor) -> None:
        self.array[rows] = values.numpy().view(self._native).reshape(-1, *self.row_shape)


class FlatShard(StridedShard):
    """A contiguous array in the machine's byte order, which kernels read and write."""

    segment: Tensor

    def __init__(self, array: NDArray[Any], name: str, dtype: torch.dtype) -> None:
        super().__init__(array, name, dtype)
        self.segment = _bytes_of(array, (self.num_rows, self.row_bytes))
        self._table = SegmentTable([self.segment], self.row_bytes)

    def fetch(self, rows: Ids, out: Tensor, positions: Ids) -> int:
        gather(self._table, torch.from_numpy(rows), out, torch.from_numpy(positions))
        return 0

    def _store(self, rows: Ids, values: Tensor) -> None:
        scatter(self._table, torch.from_numpy(rows), values)

    def lockable_memory(self) -> Tensor | None:
        # CUDA refuses to copy a range that is locked only in part, so lock all of the owner.
        owner: Any = self.array
        while isinstance(owner, np.ndarray) and isinstance(owner.base, np.ndarray | Tensor):
            owner = owner.base
        if isinstance(owner, Tensor):
            memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(owner.untyped_storage())
        else:
            memory = _bytes_of(owner, (owner.nbytes,)) if owner.flags.forc else self.segment
        return None if _maps_a_file(memory.data_ptr()) else memory


class GpuShard(Shard):
    segment: Tensor

    def __init__(self, tensor: Tensor, name: str) -> None:
        super().__init__(name, tensor.shape, tensor.dtype, None)
        if not tensor.is_contiguous():
            raise ValueError(f"{name} is a strided view on a GPU; call contiguous() on it")
        self.segment = as_bytes(tensor, self.row_bytes)

    def fetch(self, rows: Ids, out: Tensor, positions: Ids) -> int:
        out[torch.from_numpy(positions)] = self.segment[torch.from_numpy(rows)].cpu()
        return 0

    def write(self, rows: Ids, values: Tensor) -> None:
        self.segment[torch.from_numpy(rows)] = values.to(self.segment.device)
        torch.cuda.current_stream(self.segment.device).synchronize()


def _bytes_of(array: NDArray[Any], shape: tuple[int, ...]) -> Tensor:
    """Works for read-only arrays too, which torch would warn about."""
    return torch.from_numpy(np.asarray(Borrowed(array, array.ctypes.data, shape, "|u1")))


def _maps_a_file(address: int) -> bool:
    """Locking a mapped file would pull all of it into memory."""
    for line in _MAPS.read_text(errors="replace").splitlines() if _MAPS.exists() else ():
        span, _, _, _, inode, *path = line.split(maxsplit=5)
        start, stop = (int(bound, 16) for bound in span.split("-"))
        if start <= address < stop:
            return inode != "0" and not path[0].startswith(("/dev/", "/memfd:"))
    return False
