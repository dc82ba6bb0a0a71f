"""Runs actions beside each other."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

forks_beside_threads = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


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
