"""Runs a blocking, GIL-free kernel on several threads."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")
_MOST_THREADS = 64


@functools.lru_cache(maxsize=1)
def _helpers(pid: int) -> ThreadPoolExecutor:
    """Keyed on the pid because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="featstore-kernel")


def run_together(work: Callable[[], T], threads: int) -> list[T]:
    """Calls `work` here and on up to `threads - 1` helpers.

    The calls must claim their share from a common counter: a helper that starts late does less,
    and one that has not started by the end is called off.
    """
    if threads <= 1:
        return [work()]
    helpers: list[Future[T]] = []
    try:
        with contextlib.suppress(RuntimeError):  # No thread can start, so this one does it all.
            for _ in range(threads - 1):
                # A future of our own, as a `submit` that raises may have queued the call already.
                helpers.append(Future())
                _helpers(os.getpid()).submit(_help, work, helpers[-1])
        results = [work()]
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        try:
            wait(started)
        except KeyboardInterrupt:
            wait(started)  # They are writing to memory that the caller is about to free.
            raise
    return results + [helper.result() for helper in started]


def _help(work: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
