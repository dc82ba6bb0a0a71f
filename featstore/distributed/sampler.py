"""The start of a pipe that each rank runs a part of."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from featstore.distributed.channel import connecting
from featstore.pipeline.epochs import Deal, Epochs
from featstore.pipeline.pipe import Pipe
from featstore.sampling.items import HeteroItemSet, ItemSet


class DistributedItemSampler(Pipe):
    """Collective to build. Deals the batches of one `ItemSampler` out to the ranks in turn.

    Args:
        drop_uneven_inputs: drops the last batches, so that all ranks get equally many.
        seed: the same on every rank. By default it is drawn from the first rank's generator.
        group: by default all ranks.
    """

    def __init__(
        self,
        item_set: ItemSet | HeteroItemSet,
        batch_size: int,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        drop_uneven_inputs: bool = False,
        seed: int | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        def describe() -> dict[str, Any]:
            deal = Deal(channel.rank, channel.size, drop_uneven_inputs)
            Pipe.__init__(self, Epochs(item_set, batch_size, shuffle, drop_last, seed, deal))
            return {
                "the number of items": len(item_set),
                "batch_size": batch_size,
                "shuffle": shuffle,
                "drop_last": drop_last,
                "drop_uneven_inputs": drop_uneven_inputs,
                "seed": seed,
            }

        if not dist.is_initialized():
            raise RuntimeError("DistributedItemSampler needs torch.distributed.init_process_group")
        with connecting(group or dist.group.WORLD) as channel:
            channel.agree("DistributedItemSampler", describe)
            self.epochs.seed = channel.gather("DistributedItemSampler", self.epochs.seed)[0]
        channel.leave()
