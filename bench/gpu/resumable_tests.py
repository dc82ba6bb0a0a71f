"""A pytest plugin for a card, where one illegal address fails every later call of the process.

It prints each traceback at once, and notes each outcome in a file. It ends the process when CUDA
is lost or a test hangs, and a process that is given the same file goes on with the next test.
"""

from __future__ import annotations

import faulthandler
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

NOT_RUN, CRASHED = "not run", "crashed or hung"
_MOST_SECONDS = 120


def read_outcomes(record: Path) -> dict[str, str]:
    """Each test's latest outcome."""
    return dict(map(json.loads, record.read_text().splitlines())) if record.exists() else {}


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--record", type=Path, help="the file of outcomes")
    parser.addoption("--share", type=int, nargs=2, help="I and N: take every Nth module from I on")


def pytest_configure(config: Any) -> None:
    config.pluginmanager.register(_Recorder(config.option.record, *config.option.share))


class _Recorder:
    def __init__(self, record: Path, number: int, count: int) -> None:
        self._record, self._number, self._count = record, number, count
        self._outcome = "passed"
        self._terminal = os.fdopen(os.dup(sys.__stderr__.fileno()), "w")  # Pytest captures its own.

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._note(report.nodeid, "not collected")

    def pytest_collection_finish(self, session: Any) -> None:
        modules = list(dict.fromkeys(item.path for item in session.items))
        own, earlier = set(modules[self._number :: self._count]), read_outcomes(self._record)
        session.items[:] = [
            item
            for item in session.items
            if item.path in own and earlier.get(item.nodeid, NOT_RUN) == NOT_RUN
        ]
        for item in session.items:
            self._note(item.nodeid, NOT_RUN)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._outcome = "passed"
        self._note(nodeid, CRASHED)  # This stands unless the test ends.
        faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True, file=self._terminal)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n{report.longrepr}", file=self._terminal, flush=True)
        if not report.passed and self._outcome != "failed":
            self._outcome = report.outcome

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        is_lost = _has_lost_cuda()
        faulthandler.cancel_dump_traceback_later()
        self._note(nodeid, "lost CUDA" if is_lost else self._outcome)
        if is_lost:
            os._exit(1)

    def _note(self, test: str, outcome: str) -> None:
        with self._record.open("a") as file:
            print(json.dumps([test, outcome]), file=file)


def _has_lost_cuda() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
