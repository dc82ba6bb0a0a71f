"""Runs actions beside each other."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from featstore_kernels.threads import limit_programs, program_limit

forks_beside_threads = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@contextlib.contextmanager
def programs_limited(most):
    before = program_limit()
    limit_programs(most)
    try:
        yield
    finally:
        limit_programs(before)


def together(main, *others):
    """Repeats each of `others(step)` on a thread of its own, for as long as `main()` runs."""
    done = threading.Event()

    def repeat(action):
        for step in itertools.count():
            action(step)
            if done.is_set():
                return

    with ThreadPoolExecutor(len(others)) as threads:
        running = [threads.submit(repeat, action) for action in others]
        try:
            main()
        finally:
            done.set()
        for thread in running:
            thread.result()
