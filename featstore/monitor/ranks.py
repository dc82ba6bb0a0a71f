"""The monitor's collectives. All run on the caller's thread, in step with the model's own."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import socket
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from featstore.monitor.memory import METRIC_KEYS
from featstore.monitor.traffic import TRAFFIC_KEYS

T = TypeVar("T")

RETRIES_KEY = "memory/alloc_retries"
HOST_TOTAL_KEY = "memory/host_total_mem"
_KEYS = [*(key for keys in METRIC_KEYS.values() for key in keys), RETRIES_KEY, *TRAFFIC_KEYS]


class RankGroup:
    """A process group. None means the default group while there is one, or else this process."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that this rank is in, not {group!r}")
        self._group = group
        self._rank = dist.get_rank() if _distributed() else 0

    @property
    def rank(self) -> int:
        """The global rank, which is how launchers and logs name a process.

        It outlives the group: a rank still reports after `destroy_process_group()`.
        """
        with contextlib.suppress(ValueError, RuntimeError):  # Destroyed by another thread just now.
            if _distributed():
                self._rank = dist.get_rank()
        return self._rank

    def collectives_entered(self) -> int | None:
        """Reads a counter on the host: it sends nothing and waits for nothing."""
        try:
            group: Any = self._group or dist.group.WORLD
            return int(group._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):  # No group, or a back end that does not count.
            return None

    def gather(self, value: T) -> list[T]:
        values = [value] * self._size()
        if len(values) > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def aggregate(self, metrics: dict[str, float]) -> dict[str, float]:
        """Returns each metric's statistics over the ranks that have it, from one collective."""
        row = [self.rank, _host_id(), *(metrics.get(key, math.nan) for key in _KEYS)]
        ranks, hosts, *columns = self._gather_row(row).T
        by_key = dict(zip(_KEYS, columns, strict=True))
        result = {}
        for key, column in by_key.items():
            pairs = zip(ranks.astype(int).tolist(), column.tolist(), strict=True)
            if known := {rank: value for rank, value in pairs if not math.isnan(value)}:
                result.update({f"{key}_{name}": v for name, v in summarize(known).items()})

        # Proportional sizes add up: a page that k ranks share counts 1/k in each.
        shares = by_key["memory/current_proportional_mem"]
        totals = {host: float(shares[hosts == host].sum()) for host in set(hosts.tolist())}
        result[HOST_TOTAL_KEY] = totals[_host_id()]
        result[f"{HOST_TOTAL_KEY}_max"] = max(totals.values())
        return result

    def _size(self) -> int:
        return dist.get_world_size(self._group) if _distributed() else 1

    def _gather_row(self, row: list[float]) -> np.typing.NDArray[np.float64]:
        if self._size() == 1:
            return np.array([row], dtype=np.float64)
        # A group with no CPU back end is NCCL's, so CUDA is in use already.
        device = "cpu" if "cpu:" in dist.get_backend_config(self._group) else "cuda"
        rows = torch.empty(self._size(), len(row), dtype=torch.float64, device=device)
        dist.all_gather(list(rows), rows.new_tensor(row), group=self._group)
        return rows.cpu().numpy()


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


@functools.cache
def _host_id() -> int:
    """Returns a hash of the host's name in 48 bits, which a float64 carries exactly."""
    return int.from_bytes(hashlib.sha256(socket.gethostname().encode()).digest()[:6], "big")


def summarize(by_rank: dict[int, float]) -> dict[str, float]:
    values = by_rank.values()
    total = sum(values)
    return {
        "min": min(values),
        "avg": total / len(values),
        "max": max(values),
        "max_rank": max(by_rank, key=by_rank.__getitem__),
        "sum": total,
    }
