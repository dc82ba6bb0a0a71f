"""What lies beneath `torch.cuda`'s Python functions, and CUDA's calls for page-locked memory."""

import contextlib
import ctypes
import functools
import types
from unittest import mock

import torch

from featstore.runtime import allocator, cuda_driver, devices, page_locks
from tests.support.cuda.card import Range, current

INVALID_VALUE, OUT_OF_MEMORY, ALREADY_REGISTERED, NOT_REGISTERED = 1, 2, 712, 713
INVALID_CONTEXT, CAPTURE_UNSUPPORTED = 201, 900
_CUDA = 1  # As a `DeviceType`.


def index_of(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    index = current().thread.device if index is None else index
    if not 0 <= index < current().devices:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return index


class Stream:
    device_type = _CUDA

    def __init__(self, device=None, priority=0, stream_id=None, **ignored):
        self.card = card = current()
        card.initialize()
        is_new = stream_id is None
        self.queue = card.new_queue(index_of(device)) if is_new else card.queues[stream_id]
        self.stream_id = self.cuda_stream = self.queue.number
        self.device_index = self.queue.device
        self.device = torch.device("cuda", self.device_index)

    def __eq__(self, other):
        return isinstance(other, Stream) and self.queue is other.queue

    def __hash__(self):
        return hash(self.queue)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        self.card.wait(self.queue.mark(), "cudaStreamSynchronize")

    def query(self):
        return self.record_event().query()


class Event:
    """Until it is recorded, it stands for no work. A wait is for its latest record at that time."""

    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.card, self.mark = current(), None

    def record(self, stream=None):
        self.card.initialize()
        queue = stream.queue if stream else self.card.current_queue()
        if self.mark and self.mark.queue.device != queue.device:
            raise RuntimeError("Event device does not match recording stream's device")
        self.mark = queue.mark()

    def wait(self, stream=None):
        queue = stream.queue if stream else self.card.current_queue()
        if self.mark:
            self.card.note("stream waits", f"for {self.mark.queue}", queue)
            self.card.submit(queue, after=[self.mark])

    def synchronize(self):
        if self.mark:
            self.card.wait(self.mark, "cudaEventSynchronize")

    def query(self):
        self.card.check_capture("cudaEventQuery")
        self.card.make_progress()
        return not self.mark or self.mark.is_reached


class Runtime:
    """`torch.cuda.cudart()`. A call that fails leaves its error for the thread's next launch."""

    def __init__(self, card):
        self._card = card

    def cudaHostRegister(self, start, size, flags):
        card = self._card
        card.call_runtime()
        with card.lock:
            if card.is_capturing and card.thread.capture_mode == 0:
                return self._fail(CAPTURE_UNSUPPORTED)
            if not (start and size):
                return self._fail(INVALID_VALUE)
            if card.overlaps(start, start + size):
                return self._fail(ALREADY_REGISTERED)
            if not card.can_lock(size):
                return self._fail(OUT_OF_MEMORY)
            card.registered[start] = span = Range(start, size, offset=card.host_offset)
            card.map(span)
        return 0

    def cudaHostUnregister(self, start):
        card = self._card
        card.call_runtime()
        if card.is_capturing and card.thread.capture_mode == 0:
            return self._fail(CAPTURE_UNSUPPORTED)
        card.note("unregistrations", f"on device {card.thread.device}", None)
        if (span := card.registered.pop(start, None)) is None:
            return self._fail(NOT_REGISTERED)
        span.problem = "it is no longer page-locked"
        card.unmap(span)
        return 0

    def _fail(self, error):
        self._card.thread.last_error = error
        return error


def _driver_library(card):
    """`libcuda.so.1`, whose functions are called through ctypes just as the real ones are."""

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint)
    def get_device_pointer(result, address, flags):
        if not card.thread.has_context:
            return INVALID_CONTEXT
        span = card.range_at(address or 0)
        if flags or span is None or span.device is not None:
            return INVALID_VALUE
        ctypes.c_uint64.from_address(result).value = address + span.offset
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
    def exchange_capture_mode(address):
        mode = ctypes.c_int.from_address(address)
        if mode.value not in (0, 1, 2):
            return INVALID_VALUE
        mode.value, card.thread.capture_mode = card.thread.capture_mode, mode.value
        return 0

    return types.SimpleNamespace(
        cuMemHostGetDevicePointer_v2=get_device_pointer,
        cuThreadExchangeStreamCaptureMode=exchange_capture_mode,
    )


def _end_registrations():
    """Garbage that is collected later must not call a driver that has gone."""
    for registration in page_locks._registrations.copy():
        registration.end()


def patch_all(stack, target, **attributes):
    for name, value in attributes.items():
        stack.enter_context(mock.patch.object(target, name, value, create=True))


@contextlib.contextmanager
def installed(card):
    def exchange_device(index):
        if index < 0:
            return -1
        before, card.thread.device = card.thread.device, index_of(index)
        return before

    def set_stream(stream_id, device_index, device_type):
        card.thread.device = device_index
        card.thread.queues[device_index] = card.queues[stream_id]

    def synchronize():
        card.check_capture("cudaDeviceSynchronize")
        card.note("waits", "cudaDeviceSynchronize", None)
        card.finish()

    def memory_info(device=None):
        card.call_runtime()
        return card.free_memory, card.free_memory

    def properties(device=None):
        return types.SimpleNamespace(
            name="Stand-in for CUDA",
            total_memory=card.free_memory,
            major=9,
            minor=0,
            multi_processor_count=132,
        )

    runtime, library = Runtime(card), _driver_library(card)
    with contextlib.ExitStack() as stack:
        patch_all(
            stack,
            torch._C,
            _cuda_getDevice=lambda: card.thread.device,
            _cuda_setDevice=exchange_device,
            _cuda_getCurrentStream=lambda index: (card.current_queue(index).number, index, _CUDA),
            _cuda_getCurrentRawStream=lambda index: card.current_queue(index).number,
            _cuda_getDefaultStream=lambda index: (index, index, _CUDA),
            _cuda_setStream=set_stream,
            _cuda_synchronize=synchronize,
        )
        patch_all(
            stack,
            torch.cuda,
            Stream=Stream,
            Event=Event,
            is_available=lambda: True,
            is_initialized=lambda: card.is_initialized,
            is_current_stream_capturing=lambda: False,
            device_count=lambda: card.devices,
            get_device_properties=properties,
            mem_get_info=memory_info,
            cudart=lambda: runtime,
            _lazy_init=card.initialize,
            _lazy_call=lambda call, **options: None,
            _exchange_device=exchange_device,
            _maybe_exchange_device=exchange_device,
            _sleep=lambda cycles: card.submit(card.current_queue(), is_slow=True),
        )
        patch_all(stack, torch.cuda.random, _lazy_call=lambda call, **options: None)
        patch_all(stack, cuda_driver, _library=lambda: library)
        # The process keeps its own allocator settings, and the devices that it had opened.
        patch_all(stack, allocator, _enable_once=lambda: True)
        patch_all(stack, devices, _gpu=functools.cache(devices._gpu.__wrapped__))
        stack.callback(_end_registrations)
        yield
