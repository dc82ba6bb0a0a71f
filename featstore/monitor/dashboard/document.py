"""Builds the page as one HTML document, to be served or to be saved as the run's report."""

from __future__ import annotations

import base64
import contextlib
import errno
import functools
import hashlib
import itertools
import json
import os
import re
import threading
import time
from pathlib import Path

from featstore.monitor.dashboard.history import Record
from featstore.monitor.dashboard.job import JobState

FOLDER = Path(__file__).parent
_MODULES = ("common", "chart", "history", "alerts", "workers", "page")
"""The scripts, each after those that it imports."""
_SAVE_SECONDS = 10.0
"""How old the report may get while nothing happens."""
_SAVE_TIME_SHARE = 0.002
"""The share of a core that routine saves may take, which spaces them out in a job of many ranks."""


def render_page(view: Record | None = None) -> bytes:
    """With a view, the page shows that run. Without one, it asks its server."""
    before, after = _template().split("{{run}}")
    # With no "<" in it, no text of the user's can end the element that holds the run.
    run = json.dumps(view, separators=(",", ":")).replace("<", "\\u003c")
    return (before + run + after).encode()


@functools.cache
def _template() -> str:
    page, style, *modules = (
        (FOLDER / name).read_text("utf-8")
        for name in ("index.html", "page.css", *(f"{module}.js" for module in _MODULES))
    )
    # A page that is opened as a file may not import modules, so they are joined into one.
    script = re.sub(r"^(import [^;]*;|export )", "", "".join(modules), flags=re.MULTILINE)
    for name, text in {"style": style, "script": script}.items():
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        page = page.replace(f"{{{{{name} hash}}}}", digest).replace(f"{{{{{name}}}}}", text)
    return page


class ReportFile:
    """Keeps a report of the job on disk all the time, as a killed job gets no time to write one."""

    def __init__(self, path: Path, state: JobState) -> None:
        self.error: str | None = None
        self._path, self._state = path, state
        self._saved_outline: object = None
        self._saved_heard_times: list[float] = []
        self._due = 0.0
        self._lock = threading.Lock()
        with contextlib.suppress(FileExistsError):  # The write below names the cause better.
            path.parent.mkdir(parents=True)
        if path.is_file():  # A restarted job must not erase the report of its own crash.
            names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
            path.rename(next(name for name in names if not name.exists()))
        elif path.exists() and not path.is_dir():  # Saving would replace a device or a pipe.
            raise OSError(errno.EINVAL, "Not a regular file")
        self._write()

    def update(self) -> None:
        """Saves the report if a rank's status or memory has changed, or if other news is due.

        Once the ranks are silent it leaves the file alone, as the next job may have the same path.
        """
        with self._lock:
            workers = self._state.view()["workers"]
            outline = [_outline(worker) for worker in workers]
            heard_times = [worker["heard_time"] for worker in workers]
            is_due = heard_times != self._saved_heard_times and time.monotonic() >= self._due
            if outline != self._saved_outline or is_due:
                try:
                    self._write()
                    self._saved_outline, self._saved_heard_times = outline, heard_times
                    self.error = None
                except OSError as error:  # The page tells of it, and the next update tries again.
                    self.error = f"{self._path}: {error.strerror}"

    def _write(self) -> None:
        start = time.thread_time()
        draft = self._path.with_name(f".{self._path.name}.{os.getpid()}")
        try:
            with draft.open("wb") as file:
                file.write(render_page(self._state.view(history_since=-1)))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)
        pause = max(_SAVE_SECONDS, (time.thread_time() - start) / _SAVE_TIME_SHARE)
        self._due = time.monotonic() + pause


def _outline(worker: Record) -> object:
    """The status, and the peak of host memory to a hundredth of the limit."""
    peak = 100 * worker["memory"]["host"]["peak_bytes"] // worker["host_capacity_bytes"]
    return worker["status"], worker["end_time"], peak
