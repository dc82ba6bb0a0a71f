"""GraphBolt's samplers, stages and loader. A stage takes a pipe, and returns a longer one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from featstore.graphbolt.minibatch import MiniBatch, minibatcher_default
from featstore.pipeline import loader, pipe
from featstore.pipeline.pipe import Pipe
from featstore.pipeline.stages import Job, Stage, Transform
from featstore.sampling.items import HeteroItemSet, ItemSet, as_items

UniformNegativeSampler = Pipe.sample_uniform_negative
NeighborSampler = Pipe.sample_neighbor
LayerNeighborSampler = Pipe.sample_layer_neighbor
TemporalNeighborSampler = Pipe.temporal_sample_neighbor
TemporalLayerNeighborSampler = Pipe.temporal_sample_layer_neighbor
InSubgraphSampler = Pipe.sample_in_subgraph
FeatureFetcher = Pipe.fetch_feature
CopyTo = Pipe.copy_to


Minibatcher = Callable[[Any, tuple[str, ...]], Any]


class _MakeBatch(Stage):
    """The default `minibatcher`. Unlike a user's, it need not run once and in order."""

    name = "minibatcher"

    def __call__(self, job: Job) -> None:
        batch = MiniBatch()
        vars(batch).update(vars(job.batch))
        job.batch = batch


class ItemSampler(pipe.ItemSampler):
    """`fs.ItemSampler`, with its arguments in GraphBolt's order.

    Args:
        item_set: The items to make batches of.
        batch_size: The number of items in a batch.
        minibatcher: Makes a batch of `(items, names)`, once for each and in order.
        drop_last: Whether to drop a last batch that is short.
        shuffle: Whether each epoch takes the items in a new order.
        seed: Fixes the order and every sample. By default it is drawn from torch's generator.
    """

    def __init__(
        self,
        item_set: ItemSet | HeteroItemSet,
        batch_size: int,
        minibatcher: Minibatcher | None = minibatcher_default,
        drop_last: bool = False,
        shuffle: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__(item_set, batch_size, shuffle=shuffle, drop_last=drop_last, seed=seed)
        self.stages = (_first_stage(minibatcher, item_set.names),)


class DistributedItemSampler(pipe.DistributedItemSampler):
    """`fs.DistributedItemSampler`, with its arguments in GraphBolt's order.

    Building one is collective.

    Args:
        item_set: The items to make batches of.
        batch_size: The number of items in a batch.
        minibatcher: Makes a batch of `(items, names)`, once for each and in order.
        drop_last: Whether to drop a last batch that is short.
        shuffle: Whether each epoch takes the items in a new order.
        drop_uneven_inputs: Whether to drop the last batches, so that all ranks get equally many.
        seed: The same on every rank. By default it is drawn from the first rank's generator.
    """

    def __init__(
        self,
        item_set: ItemSet | HeteroItemSet,
        batch_size: int,
        minibatcher: Minibatcher | None = minibatcher_default,
        drop_last: bool = False,
        shuffle: bool = False,
        drop_uneven_inputs: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__(
            item_set,
            batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            drop_uneven_inputs=drop_uneven_inputs,
            seed=seed,
        )
        self.stages = (_first_stage(minibatcher, item_set.names),)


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


def _first_stage(minibatcher: Minibatcher | None, names: tuple[str, ...]) -> Stage:
    if minibatcher is None or minibatcher is minibatcher_default:
        return _MakeBatch()
    if not callable(minibatcher):
        raise TypeError(f"the third argument is minibatcher, a function, and not {minibatcher!r}")
    return Transform(partial(_call_minibatcher, minibatcher, names))


def _call_minibatcher(minibatcher: Minibatcher, names: tuple[str, ...], batch: Any) -> Any:
    return minibatcher(as_items({name: vars(batch)[name] for name in names}), names)
