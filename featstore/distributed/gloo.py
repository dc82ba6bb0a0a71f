"""All that is taken from the private parts of `torch.distributed`, and from gloo."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


def timeout_of(group: Any) -> timedelta:
    timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    return timeout


def private_store(group: Any) -> Any:
    """A part of the group's key-value store, the same at each rank's n-th call."""
    c10d: Any = dist.distributed_c10d
    _, store = c10d._world.pg_map[group]
    number = store.add(f"featstore/channels-of-{group.rank()}", 1)
    return c10d.PrefixStore(f"featstore/{number}", store)


class Gloo:
    """Collective to create. Unlike `new_group`, it involves no other ranks or back end."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._peers = set(range(size)) - {rank}

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        out = torch.from_numpy(np.empty((sum(received), *rows.shape[1:]), rows.numpy().dtype))
        self._group.alltoall_base(out, rows, list(received), list(sent)).wait()
        return out

    def cut(self) -> None:
        """Gloo has no call for it, but closes an interface's connections if a receive times out."""
        interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1
        for tag in range(interfaces):  # A tag picks one.
            for peer in self._peers:
                with contextlib.suppress(RuntimeError):
                    nothing = torch.empty(1, device="cpu")
                    self._group.recv([nothing], peer, tag).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        self._group = None
