"""GraphBolt's samplers, stages and loader. A stage takes a pipe, and returns a longer one."""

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
TemporalNeighborSampler = Pipe.temporal_sample_neighbor
TemporalLayerNeighborSampler = Pipe.temporal_sample_layer_neighbor
FeatureFetcher = Pipe.fetch_feature
CopyTo = Pipe.copy_to


def MiniBatchTransformer(datapipe: Pipe, transformer: Callable[[Any], Any] | None = None) -> Pipe:
    """Adds a stage that replaces each batch by `transformer(batch)`.

    Args:
        datapipe: The pipe so far.
        transformer: The function to apply. With None, no stage is added.

    Returns:
        The longer pipe.
    """
    return datapipe if transformer is None else datapipe.transform(transformer)


class ItemSampler(pipe.ItemSampler):
    """`fs.ItemSampler`, with its arguments in GraphBolt's order.

    Args:
        item_set: The items to make batches of.
        batch_size: The number of items in a batch.
        minibatcher: Must be None. Add a transform instead.
        drop_last: Whether to drop a last batch that is short.
        shuffle: Whether each epoch takes the items in a new order.
        seed: Fixes the order and every sample. By default it is drawn from torch's generator.

    Raises:
        NotImplementedError: If a `minibatcher` is given.
    """

    def __init__(
        self,
        item_set: ItemSet | HeteroItemSet,
        batch_size: int,
        minibatcher: None = None,
        drop_last: bool = False,
        shuffle: bool = False,
        seed: int | None = None,
    ) -> None:
        _refuse_minibatcher(minibatcher)
        super().__init__(item_set, batch_size, shuffle=shuffle, drop_last=drop_last, seed=seed)


class DistributedItemSampler(pipe.DistributedItemSampler):
    """`fs.DistributedItemSampler`, with its arguments in GraphBolt's order.

    Building one is collective.

    Args:
        item_set: The items to make batches of.
        batch_size: The number of items in a batch.
        minibatcher: Must be None. Add a transform instead.
        drop_last: Whether to drop a last batch that is short.
        shuffle: Whether each epoch takes the items in a new order.
        drop_uneven_inputs: Whether to drop the last batches, so that all ranks get equally many.
        seed: The same on every rank. By default it is drawn from the first rank's generator.

    Raises:
        NotImplementedError: If a `minibatcher` is given.
    """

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
        _refuse_minibatcher(minibatcher)
        super().__init__(
            item_set,
            batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            drop_uneven_inputs=drop_uneven_inputs,
            seed=seed,
        )


class DataLoader(loader.DataLoader):
    """`fs.DataLoader`, with its arguments in GraphBolt's order.

    Args:
        datapipe: The pipe to run.
        num_workers: The number of threads that prepare batches. 0 chooses for the machine.
        *without_effect: GraphBolt's further positional arguments, which have no effect.
        **options: `lookahead` as for `fs.DataLoader`, and GraphBolt's keywords, which have none.

    Raises:
        TypeError: If `datapipe` is not a pipe, or a keyword is unknown.
    """

    def __init__(
        self, datapipe: Pipe, num_workers: int = 0, *without_effect: object, **options: Any
    ) -> None:
        super().__init__(datapipe, num_workers, **options)


def seed(val: int) -> None:
    """Seeds torch's generator, from which item samplers that are built later draw their seeds.

    Args:
        val: The seed.
    """
    torch.manual_seed(val)


def _refuse_minibatcher(minibatcher: object) -> None:
    if minibatcher is not None:
        raise NotImplementedError("minibatcher is not supported; add a transform instead")
