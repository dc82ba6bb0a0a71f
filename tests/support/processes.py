"""Runs code in a fresh interpreter, or in a forked child."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(code, *args, stdin=None, **variables):
    """The code's output. A variable given as None is unset. Works from an uninstalled checkout."""
    path = [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path)), **variables}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env={name: value for name, value in variables.items() if value is not None},
        input=stdin,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_child(method, target, *args, meanwhile=lambda: None):
    """Fails if `target(*args)` fails or hangs in a child that `method` starts."""
    child = multiprocessing.get_context(method).Process(target=target, args=args)
    child.start()
    try:
        meanwhile()
        child.join(60)
        assert child.exitcode == 0
    finally:
        child.kill()
        child.join()
