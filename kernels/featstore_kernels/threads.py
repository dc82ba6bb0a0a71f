"""Runs kernels on several threads, and limits how many a kernel may take.

Kernels that compute run on torch's own OpenMP threads, a *team*. They start in microseconds, and
threads of our own would compete with them for the cores while they spin. Kernels that block, as on
a disk, run on Python threads through `run_together`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import os
import struct
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from numba import types

from featstore_kernels.compiling import c_function, inlined
from featstore_kernels.intrinsics import (
    MOST_ARGUMENTS,
    call_function,
    call_with_arguments,
    fetch_add,
    int64_pointer,
)

T = TypeVar("T")
Int64Pointer = Any
Float32Pointer = Any
Team = int
"""What a `TeamKernel` passes to `claim_next`, `thread_number` and `thread_count`."""

_POINTERS = {"Int64Pointer": types.int64, "Float32Pointer": types.float32}
_IMPORTING_PROCESS = os.getpid()
_SOFT_PAUSE = 1
_MOST_HELPERS = 64
_limits = threading.local()


def limit_threads(count: int) -> None:
    """Caps the team of every kernel that this thread launches, to leave cores to other threads."""
    _limits.threads = count


def team_size() -> int:
    return getattr(_limits, "threads", None) or int(_torch().get_num_threads())


@functools.cache
def _torch() -> Any:
    """Imports torch at first use, so that converting a dataset need not load it."""
    import torch

    return torch


def limit_programs(most: int | None) -> None:
    """Caps the programs of this thread's GPU kernels that read host memory.

    Such programs mostly wait for the bus, so a few are enough, and training keeps the GPU.
    """
    _limits.programs = most


def program_limit() -> int | None:
    return getattr(_limits, "programs", None)


def programs_for(tiles: int, on_host: bool) -> int:
    """The number of programs to launch, for a GPU kernel whose programs loop over the tiles."""
    return min(tiles, (on_host and program_limit()) or tiles)


class TeamKernel:
    """Decorates a function that all threads of a team run at once, with the same arguments.

    Its first parameter is the `Team`. The others are integers, or pointers if they are annotated
    as `Int64Pointer` or `Float32Pointer`. A caller passes the most threads that the work can keep
    busy in place of the team, and addresses for the pointers:

        @TeamKernel
        def fill(team: Team, out: Int64Pointer, count: int, value: int) -> None: ...

        fill(most_threads, out.data_ptr(), len(out), 7)

    OpenMP hands its threads a single address. So a call packs the kernel's address, the number of
    arguments, the arguments and the team into one block, which `_enter_kernel` unpacks.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        _, *parameters = inspect.signature(function).parameters.values()
        if len(parameters) > MOST_ARGUMENTS:
            raise TypeError(f"a team's kernel takes at most {MOST_ARGUMENTS} arguments")
        self._types = [
            types.CPointer(_POINTERS[p.annotation]) if p.annotation in _POINTERS else types.int64
            for p in parameters
        ]
        # The padding is the team of a thread that runs alone: see `thread_count`.
        self._pack = struct.Struct(f"{2 + len(parameters)}q24x").pack
        self._address = 0

    def __call__(self, most_threads: int, *arguments: int) -> None:
        block = array("q", self._pack(self._address or self._compile(), len(arguments), *arguments))
        # A forked child has lost the team's threads, and would wait for them for ever.
        if most_threads > 1 and os.getpid() == _IMPORTING_PROCESS and (openmp := _openmp()):
            start_team, get_thread_number = openmp
            others = min(most_threads, size := team_size()) - 1
            block[-3:] = array("q", [get_thread_number, others, 0, *[0] * others])
            # The whole team starts, because OpenMP ends the threads that a smaller one leaves out.
            start_team(self._entry.address, block.buffer_info()[0], size, 0)
        else:
            self._run_alone(block.buffer_info()[0])

    def _compile(self) -> int:
        """Compiles at the first call. It takes no lock, as a fork could leave one held."""
        self._entry = _compiled_entry()
        self._run_alone = self._entry.ctypes
        kernel = c_function(self._function, types.int64, *self._types)
        # Threads that compile at once all use the first result, which `self` keeps alive.
        self._address = int(vars(self).setdefault("_kernel", kernel).address)
        return self._address


def _enter_kernel(block_at: int) -> None:
    block = int64_pointer(block_at)
    kernel, count, arguments_at = block[0], block[1], block_at + 16
    call_with_arguments(kernel, arguments_at + 8 * count, arguments_at, count)


@functools.cache
def _compiled_entry() -> Any:
    return c_function(_enter_kernel, types.int64)


# A team is the address of these int64 values: the address of `omp_get_thread_num` or 0, the
# number of threads less one, and a counter for each thread that starts at 0.


@inlined
def thread_number(team: Team) -> Any:
    """This thread's number. It may exceed `thread_count`, as OpenMP starts all its threads."""
    function = int64_pointer(team)[0]
    return call_function(function) if function else 0


@inlined
def thread_count(team: Team) -> Any:
    """The number of threads that the work is meant for, and of the team's counters."""
    return int64_pointer(team)[1] + 1


@inlined
def claim_next(team: Team, amount: int, counter: int = 0) -> Any:
    """Takes the next `amount` items from one of the team's counters, and returns the first."""
    return fetch_add(team + 16 + 8 * counter, amount)


def spare_forked_children() -> None:
    """Keeps a child from inheriting a team, for which torch would wait for ever."""
    if (pause := _openmp_function("omp_pause_resource_all")) is not None:
        os.register_at_fork(before=lambda: pause(_SOFT_PAUSE))  # The next call starts a new team.
    else:
        os.register_at_fork(after_in_child=lambda: _torch().set_num_threads(1))


def _openmp_function(name: str) -> Any:
    return getattr(ctypes.CDLL(_torch()._C.__file__), name, None)


@functools.cache
def _openmp() -> tuple[Any, int] | None:
    """The function that starts a team, and the address of `omp_get_thread_num`, if torch has them.

    The first is GNU's entry point, which Intel's and LLVM's runtimes provide too.
    """
    if (start := _openmp_function("GOMP_parallel")) is None:
        return None
    start.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    start.restype = None
    return start, ctypes.cast(_openmp_function("omp_get_thread_num"), ctypes.c_void_p).value or 0


@functools.lru_cache(maxsize=1)
def _helpers(pid: int) -> ThreadPoolExecutor:
    """Each process has its own, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_MOST_HELPERS, thread_name_prefix="featstore-kernel")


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
                # We make the future, as a `submit` that raises may have queued the call already.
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
