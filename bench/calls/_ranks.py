"""Cases that two ranks run together, on one thread each and over the loopback."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import socket
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from bench.calls._cases import Contenders, Seconds, Trial

RANKS = 2
_LOOPBACK = "127.0.0.1"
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
def _start() -> tuple[dist.TCPStore, list[Connection]]:
    """They meet at a store that is served from outside, as under torchrun."""
    server = socket.create_server((_LOOPBACK, 0))
    port, context, ranks = server.getsockname()[1], multiprocessing.get_context("spawn"), []
    store = dist.TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
    )
    for rank in range(RANKS):
        ours, theirs = context.Pipe()
        context.Process(target=_obey, args=(rank, port, theirs), daemon=True).start()
        ranks.append(ours)
    return store, ranks


def _obey(rank: int, port: int, orders: Connection) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=dist.TCPStore(_LOOPBACK, port), rank=rank, world_size=RANKS
    )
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
