"""Credits each row that a table serves to the tier that had it."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from featstore.cache.counters import CPU, DISK, GPU, Counters
from featstore.cache.slots import Plan
from featstore.dtypes import Ids
from featstore.storage.shard_mask import ShardMask
from featstore.storage.source import Source


class Tally:
    """`on_gpu` and `absent` mark the shards in the GPU's memory, and those that are fetched."""

    def __init__(
        self,
        source: Source,
        on_gpu: NDArray[np.bool_],
        absent: NDArray[np.bool_],
        counters: Counters,
    ) -> None:
        self._counters, self._row_bytes = counters, source.row_bytes
        on_disk = absent & np.array([shard.on_disk for shard in source.shards], np.bool_)
        tiers = np.select([on_gpu, on_disk], [GPU, DISK], CPU)
        self._shards = {int(tier): ShardMask(source.bounds, tiers == tier) for tier in set(tiers)}
        self.only_tier = next(iter(self._shards)) if len(self._shards) == 1 else None
        """The tier of every shard, if they have the same."""

    def hits(self, tier: int, rows: int) -> None:
        self._counters.count_hits(tier, rows, self._row_bytes)

    def planned(self, plan: Plan, missed_rows: Ids) -> None:
        if plan.gpu_hits:
            self.hits(GPU, plan.gpu_hits)
        self.hits(CPU, len(plan.locations) - len(missed_rows) - plan.gpu_hits)
        if len(missed_rows):
            self.uncached(missed_rows)

    def uncached(self, rows: Ids) -> None:
        if self.only_tier is not None:
            self.hits(self.only_tier, len(rows))
            return
        for tier, shards in self._shards.items():
            self.hits(tier, int(shards.covers(rows).sum()))
