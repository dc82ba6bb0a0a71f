"""Runs a GIL-free kernel on several threads.

Numba's own thread pools are either unsafe to enter from two threads or unsafe across `fork`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import torch

T = TypeVar("T")
_MOST_THREADS = 64
_local = threading.local()


def limit_threads(count: int) -> None:
    """Caps the threads of kernels launched from this thread, which shares the cores with others."""
    _local.limit = count


def available_threads() -> int:
    return min(getattr(_local, "limit", None) or torch.get_num_threads(), _MOST_THREADS)


@functools.lru_cache(maxsize=1)
def _helpers(pid: int) -> ThreadPoolExecutor:
    """Keyed on the pid because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="featstore-kernel")


def run_together(work: Callable[[], T], threads: int) -> list[T]:
    """Calls `work` here and on up to `threads - 1` helpers.

    The calls must claim their share from a common counter: a helper that starts late does less,
    and one that has not started by the end is called off.
    """
    helpers: list[Future[T]] = []
    try:
        with contextlib.suppress(RuntimeError):  # There are none once the main thread has ended.
            helpers.extend(_helpers(os.getpid()).submit(work) for _ in range(threads - 1))
        results = [work()]
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        try:
            wait(started)
        except KeyboardInterrupt:
            wait(started)  # They are writing to memory that the caller is about to free.
            raise
    return results + [helper.result() for helper in started]
