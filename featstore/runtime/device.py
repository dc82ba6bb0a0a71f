"""The CPU as a device, and with it the contract that a GPU fulfils."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from featstore.dtypes import Ids
from featstore.runtime import pages
from featstore_kernels.gather import Backend, SegmentTable

DeviceLike = torch.device | str | int
CPU = torch.device("cpu")
_INTEGERS = torch.int32, torch.int64


class Device:
    """Runs work in order. On a GPU it is queued, and done only once `wait` has returned."""

    is_gpu = False
    backend: Backend = "numba"
    torch_device = torch.device("cpu")

    @property
    def for_ids(self) -> Device:
        """The same device with a queue of its own, where work on ids waits for no gather.

        Its tensors may be used in either queue once it has been waited for.
        """
        return self

    def free_memory(self) -> int:
        """Bytes that a GPU cache could take."""
        return 0

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(size=shape, dtype=dtype, device=self.torch_device)

    def upload(self, tensor: Tensor) -> Tensor:
        """Queues a copy to this device. `tensor` must not change before `wait`."""
        return tensor if tensor.is_cpu else tensor.cpu()

    def download(self, tensor: Tensor) -> Tensor:
        """Queues a copy of one of this device's tensors to the host. Read it after `wait`."""
        return tensor

    def to_device(self, ids: Ids | Tensor) -> Tensor:
        """`upload` for an array. A tensor must be here already, and finished."""
        return ids if isinstance(ids, Tensor) else self.upload(torch.from_numpy(ids))

    def to_host(self, ids: Tensor) -> Ids:
        """`download` and `wait`."""
        copy = self.download(ids)
        self.wait()
        return copy.numpy()

    def holds(self, tensor: Tensor) -> bool:
        """Whether a tensor is in this GPU's own memory."""
        return False

    def segment_table(self, segments: Sequence[Tensor | int], row_bytes: int) -> SegmentTable:
        return SegmentTable(segments, row_bytes, self.torch_device, self.backend)

    def launch(self, kernel: Callable[..., object], *args: Any) -> None:
        kernel(*args)

    def move_rows(
        self,
        kernel: Callable[..., None],
        table: SegmentTable,
        rows: Ids | Tensor,
        batch: Tensor,
        positions: Ids | None = None,
    ) -> None:
        """Runs the kernel `gather` or `scatter`, and waits for it."""
        try:
            places = None if positions is None else self.to_device(positions)
            self.launch(kernel, table, self.to_device(rows), batch, places)
        finally:
            self.wait()

    def wait(self) -> None:
        """Blocks this thread until the work queued so far is done."""

    def follow_caller(self) -> None:
        """Orders later work after what this thread has queued on its own stream."""

    def follow_transforms(self) -> None:
        """Orders this thread's stream after the default one, which background threads work on."""

    def hand_over(self, tensor: Tensor) -> None:
        """Keeps a finished tensor's memory from reuse while this thread's stream may read it."""

    def adopt_thread(self) -> None:
        """Makes this the device of a background thread, whose kernels leave room for training."""

    def page_lock(self, memory: Tensor) -> object | None:
        """Lets kernels address host memory while the result lives. None if they cannot."""
        return memory


HOST = Device()


class PinnedRows:
    """Rows in host memory that a device's kernels can address. Its size is not rounded up."""

    def __init__(self, count: int, row_bytes: int, device: Device) -> None:
        self.tensor = torch.from_numpy(pages.zeros((count, row_bytes)))
        self._lock = device.page_lock(self.tensor)
        if self._lock is None:
            raise MemoryError(
                f"CUDA could not page-lock {self.tensor.nbytes:,} bytes; lower cpu_cache"
            )


class ReadyGpuIds(NamedTuple):
    """Ids that our own sampler has made on a GPU, and has waited for.

    A read need not wait for the caller's stream, nor check the edges that came with them.
    """

    ids: Tensor


def checked_on_gpu(ids: Any, stop: int, device: Device, is_ready: bool) -> Tensor | None:
    """`ids` as flat int64, if they are valid ids on `device`. Any others are left to the host."""
    is_there = isinstance(ids, Tensor) and device.holds(ids)
    if not (is_there and ids.dtype in _INTEGERS and ids.numel()):
        return None
    device = device.for_ids
    if not is_ready:
        device.follow_caller()
    flat: Tensor = ids
    if not (ids.dtype == torch.int64 and ids.is_contiguous()):
        flat = device.empty(ids.shape, torch.int64)
        device.launch(Tensor.copy_, flat, ids)
    extremes = device.empty((2,), torch.int64)
    device.launch(_find_extremes, flat, extremes)
    lowest, highest = device.to_host(extremes)
    return flat.view(-1) if lowest >= 0 and highest < stop else None


def _find_extremes(ids: Tensor, extremes: Tensor) -> None:
    torch.aminmax(ids, out=(extremes[0], extremes[1]))
