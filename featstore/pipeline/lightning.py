"""Gives each rank of a Lightning `Trainer` its share of a loader, without importing Lightning.

Lightning replaces a torch `DataLoader` by a copy with a `DistributedSampler`, and leaves any other
iterable as it is. But it first calls `iter()` on it once, on every rank, to see that it can. That
call leads us to the trainer, and we hand it a copy too. The user's own loader keeps all its items,
and a script without Lightning is not affected.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from featstore.pipeline.epochs import Epochs, RankSplit
from featstore.sampling.items import unordered_checksum


def answer_trial(loader: Any, epochs: Epochs) -> bool:
    """Returns whether Lightning called `__iter__` only as a test, which must not use up an epoch.

    If it is, and the trainer has several ranks, the trainer gets `loader._with_epochs(a share)`.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name == "__iter__":  # A subclass may have one of its own.
        frame = frame.f_back
    if not (frame and frame.f_back and frame.f_code.co_name == "_check_dataloader_iterable"):
        return False
    if frame.f_locals["dataloader"] is not loader:
        return False
    trainer = frame.f_back.f_locals["trainer"]
    if (share := _share(epochs, trainer)) is not None:
        _hand_over(loader._with_epochs(share), trainer.strategy)
        epochs = share
    # The limit is a number of batches, or else a fraction of them.
    if trainer.training:
        limit = trainer.limit_train_batches
        epochs.ends_at = limit if isinstance(limit, int) else int(limit * len(epochs))
    return True


def _share(epochs: Epochs, trainer: Any) -> Epochs | None:
    """Collective. None where the items are not to be split, or have been split already."""
    place, strategy = trainer.distributed_sampler_kwargs, trainer.strategy
    is_wanted = place and trainer._accelerator_connector.use_distributed_sampler
    if not is_wanted or place["num_replicas"] == 1 or epochs.split.ranks > 1:
        return None

    def is_same_on_all_ranks(value: int) -> bool:
        return bool(strategy.reduce_boolean_decision(strategy.broadcast(value) == value, all=True))

    state = {**epochs.state_dict(), "epoch": epochs.next_epoch, "batch": epochs.skipped}
    if not is_same_on_all_ranks(state["checksum"]):
        if is_same_on_all_ranks(unordered_checksum(epochs.items)):
            raise ValueError(
                "the ranks have the same items in different orders, so they cannot be split; "
                "call seed_everything first, or pass use_distributed_sampler=False to the Trainer"
            )
        return None
    # Prediction is not padded: no item may repeat, and ranks need not take equally many steps.
    split = RankSplit(
        place["rank"], place["num_replicas"], by_item=True, padded=not trainer.predicting
    )
    share = Epochs(epochs.items, epochs.batch_size, epochs.shuffle, epochs.drop_last, 0, split)
    share.load_state_dict(strategy.broadcast(state))  # So that all ranks shuffle alike.
    # The trainer may ask for a loader again in a later epoch, which must not repeat the first.
    share.set_epoch(max(share.next_epoch, trainer.current_epoch))
    return share


def _hand_over(share: Any, strategy: Any) -> None:
    """Right after the trial, the trainer takes what `process_dataloader` makes of the loader."""
    process = strategy.process_dataloader

    def process_share(loader: Any) -> Any:
        del strategy.process_dataloader
        return process(share)

    strategy.process_dataloader = process_share
