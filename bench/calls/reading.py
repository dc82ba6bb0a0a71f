"""Reads of features and stores."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

import featstore as fs
from bench.calls._cases import OURS, Case, Contenders, Prepared, Trial, case
from bench.calls._tables import FEW_TO_MANY, ROWS, WIDTH, Mapped, in_ram, on_disk


def _beside_index_select(trial: Trial, table: Tensor) -> Contenders:
    feature, ids = fs.Feature(table), trial.fresh_ids(len(table))
    return {
        OURS: lambda: feature.read(next(ids)),
        "index_select": lambda: table.index_select(0, next(ids)),
    }


@case("read, in RAM", FEW_TO_MANY, "rows")
def read_in_ram(trial: Trial) -> Contenders:
    return _beside_index_select(trial, in_ram(trial))


@case("read of labels", FEW_TO_MANY, "rows")
def read_labels(trial: Trial) -> Contenders:
    labels = trial.rng.integers(100, size=trial.scaled(5_000_000))
    return _beside_index_select(trial, torch.from_numpy(labels))


@case("read of some columns of a tensor", FEW_TO_MANY, "rows")
def read_strided(trial: Trial) -> Contenders:
    return _beside_index_select(trial, in_ram(trial)[:, : WIDTH // 2])


def _with_ids(name: str, convert: Callable[[Tensor], Any]) -> Case:
    @case(f"read, with {name}", FEW_TO_MANY, "rows")
    def read(trial: Trial) -> Contenders:
        table, drawn = in_ram(trial), trial.fresh_ids(trial.scaled(ROWS))
        feature, ids = fs.Feature(table), trial.fresh(lambda: convert(next(drawn)))
        return {
            OURS: lambda: feature.read(next(ids)),
            "index_select": lambda: table.index_select(0, torch.as_tensor(next(ids))),
        }

    return read


other_ids = [
    _with_ids("int32 ids", Tensor.int),
    _with_ids("ids in an array", Tensor.numpy),
    _with_ids("ids in a list", Tensor.tolist),
    _with_ids("ids that repeat", lambda ids: ids % 50),
]


@case("read through a store", FEW_TO_MANY, "rows", "dgl")
def read_store(trial: Trial) -> Contenders:
    import dgl.graphbolt as gb

    table, key = in_ram(trial), ("node", None, "feat")
    ours, ids = fs.FeatureStore({key: table}), trial.fresh_ids(len(table))
    theirs = gb.BasicFeatureStore({key: gb.TorchBasedFeature(table)})
    return {
        OURS: lambda: ours.read(*key, next(ids)),
        "GraphBolt": lambda: theirs.read(*key, next(ids)),
    }


@case("read of a slice", FEW_TO_MANY, "rows")
def read_slice(trial: Trial) -> Contenders:
    table = in_ram(trial)
    feature = fs.Feature(table)
    starts = trial.fresh(lambda: int(trial.rng.integers(len(table) - trial.size)))
    return {
        OURS: lambda: feature[(start := next(starts)) : start + trial.size],
        "clone": lambda: table[(start := next(starts)) : start + trial.size].clone(),
    }


@case("read of a mask", (1_000, 700_000), "rows")
def read_mask(trial: Trial) -> Contenders:
    table = in_ram(trial, trial.size)
    feature, mask = fs.Feature(table), torch.from_numpy(trial.rng.random(trial.size) < 0.3)
    return {OURS: lambda: feature[mask], "indexing": lambda: table[mask]}


@case("read, widening float16", FEW_TO_MANY, "rows")
def read_widened(trial: Trial) -> Contenders:
    table = in_ram(trial, dtype=torch.float16)
    feature, ids = fs.Feature(table), trial.fresh_ids(len(table))
    return {
        OURS: lambda: feature.read(next(ids), dtype=torch.float32),
        "index_select, float": lambda: table.index_select(0, next(ids)).float(),
    }


@case("aggregate", (20, 3_000, 300_000), "rows")
def aggregate(trial: Trial) -> Contenders:
    table, count = in_ram(trial), trial.size // 10
    feature, fresh = fs.Feature(table), trial.fresh_ids(len(table))
    indptr = torch.arange(count + 1) * 10
    indices = torch.from_numpy(trial.rng.integers(trial.size, size=count * 10))

    def by_bags() -> object:
        ids = next(fresh)
        bags = torch.nn.functional.embedding_bag(ids[indices], table, indptr[:-1], mode="sum")
        return table.index_select(0, ids[:count]), bags

    return {
        OURS: lambda: feature.aggregate(next(fresh), indptr, indices, "sum"),
        "embedding_bag": by_bags,
    }


@case("read_async", FEW_TO_MANY, "rows")
def read_async(trial: Trial) -> Contenders:
    table, pool = in_ram(trial), ThreadPoolExecutor(1)
    feature, ids = fs.Feature(table), trial.fresh_ids(len(table))
    return {
        OURS: lambda: next(feature.read_async(next(ids))).wait(),
        "index_select on a thread": lambda: pool.submit(table.index_select, 0, next(ids)).result(),
    }


@case("read of a file's cached rows", FEW_TO_MANY, "rows")
def read_cached(trial: Trial) -> Contenders:
    mapped = np.load(path := on_disk(trial), mmap_mode="r").view(np.ndarray)
    feature = fs.Feature(path, cpu_cache=mapped.nbytes // 2)
    used = trial.rng.permutation(len(mapped))[: len(mapped) // 4]
    feature.read(used)
    ids = trial.fresh(lambda: torch.from_numpy(trial.rng.choice(used, trial.size)))
    return {
        OURS: lambda: feature.read(next(ids)),
        "np.memmap": lambda: torch.from_numpy(mapped.take(next(ids).numpy(), 0)),
    }


@case("read of a file's uncached rows", (1, 100, 3_000), "rows")
def read_cold(trial: Trial) -> Contenders:
    mapped = Mapped(path := on_disk(trial))
    feature = fs.Feature(path, cpu_cache=mapped.array.nbytes // 100)
    ids = trial.fresh_ids(len(feature))
    return {
        OURS: lambda: feature.read(next(ids)),
        "np.memmap": Prepared(
            mapped.evict, lambda: torch.from_numpy(mapped.array.take(next(ids).numpy(), 0))
        ),
    }


@case("open a file and read it whole", (100, 700_000), "rows")
def open_whole(trial: Trial) -> Contenders:
    path = on_disk(trial, trial.size)
    return {OURS: lambda: fs.Feature(path).read(), "np.load": lambda: np.load(path)}


@case("open a file and read a batch", (1_000, 700_000), "rows")
def open_and_read(trial: Trial) -> Contenders:
    path, ids = on_disk(trial, trial.size), np.arange(0, trial.size, 10)
    return {OURS: lambda: fs.Feature(path).read(ids), "np.load": lambda: np.load(path)[ids]}


@case("open many files and read them whole", (10, 1_000), "files")
def open_shards(trial: Trial) -> Contenders:
    paths = [on_disk(trial, trial.scaled(300), f"{i}.npy") for i in range(trial.size)]
    return {
        OURS: lambda: fs.Feature(paths).read(),
        "np.load, concatenate": lambda: np.concatenate([np.load(path) for path in paths]),
    }


@case("open a column-major file and read a batch", (1_000, 300_000), "rows")
def open_by_columns(trial: Trial) -> Contenders:
    np.save(path := trial.folder / "table.npy", np.asfortranarray(in_ram(trial, trial.size)))
    ids = trial.rng.integers(trial.size, size=trial.size // 2)
    return {OURS: lambda: fs.Feature(path).read(ids), "np.load": lambda: np.load(path)[ids]}


@case("prefetch, 50 batches from a file", (100, 3_000), "rows a batch")
def prefetch(trial: Trial) -> Contenders:
    table = np.load(path := on_disk(trial), mmap_mode="r")
    stores = [fs.FeatureStore({"x": path}, cpu_cache=table.nbytes // 10) for _ in range(2)]
    ids = trial.fresh_ids(len(table))

    def read(store: fs.FeatureStore, ahead: bool) -> None:
        batches = (next(ids) for _ in range(50))
        for batch in store.prefetch(batches, lambda batch: batch) if ahead else batches:
            store["x"].read(batch)

    return {OURS: lambda: read(stores[0], True), "plain reads": lambda: read(stores[1], False)}
