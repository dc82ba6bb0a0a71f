"""Pipelines with GraphBolt's names: an item sampler, and stages chained onto it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from featstore.device import DeviceLike
from featstore.pipeline.epochs import Epochs
from featstore.pipeline.fetch import FeatureNames, FetchFeature, feature_keys
from featstore.pipeline.route import Route
from featstore.pipeline.stages import CopyTo, SampleNeighbor, Stage, Transform
from featstore.sampling.graph import Graph
from featstore.sampling.items import HeteroItemSet, ItemSet
from featstore.sampling.neighbor import NeighborSampler
from featstore.store import FeatureStore


class Pipe:
    """Each method returns a longer pipe. Iterating runs the next epoch on the calling thread."""

    def __init__(self, epochs: Epochs, stages: Sequence[Stage] = ()) -> None:
        self.epochs, self.stages = epochs, tuple(stages)

    def sample_neighbor(self, graph: Graph, fanouts: Sequence[Any], replace: bool = False) -> Pipe:
        """Samples up to `fanouts[i]` in-neighbours per node for `sampled_subgraphs[i]`.

        The last fanout is the hop next to the seeds, and -1 takes every neighbour.
        """
        if any(isinstance(stage, FetchFeature) for stage in self.stages):
            raise ValueError("sample_neighbor must come before fetch_feature")
        return self._then(SampleNeighbor(NeighborSampler(graph, fanouts, replace)))

    def fetch_feature(
        self,
        feature_store: FeatureStore,
        node_feature_keys: FeatureNames | None = None,
        edge_feature_keys: FeatureNames | None = None,
    ) -> Pipe:
        """Reads the named features of the input nodes, and of each layer's edges."""
        keys = feature_keys("node", node_feature_keys) + feature_keys("edge", edge_feature_keys)
        return self._then(FetchFeature(feature_store, keys))

    def copy_to(self, device: DeviceLike) -> Pipe:
        """Moves the batch. Features are gathered straight to this device."""
        return self._then(CopyTo(device))

    def transform(self, function: Callable[[Any], Any]) -> Pipe:
        """Replaces each batch by `function(batch)`, called once per batch and in order."""
        return self._then(Transform(function))

    def set_epoch(self, epoch: int) -> None:
        """Picks the epoch that the next `iter()` runs."""
        if operator.index(epoch) < 0:
            raise ValueError(f"epoch must not be negative, but is {epoch}")
        self.epochs.upcoming = operator.index(epoch)

    def __len__(self) -> int:
        return len(self.epochs)

    def __iter__(self) -> Iterator[Any]:
        route = Route(self.stages)
        stages = [*route.head, *route.middle, *route.sampling, *route.fetching]
        return (route.deliver(job.run(stages)) for job in self.epochs.jobs(self.epochs.begin()))

    def _then(self, stage: Stage) -> Pipe:
        return Pipe(self.epochs, (*self.stages, stage))


class ItemSampler(Pipe):
    """The start of a pipe: batches of items.

    Args:
        seed: fixes the order and every sample. By default it is drawn from torch's generator.
    """

    def __init__(
        self,
        item_set: ItemSet | HeteroItemSet,
        batch_size: int,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__(Epochs(item_set, batch_size, shuffle, drop_last, seed))
