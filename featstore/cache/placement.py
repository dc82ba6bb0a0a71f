"""Chooses the hot rows from sampled batches, and how many slots to leave for reading ahead."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featstore.cache.sweep import Windows, group_rows, stripes_for
from featstore.cache.tiers import Capacity
from featstore.dtypes import Ids
from featstore.ids import ShardMask, index_dtype
from featstore.storage.packed import LEFT_OUT, Zones, zone_sizes
from featstore.storage.reader import DiskCost
from featstore_kernels.slots.numba_kernel import count_batch

MOST_PROFILED_BATCHES = 64
MOST_BATCHES_AHEAD = 256
_CANDIDATES = 65
_WINDOWS = np.geomspace(1, MOST_BATCHES_AHEAD, 25)
_SLOT_PRICES = np.geomspace(1e-3, 1e3, 40)
"""The prices of a slot to try, around a typical one."""


@dataclass(frozen=True)
class Profile:
    """How often batches ask for each row of a table. One that is not packed has a single zone."""

    num_rows: int
    ranking: NDArray[np.integer[Any]]
    """The rows that may be worth a slot, most frequent first."""
    hot_counts: NDArray[np.int64]
    miss_counts: NDArray[np.float64]
    """A new batch misses `miss_counts[i, z]` rows of zone `z` if `hot_counts[i]` are cached."""
    zone_sizes: Ids
    is_training: bool
    is_scattered: bool = False
    """Whether most rows were seen, and any could be cached."""

    def misses(self, hot: Any) -> Any:
        return np.interp(hot, self.hot_counts, self.miss_counts.sum(1))

    def misses_by_zone(self, hot: Any) -> Any:
        return np.stack([np.interp(hot, self.hot_counts, own) for own in self.miss_counts.T], -1)

    def unpacked(self) -> Profile:
        """The same, for reads from the table's own files."""
        misses = self.miss_counts.sum(1, keepdims=True)
        return replace(self, miss_counts=misses, zone_sizes=np.array([self.num_rows]))


class FrequencyCounter:
    """Counts how often batches ask for each row, up to 255 times."""

    def __init__(self, counted: ShardMask) -> None:
        self._counted = counted
        self.counts = np.zeros(counted.num_rows, np.uint8)
        self.batches = 0

    def add(self, ids: Ids) -> None:
        count_batch(self._counted.select(ids), self.counts)
        self.batches += 1

    def profile(
        self, is_training: bool, zones: Zones | None = None, room: float = math.inf
    ) -> Profile:
        """Ranks the rows by *cell*: the rows of one zone that were seen equally often.

        Args:
            zones: Each row's zone, if the table is packed. Rows that were not seen are then ranked
                too, in the zones whose rows are likely to be used.
            room: The most rows that could be cached, which bounds how many of those are ranked.
        """
        batches, num_rows = min(max(self.batches, 1), 255), len(self.counts)
        width = batches + 1
        seen: NDArray[Any] = np.flatnonzero(self.counts).astype(index_dtype(num_rows))

        def cells_of(rows: NDArray[Any]) -> Any:
            cells = np.minimum(self.counts[rows], batches).astype(np.int16)
            return cells if zones is None else cells + zones[rows].astype(np.int16) * width

        sizes = np.array([num_rows]) if zones is None else zone_sizes(zones)
        cells = np.bincount(cells_of(seen), minlength=len(sizes) * width).reshape(-1, width)
        cells[:, 0] = sizes - cells.sum(1)
        chances, uses = _chances(cells) / batches, _uses(cells) / batches
        is_ranked = np.ones_like(cells, np.bool_)
        is_ranked[:, 0] = (chances[:, 0] * MOST_BATCHES_AHEAD >= 1) & (
            cells[::-1, 0].cumsum()[::-1] <= room
        )
        is_ranked[LEFT_OUT, 0] = False
        order = np.argsort(np.where(is_ranked, -chances, 1).ravel(), kind="stable")
        ranked = order[: is_ranked.sum()]

        hot = np.append(0, cells.flat[ranked].cumsum())
        saved = np.zeros((len(hot), len(sizes)))
        saved[np.arange(1, len(hot)), ranked // width] = uses.flat[ranked]
        misses = np.maximum(uses.sum(1) - saved.cumsum(0), 0)
        is_last = np.diff(hot, append=-1) != 0
        rows = seen
        if zones is not None:
            rows = np.flatnonzero(is_ranked[:, 0][zones] | (self.counts > 0)).astype(seen.dtype)
        ranks = np.argsort(order).astype(np.int16)
        ranking = rows[np.argsort(ranks[cells_of(rows)], kind="stable")]
        is_scattered = self._counted.is_all and 2 * len(seen) > num_rows
        figures = hot[is_last], misses[is_last], sizes
        return Profile(num_rows, ranking, *figures, is_training, is_scattered)


def _uses(cells: NDArray[Any]) -> Any:
    """How often as many new batches would use each cell's rows, given their numbers by count.

    A rare row that was seen owes that partly to luck. So Good and Turing estimate the uses of the
    rows seen c times by those of the rows seen c + 1 times.
    """
    uses, half = cells * np.arange(cells.shape[1]), cells.shape[1] // 2
    uses[:, : half + 1] = np.roll(uses[:, : half + 1], -1, axis=1)
    return uses


def _chances(cells: NDArray[Any]) -> Any:
    """How often a row of each cell is expected to be seen, between its count and its zone's mean.

    The zone counts for much if its rows' counts differ by no more than luck explains. They differ
    by more if the table was packed for other seeds or fanouts.
    """
    counts, sizes = np.arange(cells.shape[1]), np.maximum(cells.sum(1, keepdims=True), 1)
    mean = np.maximum((cells @ counts)[:, None] / sizes, 1e-9)
    variance = (cells @ (counts * (counts - 1)))[:, None] / sizes - mean**2
    variance = np.maximum(variance, mean**2 / 100)
    return (mean**2 + counts * variance) / (mean + variance)


class Placement(NamedTuple):
    hot_rows: int
    misses: NDArray[np.float64]
    """For each zone, the rows per batch that are not hot."""
    batches_per_sweep: NDArray[np.float64]
    """For each zone, its *window*: how many batches one pass over it serves."""
    disk_seconds: float
    """Per batch."""
    holds_a_run: bool = False
    """Whether the CPU's hot rows are the table's first, and not its most frequent.

    They are a run only in the table's own files, so a packed copy is then not read.
    """

    @property
    def windows(self) -> Windows:
        parts = self.batches_per_sweep / self.batches_per_sweep.max()
        return Windows(parts, float(np.average(parts, weights=self.misses)))

    def choose_rows(self, profile: Profile, gpu_slots: int) -> Ids:
        """The hot rows, of which the first `gpu_slots` go to the GPU."""
        frequent = profile.ranking[: gpu_slots if self.holds_a_run else self.hot_rows]
        run = np.setdiff1d(np.arange(self.hot_rows * self.holds_a_run), frequent, True)
        return np.concatenate([frequent, run], dtype=np.int64)[: self.hot_rows]


def place(profile: Profile, capacity: Capacity, row_bytes: int, cost: DiskCost) -> Placement:
    """Divides the slots between hot rows and the clock cache, for the least time on the disk.

    A hot row is never read again. A clock slot lets the sweep see further, so that one pass
    over the file serves more batches and more of its requests merge.
    """
    hot = np.linspace(_most_hot(capacity, len(profile.ranking)), 0, _CANDIDATES).astype(np.int64)
    hot = np.maximum(hot, min(capacity.gpu_slots, hot[0]))  # The GPU's slots are for hot rows.
    hot = np.where(hot <= capacity.slots_with(hot), hot, 0)  # Too few to pay for their index.
    misses, clock = np.maximum(profile.misses_by_zone(hot), 1e-4), capacity.slots_with(hot) - hot
    passes = ZonePasses(profile, row_bytes, cost)
    parts = passes.window_parts(misses, clock)
    stripes = stripes_for(clock, misses.sum(1))
    ahead = stripes * group_rows(clock, stripes) / (misses * parts).sum(1)
    ahead = np.clip(ahead, 1, MOST_BATCHES_AHEAD)
    windows = np.maximum(ahead[:, None] * parts, 1)
    seconds = passes.seconds(misses, windows).sum(1)
    i = int(np.argmin(seconds))
    best = Placement(int(hot[i]), misses[i], windows[i], float(seconds[i]))
    if profile.is_scattered and not stripes[i]:
        # If each batch passes over the whole file, only a run of hot rows makes that pass shorter.
        left = 1 - max(hot[0] - capacity.gpu_slots, 0) / profile.num_rows
        unpacked, alone = profile.unpacked(), np.ones(1)
        others = unpacked.misses_by_zone(min(capacity.gpu_slots, hot[0]))
        run_seconds = float(left * ZonePasses(unpacked, row_bytes, cost).seconds(others, alone)[0])
        if run_seconds < best.disk_seconds:
            return Placement(int(hot[0]), left * others, alone, run_seconds, holds_a_run=True)
    return best


class ZonePasses:
    """Prices the passes over a table's zones. The arguments' last dimension is the zone."""

    def __init__(self, profile: Profile, row_bytes: int, cost: DiskCost) -> None:
        self._sizes, self._row_bytes, self._cost = (
            np.maximum(profile.zone_sizes, 1),
            row_bytes,
            cost,
        )
        self.spans = self._sizes * row_bytes
        """The bytes over which each zone's rows lie."""
        self.spans[LEFT_OUT] = profile.num_rows * row_bytes

    def rows(self, misses: Any, windows: Any) -> Any:
        """The distinct rows that one pass reads."""
        return np.maximum(-self._sizes * np.expm1(-windows * misses / self._sizes), misses)

    def slots(self, misses: Any, windows: Any) -> Any:
        """The rows held at one time. Each is held from one pass to its last use before the next."""
        uses = windows * misses / self._sizes
        return self._sizes * (1 + np.expm1(-uses) / uses)

    def seconds(self, misses: Any, windows: Any) -> Any:
        """The disk's time per batch."""
        rows = self.rows(misses, windows)
        return self._cost.pass_seconds(rows, self._row_bytes, self.spans) / windows

    def window_parts(self, misses: Any, slots: Any) -> Any:
        """Each zone's window as a part of the longest, such that `slots` save the most time.

        At a given price for a slot, each zone takes the window that costs it least. This finds the
        lowest price at which they all fit.
        """
        if len(self._sizes) == 1:
            return np.ones_like(misses)
        windows = _WINDOWS[:, None, None]
        seconds, taken = self.seconds(misses, windows), self.slots(misses, windows)
        typical = seconds[0].sum(1, keepdims=True) / np.maximum(slots, 1)[:, None] / _WINDOWS.mean()
        chosen = np.zeros_like(misses, np.int64)
        for price in _SLOT_PRICES[::-1]:
            cheapest = np.argmin(seconds + price * typical * taken, axis=0)
            fits = np.take_along_axis(taken, cheapest[None], 0).sum((0, 2)) <= slots
            chosen[fits] = cheapest[fits]
        chosen[misses * MOST_BATCHES_AHEAD < 1] = 0  # A zone that is never read sets no window.
        return _WINDOWS[chosen] / _WINDOWS[chosen.max(1, keepdims=True)]


def _most_hot(capacity: Capacity, seen: int) -> int:
    most = seen if capacity.cpu_slots else min(seen, capacity.gpu_slots)
    return bisect.bisect(range(1, most + 1), False, key=lambda n: n > capacity.slots_with(n))
