"""Reads and updates of features, through our own interface, GraphBolt's and PyG's."""

from __future__ import annotations

import numpy as np
import torch

import featstore as fs
from bench.calls._cases import OURS, Contenders, Trial, case
from bench.calls._tables import BATCH_ROWS, in_ram, on_disk

KEY = ("node", None, "feat")
FANOUT = 10


@case("FeatureStore.read, in RAM", BATCH_ROWS, "rows", "dgl")
def read_store(trial: Trial) -> Contenders:
    import dgl.graphbolt as gb

    table = in_ram(trial)
    ours, ids = fs.FeatureStore({KEY: table}), trial.fresh_ids(len(table))
    theirs = gb.BasicFeatureStore({KEY: gb.TorchBasedFeature(table)})
    return {
        OURS: lambda: ours.read(*KEY, next(ids)),
        "GraphBolt": lambda: theirs.read(*KEY, next(ids)),
    }


@case("FeatureStore.update, in RAM", BATCH_ROWS, "rows", "dgl")
def update_store(trial: Trial) -> Contenders:
    import dgl.graphbolt as gb

    table, values = in_ram(trial), in_ram(trial, trial.size)
    ours, ids = fs.FeatureStore({KEY: table}), trial.fresh_ids(len(table))
    theirs = gb.BasicFeatureStore({KEY: gb.TorchBasedFeature(table.clone())})
    return {
        OURS: lambda: ours.update(*KEY, values, next(ids)),
        "GraphBolt": lambda: theirs.update(*KEY, values, next(ids)),
    }


@case("PyG's get_tensor, in RAM", BATCH_ROWS, "rows", "pyg")
def get_tensor(trial: Trial) -> Contenders:
    from torch_geometric.data import HeteroData

    from featstore.interop import pyg

    table, ours, theirs = in_ram(trial), pyg.FeatureStore(), HeteroData()
    ids = trial.fresh_ids(len(table))
    for store in (ours, theirs):
        store.put_tensor(table, "a", "x", None)
    return {
        OURS: lambda: ours.get_tensor("a", "x", next(ids)),
        "HeteroData": lambda: theirs.get_tensor("a", "x", next(ids)),
    }


@case("Feature.aggregate, in RAM", BATCH_ROWS, "rows")
def aggregate(trial: Trial) -> Contenders:
    return sums_of_neighbors(trial, in_ram(trial))


def sums_of_neighbors(trial: Trial, table: torch.Tensor) -> Contenders:
    """Both contenders give the table's own dtype."""
    count = trial.size // FANOUT
    feature, fresh = fs.Feature(table), trial.fresh_ids(len(table))
    indptr = torch.arange(count + 1) * FANOUT
    indices = torch.from_numpy(trial.rng.integers(trial.size, size=count * FANOUT))

    def by_bags() -> object:
        ids = next(fresh)
        bags = torch.nn.functional.embedding_bag(ids[indices], table, indptr[:-1], mode="sum")
        return table.index_select(0, ids[:count]), bags

    return {
        OURS: lambda: feature.aggregate(next(fresh), indptr, indices, "sum", dtype=table.dtype),
        "embedding_bag": by_bags,
    }


@case("Feature.read, of a file's cached rows", BATCH_ROWS, "rows")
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


@case("Feature.update of a file, and flush", BATCH_ROWS, "rows")
def update_file(trial: Trial) -> Contenders:
    feature = fs.Feature(on_disk(trial), cpu_cache=0, writable=True)
    mapped = np.load(on_disk(trial, name="theirs.npy"), mmap_mode="r+")
    values, ids = in_ram(trial, trial.size), trial.fresh_ids(len(feature))

    def ours() -> None:
        feature.update(values, next(ids))
        feature.flush()

    def theirs() -> None:
        mapped[next(ids).numpy()] = values.numpy()
        mapped.flush()

    return {OURS: ours, "np.memmap": theirs}
