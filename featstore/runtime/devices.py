"""Where rows are delivered: the CPU or a CUDA card. Streams, events and page locks live here."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from featstore.dtypes import Ids
from featstore.runtime import cuda_driver, page_locks, pages
from featstore.runtime.allocator import enable_expandable_segments
from featstore_kernels.gather import Backend, SegmentTable
from featstore_kernels.threads import limit_programs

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
        """Makes this thread's stream wait for the default one, where background transforms run."""

    def hand_over(self, tensor: Tensor) -> None:
        """Keeps a finished tensor's memory from reuse while this thread's stream may read it."""

    def adopt_thread(self) -> None:
        """On a background thread: selects this card, and caps kernels that read host memory."""

    def page_lock(self, memory: Tensor) -> object | None:
        """Lets kernels address host memory while the result lives. None if they cannot."""
        return memory


HOST = Device()


class PinnedRows:
    """Page-locked rows. Unlike `pin_memory()`, this does not round the size to a power of two."""

    def __init__(self, count: int, row_bytes: int, device: Device) -> None:
        # A fork copies page-locked memory at once, and a child has no use for a GPU's buffers.
        memory = pages.zeros((count, row_bytes), is_inherited=not device.is_gpu)
        self.tensor = torch.from_numpy(memory)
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


PROGRAMS_BESIDE_TRAINING = 80  # Of 128 threads each: GraphBolt's cap on reads over the bus.


class CudaDevice(Device):
    is_gpu = True
    backend = "triton"

    def __init__(self, index: int) -> None:
        self.torch_device = torch.device("cuda", index)
        self._stream = torch.cuda.Stream(self.torch_device, priority=-1)

    @functools.cached_property
    def for_ids(self) -> Device:
        return CudaDevice(self.torch_device.index)

    def free_memory(self) -> int:
        return int(torch.cuda.mem_get_info(self.torch_device)[0])

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        with self._side_stream():
            return super().empty(shape, dtype)

    def upload(self, tensor: Tensor) -> Tensor:
        if tensor.is_cuda:
            self.follow_caller()
        with self._side_stream():
            return tensor.to(self.torch_device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        with self._side_stream():
            pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            return pinned.copy_(tensor, non_blocking=True)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.device == self.torch_device

    def segment_table(self, segments: Sequence[Tensor | int], row_bytes: int) -> SegmentTable:
        with self._side_stream():  # Its upload blocks, and must not wait for training.
            return SegmentTable(segments, row_bytes, self.torch_device, self.backend, _address)

    def launch(self, kernel: Callable[..., object], *args: Any) -> None:
        with self._side_stream():
            kernel(*args)

    def wait(self) -> None:
        # An event, because other threads keep adding to the stream.
        self._stream.record_event().synchronize()

    def follow_caller(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self.torch_device))

    def follow_transforms(self) -> None:
        card = self.torch_device
        torch.cuda.current_stream(card).wait_stream(torch.cuda.default_stream(card))

    def hand_over(self, tensor: Tensor) -> None:
        if self.holds(tensor) and tensor.numel():
            tensor.record_stream(torch.cuda.current_stream(self.torch_device))

    def adopt_thread(self) -> None:
        torch.cuda.set_device(self.torch_device)
        cuda_driver.ignore_captures()
        limit_programs(PROGRAMS_BESIDE_TRAINING)

    def page_lock(self, memory: Tensor) -> object | None:
        with self._side_stream():
            return page_locks.page_lock(memory, self.torch_device)

    @contextlib.contextmanager
    def _side_stream(self) -> Iterator[None]:
        with torch.cuda.device(self.torch_device), torch.cuda.stream(self._stream):
            yield


def _address(segment: Tensor) -> int:
    """Triton translates host addresses among a kernel's arguments, but not those in a table."""
    address = segment.data_ptr()
    if segment.is_cuda or not address:
        return address
    if (translated := cuda_driver.device_address(address)) is None:
        raise RuntimeError("CUDA has no address for rows in host memory, which must be page-locked")
    return translated


def open_device(device: torch.device) -> Device:
    """The one `Device` for a torch device. A bare "cuda" is the calling thread's current card."""
    if device.type == "cpu":
        return HOST
    if device.type != "cuda":
        raise ValueError(f"featstore delivers rows to the CPU or to CUDA devices, not to {device}")
    return open_gpu(device.index)


def callers_device() -> Device:
    """This thread's current card, if it uses CUDA at all. New threads start on the first."""
    return _gpu(torch.cuda.current_device()) if torch.cuda.is_initialized() else HOST


def open_gpu(index: int | None) -> Device:
    if not torch.cuda.is_available():
        raise RuntimeError('CUDA is not available to torch here; use device="cpu"')
    enable_expandable_segments()  # Before current_device, which starts torch's allocator.
    return _gpu(torch.cuda.current_device() if index is None else index)


@functools.cache
def _gpu(index: int) -> Device:
    return CudaDevice(index)
