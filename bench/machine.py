"""The hardware, versions and commit that a result belongs to."""

from __future__ import annotations

import os
import platform
import re
import subprocess
from contextlib import suppress
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

from bench import ROOT

LIBRARIES = ("torch", "numpy", "numba", "triton", "torch_geometric", "pyg_lib", "dgl")


def describe() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", _read("/proc/cpuinfo"))
    return {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "commit": _git("describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"),
        "hardware": {
            "cpu": model[1] if model else platform.machine(),
            "cores": cores(),
            "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            "system": platform.platform(),
            "transparent_huge_pages": _read("/sys/kernel/mm/transparent_hugepage/enabled"),
        },
        "versions": versions(),
    }


def cores() -> int:
    return len(os.sched_getaffinity(0))


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    return found


def _read(path: str) -> str:
    return Path(path).read_text().strip() if Path(path).exists() else ""


def _git(*arguments: str) -> str | None:
    """None in a copy of the checkout that has no git or no history."""
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", *arguments]
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.PIPE).strip()
    return None
