"""Cuts an item set into numbered batches, epoch after epoch."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from featstore.pipeline.stages import Job
from featstore.sampling.items import (
    HeteroItemSet,
    ItemSet,
    Positions,
    checksum,
    refuse_transposed_pairs,
)
from featstore.sampling.minibatch import MiniBatch
from featstore_kernels.random import derive_key


class RankSplit(NamedTuple):
    """How an epoch is split: its batches go to the ranks in turn, or else its items do."""

    rank: int = 0
    ranks: int = 1
    drop_uneven: bool = False
    by_item: bool = False
    """The items go in turn, as with torch's `DistributedSampler`, and each rank batches its own."""
    padded: bool = False
    """The first items are given out again until all ranks have equally many."""

    def count(self, total: int) -> int:
        """This rank's share of so many batches or items."""
        rounds, left = divmod(total, self.ranks)
        return rounds + (left > (0 if self.padded else self.rank) and not self.drop_uneven)


class Epochs:
    """Batch `i` of epoch `e` has the number `e * len(self) + i`, and depends on nothing else."""

    def __init__(
        self,
        items: ItemSet | HeteroItemSet,
        batch_size: int,
        shuffle: bool,
        drop_last: bool,
        seed: int | None,
        split: RankSplit | None = None,
    ) -> None:
        if not isinstance(items, ItemSet | HeteroItemSet):
            raise TypeError(f"expected an fs.ItemSet, not {type(items).__name__}")
        refuse_transposed_pairs(items)
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        self.items, self.batch_size = items, operator.index(batch_size)
        self.shuffle, self.drop_last = shuffle, drop_last
        self.seed = int(torch.randint(2**62, ())) if seed is None else operator.index(seed)
        self.split = split or RankSplit()
        self._batches = self._count_batches(self.split)
        self._rounds = self._count_batches(self.split._replace(rank=0))
        """The most batches that any rank has in an epoch."""
        self.next_epoch = 0
        """The epoch that the next `iter()` starts."""
        self.skipped = 0
        """The batches that it leaves out, because they came before a resume."""
        self.ends_at: int | None = None
        """Lightning's `limit_train_batches`. A state saved there resumes at the next epoch."""
        self._position = 0, 0
        """An epoch, and how many of its batches have been delivered."""
        self._checksum: int | None = None
        """Kept for an epoch, because a script may save after every batch."""

    def __len__(self) -> int:
        return self._batches

    def begin(self) -> range:
        """Starts the next epoch, and returns the numbers of its batches."""
        epoch, skipped = self._position = self.next_epoch, self.skipped
        self.next_epoch, self.skipped = epoch + 1, 0
        self._checksum = self.ends_at = None
        return range(epoch * len(self) + skipped, self.next_epoch * len(self))

    def mark_delivered(self, number: int) -> None:
        epoch, turn = divmod(number, self._batches)
        self._position = (epoch + 1, 0) if turn + 1 == self._rounds else (epoch, turn + 1)

    def end(self) -> None:
        """Ends the epoch for a rank that has one batch fewer than the others."""
        epoch, delivered = self._position
        if delivered == len(self):
            self._position = epoch + 1, 0

    def set_epoch(self, epoch: int) -> None:
        if operator.index(epoch) < 0:
            raise ValueError(f"epoch must not be negative, but is {epoch}")
        if epoch != self.next_epoch:  # A loop that names its epochs must not undo a resume.
            self.next_epoch, self.skipped = operator.index(epoch), 0
        self._position = self.next_epoch, self.skipped

    def state_dict(self) -> dict[str, int]:
        """The same on all ranks that are in step, so that any one of them can save it."""
        epoch, batch = self._position
        if self._checksum is None:
            self._checksum = checksum(self.items)
        items = {"checksum": self._checksum, "owner": self._owner()}
        place = {"seed": self.seed, "epoch": epoch, "batch": batch}
        return {**place, **self._layout(), **items, "by_item": self.split.by_item}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if missing := {"seed", "epoch", "batch", *self._layout()} - state.keys():
            raise ValueError(f"this is not a loader's state: it lacks {sorted(missing)}")
        if 0 < state["batch"] == self.ends_at and state["batch"] < len(self):
            state = {**state, "epoch": state["epoch"] + 1, "batch": 0}
        if state["ranks"] != self.split.ranks and (self.split.by_item or state.get("by_item")):
            state = self._for_these_ranks(state)
        for name, own in self._layout().items():
            if state[name] != own:
                raise ValueError(f"the state has {name}={state[name]}, but this loader has {own}")
        seed, epoch, batch = (operator.index(state[name]) for name in ("seed", "epoch", "batch"))
        if epoch < 0 or not 0 <= batch < max(self._rounds, 1):
            raise ValueError(f"the state names batch {batch} of epoch {epoch}, which cannot be")
        # An epoch that has not begun is right for any items. States from 0.2.0 have no owner.
        is_comparable = batch and state.get("owner") == self._owner()
        if is_comparable and state["checksum"] != checksum(self.items):
            raise ValueError(
                "the state was saved within an epoch of other seeds, or of these in another "
                "order; build the same items, or start the next epoch with "
                f"set_epoch({epoch + 1}) instead of loading it"
            )
        self.seed, self.next_epoch, self.skipped = seed, epoch, batch
        self.set_epoch(epoch)

    def jobs(self, numbers: range) -> Iterator[Job]:
        order, ordered_epoch, count = None, None, len(self.items)
        run_key = derive_key(self.seed, "run", self.split.rank)
        for number in numbers:
            epoch, turn = divmod(number, self._batches)
            index = turn * self.split.ranks + self.split.rank
            if self.shuffle and epoch != ordered_epoch:
                generator = np.random.default_rng(derive_key(self.seed, epoch))
                order, ordered_epoch = generator.permutation(count), epoch
            if self.split.by_item:
                start = turn * self.batch_size
                own = np.arange(start, min(start + self.batch_size, self.split.count(count)))
                places = (own * self.split.ranks + self.split.rank) % count
                positions: Positions = places if order is None else order[places]
            else:
                start = index * self.batch_size
                stop = min(start + self.batch_size, count)
                positions = range(start, stop) if order is None else order[start:stop]
            batch = MiniBatch()
            vars(batch).update(self.items.take(positions))
            yield Job(number, derive_key(self.seed, epoch, index), batch, run_key)

    def _count_batches(self, split: RankSplit) -> int:
        items = split.count(len(self.items)) if split.by_item else len(self.items)
        whole, rest = divmod(items, self.batch_size)
        batches = whole + (bool(rest) and not self.drop_last)
        return batches if split.by_item else split.count(batches)

    def _for_these_ranks(self, state: Mapping[str, int]) -> dict[str, int]:
        """Lightning lets a run go on with another number of devices."""
        # In 0.2.0 each rank ran through all batches, so those states have no exact place to keep.
        if state["batch"] and "by_item" in state:
            raise ValueError(
                f"the state is from within an epoch with ranks={state['ranks']}, but this loader "
                f"has {self.split.ranks}; resume on as many, or from the end of an epoch"
            )
        batch = min(state["batch"] * state["ranks"] // self.split.ranks, max(self._rounds - 1, 0))
        return {**state, "ranks": self.split.ranks, "batches": self._rounds, "batch": batch}

    def _owner(self) -> int:
        """The rank whose items these are. A script may split the seeds, and save one state."""
        is_alone = self.split.ranks == 1 and dist.is_available() and dist.is_initialized()
        return dist.get_rank() if is_alone else 0

    def _layout(self) -> dict[str, int]:
        """The settings that a saved state must share with this loader."""
        sizes = {"items": len(self.items), "batch_size": self.batch_size, "ranks": self.split.ranks}
        return {**sizes, "batches": self._rounds, "shuffle": bool(self.shuffle)}
