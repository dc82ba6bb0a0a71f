"""Rows that are stored or delivered in float16, bfloat16 or int8, beside torch's own casts."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import featstore as fs
from bench.calls._cases import OURS, Contenders, Trial, case
from bench.calls._tables import in_ram, on_disk
from bench.calls.features import sums_of_neighbors
from bench.calls.loaders import FANOUTS, _epochs, _Inputs
from bench.disk import write_narrowed

ROWS, BATCH_ROWS = 250_000, (3_000, 100_000)


def _int8_file(trial: Trial) -> tuple[Path, Callable[[Tensor], Tensor]]:
    """Also returns a user's own read of it, from RAM."""
    path = trial.folder / "int8.npy"
    write_narrowed(str(on_disk(trial, trial.scaled(ROWS))), str(path), "int8")
    codes, scales = (torch.from_numpy(np.load(path)[field].copy()) for field in ("int8", "scale"))
    return path, lambda ids: codes.index_select(0, ids).float().mul_(scales[ids, None])


@case("Feature.read, float32 as bfloat16", BATCH_ROWS, "rows")
def narrowed(trial: Trial) -> Contenders:
    table = in_ram(trial, trial.scaled(ROWS))
    feature, ids = fs.Feature(table), trial.fresh_ids(len(table))
    return {
        OURS: lambda: feature.read(next(ids), dtype=torch.bfloat16),
        "index_select": lambda: table.index_select(0, next(ids)).bfloat16(),
    }


@case("Feature.read, a file's cached int8 rows", BATCH_ROWS, "rows")
def int8_cached(trial: Trial) -> Contenders:
    path, read = _int8_file(trial)
    feature = fs.Feature(path, cpu_cache=path.stat().st_size * 3 // 4)
    feature.read(used := trial.rng.permutation(len(feature))[: len(feature) // 4])
    ids = trial.fresh(lambda: torch.from_numpy(trial.rng.choice(used, trial.size)))
    return {OURS: lambda: feature.read(next(ids)), "index_select": lambda: read(next(ids))}


@case("Feature.aggregate, bfloat16", BATCH_ROWS, "rows")
def aggregate(trial: Trial) -> Contenders:
    return sums_of_neighbors(trial, in_ram(trial, trial.scaled(ROWS)).bfloat16())


@case("fetch_feature, float16 from disk as float32", (32, 256), "seeds")
def fetch_from_disk(trial: Trial) -> Contenders:
    inputs, path = _Inputs(trial), trial.folder / "half.npy"
    np.save(path, inputs.x.half().numpy())
    pipe = fs.ItemSampler(fs.ItemSet(inputs.seeds), trial.size, shuffle=True)
    pipe = pipe.sample_neighbor(fs.Graph.from_edges(*inputs.edges, inputs.nodes), FANOUTS)

    def fetch(dtype: torch.dtype | None) -> fs.DataLoader:
        store = fs.FeatureStore({"x": path}, cpu_cache=path.stat().st_size // 2)
        return fs.DataLoader(pipe.fetch_feature(store, ["x"], dtype=dtype))

    as_stored = fetch(None)
    return {
        **_epochs({OURS: fetch(torch.float32)}),
        "a cast in the loop": lambda: sum(len(b.node_features["x"].float()) for b in as_stored),
    }
