"""The hot rows of a share that is not held whole, where the ranks of its host can map them."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from featstore.dtypes import Bytes, Ids

_WORD = 8


class HotRows:
    """A view of shared memory that has the rows' values, then their ids, then their count.

    The owner fills it once, and from then on changes only values.
    """

    def __init__(self, memory: Bytes, row_bytes: int) -> None:
        words, self._row_bytes = memory.view(np.int64), row_bytes
        self.capacity = count = (len(memory) - _WORD) // (row_bytes + _WORD)
        self.values = torch.from_numpy(memory[: count * row_bytes].reshape(count, row_bytes))
        self._ids, self._count = words[-1 - count : -1], words[-1:]

    @staticmethod
    def size_within(room: int, row_bytes: int) -> int:
        """The memory to give it, or 0 if `room` is too little for a row."""
        size = room - room % _WORD
        return size if size >= row_bytes + 2 * _WORD else 0

    def size_of(self, count: int) -> int:
        """What so many rows take of it. The rest is never written, and takes no memory."""
        return count * (self._row_bytes + _WORD) + _WORD

    @property
    def ids(self) -> Ids:
        """Sorted, and numbered within the whole table."""
        return self._ids[: self._count[0]]

    @ids.setter
    def ids(self, ids: Ids) -> None:
        self._ids[: len(ids)], self._count[0] = ids, len(ids)

    def find(self, ids: Ids) -> tuple[NDArray[np.bool_], Ids]:
        """Which of `ids` are here, and where in `values` those are."""
        ranks = (held := self.ids).searchsorted(ids)
        is_hot = ranks < len(held)
        is_hot[is_hot] = held[ranks[is_hot]] == ids[is_hot]
        return is_hot, ranks[is_hot]
