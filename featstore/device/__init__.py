"""Where rows are delivered. Streams, events and page-locking live here and nowhere else."""

from __future__ import annotations

import functools

import torch

from featstore.device.host import Device

__all__ = ["CPU", "HOST", "Device", "DeviceLike", "callers_device", "open_device"]

DeviceLike = torch.device | str | int
CPU = torch.device("cpu")
HOST = Device()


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
    from featstore.device.allocator import enable_expandable_segments

    enable_expandable_segments()  # Before current_device, which starts torch's allocator.
    return _gpu(torch.cuda.current_device() if index is None else index)


@functools.cache
def _gpu(index: int) -> Device:
    from featstore.device.cuda import CudaDevice

    return CudaDevice(index)
