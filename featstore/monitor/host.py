"""This process's host memory, as Linux counts it."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path

from featstore.monitor.meter import Reading

_SIZE = re.compile(rb"\nVm(RSS|HWM):\s+(\d+) kB")


@functools.cache
def _status_file(pid: int) -> int:
    """Kept open, once for each process: every system call may lose the GIL to a loader."""
    return os.open("/proc/self/status", os.O_RDONLY)


def read_resident() -> dict[str, Reading]:
    # psutil has no peak on Linux, and getrusage's starts at the parent process's.
    status = os.pread(_status_file(os.getpid()), 1 << 14, 0)
    sizes = {name: int(size) * 1024 for name, size in _SIZE.findall(status)}
    return {"host": Reading(sizes[b"RSS"], sizes.get(b"HWM"))}


def read_proportional() -> dict[str, Reading]:
    """Resident memory with each shared page split among its users. It walks the page tables."""
    import psutil

    return {"proportional": Reading(psutil.Process().memory_full_info().pss)}


def reset_peak() -> None:
    if read_resident()["host"].peak_bytes is not None:  # Sandboxes such as gVisor keep none.
        Path("/proc/self/clear_refs").write_text("5")
