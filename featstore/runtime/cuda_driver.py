"""The two calls of CUDA's driver that torch does not wrap."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import torch

_RELAXED_CAPTURE, _INVALID_CONTEXT = 2, 201


def device_address(host_address: int) -> int | None:
    """Where kernels find a page-locked byte, or None if they cannot.

    It is usually the same address, but not under WSL2.
    """
    found, ask = ctypes.c_uint64(), _library().cuMemHostGetDevicePointer_v2
    question = ctypes.byref(found), ctypes.c_void_p(host_address), 0
    if (error := ask(*question)) == _INVALID_CONTEXT:
        torch.cuda.mem_get_info()  # A new thread has no context until it calls CUDA's runtime.
        error = ask(*question)
    return None if error else found.value


def ignore_captures() -> None:
    """Lets this thread allocate and wait while another captures a CUDA graph.

    By default CUDA refuses such calls on every thread, and the capture fails as well.
    """
    _exchange_capture_mode(_RELAXED_CAPTURE)


@contextlib.contextmanager
def captures_ignored() -> Iterator[None]:
    """`ignore_captures` for the length of a block, on a thread that is not ours."""
    before = _exchange_capture_mode(_RELAXED_CAPTURE)
    try:
        yield
    finally:
        _exchange_capture_mode(before)


def _exchange_capture_mode(mode: int) -> int:
    exchanged = ctypes.c_int(mode)
    _library().cuThreadExchangeStreamCaptureMode(ctypes.byref(exchanged))
    return exchanged.value


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")  # Torch has loaded it already.
