"""Trainable tables and their checkpoints. The suite `embedding` has bare steps on disk."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

import featstore as fs
from bench.calls._cases import OURS, Contenders, Prepared, Trial, case
from bench.calls._tables import FEW_TO_MANY, WIDTH, in_ram
from bench.workloads import drop_page_cache
from featstore.storage.atomic import sync_path

_STEP_SIZES = (1, 300, 100_000)
_TABLE_SIZES = (1_000, 300_000)
_RULES: dict[str, tuple[Any, Any]] = {
    "SGD": (fs.SparseSGD, torch.optim.SGD),
    "Adagrad": (fs.SparseAdagrad, torch.optim.Adagrad),
    "Adam": (fs.SparseAdam, torch.optim.SparseAdam),
}


def _pair(table: Tensor, rule: str, **options: Any) -> tuple[fs.Embedding, torch.nn.Embedding, Any]:
    """Ours and torch's, with the same rows, and torch's optimizer."""
    ours = fs.Embedding(*table.shape, _RULES[rule][0](lr=0.01), **options)
    ours.assign(table)
    theirs = torch.nn.Embedding.from_pretrained(table, freeze=False, sparse=True)
    return ours, theirs, _RULES[rule][1](theirs.parameters(), lr=0.01)


def _step(embedding: Callable[..., Tensor], optimizer: Any, ids: Tensor, gradient: Tensor) -> None:
    optimizer.zero_grad()
    embedding(ids).backward(gradient)
    optimizer.step()


def _steps(rule: str, skew: int, trial: Trial) -> Contenders:
    import dgl

    table = in_ram(trial, trial.scaled(400_000))
    ours, theirs, optimizer = _pair(table, rule)
    contenders = {OURS: (ours, ours.optimizer), "torch": (theirs, optimizer)}
    if rule != "SGD":  # DGL has none.
        nodes = dgl.nn.NodeEmbedding(*table.shape, secrets.token_hex(8), lambda t: t.copy_(table))
        contenders["DGL"] = nodes, getattr(dgl.optim, f"Sparse{rule}")([nodes], lr=0.01)
    places = trial.rng.permutation(len(table))
    ranks = partial(trial.rng.random, trial.size)
    ids = trial.fresh(lambda: torch.from_numpy(places[(len(table) * ranks() ** skew).astype(int)]))
    gradient, first = in_ram(trial, trial.size), next(ids)
    for contender in contenders.values():
        _step(*contender, first, gradient)
    torch.testing.assert_close(ours(first), theirs(first), rtol=1e-3, atol=1e-3)
    return {
        name: partial(lambda pair: _step(*pair, next(ids), gradient), pair)
        for name, pair in contenders.items()
    }


STEPS = [
    case(f"a step of {rule}{kind}", _STEP_SIZES, "ids", "dgl")(partial(_steps, rule, skew))
    for rule, kind, skew in [*((rule, "", 1) for rule in _RULES), ("Adam", ", ids repeated", 12)]
]


@case("forward, with no gradient", FEW_TO_MANY, "ids")
def forward(trial: Trial) -> Contenders:
    ours, theirs, _ = _pair(table := in_ram(trial), "SGD")
    ids, infer = trial.fresh_ids(len(table)), torch.no_grad()
    return {OURS: infer(lambda: ours(next(ids))), "torch": infer(lambda: theirs(next(ids)))}


@case("building, to the first step of Adam", _TABLE_SIZES, "rows")
def build(trial: Trial) -> Contenders:
    """Torch makes the optimizer's state in that step."""
    ids, gradient = torch.tensor([0]), torch.ones(1, WIDTH)

    def ours() -> None:
        with fs.Embedding(trial.size, WIDTH, fs.SparseAdam()) as embedding:
            _step(embedding, embedding.optimizer, ids, gradient)

    def theirs() -> None:
        embedding = torch.nn.Embedding(trial.size, WIDTH, sparse=True)
        _step(embedding, torch.optim.SparseAdam(embedding.parameters()), ids, gradient)

    return {OURS: ours, "torch": theirs}


def _on_disk(trial: Trial, rows: int) -> dict[str, Any]:
    """The options that cache a tenth of a table and its state."""
    return {"cpu_cache": rows * 12 * WIDTH // 10, "directory": trial.folder}


@case("prefetch, for 12 steps on disk", (100, 2_000), "ids")
def prefetch(trial: Trial) -> Contenders:
    """The model leaves the CPU idle, as one on a GPU does, for about as long as the reads take."""
    table, gradient = in_ram(trial, trial.scaled(300_000)), in_ram(trial, trial.size)
    ours, ids = _pair(table, "Adam", **_on_disk(trial, len(table)))[0], trial.fresh_ids(len(table))

    def train(batches: Iterable[Tensor]) -> None:
        for batch in batches:
            time.sleep(5e-6 * len(batch))
            _step(ours, ours.optimizer, batch, gradient)

    return {
        OURS: lambda: train(ours.prefetch(islice(ids, 12), lambda batch: batch)),
        "without it": lambda: train(islice(ids, 12)),
    }


def _trained(trial: Trial, on_disk: bool = False) -> tuple[fs.Embedding, torch.nn.Embedding, Any]:
    """With state that is not zeros, which some disks skip."""
    options = _on_disk(trial, trial.size) if on_disk else {}
    ours, theirs, optimizer = _pair(in_ram(trial, trial.size), "Adam", **options)
    for pair in ((ours, ours.optimizer), (theirs, optimizer)):
        _step(*pair, torch.arange(trial.size), in_ram(trial, trial.size))
    return ours, theirs, optimizer


def _restart(theirs: torch.nn.Embedding, optimizer: Any, rows: Tensor) -> None:
    theirs.weight.detach().copy_(rows)
    for moment in ("exp_avg", "exp_avg_sq"):
        optimizer.state[theirs.weight][moment].zero_()


@case("assign", _TABLE_SIZES, "rows", at_least=0.5)
def assign(trial: Trial) -> Contenders:
    (ours, *theirs), rows = _trained(trial), in_ram(trial, trial.size)
    return {OURS: lambda: ours.assign(rows), "copy_ and zero_": lambda: _restart(*theirs, rows)}


@case("assign, from wholegraph_files", _TABLE_SIZES, "rows")
def assign_from_files(trial: Trial) -> Contenders:
    ours, *theirs = _trained(trial)
    paths = [trial.folder / f"saved_embedding_tensor_part_{rank}_of_4" for rank in range(4)]
    for path, part in zip(paths, in_ram(trial, trial.size).tensor_split(4), strict=True):
        part.numpy().tofile(path)
        sync_path(path)

    def by_hand() -> None:
        rows = np.concatenate([np.fromfile(path, np.float32) for path in paths])
        _restart(*theirs, torch.from_numpy(rows).view(-1, WIDTH))

    return {
        OURS: lambda: ours.assign(fs.wholegraph_files(trial.folder / "saved", WIDTH)),
        "np.fromfile": by_hand,
    }


def _torch_save(trial: Trial, embedding: torch.nn.Embedding, optimizer: Any) -> None:
    """As ours: all or nothing, and on the disk when it returns."""
    torch.save([embedding.state_dict(), optimizer.state_dict()], draft := trial.folder / "draft")
    sync_path(draft)
    os.replace(draft, trial.folder / "torch.pt")
    sync_path(trial.folder)


def _save(on_disk: bool, trial: Trial) -> Contenders:
    ours, *theirs = _trained(trial, on_disk)
    return {
        OURS: lambda: ours.save(trial.folder / "ours"),
        "torch.save": lambda: _torch_save(trial, *theirs),
    }


def _from_disk(trial: Trial, **calls: Callable[[], object]) -> Contenders:
    """A run resumes in a new job, whose page cache has none of the checkpoint."""

    def forget() -> None:
        for path in filter(os.path.isfile, trial.folder.rglob("*")):
            drop_page_cache(path)

    return {name: Prepared(forget, call) for name, call in calls.items()}


def _load(on_disk: bool, trial: Trial) -> Contenders:
    """Torch checks no checksum."""
    ours, theirs, optimizer = _trained(trial, on_disk)
    ours.save(trial.folder / "ours")
    _torch_save(trial, theirs, optimizer)

    def torch_load() -> None:
        rows, state = torch.load(trial.folder / "torch.pt", weights_only=True)
        theirs.load_state_dict(rows)
        optimizer.load_state_dict(state)

    calls = {OURS: lambda: ours.load(trial.folder / "ours"), "torch.load": torch_load}
    return _from_disk(trial, **calls)


CHECKPOINTS = [
    case(f"{name}{where}", _TABLE_SIZES, "rows", at_least=target)(partial(prepare, bool(where)))
    for name, prepare in (("save", _save), ("load", _load))
    # Torch's table is in memory, while ours also passes through its working file.
    for where, target in (("", 1), (", a table on disk", 0.5))
]


@case("reading checkpoint_files", _TABLE_SIZES, "rows")
def read_checkpoint(trial: Trial) -> Contenders:
    ours, theirs, optimizer = _trained(trial)
    ours.save(trial.folder / "ours")
    _torch_save(trial, theirs, optimizer)

    def torch_load() -> Tensor:
        rows, _ = torch.load(trial.folder / "torch.pt", weights_only=True, mmap=True)
        return torch.clone(rows["weight"])

    calls = {
        OURS: lambda: fs.Feature(fs.checkpoint_files(trial.folder / "ours"), 0).read(),
        "torch.load": torch_load,
    }
    return _from_disk(trial, **calls)
