"""Features, graphs and item samplers across two ranks, which make each call at the same time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import featstore as fs
from bench.all_to_all import AllToAll
from bench.calls._cases import OURS, Contenders, Trial, case
from bench.calls._ranks import RANKS, on_ranks
from bench.calls._tables import ROWS, in_ram, on_disk
from featstore.runtime import shared_memory

SIZES = (1, 100, 3_000, 100_000)
EDGES_PER_NODE = 20
BATCH_SIZE = 1024


def _own_rows(table: Any) -> Any:
    each = -(-len(table) // RANKS)
    return table[dist.get_rank() * each :][:each]


def _spread(source: Any, cpu_cache: int, is_one_host: bool, **options: Any) -> fs.Feature:
    """Ranks that cannot map each other's memory behave as separate hosts."""
    with mock.patch.object(
        shared_memory, "attach", shared_memory.attach if is_one_host else lambda _: None
    ):
        return fs.Feature(source, cpu_cache, group=dist.group.WORLD, **options)


def _own_ids(trial: Trial, stop: int) -> Iterator[Tensor]:
    shift = dist.get_rank() * stop // 3
    return trial.fresh(
        lambda: torch.from_numpy((trial.rng.integers(stop, size=trial.size) + shift) % stop)
    )


def _read(is_one_host: bool, trial: Trial, stack: ExitStack) -> Contenders:
    table = in_ram(trial, trial.scaled(ROWS) // RANKS * RANKS)
    own, ids = _own_rows(table), _own_ids(trial, len(table))
    feature = stack.enter_context(_spread(table, own.nbytes, is_one_host))
    theirs = partial(AllToAll(len(own)).read, partial(own.index_select, 0))
    return {OURS: lambda: feature.read(next(ids)), "all_to_all": lambda: theirs(next(ids))}


def _read_cached(trial: Trial, stack: ExitStack) -> Contenders:
    """The rival's owners have our cache over their rows, with the same budget."""
    path = trial.folder / "table.npy"
    own, budget = _own_rows(np.load(path, mmap_mode="r")), path.stat().st_size // 4 // RANKS
    np.save(own_path := trial.folder / f"{dist.get_rank()}.npy", own)
    os.sync()
    feature = stack.enter_context(_spread(path, budget, is_one_host=True))
    owner, ids = stack.enter_context(fs.Feature(own_path, budget)), _own_ids(trial, len(feature))
    theirs = partial(AllToAll(len(own)).read, owner.read)
    return {OURS: lambda: feature.read(next(ids)), "all_to_all": lambda: theirs(next(ids))}


def _update(trial: Trial, stack: ExitStack) -> Contenders:
    table = in_ram(trial, trial.scaled(ROWS) // RANKS * RANKS)
    own, values, ids = _own_rows(table), in_ram(trial, trial.size), _own_ids(trial, len(table))
    feature = stack.enter_context(_spread(table, own.nbytes, is_one_host=True, writable=True))
    theirs = partial(AllToAll(len(own)).update, own.clone(), values)  # `own` is part of our source.

    def ours() -> None:
        feature.update(values, next(ids))
        feature.sync()

    return {OURS: ours, "all_to_all": lambda: theirs(next(ids))}


def _build(trial: Trial, stack: ExitStack) -> Contenders:
    path: Path = trial.folder / "table.npy"

    def theirs() -> None:
        group = dist.new_group()
        np.array(_own_rows(np.load(path, mmap_mode="r")))
        dist.barrier(group)
        dist.destroy_process_group(group)

    return {
        OURS: lambda: fs.Feature(path, path.stat().st_size, group=dist.group.WORLD).close(),
        "new_group and np.load": theirs,
    }


def _share_graph(trial: Trial, stack: ExitStack) -> Contenders:
    import dgl.graphbolt as gb

    nodes = max(trial.size // EDGES_PER_NODE, 1)
    indptr = torch.arange(nodes + 1) * trial.size // nodes
    indices = torch.from_numpy(trial.rng.integers(nodes, size=trial.size, dtype=np.int32))
    ours, graph = fs.Graph.from_csc(indptr, indices), gb.fused_csc_sampling_graph(indptr, indices)

    def theirs() -> object:
        name, is_first = trial.folder.name, dist.get_rank() == 0
        held = graph.copy_to_shared_memory(name) if is_first else None
        dist.barrier()
        held = held if is_first else gb.load_from_shared_memory(name)
        dist.barrier()
        return held

    return {OURS: lambda: fs.share_graph(lambda: ours), "GraphBolt": theirs}


def _samplers(trial: Trial) -> Contenders:
    import dgl.graphbolt as gb

    items = torch.from_numpy(trial.rng.permutation(trial.size))
    return {
        name: partial(
            library.DistributedItemSampler,
            library.ItemSet(items, names="seeds"),
            BATCH_SIZE,
            shuffle=True,
        )
        for name, library in ((OURS, fs), ("GraphBolt", gb))
    }


def _build_sampler(trial: Trial, stack: ExitStack) -> Contenders:
    return _samplers(trial)


def _epoch(trial: Trial, stack: ExitStack) -> Contenders:
    samplers: dict[str, Any] = {name: build() for name, build in _samplers(trial).items()}
    return {name: partial(list, sampler) for name, sampler in samplers.items()}


@case("read across ranks, on one host", SIZES, "rows", at_least=2)
def read_mapped(trial: Trial) -> Contenders:
    return on_ranks(partial(_read, True), trial)


@case("read across ranks, by requests", SIZES, "rows")
def read_asked(trial: Trial) -> Contenders:
    return on_ranks(partial(_read, False), trial)


@case("read across ranks, 25% cached", SIZES[:-1], "rows")
def read_cached(trial: Trial) -> Contenders:
    on_disk(trial, trial.scaled(ROWS) // RANKS * RANKS)
    return on_ranks(_read_cached, trial)


@case("update across ranks, and sync", SIZES, "rows")
def update(trial: Trial) -> Contenders:
    return on_ranks(_update, trial)


@case("build and close a feature across ranks", (1_000, 500_000), "rows")
def build(trial: Trial) -> Contenders:
    on_disk(trial, trial.size)
    return on_ranks(_build, trial)


@case("share_graph", (10_000, 30_000_000), "edges", "dgl")
def share_graph(trial: Trial) -> Contenders:
    return on_ranks(_share_graph, trial)


@case("build a DistributedItemSampler", (1_000, 1_000_000), "items", "dgl")
def build_sampler(trial: Trial) -> Contenders:
    return on_ranks(_build_sampler, trial)


@case("an epoch of a DistributedItemSampler", (3_000, 1_000_000), "items", "dgl")
def epoch(trial: Trial) -> Contenders:
    return on_ranks(_epoch, trial)
