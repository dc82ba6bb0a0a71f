"""The class forms of the stages. Each takes the pipe so far, and returns a longer one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from featstore.pipeline import loader, pipe
from featstore.pipeline.pipe import Pipe
from featstore.sampling.items import HeteroItemSet, ItemSet

UniformNegativeSampler = Pipe.sample_uniform_negative
NeighborSampler = Pipe.sample_neighbor
LayerNeighborSampler = Pipe.sample_layer_neighbor
FeatureFetcher = Pipe.fetch_feature
CopyTo = Pipe.copy_to


def MiniBatchTransformer(datapipe: Pipe, transformer: Callable[[Any], Any] | None = None) -> Pipe:
    return datapipe if transformer is None else datapipe.transform(transformer)


class ItemSampler(pipe.ItemSampler):
    """`fs.ItemSampler`, with its arguments in GraphBolt's order."""

    def __init__(
        self,
        item_set: ItemSet | HeteroItemSet,
        batch_size: int,
        minibatcher: None = None,
        drop_last: bool = False,
        shuffle: bool = False,
        seed: int | None = None,
    ) -> None:
        _refuse(minibatcher)
        super().__init__(item_set, batch_size, shuffle=shuffle, drop_last=drop_last, seed=seed)


class DistributedItemSampler(pipe.DistributedItemSampler):
    """`fs.DistributedItemSampler`, with its arguments in GraphBolt's order."""

    def __init__(
        self,
        item_set: ItemSet | HeteroItemSet,
        batch_size: int,
        minibatcher: None = None,
        drop_last: bool = False,
        shuffle: bool = False,
        drop_uneven_inputs: bool = False,
        seed: int | None = None,
    ) -> None:
        _refuse(minibatcher)
        super().__init__(
            item_set,
            batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            drop_uneven_inputs=drop_uneven_inputs,
            seed=seed,
        )


class DataLoader(loader.DataLoader):
    """`fs.DataLoader`, with its arguments in GraphBolt's order. `lookahead` is a keyword here."""

    def __init__(
        self, datapipe: Pipe, num_workers: int = 0, *without_effect: object, **options: Any
    ) -> None:
        super().__init__(datapipe, num_workers, **options)


def seed(val: int) -> None:
    """Fixes the item samplers that are built afterwards, which draw their seeds from torch."""
    torch.manual_seed(val)


def _refuse(minibatcher: object) -> None:
    if minibatcher is not None:
        raise NotImplementedError("minibatcher is not supported; add a transform instead")
