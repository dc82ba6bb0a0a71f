"""Tables for the cases. No other suite uses their size or width."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bench.calls._cases import Trial

ROWS, WIDTH = 700_000, 96
BATCH_ROWS = (3_000, 300_000)
"""The input nodes of a batch: 32 seeds with two hops, and 1,024 seeds with three."""


def in_ram(trial: Trial, rows: int = 0) -> Tensor:
    """Random rows on huge pages, which NumPy asks for."""
    return torch.from_numpy(trial.rng.random((rows or trial.scaled(ROWS), WIDTH), np.float32))


def on_disk(trial: Trial, rows: int = 0, name: str = "table.npy") -> Path:
    """Also in the page cache."""
    np.save(path := trial.folder / name, in_ram(trial, rows).numpy())
    return path
