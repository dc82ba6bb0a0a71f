"""Reads of features and stores."""

from __future__ import annotations

import torch

import featstore as fs
from bench.calls._cases import OURS, Contenders, Trial, case


@case("read, in RAM", (1, 100, 3_000, 300_000), "rows")
def read_in_ram(trial: Trial) -> Contenders:
    table = torch.from_numpy(trial.rng.random((trial.scaled(700_000), 96), "float32"))
    feature, ids = fs.Feature(table), trial.fresh_ids(len(table))
    return {
        OURS: lambda: feature.read(next(ids)),
        "index_select": lambda: table.index_select(0, next(ids)),
    }
