"""Runs measurements in fresh processes, and collects their tables, targets and failures."""

from __future__ import annotations

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from bench import ROOT, SOURCE_FOLDERS, environments
from bench.report import Section, Table, Target


class MeasurementError(RuntimeError):
    pass


@dataclass
class Run:
    """What a suite is handed. `scale` is 1 for the real sizes, and smaller for a quick trial."""

    scale: float = 1.0
    peer_seconds: float = 2.0
    """How long to time each setting of a loader, after its warm-up."""
    deadline: float = math.inf
    """The `time.monotonic()` at which child processes are stopped."""
    log: Path | None = None
    """A file that gets all that is printed, and the output of child processes as it comes."""
    sections: dict[str, Section] = field(default_factory=dict)
    _section: Section = field(default_factory=Section)
    _measured: dict[str, Any] = field(default_factory=dict)

    def suite(self, name: str, body: Callable[[Run], None]) -> None:
        """Call `body`, and file all that it reports under `name`."""
        self.say(f"\n== {name} ==")
        self._section = self.sections[name] = Section()
        start = time.monotonic()
        with self.attempt(name):
            body(self)
        self._section.seconds = time.monotonic() - start

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Record a failure in the block, and go on after it."""
        try:
            yield
        except (MeasurementError, environments.MissingEnvironmentError) as error:
            self._fail(f"{what}: {error}")
        except Exception:
            self._fail(f"{what}: {traceback.format_exc()}")

    def measure(
        self,
        function: str | Callable[..., Any],
        *,
        peer: str | None = None,
        env: Mapping[str, str] | None = None,
        reuse: bool = False,
        **arguments: Any,
    ) -> Any:
        """Return `function(**arguments)` from a fresh process. Both ways, values travel as JSON.

        `function` is at the top level of a module, or is named as "module:function". `peer` picks
        a peer's environment in place of ours, and `env` adds variables. With `reuse`, the same
        call is measured once in a run, whichever suites ask for it.
        """
        if not isinstance(function, str):
            function = f"{function.__module__}:{function.__name__}"
        key = json.dumps([function, peer, dict(env or {}), arguments], sort_keys=True)
        if not (reuse and key in self._measured):
            python = environments.interpreter(peer) if peer else sys.executable
            with tempfile.TemporaryDirectory() as scratch:
                result = Path(scratch, "result.json")
                worker = [python, "-m", "bench.worker", function, json.dumps(arguments), result]
                self.execute(worker, env)
                self._measured[key] = json.loads(result.read_text())
        return self._measured[key]

    def execute(self, command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> str:
        """Run a command in the checkout, within the deadline, and return its output."""
        remaining = self.deadline - time.monotonic()
        if remaining <= 0:
            raise MeasurementError("not started, as the time was up")
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(SOURCE_FOLDERS), **(env or {})}
        opening = (
            partial(self.log.open, "a+") if self.log else partial(tempfile.TemporaryFile, "w+")
        )
        with opening(errors="replace") as log:
            first = log.tell()
            child = subprocess.Popen(
                command, cwd=ROOT, env=variables, stdout=log, stderr=log, start_new_session=True
            )
            try:
                status = child.wait(None if remaining == math.inf else remaining)
                problem = f"exit status {status}" if status else None
            except subprocess.TimeoutExpired:
                problem = f"stopped after {remaining:.0f} s, as the time was up"
                if "PYTHONFAULTHANDLER" in variables:  # Then this has it print where it hangs.
                    child.send_signal(signal.SIGABRT)
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(2)
            finally:
                # A peer's worker processes must not live on into the next measurement.
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
            log.seek(first)
            output = log.read()
        if problem:
            raise MeasurementError(f"{problem}\n{output[-4000:]}")
        return output

    def table(self, title: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Print and keep rows. Their keys head the columns, and should name their units."""
        table = Table(title, [dict(row) for row in rows])
        self._section.tables.append(table)
        self.say(f"\n{table}\n")

    def target(
        self,
        name: str,
        value: float,
        *,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> None:
        """Print and keep a measured value beside the bound that it should meet."""
        met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
        target = Target(name, float(value), at_least, at_most, bool(met))
        self._section.targets.append(target)
        self.say(target)

    def note(self, text: str) -> None:
        """Print and keep a remark, such as why something was skipped."""
        self._section.notes.append(text)
        self.say(text)

    def say(self, text: str) -> None:
        """Print text, and add it to the log."""
        print(text, flush=True)
        if self.log:
            with self.log.open("a") as log:
                print(text, file=log)

    def _fail(self, text: str) -> None:
        self._section.failures.append(text)
        self.say(f"FAILED  {text}")
