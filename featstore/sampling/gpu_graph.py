"""A graph's edges where a GPU can read them: in its own memory, or page-locked."""

from __future__ import annotations

import threading
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from featstore.runtime.device import Device
from featstore.sampling.adjacency import Adjacency, lockable


class GpuEdges(NamedTuple):
    """An `Adjacency` as tensors, which kernels may read for as long as this lives."""

    indptr: Tensor
    indices: Tensor
    edge_ids: Tensor | None
    locks: list[object]


class GpuGraph:
    """Places each relation at its first use, and keeps it for as long as the graph does.

    Args:
        memory: "cuda" or "pinned". With None, what is in RAM is page-locked, and files stay out.
    """

    def __init__(self, memory: str | None = None) -> None:
        self.memory = memory
        self._placed: weakref.WeakKeyDictionary[Adjacency, dict[Device, GpuEdges | None]]
        self._placed, self._placing = weakref.WeakKeyDictionary(), threading.Lock()

    def reach(self, edges: Adjacency, device: Device) -> GpuEdges | None:
        """None if `device` cannot read them."""
        if self.memory is None and edges.is_mapped:
            return None
        with self._placing:
            placed = self._placed.setdefault(edges, {})
            if device not in placed:
                tensors = [torch.from_numpy(lockable(array)) for array in edges.arrays]
                placed[device] = (_upload if self.memory == "cuda" else _lock)(tensors, device)
            return placed[device]


def _upload(tensors: list[Tensor], device: Device) -> GpuEdges:
    try:
        indptr, indices, *ids = map(device.upload, tensors)
    finally:
        device.wait()
    return GpuEdges(indptr, indices, ids[0] if ids else None, [])


def _lock(tensors: list[Tensor], device: Device) -> GpuEdges | None:
    locks = [device.page_lock(tensor) for tensor in tensors]
    indptr, indices, *ids = tensors
    is_locked = all(lock is not None for lock in locks)
    return GpuEdges(indptr, indices, ids[0] if ids else None, locks) if is_locked else None
