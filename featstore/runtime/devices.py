"""Where rows are delivered: the CPU or a CUDA card. Streams, events and page locks live here."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from featstore.dtypes import Ids
from featstore.runtime import cuda_driver, page_locks, pages
from featstore.runtime.allocator import enable_expandable_segments
from featstore.runtime.parcels import Parcel, can_pack
from featstore_kernels.gather import Backend, SegmentTable
from featstore_kernels.threads import limit_programs

DeviceLike = torch.device | str | int
CPU = torch.device("cpu")
_NO_CHANGE = contextlib.nullcontext()
_MOST_UNPACKED = 2  # For so few tensors, a copy each is no more than one copy and one launch.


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

    def queueing(self) -> contextlib.AbstractContextManager[None]:
        """A block in which this device's calls cost less, as the thread has its stream set already.

        Torch's own operations go to that stream too, so no code of the user's may run inside.
        """
        return _NO_CHANGE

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

    def wait_for(self, mark: int = 0) -> None:
        """Blocks until this thread's uploads are done, and the work before a `Gpu.mark`.

        It costs nothing if an earlier `wait`, on any thread, has covered those.
        """

    def follow_caller(self) -> None:
        """Orders later work after what this thread has queued on its own stream."""

    def lead_caller(self) -> None:
        """The reverse of `follow_caller`. It serves as `wait` for results that stay on the GPU."""
        self.wait()

    def follow_transforms(self) -> None:
        """Makes this thread's stream wait for the default one, where background transforms run."""

    def hand_over(self, *tensors: Tensor) -> None:
        """Keeps finished tensors' memory from reuse while this thread's stream may read it."""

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


PROGRAMS_BESIDE_TRAINING = 80  # Of 128 threads each: GraphBolt's cap on reads over the bus.


class _Outbox(threading.local):
    """What one thread has for one of a GPU's queues."""

    parcel: Parcel | None = None
    last_upload = 0
    """The mark after it."""


class Gpu(Device):
    """One queue of a GPU. A thread's small uploads travel together, before its next other call."""

    is_gpu = True
    backend = "triton"

    def __init__(self) -> None:
        self._outbox, self._marks, self._finished = _Outbox(), itertools.count(1), 0

    @property
    @abstractmethod
    def for_ids(self) -> Gpu: ...

    @abstractmethod
    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Host memory for brief use. If a kernel is given it, keep it until `wait`."""

    def upload(self, tensor: Tensor) -> Tensor:
        if can_pack(tensor) and not self.holds(tensor):
            copy = self.empty(tensor.shape, tensor.dtype)
            self._parcel().uploads.append((tensor, copy))
        else:
            copy = self._upload_alone(tensor)
            self._outbox.last_upload = next(self._marks)
        return copy

    def cut_rows(self, matrix: Tensor, lengths: Sequence[int]) -> list[Tensor]:
        """Queues a copy of the first `lengths[i]` values of each row of an int64 matrix."""
        rows = [self.empty((length,), torch.int64) for length in lengths]
        self._parcel().cuts.append((matrix, rows))
        return rows

    def download(self, tensor: Tensor) -> Tensor:
        if self._outbox.parcel:
            self._send_parcel()
        self._copy(tensor, copy := self.pinned(tensor.shape, tensor.dtype))
        return copy

    def launch(self, kernel: Callable[..., object], *args: Any) -> None:
        if self._outbox.parcel:
            self._send_parcel()
        self._launch(kernel, args)

    def mark(self) -> int:
        """Stands for the work queued so far, in `wait_for`."""
        if self._outbox.parcel:
            self._send_parcel()
        return next(self._marks)

    def wait(self) -> None:
        mark = self.mark()
        self._synchronize()
        if mark > self._finished:
            self._finished = mark

    def wait_for(self, mark: int = 0) -> None:
        if self._outbox.parcel or self._finished < max(mark, self._outbox.last_upload):
            self.wait()

    def _parcel(self) -> Parcel:
        parcel = self._outbox.parcel = self._outbox.parcel or Parcel()
        return parcel

    def _send_parcel(self) -> None:
        parcel, self._outbox.parcel = self._parcel(), None
        with self.queueing():
            if parcel.cuts or len(parcel.uploads) > _MOST_UNPACKED:
                here, there, *sizes = parcel.pack(self.pinned, self.empty)
                self._copy(here, there)
                self._launch(parcel.unpack, (there, *sizes))
            else:
                for tensor, copy in parcel.uploads:
                    self._copy(self.pinned(copy.shape, copy.dtype).copy_(tensor), copy)
        self._outbox.last_upload = next(self._marks)

    @abstractmethod
    def _upload_alone(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def _copy(self, source: Tensor, target: Tensor) -> None:
        """Queues a copy between this device and memory from `pinned`, which may then be dropped."""

    @abstractmethod
    def _launch(self, kernel: Callable[..., object], args: tuple[Any, ...]) -> None: ...

    @abstractmethod
    def _synchronize(self) -> None: ...


class _ThreadState(threading.local):
    block: _OnStream | None = None
    """The innermost `queueing` block that the thread is in."""
    stream: torch.cuda.Stream | None = None
    """That block's stream."""
    is_adopted = False


_thread = _ThreadState()


class _OnStream:
    """As `torch.cuda.stream` within `torch.cuda.device`, at a third of their cost."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream, self.card = stream, stream.device_index

    def __enter__(self) -> None:
        self.outer, self.outer_card = _thread.block, torch.cuda.current_device()
        self.outer_stream = torch.cuda.current_stream(self.card)
        if self.outer_card != self.card:
            torch.cuda.set_device(self.card)
        torch.cuda.set_stream(self.stream)
        _thread.block, _thread.stream = self, self.stream

    def __exit__(self, *exception: object) -> None:
        _thread.block, _thread.stream = self.outer, self.outer.stream if self.outer else None
        torch.cuda.set_stream(self.outer_stream)
        if self.outer_card != self.card:
            torch.cuda.set_device(self.outer_card)


class CudaDevice(Gpu):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.torch_device, self._card = torch.device("cuda", index), index
        self._stream = torch.cuda.Stream(self.torch_device, priority=-1)

    @functools.cached_property
    def for_ids(self) -> Gpu:
        return CudaDevice(self._card)

    def free_memory(self) -> int:
        return int(torch.cuda.mem_get_info(self.torch_device)[0])

    def queueing(self) -> contextlib.AbstractContextManager[None]:
        return _NO_CHANGE if _thread.stream is self._stream else _OnStream(self._stream)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if _thread.stream is not self._stream:
            with self.queueing():
                return self.empty(shape, dtype)
        return torch.empty(size=shape, dtype=dtype, device=self.torch_device)

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if _thread.stream is not self._stream:  # Pinning would start CUDA on the current card.
            with self.queueing():
                return self.pinned(shape, dtype)
        return torch.empty(size=shape, dtype=dtype, device=CPU, pin_memory=True)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.device == self.torch_device

    def segment_table(self, segments: Sequence[Tensor | int], row_bytes: int) -> SegmentTable:
        with self.queueing():
            return SegmentTable(segments, row_bytes, self.torch_device, self.backend, _address)

    def follow_caller(self) -> None:
        self._stream.wait_stream(self._callers_stream())

    def lead_caller(self) -> None:
        if self._outbox.parcel:
            self._send_parcel()
        self._callers_stream().wait_stream(self._stream)

    def follow_transforms(self) -> None:
        self._callers_stream().wait_stream(torch.cuda.default_stream(self.torch_device))

    def hand_over(self, *tensors: Tensor) -> None:
        stream = self._callers_stream()
        for tensor in tensors:
            if tensor.device == self.torch_device and 0 not in tensor.shape:
                tensor.record_stream(stream)

    def adopt_thread(self) -> None:
        torch.cuda.set_device(self._card)  # Each time, as a transform may have chosen another.
        if not _thread.is_adopted:
            cuda_driver.ignore_captures()
            limit_programs(PROGRAMS_BESIDE_TRAINING)
            _thread.is_adopted = True

    def page_lock(self, memory: Tensor) -> object | None:
        with self.queueing():
            return page_locks.page_lock(memory, self.torch_device)

    def _callers_stream(self) -> torch.cuda.Stream:
        """The thread's stream on this card, outside all `queueing` blocks."""
        stream, block = None, _thread.block
        while block:
            stream, block = block.outer_stream if block.card == self._card else stream, block.outer
        return torch.cuda.current_stream(self._card) if stream is None else stream

    def _upload_alone(self, tensor: Tensor) -> Tensor:
        if tensor.is_cuda:
            self.follow_caller()
        with self.queueing():
            return tensor.to(self.torch_device, non_blocking=True)

    def _copy(self, source: Tensor, target: Tensor) -> None:
        with self.queueing():
            target.copy_(source, non_blocking=True)

    def _launch(self, kernel: Callable[..., object], args: tuple[Any, ...]) -> None:
        if _thread.stream is self._stream:
            kernel(*args)
        else:
            with self.queueing():
                kernel(*args)

    def _synchronize(self) -> None:
        # An event, because other threads keep adding to the stream.
        self._stream.record_event().synchronize()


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
