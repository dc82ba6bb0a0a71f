"""Cuts an item set into numbered batches, epoch after epoch."""

from __future__ import annotations

import operator
from collections.abc import Iterator

import numpy as np
import torch

from featstore.pipeline.stages import Job
from featstore.sampling.items import HeteroItemSet, ItemSet
from featstore.sampling.minibatch import MiniBatch
from featstore_kernels.random import derive_key


class Epochs:
    """Batch `i` of epoch `e` has the number `e * len(self) + i`, and depends on nothing else."""

    def __init__(
        self,
        items: ItemSet | HeteroItemSet,
        batch_size: int,
        shuffle: bool,
        drop_last: bool,
        seed: int | None,
    ) -> None:
        if not isinstance(items, ItemSet | HeteroItemSet):
            raise TypeError(f"expected an fs.ItemSet, not {type(items).__name__}")
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        self.items, self.batch_size = items, operator.index(batch_size)
        self.shuffle, self.drop_last = shuffle, drop_last
        self.seed = int(torch.randint(2**62, ())) if seed is None else operator.index(seed)
        self.upcoming = 0
        """The epoch that the next `iter()` starts."""

    def __len__(self) -> int:
        whole, rest = divmod(len(self.items), self.batch_size)
        return whole + (bool(rest) and not self.drop_last)

    def begin(self) -> range:
        """Starts the next epoch, and returns the numbers of its batches."""
        self.upcoming += 1
        return range((self.upcoming - 1) * len(self), self.upcoming * len(self))

    def jobs(self, numbers: range) -> Iterator[Job]:
        order, ordered_epoch = None, None
        for number in numbers:
            epoch, index = divmod(number, len(self))
            if self.shuffle and epoch != ordered_epoch:
                generator = np.random.default_rng(derive_key(self.seed, epoch))
                order, ordered_epoch = generator.permutation(len(self.items)), epoch
            start = index * self.batch_size
            stop = min(start + self.batch_size, len(self.items))
            positions = np.arange(start, stop) if order is None else order[start:stop]
            batch = MiniBatch()
            vars(batch).update(self.items.take(torch.from_numpy(positions)))
            yield Job(number, derive_key(self.seed, epoch, index), batch)
