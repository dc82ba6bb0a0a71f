"""Tables for the cases. No other suite uses their size or width."""

from __future__ import annotations

import mmap
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bench import workloads
from bench.calls._cases import Trial

ROWS, WIDTH = 700_000, 96
FEW_TO_MANY = (1, 100, 3_000, 300_000)


def in_ram(trial: Trial, rows: int = 0, dtype: torch.dtype = torch.float32) -> Tensor:
    """On huge pages, which NumPy asks for."""
    rows = rows or trial.scaled(ROWS)
    table = torch.from_numpy(np.empty((rows, WIDTH * dtype.itemsize), np.uint8)).view(dtype)
    return table.copy_(torch.from_numpy(trial.rng.random((rows, WIDTH), np.float32)))


def on_disk(trial: Trial, rows: int = 0, name: str = "table.npy") -> Path:
    """Also in the page cache."""
    np.save(path := trial.folder / name, in_ram(trial, rows).numpy())
    return path


class Mapped:
    """An `np.memmap` at its best for random rows: no read-ahead, and no subclass to pay for."""

    def __init__(self, path: Path) -> None:
        self._path, layout = path, np.load(path, mmap_mode="r")
        with path.open("r+b") as file:
            self.pages = mmap.mmap(file.fileno(), 0)
        self.pages.madvise(mmap.MADV_RANDOM)
        self.array = np.ndarray(layout.shape, layout.dtype, self.pages, layout.offset)

    def evict(self) -> None:
        self.pages.madvise(mmap.MADV_DONTNEED)
        workloads.drop_page_cache(self._path)
