"""Finds out how this process ends, without a signal handler or a hook that changes how it ends."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.process
import multiprocessing.util
import sys
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any

from featstore.monitor.stacks import location_of_error

_LONGEST_ERROR = 2000
_MONITORING_TOOL = 4
"""One of the two ids of `sys.monitoring` that Python has not set aside for a kind of tool."""
_raised_by_run: list[BaseException] = []


class ExitWatch:
    """Calls `on_exit` as the process ends, with the exception that ends it, or None."""

    def __init__(self, on_exit: Callable[[BaseException | None], None]) -> None:
        self._on_exit = on_exit
        self._earlier_error = getattr(sys, "last_value", None)
        atexit.register(self._at_exit)
        # A child of `multiprocessing` catches its own exceptions, and may skip `atexit`.
        self._finalizer = None
        if multiprocessing.parent_process() is not None:
            self._finalizer = multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)
            _watch_process_run()

    def cancel(self) -> None:
        atexit.unregister(self._at_exit)
        if self._finalizer is not None:
            self._finalizer.cancel()

    def _at_exit(self) -> None:
        uncaught = getattr(sys, "last_value", None)
        if uncaught is self._earlier_error or hasattr(sys, "ps1"):  # A prompt survives its errors.
            uncaught = None
        self._on_exit(sys.exc_info()[1] or next(iter(_raised_by_run), uncaught))


def _watch_process_run() -> None:
    """Notes what `Process.run` raises. Since Python 3.12, finalizers run after it is forgotten."""

    def on_unwind(code: CodeType, offset: int, error: BaseException) -> None:
        if code is multiprocessing.process.BaseProcess.run.__code__:
            _raised_by_run.append(error)

    if monitoring := getattr(sys, "monitoring", None):
        with contextlib.suppress(ValueError):  # An earlier monitor, or another tool, has the id.
            monitoring.use_tool_id(_MONITORING_TOOL, "featstore")
            monitoring.register_callback(_MONITORING_TOOL, monitoring.events.PY_UNWIND, on_unwind)
            monitoring.set_events(_MONITORING_TOOL, monitoring.events.PY_UNWIND)


def last_words(error: BaseException | None) -> dict[str, Any]:
    """Returns the fields of a `WorkerStats` that tell how its rank ended."""
    if isinstance(error, SystemExit):
        # `torch.multiprocessing.spawn` answers a rank's exception with `sys.exit(1)`.
        error = (error.__context__ or error) if error.code else None
    if error is None:
        return {"status": "finished", "location": None}
    text = "".join(traceback.format_exception_only(error)).strip()
    location = location_of_error(error)
    return {"status": "failed", "error": text[:_LONGEST_ERROR], "location": location}
