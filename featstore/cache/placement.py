"""Chooses the hot rows from sampled batches, and how many slots to leave for reading ahead."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featstore.cache.sweep import group_rows, stripes_for
from featstore.cache.tiers import Capacity
from featstore.dtypes import Ids
from featstore.ids import ShardMask, index_dtype
from featstore.storage.reader import DiskCost
from featstore_kernels.slots.numba_kernel import count_batch

MOST_PROFILED_BATCHES = 64
MOST_BATCHES_AHEAD = 256
_CANDIDATES = 65


@dataclass(frozen=True)
class Profile:
    """How often batches ask for each row of a table."""

    num_rows: int
    ranking: NDArray[np.integer[Any]]
    """The rows that were seen, most frequent first."""
    hot_counts: NDArray[np.int64]
    miss_counts: NDArray[np.float64]
    """A new batch misses `miss_counts[i]` rows if the first `hot_counts[i]` are cached."""
    is_training: bool

    def misses(self, hot: Any) -> Any:
        return np.interp(hot, self.hot_counts, self.miss_counts)


class FrequencyCounter:
    """Counts how often batches ask for each row."""

    def __init__(self, counted: ShardMask) -> None:
        self._counted = counted
        self._counts = np.zeros(counted.num_rows, np.uint8)
        self.batches = 0

    def add(self, ids: Ids) -> None:
        count_batch(self._counted.select(ids), self._counts)
        self.batches += 1

    def profile(self, is_training: bool) -> Profile:
        batches = max(self.batches, 1)
        seen: NDArray[Any] = np.flatnonzero(self._counts).astype(index_dtype(len(self._counts)))
        counts = self._counts[seen]
        rows_seen = np.bincount(np.minimum(counts, min(batches, 255)), minlength=batches + 2)
        level = np.arange(batches + 1)
        # Suppose that the rows seen more than c times are cached. The counted batches then miss
        # those seen up to c times. A new batch misses more, as it also has rows that were never
        # seen. Good-Turing estimates the excess as the uses of the rows seen c + 1 times.
        uses = np.cumsum(rows_seen * np.arange(len(rows_seen))) / batches
        misses = np.where(2 * level < batches, uses[level + 1], uses[level])
        hot = len(seen) - np.cumsum(rows_seen)[level]
        hot, first = np.unique(hot, return_index=True)
        ranking = seen[np.argsort(~counts, kind="stable")]
        return Profile(len(self._counts), ranking, hot, misses[first], is_training)


class Placement(NamedTuple):
    hot_rows: int
    misses: float
    """Rows per batch that are not hot."""
    batches_per_sweep: float
    disk_seconds: float
    """Per batch."""


def place(profile: Profile, capacity: Capacity, row_bytes: int, cost: DiskCost) -> Placement:
    """Divides the slots between hot rows and the clock cache, for the least time on the disk.

    A hot row is never read again. A clock slot lets the sweep see further, so that one pass
    over the file serves more batches and more of its requests merge.
    """
    num_rows, seen = profile.num_rows, len(profile.ranking)
    hot = np.linspace(_most_hot(capacity, seen), 0, _CANDIDATES).astype(np.int64)
    hot = np.maximum(hot, min(capacity.gpu_slots, hot[0]))  # The GPU's slots are for hot rows.
    hot = np.where(hot <= capacity.slots_with(hot), hot, 0)  # Too few to pay for their index.
    misses, clock = np.maximum(profile.misses(hot), 1e-3), capacity.slots_with(hot) - hot
    stripes = stripes_for(clock, misses)
    ahead = np.clip(stripes * group_rows(clock, stripes) / misses, 1, MOST_BATCHES_AHEAD)
    cold = np.maximum(num_rows - hot, 1)
    distinct = np.maximum(-cold * np.expm1(-ahead * misses / cold), misses)
    seconds = cost.pass_seconds(distinct, row_bytes, num_rows * row_bytes) / ahead
    best = int(np.argmin(seconds))
    figures = (float(values[best]) for values in (misses, ahead, seconds))
    return Placement(int(hot[best]), *figures)


def _most_hot(capacity: Capacity, seen: int) -> int:
    most = seen if capacity.cpu_slots else min(seen, capacity.gpu_slots)
    return bisect.bisect(range(1, most + 1), False, key=lambda n: n > capacity.slots_with(n))
