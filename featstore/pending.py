"""A read that runs beside its caller, in the form that GraphBolt's fetcher waits for."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from featstore.runtime.device import Device

_MOST_THREADS = 8


class PendingRead:
    """One that is not `in_background` is left for `wait`, as waking a thread would take longer."""

    def __init__(
        self,
        read: Callable[[], Tensor],
        version: Callable[[], int],
        device: Device,
        in_background: bool,
    ) -> None:
        self._read, self._version, self._device = read, version, device
        self._version_read = version()
        self._rows = _readers(os.getpid(), device).submit(read) if in_background else None

    def wait(self) -> Tensor:
        """The rows as they are now, even if the feature was updated meanwhile."""
        rows = None if self._rows is None else self._rows.result()
        if rows is None or self._version() != self._version_read:
            return self._read()
        self._device.hand_over(rows)
        return rows


@functools.cache
def _readers(pid: int, device: Device) -> ThreadPoolExecutor:
    """Keyed on the pid because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_MOST_THREADS, "featstore-read", device.adopt_thread)
