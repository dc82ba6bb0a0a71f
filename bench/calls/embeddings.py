"""A trainable table and its checkpoints. The suite `embedding` has steps on disk."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import featstore as fs
from bench.calls._cases import OURS, Contenders, Prepared, Trial, case
from bench.calls._tables import in_ram
from bench.workloads import drop_page_cache, sync

TABLE_ROWS = (20_000, 300_000)


def _pair(table: Tensor) -> tuple[fs.Embedding, torch.nn.Embedding, Any]:
    """Return our embedding and torch's with the same rows, and torch's optimizer."""
    ours = fs.Embedding(*table.shape, fs.SparseAdam(lr=0.01))
    ours.assign(table)
    theirs = torch.nn.Embedding.from_pretrained(table, freeze=False, sparse=True)
    return ours, theirs, torch.optim.SparseAdam(theirs.parameters(), lr=0.01)


def _step(embedding: Callable[..., Tensor], optimizer: Any, ids: Tensor, gradient: Tensor) -> None:
    optimizer.zero_grad()
    embedding(ids).backward(gradient)
    optimizer.step()


def _trained(trial: Trial) -> tuple[fs.Embedding, torch.nn.Embedding, Any]:
    """As `_pair`, with optimizer state that is not zeros, which some disks skip."""
    ours, theirs, optimizer = _pair(in_ram(trial, trial.size))
    for pair in ((ours, ours.optimizer), (theirs, optimizer)):
        _step(*pair, torch.arange(trial.size), in_ram(trial, trial.size))
    return ours, theirs, optimizer


def _torch_save(trial: Trial, embedding: torch.nn.Embedding, optimizer: Any) -> None:
    """Like our `save`, it writes all or nothing, and returns once the file is on the disk."""
    torch.save([embedding.state_dict(), optimizer.state_dict()], draft := trial.folder / "draft")
    sync(draft)
    os.replace(draft, trial.folder / "torch.pt")
    sync(trial.folder)


@case("Embedding, a step of Adam", (3_000, 100_000), "ids", "dgl")
def step(trial: Trial) -> Contenders:
    import dgl

    table = in_ram(trial, trial.scaled(400_000))
    ours, theirs, optimizer = _pair(table)
    nodes = dgl.nn.NodeEmbedding(*table.shape, secrets.token_hex(8), lambda t: t.copy_(table))
    contenders = {
        OURS: (ours, ours.optimizer),
        "torch": (theirs, optimizer),
        "DGL": (nodes, dgl.optim.SparseAdam([nodes], lr=0.01)),
    }
    ids = trial.fresh_ids(len(table))
    gradient, first = in_ram(trial, trial.size), next(ids)
    for contender in contenders.values():
        _step(*contender, first, gradient)
    torch.testing.assert_close(ours(first), theirs(first), rtol=1e-3, atol=1e-3)
    return {
        name: partial(lambda pair: _step(*pair, next(ids), gradient), pair)
        for name, pair in contenders.items()
    }


@case("Embedding.save", TABLE_ROWS, "rows")
def save(trial: Trial) -> Contenders:
    ours, *theirs = _trained(trial)
    return {
        OURS: lambda: ours.save(trial.folder / "ours"),
        "torch.save": lambda: _torch_save(trial, *theirs),
    }


@case("Embedding.load", TABLE_ROWS, "rows")
def load(trial: Trial) -> Contenders:
    """A run resumes in a new job, whose page cache has none of the checkpoint."""
    ours, theirs, optimizer = _trained(trial)
    ours.save(trial.folder / "ours")
    _torch_save(trial, theirs, optimizer)

    def forget() -> None:
        for path in filter(os.path.isfile, trial.folder.rglob("*")):
            drop_page_cache(path)

    def torch_load() -> None:
        rows, state = torch.load(trial.folder / "torch.pt", weights_only=True)
        theirs.load_state_dict(rows)
        optimizer.load_state_dict(state)

    return {
        OURS: Prepared(forget, lambda: ours.load(trial.folder / "ours")),
        "torch.load": Prepared(forget, torch_load),
    }


@case("Embedding, a step with GradScaler and clipping", (500, 50_000), "ids")
def scaled_step(trial: Trial) -> Contenders:
    ours, theirs, optimizer = _pair(in_ram(trial, trial.scaled(400_000)))
    ids, weights = trial.fresh_ids(ours.num_embeddings), in_ram(trial, trial.size)

    def clip_sparse() -> None:
        """Torch's `clip_grad_norm_` refuses a sparse gradient."""
        theirs.weight.grad = theirs.weight.grad.coalesce()
        values = theirs.weight.grad.values()
        values /= values.norm().clamp(min=1)

    def run(embedding: Any, optimizer: Any, scaler: Any, clip: Callable[[], object]) -> None:
        embedding.zero_grad()
        scaler.scale((embedding(next(ids)) * weights).mean()).backward()
        scaler.unscale_(optimizer)
        clip()
        scaler.step(optimizer)
        scaler.update()

    clip = partial(torch.nn.utils.clip_grad_norm_, list(ours.parameters()), 1)
    return {
        OURS: partial(run, ours, ours.optimizer, torch.amp.GradScaler("cpu"), clip),
        "torch": partial(run, theirs, optimizer, torch.amp.GradScaler("cpu"), clip_sparse),
    }
