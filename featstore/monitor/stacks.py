"""Tells what an idle process is doing from its threads' stacks, which costs training nothing."""

from __future__ import annotations

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_LIBRARIES = (
    "<frozen ",
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]) + os.sep,
)
_COMPILERS = {
    ("numba.core.dispatcher", "compile"): "Numba",
    ("triton.compiler.compiler", "compile"): "Triton",
    ("triton.runtime.build", "_build"): "Triton",  # It builds each kernel's launcher, in C.
    ("torch._dynamo.convert_frame", "_compile"): "torch.compile",
    ("torch._inductor.compile_fx", "compile_fx_inner"): "torch.compile",  # At the first backward.
}
"""By module and function: the calls that last as long as a compilation does."""


class _Call(NamedTuple):
    module: str
    function: str
    file: str
    line: int


def location(thread: int) -> str | None:
    """Names the thread's innermost line outside installed libraries, or else its innermost."""
    return _own_line(_stacks().get(thread, []))


def location_of_error(error: BaseException) -> str | None:
    """Names the line that raised `error`, chosen as `location` does."""
    return _own_line(_calls(traceback.walk_tb(error.__traceback__))[::-1])


def _own_line(stack: list[_Call]) -> str | None:
    if not stack:
        return None
    call = next((call for call in stack if not call.file.startswith(_LIBRARIES)), stack[0])
    return f"{os.path.basename(call.file)}:{call.line} in {call.function}"


def busy_compiler() -> str | None:
    """Names a compiler that is at work. Every thread counts, as training may wait for any."""
    calls = ((call.module, call.function) for stack in _stacks().values() for call in stack)
    return next(filter(None, map(_COMPILERS.get, calls)), None)


def _stacks() -> dict[int, list[_Call]]:
    """Each thread's calls, innermost first. It keeps no frame, which would keep batches alive."""
    return {
        thread: _calls(traceback.walk_stack(top)) for thread, top in sys._current_frames().items()
    }


def _calls(frames: Iterable[tuple[FrameType, int]]) -> list[_Call]:
    return [
        _Call(
            frame.f_globals.get("__name__", ""),
            frame.f_code.co_name,
            frame.f_code.co_filename,
            line,
        )
        for frame, line in frames
    ]
