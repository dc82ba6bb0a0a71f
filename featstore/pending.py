"""A read that runs beside its caller, in the form that GraphBolt's fetcher waits for."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from featstore.device import Device


class PendingRead:
    def __init__(
        self, read: Callable[[], Tensor], version: Callable[[], int], device: Device
    ) -> None:
        self._read, self._version, self._device = read, version, device
        self._version_read = version()
        thread = ThreadPoolExecutor(1, "featstore-read", device.adopt_thread)
        self._rows = thread.submit(read)
        thread.shutdown(wait=False)

    def wait(self) -> Tensor:
        """The rows as they are now, even if the feature was updated meanwhile."""
        rows = self._rows.result()
        if self._version() != self._version_read:
            return self._read()
        self._device.hand_over(rows)
        return rows
