"""A feature across two ranks, which make each call at the same time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import featstore as fs
from bench.all_to_all import AllToAll
from bench.calls._cases import OURS, Contenders, Trial, case
from bench.calls._ranks import RANKS, on_ranks
from bench.calls._tables import ROWS, in_ram, on_disk

SIZES = (3_000, 100_000)


def _own_rows(table: Any) -> Any:
    each = -(-len(table) // RANKS)
    return table[dist.get_rank() * each :][:each]


def _own_ids(trial: Trial, stop: int) -> Iterator[Tensor]:
    shift = dist.get_rank() * stop // 3
    return trial.fresh(
        lambda: torch.from_numpy((trial.rng.integers(stop, size=trial.size) + shift) % stop)
    )


def _read(trial: Trial, stack: ExitStack) -> Contenders:
    table = in_ram(trial, trial.scaled(ROWS) // RANKS * RANKS)
    own, ids = _own_rows(table), _own_ids(trial, len(table))
    feature = stack.enter_context(fs.Feature(table, own.nbytes, group=dist.group.WORLD))
    theirs = partial(AllToAll(len(own)).read, partial(own.index_select, 0))
    return {OURS: lambda: feature.read(next(ids)), "all_to_all": lambda: theirs(next(ids))}


def _read_cached(trial: Trial, stack: ExitStack) -> Contenders:
    """The rival's owners have our cache over their rows, with the same budget."""
    path = trial.folder / "table.npy"
    own, budget = _own_rows(np.load(path, mmap_mode="r")), path.stat().st_size // 4 // RANKS
    np.save(own_path := trial.folder / f"{dist.get_rank()}.npy", own)
    os.sync()
    feature = stack.enter_context(fs.Feature(path, budget, group=dist.group.WORLD))
    owner, ids = stack.enter_context(fs.Feature(own_path, budget)), _own_ids(trial, len(feature))
    theirs = partial(AllToAll(len(own)).read, owner.read)
    return {OURS: lambda: feature.read(next(ids)), "all_to_all": lambda: theirs(next(ids))}


def _update(trial: Trial, stack: ExitStack) -> Contenders:
    table = in_ram(trial, trial.scaled(ROWS) // RANKS * RANKS)
    own, values, ids = _own_rows(table), in_ram(trial, trial.size), _own_ids(trial, len(table))
    feature = stack.enter_context(
        fs.Feature(table, own.nbytes, group=dist.group.WORLD, writable=True)
    )
    theirs = partial(AllToAll(len(own)).update, own.clone(), values)  # `own` is part of our source.

    def ours() -> None:
        feature.update(values, next(ids))
        feature.sync()

    return {OURS: ours, "all_to_all": lambda: theirs(next(ids))}


@case("read across ranks, on one host", SIZES, "rows", at_least=2)
def read_mapped(trial: Trial) -> Contenders:
    return on_ranks(_read, trial)


@case("read across ranks, 25% cached", SIZES, "rows")
def read_cached(trial: Trial) -> Contenders:
    on_disk(trial, trial.scaled(ROWS) // RANKS * RANKS)
    return on_ranks(_read_cached, trial)


@case("update across ranks, and sync", SIZES, "rows")
def update(trial: Trial) -> Contenders:
    return on_ranks(_update, trial)
