"""A lock that readers share and a writer has alone."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any


class SharedLock:
    """`with lock:` to read, `with lock.alone():` to write. Waiting writers go first.

    Readers are recorded by thread, not counted, so one that Ctrl-C stops on its way out cannot
    lock its own thread out for good.
    """

    def __init__(self) -> None:
        self.stamp: object | None = object()
        """None while there is a writer, and new after each. Readers may check it and not lock."""
        self._turn = threading.Lock()
        self._readers: set[int] = set()
        self._reader_left = threading.Event()

    def __enter__(self) -> None:
        with self._turn:
            self._readers.add(threading.get_ident())

    def __exit__(self, *exception: object) -> None:
        self._readers.discard(threading.get_ident())
        if self.stamp is None:
            self._reader_left.set()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self._turn:
            try:
                self._wait_for_readers()
                yield
            finally:
                self.stamp = object()

    def call_alone(self, write: Callable[..., None], *args: Any) -> None:
        """As `alone`, whose generator takes a microsecond."""
        with self._turn:
            try:
                self._wait_for_readers()
                write(*args)
            finally:
                self.stamp = object()

    def _wait_for_readers(self) -> None:
        self.stamp = None
        while self._readers and self._readers - {threading.get_ident()}:
            self._reader_left.wait()
            self._reader_left.clear()
