"""Cases that two ranks run together, on one thread each and over the loopback."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from bench.calls._cases import Contenders, Seconds, Trial

RANKS = 2
OnRank = Callable[[Trial, contextlib.ExitStack], Contenders]
"""Prepares one rank's contenders. What it enters in the stack is closed after the trial."""


def on_ranks(prepare: OnRank, trial: Trial) -> Contenders:
    """Contenders that run on all ranks at once, and take as long as the slowest."""

    def call(name: str) -> Seconds:
        return Seconds(max(_tell_all(name)))

    return {name: functools.partial(call, name) for name in _tell_all((prepare, trial))[0]}


def _tell_all(order: object) -> list[Any]:
    _, ranks = _start()
    for rank in ranks:
        rank.send(order)
    return [rank.recv() for rank in ranks]


@functools.cache
def _start() -> tuple[tempfile.TemporaryDirectory[str], list[Connection]]:
    folder, context, ranks = tempfile.TemporaryDirectory(), multiprocessing.get_context("spawn"), []
    for rank in range(RANKS):
        ours, theirs = context.Pipe()
        context.Process(target=_obey, args=(rank, Path(folder.name), theirs), daemon=True).start()
        ranks.append(ours)
    return folder, ranks


def _obey(rank: int, folder: Path, orders: Connection) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "meet").as_uri(), rank=rank, world_size=RANKS)
    contenders: Contenders = {}
    with contextlib.ExitStack() as stack:
        while True:
            if isinstance(order := orders.recv(), str):
                dist.barrier()
                start = time.perf_counter()
                contenders[order]()
                orders.send(time.perf_counter() - start)
            else:
                stack.close()
                prepare, trial = order
                contenders = prepare(trial, stack)
                orders.send(list(contenders))
