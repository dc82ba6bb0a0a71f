"""An item sampler that gives each rank its own part of the batches."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from featstore.distributed.communicator import connecting
from featstore.pipeline.epochs import Deal, Epochs
from featstore.pipeline.pipe import Pipe
from featstore.sampling.items import HeteroItemSet, ItemSet


class DistributedItemSampler(Pipe):
    """Gives the batches of one `ItemSampler` to the ranks in turn.

    Every rank of `group` must build it, with the same arguments. Iterating needs no other rank.

    Args:
        item_set: All the items, not only this rank's.
        batch_size: The number of items in a batch of one rank.
        shuffle: Whether each epoch is shuffled anew, across the whole set.
        drop_last: Whether to drop a last batch that has fewer than `batch_size` items.
        drop_uneven_inputs: Whether to drop the last batches, so that all ranks get equally many.
        seed: Fixes the order and the samples. By default, the first rank draws it from torch.
        group: The ranks that take part. By default, all ranks.

    Raises:
        RuntimeError: If `torch.distributed` is not initialised.
        ValueError: If the ranks disagree about an argument or the number of items.
        RankLostError: If another rank dies, or does not come within the group's timeout.

    Example:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> [batch.seeds.tolist() for batch in fs.DistributedItemSampler(fs.ItemSet(5), 2)]
        [[0, 1], [2, 3], [4]]
        >>> dist.destroy_process_group()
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
            deal = Deal(communicator.rank, communicator.size, drop_uneven_inputs)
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
        with connecting(group or dist.group.WORLD) as communicator:
            communicator.agree("DistributedItemSampler", describe)
            self.epochs.seed = communicator.gather("DistributedItemSampler", self.epochs.seed)[0]
        communicator.leave()
