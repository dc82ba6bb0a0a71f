"""Runs a compiled function on torch's own OpenMP threads.

They start in microseconds, and a second pool would fight them for the cores while they spin.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from array import array
from collections.abc import Callable
from typing import Any

import numba
import torch

from featstore_kernels.intrinsics import call_function, compiled, inlined

_local = threading.local()
_IMPORTING_PROCESS = os.getpid()
_SOFT_PAUSE = 1


def limit_threads(count: int) -> None:
    """Caps the threads of kernels launched from this thread, which shares the cores with others."""
    _local.limit = count


def team_size() -> int:
    return getattr(_local, "limit", None) or torch.get_num_threads()


class TeamKernel:
    """A kernel that every thread of a team calls, with the address of the same int64 arguments."""

    def __init__(self, function: Callable[[int], None]) -> None:
        # Not a cached_property, whose lock a fork can leave held.
        self._compiled = functools.cache(lambda: compiled(numba.cfunc, function, "void(int64)"))

    def __call__(self, most_threads: int, *arguments: int) -> None:
        kernel, block = self._compiled(), array("q", arguments)
        # A forked child has lost the team's threads, and would wait for them for ever.
        if most_threads > 1 and os.getpid() == _IMPORTING_PROCESS and (start := _start_team()):
            # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
            start(kernel.address, block.buffer_info()[0], team_size(), 0)
        else:
            kernel.ctypes(block.buffer_info()[0])


@functools.cache
def thread_numberer() -> int:
    """What `thread_number` needs. Cached machine code cannot hold an address."""
    return ctypes.cast(_runtime_function("omp_get_thread_num"), ctypes.c_void_p).value or 0


@inlined
def thread_number(numberer: int) -> Any:
    """In a kernel: this thread's place in its team."""
    return call_function(numberer) if numberer else 0


def spare_forked_children() -> None:
    """A child waits for ever in torch's first parallel call if it has inherited a team."""
    if (pause := _runtime_function("omp_pause_resource_all")) is not None:
        os.register_at_fork(before=lambda: pause(_SOFT_PAUSE))  # The next call starts a new team.
    else:
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def _runtime_function(name: str) -> Any:
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)


@functools.cache
def _start_team() -> Any:
    """GNU's entry point, which Intel's and LLVM's runtimes have too, as torch links to it."""
    start = _runtime_function("GOMP_parallel")
    if start is not None:
        start.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        start.restype = None
    return start
