"""A checkpoint's `.npy` file while it is being written."""

from __future__ import annotations

import contextlib
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featstore.storage import npy
from featstore.storage.files import LARGEST_SECTOR


class PartFile(contextlib.ExitStack):
    """Each block of rows is given to both `write` and `add_up`, which may run at once.

    Whole sectors go straight to the disk. That spares a copy, and the page cache's memory.
    """

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.path, header = path, npy.header(shape, np.dtype(np.float32))
        self._file = self.enter_context(path.open("xb"))
        self._direct: int | None = None
        with contextlib.suppress(AttributeError, OSError):  # Not every file system has them.
            self._direct = os.open(path, os.O_WRONLY | os.O_DIRECT)
            self.callback(os.close, self._direct)
        self._size, self.checksum = self._file.write(header), zlib.crc32(header)

    def write(self, rows: NDArray[Any]) -> None:
        data, done = rows.reshape(-1).view(np.uint8), 0
        if self._direct is not None and (self._size | data.ctypes.data) % LARGEST_SECTOR == 0:
            with contextlib.suppress(OSError):  # The plain write reports a true failure.
                whole = len(data) - len(data) % LARGEST_SECTOR
                done = os.pwrite(self._direct, data[:whole].data, self._size)
        self._file.seek(self._size + done)
        self._file.write(data[done:].data)
        self._size += len(data)

    def add_up(self, rows: NDArray[Any]) -> None:
        self.checksum = zlib.crc32(rows.data, self.checksum)
