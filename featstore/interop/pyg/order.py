"""Epochs whose batches a torch `sampler` or `batch_sampler` chooses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sized
from typing import Any

from featstore.dtypes import Ids
from featstore.ids import as_integers, checked_ids
from featstore.pipeline.epochs import Epochs, RankSplit
from featstore.pipeline.stages import Job
from featstore.sampling.items import ItemSet
from featstore.sampling.minibatch import MiniBatch
from featstore_kernels.random import derive_key


class ChosenEpochs(Epochs):
    """Runs through the sampler at the start of each epoch, so that its rows can be read ahead.

    With `split`, the sampler's batches go to the ranks in turn.
    """

    def __init__(
        self, items: ItemSet, batch_sampler: Any, seed: int, split: RankSplit | None = None
    ) -> None:
        # An endless sampler could not be run through.
        if not isinstance(getattr(batch_sampler, "sampler", batch_sampler), Sized):
            raise TypeError("a sampler or batch_sampler needs a length")
        self.batch_sampler, self._count = batch_sampler, len(batch_sampler)
        self._chosen: list[Ids] = []
        batch_size = getattr(batch_sampler, "batch_size", None) or 1  # Only saved states use it.
        super().__init__(items, batch_size, False, False, seed, split)

    def begin(self) -> range:
        self._chosen = list(map(self._checked, self.batch_sampler))
        self._count = len(self._chosen)  # A batch sampler's length may vary between epochs.
        self._batches = self._count_batches(self.split)
        self._rounds = self._count_batches(self.split._replace(rank=0))
        return super().begin()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if state.get("batch") == 0:  # The last epoch's length says nothing about the next one's.
            state = {**state, "batches": self._rounds}
        super().load_state_dict(state)

    def jobs(self, numbers: range) -> Iterator[Job]:
        # A later epoch may begin while these are still being taken.
        return self._jobs(numbers, self._chosen, self._batches)

    def _jobs(self, numbers: range, chosen: list[Ids], length: int) -> Iterator[Job]:
        for number in numbers:
            epoch, turn = divmod(number, length)
            index = turn * self.split.ranks + self.split.rank
            batch = MiniBatch(**self.items.take(chosen[index % len(chosen)]))
            yield Job(number, derive_key(self.seed, epoch, index), batch)

    def _count_batches(self, split: RankSplit) -> int:
        return split.count(self._count)

    def _checked(self, positions: Any) -> Ids:
        given = as_integers(positions, "the positions of a batch's seeds")
        return checked_ids(given, len(self.items), "the loader", "seeds").copy()
