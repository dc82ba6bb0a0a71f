"""How much host memory this process may use, and how users write amounts of it."""

from __future__ import annotations

import functools
import numbers
import os
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import psutil

_UNITS = {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024), ("i", 1024))
} | {"": 1, "b": 1}
# Controller, then the files with its limit and its use, and the reclaimable part's statistic.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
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
    room = (max(limit - used, 0) for limit, used in _cgroup_limits())
    return min([psutil.virtual_memory().available, *room])


def local_ranks() -> int:
    """How many ranks share this host. Without a launcher's word, all are assumed to."""
    import torch.distributed as dist

    for variable in _LOCAL_RANK_COUNTS:
        if os.environ.get(variable, "").isdigit():
            return max(int(os.environ[variable]), 1)
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """The limit and the unreclaimable use of each control group above this process."""
    for line in PROC_CGROUP.read_text().splitlines() if PROC_CGROUP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, reclaimable = _CGROUP_FILES[controller]
        group = Path(path.lstrip("/"))
        for folder in (CGROUP_ROOT / controller / level for level in (group, *group.parents)):
            try:
                if (limit := int((folder / limit_file).read_text())) > _NO_LIMIT:
                    continue
                used = int((folder / usage_file).read_text())
            except (OSError, ValueError):  # Not mounted here, or "max".
                continue
            statistics = folder / "memory.stat"
            text = statistics.read_text() if statistics.exists() else ""
            cached = re.search(rf"^{reclaimable} (\d+)", text, re.MULTILINE)
            yield limit, used - (int(cached[1]) if cached else 0)
