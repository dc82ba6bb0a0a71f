"""A stand-in for a GPU that makes ordering and lifetime mistakes visible on the CPU.

Kernels run under Triton's interpreter, with their programs in shuffled order. Work is queued, and
runs only when a wait forces it. Fresh and released memory is poisoned. A kernel may touch only
"device" memory or page-locked memory that is still locked when it runs, and the CPU's gather may
not touch "device" memory at all. It notes who waits, and what crosses the bus.
"""

import contextlib
import threading
import weakref
from collections import Counter, deque
from copy import copy as shallow_copy
from unittest import mock

import numpy as np
import torch

import featstore.runtime.devices
from featstore.runtime.devices import Gpu
from featstore.runtime.pages import Borrowed
from featstore_kernels import gather
from featstore_kernels.gather import SegmentTable
from featstore_kernels.threads import limit_programs, program_limit
from tests.support.cuda.kernels import interpreter_lock, shuffled_programs
from tests.support.threads import programs_limited

POISON = 0xA5
PROGRAMS_BESIDE_TRAINING = 2


class _Region:
    """Memory that kernels may address for as long as this object lives."""

    def __init__(self, regions, memory):
        self.memory = memory
        self.start, self.stop = memory.data_ptr(), memory.data_ptr() + memory.nbytes
        regions[id(self)] = self


class StrictDevice(Gpu):
    def __init__(self, free_memory=1 << 30):
        super().__init__()
        self.can_lock = True
        self.launches = 0
        self.grids = []
        """Each kernel's number of programs."""
        self.limits = set()
        """The caps on programs that launches have had. None is no cap."""
        self.waits = Counter()
        """By thread."""
        self.totals = Counter()
        """Bytes "uploaded" and "downloaded", and "follows" of a caller's stream."""
        self.handed_over = weakref.WeakValueDictionary()
        self._free_memory = free_memory
        self._queue = deque()
        self._on_device = weakref.WeakValueDictionary()
        self._locked = weakref.WeakValueDictionary()
        self._briefly_locked = weakref.WeakValueDictionary()
        self._for_ids = shallow_copy(self)
        self._for_ids._queue = deque()
        Gpu.__init__(self._for_ids)

    @property
    def for_ids(self):
        return self._for_ids

    @property
    def is_idle(self):
        return not (self._queue or self._for_ids._queue)

    @property
    def locked_bytes(self):
        return sum(region.stop - region.start for region in _alive(self._locked))

    def holds(self, tensor):
        """Whether a tensor is in this device's own memory."""
        return _covered(self._on_device, tensor.data_ptr(), tensor.nbytes)

    def free_memory(self):
        return self._free_memory

    def empty(self, shape, dtype):
        return self._allocate(shape, dtype, self._on_device)

    def pinned(self, shape, dtype):
        return self._allocate(shape, dtype, self._briefly_locked)

    def _allocate(self, shape, dtype, regions):
        size = int(np.prod(shape)) * dtype.itemsize
        if not size:
            return torch.empty(shape, dtype=dtype)
        memory = torch.full((size,), POISON, dtype=torch.uint8)
        region = _Region(regions, memory)
        weakref.finalize(region, memory.fill_, POISON).atexit = False
        alias = np.asarray(Borrowed(region, region.start, (size,), "|u1"))
        return torch.from_numpy(alias).view(dtype).view(shape)

    def _upload_alone(self, tensor):
        if self.holds(tensor):
            self.totals["follows"] += bool(tensor.numel())
            return tensor
        self.totals["uploaded"] += tensor.nbytes
        copy = self.empty(tuple(tensor.shape), tensor.dtype)
        self._queue.append(lambda: copy.copy_(tensor))
        return copy

    def _copy(self, source, target):
        is_upload = self.holds(target)
        assert is_upload or self.holds(source)
        self.totals["uploaded" if is_upload else "downloaded"] += source.nbytes
        self._queue.append(lambda: target.copy_(source))

    def _launch(self, kernel, args):
        tensors, limit = _tensors_in(args), program_limit()
        self.limits.add(limit)
        assert all(arg.backend == "triton" for arg in args if isinstance(arg, SegmentTable))

        def run():
            for tensor in tensors:
                memories = self._on_device, self._locked, self._briefly_locked
                reachable = any(_covered(own, tensor.data_ptr(), tensor.nbytes) for own in memories)
                assert reachable, "a kernel was given memory that is neither on the GPU nor locked"
            with shuffled_programs(self.launches) as grids, programs_limited(limit):
                kernel(*args)
            self.launches += 1
            self.grids += grids

        self._queue.append(run)

    def _synchronize(self):
        self.waits[threading.current_thread()] += 1
        with interpreter_lock:
            while self._queue:
                self._queue.popleft()()

    def follow_caller(self):
        self.totals["follows"] += 1

    def follow_transforms(self):
        self.totals["follows transforms"] += 1

    def adopt_thread(self):
        limit_programs(PROGRAMS_BESIDE_TRAINING)

    def hand_over(self, *tensors):
        self.handed_over.update({id(tensor): tensor for tensor in tensors})

    def page_lock(self, memory):
        # Users' allocations come flat, and CUDA may refuse those. The store's own have rows.
        if not self.can_lock and memory.dim() == 1:
            return None
        return _Region(self._locked, memory)


def _tensors_in(value):
    if isinstance(value, SegmentTable):
        value = value.segments
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _alive(regions):
    return [region for ref in regions.valuerefs() if (region := ref()) is not None]


def _covered(regions, start, size):
    return not size or any(r.start <= start and start + size <= r.stop for r in _alive(regions))


@contextlib.contextmanager
def strict_gpu(**options):
    """Within this, "cuda" means a `StrictDevice`, whose tensors are on the CPU."""
    device, move = StrictDevice(**options), gather._move

    def checked_move(table, *args):
        if table.backend == "numba":
            on_gpu = [t for t in _tensors_in((table, *args)) if t.nbytes and device.holds(t)]
            assert not on_gpu, "the CPU's kernel was given the GPU's memory"
        move(table, *args)

    with (
        mock.patch.object(featstore.runtime.devices, "open_gpu", return_value=device),
        mock.patch.object(gather, "_move", checked_move),
    ):
        yield device
    assert device.is_idle, "work was queued that nobody waited for"
