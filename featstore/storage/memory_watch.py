"""Notices that a tensor or an array has changed behind the caches that hold its rows."""

from __future__ import annotations

import os
import weakref
from abc import abstractmethod
from collections.abc import Container, MutableMapping
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featstore.runtime.pages import is_cut_short
from featstore.storage.file_watch import cut_short
from featstore.storage.shard import Watch


class CountingWatch(Watch):
    """Goes by a count of writes, which all views of the same memory share."""

    @property
    def has_moved(self) -> bool:
        """Whether the rows have left the memory that the shard points to."""
        return False

    @abstractmethod
    def announce_write(self) -> None:
        """Counts one of our own writes, for the memory's other users to see."""


class TensorWatch(CountingWatch):
    """The count is the tensor's version, which autograd goes by too."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._has_version = tensor, not tensor.is_inference()
        self._place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.requires_grad
        self._version = tensor._version if self._has_version else 0

    @property
    def sees_changes(self) -> bool:
        """Another process can write to shared memory, and has a version of its own."""
        is_shared = self._tensor.is_cpu and self._tensor.is_shared()
        return self._has_version and not (is_shared or self.is_trained)

    @property
    def is_trained(self) -> bool:
        """Fused optimizers leave the version as it is, so such a tensor may change at any time."""
        return self._tensor.requires_grad

    @property
    def has_moved(self) -> bool:
        tensor = self._tensor  # Sending it to another process moves it, and frees its old memory.
        now = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.requires_grad
        return now != self._place

    def has_changed(self) -> bool:
        return self.has_moved or (self._has_version and self._tensor._version != self._version)

    def catch_up(self) -> bool:
        if self.has_moved:
            return False
        self._version = self._tensor._version if self._has_version else 0
        return True

    def announce_write(self) -> None:
        if self._has_version:
            torch.autograd.graph.increment_version(self._tensor)


class ArrayWatch(CountingWatch):
    """NumPy counts no writes. Ours are counted here, and others refused while rows are copied."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._arrays = [array]
        while isinstance(base := self._arrays[0].base, np.ndarray):
            self._arrays.insert(0, base)
        self._memory = _Memory.of(self._arrays[0])
        self._writes = self._memory.writes

    @property
    def sees_changes(self) -> bool:
        """Memory that is borrowed from a tensor or a file can be written through its owner."""
        return self._arrays[0].base is None

    def has_changed(self) -> bool:
        return self._memory.writes != self._writes

    def catch_up(self) -> bool:
        self._writes = self._memory.writes
        return True

    def announce_write(self) -> None:
        self._memory.writes += 1

    def guard(self) -> object:
        return self._memory.make_read_only(self._arrays) if self.sees_changes else None


class MemmapWatch(Watch):
    """The rows of an `np.memmap` are read where they are, unless ranks take shares of them."""

    def __init__(self, memmap: Any) -> None:
        self._memmap = memmap
        self._mtime_when_shared: int | None = None

    def has_changed(self) -> bool:
        if is_cut_short(self._memmap):
            raise cut_short(str(self._memmap.filename))
        return self._mtime_when_shared is not None and self._mtime() != self._mtime_when_shared

    def join_group(self, signature: int, accepted: Container[int]) -> None:
        if not accepted:  # A write through a map cannot be signed.
            self._memmap.flush()  # Only a write to a clean page changes the file's time.
            self._mtime_when_shared = self._mtime()

    def _mtime(self) -> int | None:
        try:
            return os.stat(self._memmap.filename).st_mtime_ns
        except (OSError, TypeError):  # It has no name, or no longer has.
            return self._mtime_when_shared


class _Memory:
    """What all the features on one array's memory know about it."""

    _by_owner: ClassVar[MutableMapping[int, _Memory]] = weakref.WeakValueDictionary()

    def __init__(self, owner: NDArray[Any]) -> None:
        self.writes = 0
        self._owner = owner  # Kept alive, so that no other array takes its id.
        self._guard: weakref.ref[_ReadOnly] | None = None

    @classmethod
    def of(cls, owner: NDArray[Any]) -> _Memory:
        return cls._by_owner.setdefault(id(owner), cls(owner))

    def make_read_only(self, arrays: list[NDArray[Any]]) -> object:
        """They are writable again once every result for this memory has died."""
        guard = (self._guard and self._guard()) or _ReadOnly()
        self._guard = weakref.ref(guard)
        for array in arrays:
            if array.flags.writeable:
                guard.arrays.append(array)
                array.flags.writeable = False
        return guard


class _ReadOnly:
    def __init__(self) -> None:
        self.arrays: list[NDArray[Any]] = []
        """The memory's owner comes first, as NumPy keeps a view of a read-only array read-only."""

    def __del__(self) -> None:
        for array in self.arrays:
            array.flags.writeable = True
