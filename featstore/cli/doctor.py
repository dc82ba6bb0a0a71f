"""Say which fast paths this machine has, and how to get the others."""

from __future__ import annotations

import argparse
import os
import re
import resource
import shutil
import sysconfig
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import torch

from featstore.cli import self_test
from featstore.runtime import limits
from featstore.runtime.devices import open_device
from featstore.storage.files import LARGEST_SECTOR, FileShard, RawFile, open_file
from featstore.terminal import aligned
from featstore_kernels.disk import uring

HUGE_PAGE_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_ENOUGH_FILES = 1024


class Finding(NamedTuple):
    is_good: bool
    detail: str
    remedy: str = ""
    """What to do about it, which is shown only if the finding is not good."""


def configure(parser: argparse.ArgumentParser) -> None:
    text = "a feature file, or a folder on the disk that will hold them (default: this one)"
    parser.add_argument("path", nargs="?", type=Path, default=Path(), help=text)
    text = "also check each kernel and tier against torch, by default on a GPU if there is one"
    parser.add_argument("--self-test", action="store_true", help=text)
    parser.add_argument("--device", help="for --self-test, such as cuda:1 or cpu")


def run(args: argparse.Namespace) -> None:
    findings = {
        "CUDA": _cuda(),
        "Triton": _triton(),
        "C compiler": _c_compiler(),
        "io_uring": _io_uring(),
        "direct reads": _direct_reads(args.path),
        "huge pages": _huge_pages(),
        "memory": _memory(),
        "open files": _open_files(),
    }
    rows = []
    for name, (is_good, detail, remedy) in findings.items():
        rows.append((name, "ok" if is_good else "no", detail))
        if not is_good:
            rows.append(("", "", remedy))
    print(aligned(rows))
    if args.self_test:
        _self_test(args.device or ("cuda" if torch.cuda.is_available() else "cpu"), args.path)


def _self_test(name: str, path: Path) -> None:
    """Prints each outcome at once, as a fault on a GPU can end the process."""
    try:
        device = open_device(torch.device(name)).torch_device
    except RuntimeError as error:
        raise ValueError(f"--device {name}: {error}") from None
    print(f"\nSelf-test on {device}. The first run also compiles the kernels.", flush=True)
    folder, failures = path.parent if path.is_file() else path, 0
    beside = folder if os.access(folder, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix=".featstore-", dir=beside) as scratch:
        trial = self_test.Trial(device, Path(scratch))
        for check in self_test.CHECKS:
            print(f"{check.__name__.replace('_', ' '):32}", end="", flush=True)
            start = time.perf_counter()
            try:
                check(trial)
            except Exception:
                failures += 1
                print(f"FAILED\n{traceback.format_exc()}", flush=True)
            else:
                print(f"ok  {time.perf_counter() - start:.1f} s", flush=True)
    if failures:
        raise ValueError(f"{failures} of {len(self_test.CHECKS)} checks failed on {device}")


def _cuda() -> Finding:
    if torch.version.cuda is None:
        remedy = "For a GPU cache, install a CUDA build: https://pytorch.org/get-started/locally/"
        return Finding(False, f"torch {torch.__version__} is built without it", remedy)
    if not torch.cuda.is_available():
        remedy = "Check nvidia-smi and CUDA_VISIBLE_DEVICES. Docker needs --gpus all."
        return Finding(
            False, f"torch is built for CUDA {torch.version.cuda}, but sees no card", remedy
        )
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return Finding(
        True, ", ".join(f"{c.name} ({limits.format_bytes(c.total_memory)})" for c in cards)
    )


def _triton() -> Finding:
    remedy = "Only a GPU needs it: pip install 'triton>=3.0'"
    try:
        import triton
    except ImportError as error:
        return Finding(False, str(error), remedy)
    return Finding(int(triton.__version__.split(".")[0]) >= 3, triton.__version__, remedy)


def _c_compiler() -> Finding:
    """Triton builds its launcher at the first launch, and looks for the tools as this does."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if (compiler := next(filter(None, map(shutil.which, names)), None)) is None:
        remedy = "Triton needs one to launch kernels: install gcc, or set CC."
        return Finding(False, f"{' or '.join(names)} is not found", remedy)
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.exists():
        remedy = "Triton needs it to launch kernels: install Python's headers, such as python3-dev."
        return Finding(False, f"{header} is missing", remedy)
    return Finding(True, f"{compiler}, with Python.h")


def _io_uring() -> Finding:
    try:
        uring.IoUring()
    except OSError as error:
        remedy = (
            "It needs Linux 5.6, the sysctl kernel.io_uring_disabled=0 and, in a container, a "
            "seccomp profile that allows io_uring_setup and io_uring_enter."
        )
        return Finding(False, f"{error.strerror}, so threads do the reading", remedy)
    return Finding(True, "one thread keeps many reads in flight")


def _direct_reads(path: Path) -> Finding:
    if path.is_file():
        sector = _sector(path)
    else:
        path.stat()
        try:
            with tempfile.NamedTemporaryFile(dir=path, prefix=".featstore-") as file:
                file.write(b"\1" * LARGEST_SECTOR)
                file.flush()
                sector = _sector(Path(file.name))
        except OSError as error:
            remedy = "Name a feature file instead: featstore doctor FILE"
            return Finding(False, f"not tested, as {path} takes no file: {error.strerror}", remedy)
    if sector == 1:
        remedy = "Keep features on a local disk with ext4 or XFS."
        return Finding(False, f"refused at {path.absolute()}, so the page cache is used", remedy)
    return Finding(True, f"{sector}-byte sectors at {path.absolute()}")


def _sector(path: Path) -> int:
    """Returns what the store would align its reads of this file to, or 1 if they are not direct."""
    shard = open_file(str(path) if path.suffix == ".npy" else RawFile(path, torch.uint8), False)
    shard.close()
    return shard.sector if isinstance(shard, FileShard) else 1


def _huge_pages() -> Finding:
    text = HUGE_PAGE_SETTING.read_text() if HUGE_PAGE_SETTING.exists() else "[missing]"
    mode = re.findall(r"\[(\w+)]", text)[0]
    remedy = (
        f"Random reads of memory are faster with them. As root: echo madvise > {HUGE_PAGE_SETTING}"
    )
    return Finding(mode in ("always", "madvise"), f"transparent huge pages: {mode}", remedy)


def _memory() -> Finding:
    free, total = map(limits.format_bytes, (limits.available_memory(), limits.total_memory()))
    return Finding(True, f"{free} free of {total}, within any container's limit")


def _open_files() -> Finding:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # Features raise the soft limit.
    if most == resource.RLIM_INFINITY:
        return Finding(True, "no limit")
    return Finding(most >= _ENOUGH_FILES, f"up to {most:,}", "Each shard takes one: ulimit -n 4096")
