"""One side of a comparison: processes that run a job on one source tree, a turn at a time."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from bench import SOURCE_FOLDERS, machine
from bench.harness import MeasurementError

NEXT_CASE, TURN = "next case", "turn"
_MOST_SECONDS = 600
"""A side that takes longer over one order is taken to hang."""


class Side:
    """Starts a process for each rank of a job. Each imports featstore from `tree`.

    Between orders the processes are stopped. So no background thread works ahead while its clock
    is not running, or takes a core from the other side.

    Args:
        tree: A folder that holds `featstore/` and `kernels/`.
        compiled: Where Numba keeps this side's kernels.
        suite: The key of the job's list in `jobs.SUITES`.
        index: The job's place in that list.
    """

    def __init__(
        self, tree: Path, compiled: Path, suite: str, index: int, ranks: int, scale: float
    ) -> None:
        self._tree = tree
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        variables = {
            "OMP_NUM_THREADS": str(machine.cores()),
            **os.environ,
            # The tree has no `bench`, so that comes from the checkout on both sides.
            "PYTHONPATH": os.pathsep.join([str(tree), str(tree / "kernels"), *SOURCE_FOLDERS]),
            "NUMBA_CACHE_DIR": str(compiled),
        }
        for rank in range(ranks):
            ours, theirs = multiprocessing.Pipe()
            with theirs, self._log.open("ab") as log:
                process = subprocess.Popen(
                    [sys.executable, "-m", __name__, str(theirs.fileno())],
                    cwd=self._folder.name,
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                    # In a group of its own, a stopped process is ended if this one is killed.
                    preexec_fn=os.setpgrp,
                )
            self._processes.append(process)
            self._connections.append(ours)
            ours.send((tree, suite, index, scale, rank))

    def ask(self, order: str) -> Any:
        """Gives every rank the order, waits for them all, and returns the first rank's answer."""
        self._signal(signal.SIGCONT)
        answers: dict[Any, Any] = {}
        try:
            for connection in self._connections:
                connection.send(order)
            while waiting := [own for own in self._connections if own not in answers]:
                if not (ready := wait(waiting, _MOST_SECONDS)):
                    raise TimeoutError(f"no answer in {_MOST_SECONDS} s")
                answers |= {connection: connection.recv() for connection in ready}
        except (EOFError, OSError) as error:
            output = self._log.read_text(errors="replace")[-4000:]
            raise MeasurementError(f"{error!r} from {self._tree}\n{output}") from None
        self._signal(signal.SIGSTOP)
        return answers[self._connections[0]]

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        for process, connection in zip(self._processes, self._connections, strict=True):
            process.wait()
            connection.close()
        self._folder.cleanup()

    def _signal(self, number: int) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)


def _serve(orders: Connection) -> None:
    """The child's part. It answers `NEXT_CASE` with the case's name, or None after the last."""
    import featstore
    import featstore_kernels
    from bench.against.jobs import SUITES, Setting

    tree, suite, index, scale, rank = orders.recv()
    for package in (featstore, featstore_kernels):
        if not Path(package.__file__).is_relative_to(tree):
            raise ImportError(f"{package.__file__} is not in {tree}")
    cases = SUITES[suite][index].cases(Setting(scale, rank, Path.cwd()))
    while True:
        if orders.recv() == NEXT_CASE:
            turn = None  # Frees the last case's tables before the next case loads its own.
            name, turn = next(cases, (None, None))
            orders.send(name)
        else:
            orders.send(turn())


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
