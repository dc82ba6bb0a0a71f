"""A lock that readers share and a writer has alone."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class SharedLock:
    """`with lock:` to read, `with lock.alone():` to write. Waiting writers go first.

    Readers are recorded by thread, not counted, so one that Ctrl-C stops on its way out cannot
    lock its own thread out for good.
    """

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._readers: set[int] = set()
        self._writing = False
        self._reader_left = threading.Event()

    def __enter__(self) -> None:
        with self._turn:
            self._readers.add(threading.get_ident())

    def __exit__(self, *exception: object) -> None:
        self._readers.discard(threading.get_ident())
        if self._writing:
            self._reader_left.set()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self._turn:
            self._writing = True
            try:
                while self._readers - {threading.get_ident()}:
                    self._reader_left.wait()
                    self._reader_left.clear()
                yield
            finally:
                self._writing = False
