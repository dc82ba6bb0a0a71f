"""How much host memory and how many cores this process may use, and how users write sizes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import numbers
import os
import re
import resource
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch.distributed as dist

_UNITS = {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024), ("i", 1024))
} | {"": 1, "b": 1}


class _MemoryFiles(NamedTuple):
    """How one version of control groups reports on memory."""

    controller: str
    limits: tuple[str, ...]
    usage: str
    reclaimable: str
    """A pattern for the statistics of file pages, which the system can drop."""


_MEMORY_FILES = (
    # Past `memory.high` a process is not killed, but slowed to a crawl.
    _MemoryFiles("", ("memory.max", "memory.high"), "memory.current", "(?:in)?active_file"),
    _MemoryFiles(
        "memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_(?:in)?active_file"
    ),
)
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
_NO_LIMIT = 1 << 62  # Version 1 writes a larger number for "max".
_LOCAL_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
PROC_CGROUP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def parse_bytes(amount: int | float | str, name: str = "size") -> int:
    """Bytes from a number, or from text such as "512MiB" or "1.5 GB"."""
    size: Any = -1
    if isinstance(amount, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", amount.lower())
        if match and match[2] in _UNITS:
            size = Decimal(match[1]) * _UNITS[match[2]]
    elif isinstance(amount, numbers.Real) and not isinstance(amount, bool):
        size = amount
    # A fraction of a byte was surely meant as a share of something.
    if size == 0 or 1 <= size < 2**63:
        return int(size)
    raise ValueError(f'{name} must be a number of bytes or text such as "8GiB", not {amount!r}')


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


@functools.cache
def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_limits())])


def available_memory() -> int:
    room = (max(limit - used, 0) for limit, used in (*_cgroup_limits(), *_process_limits()))
    return min([psutil.virtual_memory().available, *room])


def allowed_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def within_cpu_quota(threads: int) -> int:
    """At most the cores that a container's quota pays for. More threads would stall them all."""
    for controller, names in _QUOTA_FILES.items():
        for folder in _cgroups(controller):
            with contextlib.suppress(OSError, ValueError):  # Not mounted here, or "max".
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                threads = min(threads, math.ceil(quota / period)) if quota > 0 else threads
    return threads


def local_ranks() -> int:
    """How many ranks share this host. Without a launcher's word, all are assumed to."""
    for variable in _LOCAL_RANK_COUNTS:
        if os.environ.get(variable, "").isdigit():
            return max(int(os.environ[variable]), 1)
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _process_limits() -> Iterator[tuple[int, int]]:
    """The limit and the use for `ulimit -v` and `ulimit -d`, which count untouched pages too."""
    for kind, use in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit, getattr(psutil.Process().memory_info(), use)


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Each limit of each control group above this process, and the use that cannot be reclaimed."""
    for files in _MEMORY_FILES:
        for folder, name in itertools.product(_cgroups(files.controller), files.limits):
            try:
                if (limit := int((folder / name).read_text())) > _NO_LIMIT:
                    continue
                used = int((folder / files.usage).read_text())
            except (OSError, ValueError):  # Not mounted here, or "max".
                continue
            statistics = folder / "memory.stat"
            text = statistics.read_text() if statistics.exists() else ""
            cached = re.findall(rf"^{files.reclaimable} (\d+)", text, re.MULTILINE)
            yield limit, used - sum(map(int, cached))


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors. In version 2, the controller has no name."""
    for line in PROC_CGROUP.read_text().splitlines() if PROC_CGROUP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / level for level in (group, *group.parents))
