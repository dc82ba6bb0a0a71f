"""Updates of features, and new tables."""

from __future__ import annotations

import os

import numpy as np
import torch

import featstore as fs
from bench import workloads
from bench.calls._cases import OURS, Contenders, Prepared, Trial, case
from bench.calls._tables import FEW_TO_MANY, WIDTH, Mapped, in_ram, on_disk


@case("update, in RAM", FEW_TO_MANY, "rows")
def update_in_ram(trial: Trial) -> Contenders:
    table, values = in_ram(trial), in_ram(trial, trial.size)
    feature, ids = fs.Feature(table), trial.fresh_ids(len(table))
    return {
        OURS: lambda: feature.update(values, next(ids)),
        "assignment": lambda: table.__setitem__(next(ids), values),
        "index_copy_": lambda: table.index_copy_(0, next(ids), values),
    }


@case("update of some columns of a tensor", FEW_TO_MANY, "rows")
def update_strided(trial: Trial) -> Contenders:
    table, values = in_ram(trial)[:, : WIDTH // 2], in_ram(trial, trial.size)[:, : WIDTH // 2]
    feature, ids, values = fs.Feature(table), trial.fresh_ids(len(table)), values.contiguous()
    return {
        OURS: lambda: feature.update(values, next(ids)),
        "assignment": lambda: table.__setitem__(next(ids), values),
    }


@case("update through a store", FEW_TO_MANY, "rows", "dgl")
def update_store(trial: Trial) -> Contenders:
    import dgl.graphbolt as gb

    table, values, key = in_ram(trial), in_ram(trial, trial.size), ("node", None, "feat")
    ours, ids = fs.FeatureStore({key: table}), trial.fresh_ids(len(table))
    theirs = gb.BasicFeatureStore({key: gb.TorchBasedFeature(table)})
    return {
        OURS: lambda: ours.update(*key, values, next(ids)),
        "GraphBolt": lambda: theirs.update(*key, values, next(ids)),
    }


def _update_file(trial: Trial, flush: bool = False, cold: bool = False) -> Contenders:
    feature = fs.Feature(path := on_disk(trial), cpu_cache=0, writable=True)
    mapped = Mapped(on_disk(trial, name="theirs.npy"))
    values, ids = in_ram(trial, trial.size), trial.fresh_ids(len(feature))

    def ours() -> None:
        feature.update(values, next(ids))
        if flush:
            feature.flush()

    def theirs() -> None:
        mapped.array[next(ids).numpy()] = values.numpy()
        if flush:
            mapped.pages.flush()

    if cold:
        ours = Prepared(lambda: workloads.drop_page_cache(path), ours)
        theirs = Prepared(mapped.evict, theirs)
    return {OURS: ours, "np.memmap": theirs}


@case("update of a file in the page cache", FEW_TO_MANY, "rows")
def update_file(trial: Trial) -> Contenders:
    return _update_file(trial)


@case("update of a file in the page cache, and flush", FEW_TO_MANY, "rows")
def update_and_flush(trial: Trial) -> Contenders:
    return _update_file(trial, flush=True)


@case("update of an np.memmap", FEW_TO_MANY, "rows")
def update_mapped(trial: Trial) -> Contenders:
    mapped = np.load(on_disk(trial), mmap_mode="r+")
    feature, values = fs.Feature(mapped), in_ram(trial, trial.size)
    array, ids = mapped.view(np.ndarray), trial.fresh_ids(len(feature))
    return {
        OURS: lambda: feature.update(values, next(ids)),
        "assignment": lambda: array.__setitem__(next(ids).numpy(), values.numpy()),
    }


@case("update of a file on the disk", (1, 100, 3_000), "rows")
def update_cold(trial: Trial) -> Contenders:
    return _update_file(trial, cold=True)


@case("create a file, fill it in batches and close it", (1_000, 500_000), "rows")
def create_and_fill(trial: Trial) -> Contenders:
    values, shape = in_ram(trial, trial.size), (trial.size, WIDTH)
    batches = list(zip(values.split(4096), torch.arange(trial.size).split(4096), strict=True))
    path = trial.folder / "new.npy"

    def ours() -> None:
        with fs.Feature.create(path, shape, torch.float32) as feature:
            for rows, ids in batches:
                feature.update(rows, ids)
        os.unlink(path)

    def theirs() -> None:
        mapped = np.lib.format.open_memmap(path, "w+", np.float32, shape)
        for rows, ids in batches:
            mapped[ids.numpy()] = rows.numpy()
        mapped.flush()
        os.unlink(path)

    return {OURS: ours, "open_memmap": theirs}
