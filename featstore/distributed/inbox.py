"""Rows that readers have said they will ask for, until their owner's lookahead takes them."""

from __future__ import annotations

import threading
from collections import deque

from featstore.dtypes import Ids


class Inbox:
    """Keeps the newest lists, up to `most_rows` in all: the owner may have no loader running."""

    def __init__(self, most_rows: int) -> None:
        self._room = most_rows
        self._lists: deque[Ids] = deque()
        self._lock = threading.Lock()

    def put(self, rows: Ids) -> None:
        if not len(rows):  # They would take no room, so nothing would bound their number.
            return
        with self._lock:
            self._lists.append(rows)
            self._room -= len(rows)
            while self._room < 0:
                self._pop()

    def take(self, most_lists: int) -> list[Ids]:
        with self._lock:
            return [self._pop() for _ in range(min(most_lists, len(self._lists)))]

    def _pop(self) -> Ids:
        rows = self._lists.popleft()
        self._room += len(rows)
        return rows
