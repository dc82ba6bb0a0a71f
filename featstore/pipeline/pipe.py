"""Pipelines with GraphBolt's names: an item sampler, and stages chained onto it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from featstore.aggregation import Reduction
from featstore.distributed.communicator import connecting
from featstore.pipeline import lightning
from featstore.pipeline.epochs import Epochs, RankSplit
from featstore.pipeline.schedule import Schedule
from featstore.pipeline.stages import (
    CopyTo,
    ExcludeSeedEdges,
    FeatureNames,
    FetchFeature,
    SampleNegative,
    SampleNeighbor,
    Stage,
    Transform,
    feature_keys,
)
from featstore.runtime.device import DeviceLike
from featstore.sampling.graph import Graph
from featstore.sampling.items import HeteroItemSet, ItemSet
from featstore.sampling.neighbor import NeighborSampler, Picker
from featstore.store import FeatureStore


class Pipe:
    """Each method returns a longer pipe. Iterating runs the next epoch on the calling thread."""

    def __init__(self, epochs: Epochs, stages: Sequence[Stage] = ()) -> None:
        self.epochs, self.stages = epochs, tuple(stages)

    def sample_uniform_negative(self, graph: Graph, negative_ratio: int) -> Pipe:
        """Appends `negative_ratio` pairs for each seed pair: its source, to any destination.

        `labels` becomes 1 for given pairs and 0 for these, and `indexes` the pair each came from.
        """
        self._refuse_after("sample_uniform_negative", (SampleNeighbor, FetchFeature))
        return self._then(SampleNegative(graph, negative_ratio))

    def sample_neighbor(
        self,
        graph: Graph,
        fanouts: Sequence[Any],
        replace: bool = False,
        prob_name: str | None = None,
        deduplicate: bool = True,
        **ignored: Any,
    ) -> Pipe:
        """Samples up to `fanouts[i]` in-neighbours per node for `sampled_subgraphs[i]`.

        The last fanout is the hop next to the seeds, and -1 takes every neighbour. Seeds that are
        pairs also come back as `compacted_seeds`: positions among the last layer's destinations.

        Args:
            prob_name: weights or a mask of the graph's. An edge of weight zero is never taken.
            deduplicate: with False, each sampled edge has a source node of its own.
        """
        sampler = NeighborSampler(Picker(graph, replace, prob_name), fanouts, deduplicate)
        return self._sample(sampler, "sample_neighbor", ignored)

    def sample_layer_neighbor(
        self,
        graph: Graph,
        fanouts: Sequence[Any],
        replace: bool = False,
        prob_name: str | None = None,
        deduplicate: bool = True,
        layer_dependency: bool = False,
        **ignored: Any,
    ) -> Pipe:
        """LABOR (Balin and Catalyurek 2023): as many edges as `sample_neighbor`, on fewer nodes.

        A layer draws one random number for each source node, and not for each edge. With
        `layer_dependency`, all layers share those numbers.
        """
        picker = Picker(graph, replace, prob_name, by_source=True)
        sampler = NeighborSampler(picker, fanouts, deduplicate, layer_dependency)
        return self._sample(sampler, "sample_layer_neighbor", ignored)

    def exclude_seed_edges(
        self,
        include_reverse_edges: bool = False,
        reverse_etypes_mapping: Mapping[str, str] | None = None,
        **ignored: Any,
    ) -> Pipe:
        """Removes the seed pairs from the sampled layers, so that a model cannot see them."""
        accept_tuning("exclude_seed_edges", ignored)
        if any(isinstance(stage, FetchFeature) and stage.aggregate for stage in self.stages):
            raise ValueError("exclude_seed_edges must come before a fetch_feature that aggregates")
        return self._then(ExcludeSeedEdges(include_reverse_edges, reverse_etypes_mapping))

    def fetch_feature(
        self,
        feature_store: FeatureStore,
        node_feature_keys: FeatureNames | None = None,
        edge_feature_keys: FeatureNames | None = None,
        *,
        dtype: torch.dtype | None = None,
        aggregate: Reduction | None = None,
        **ignored: Any,
    ) -> Pipe:
        """Reads the named features of the input nodes, and of each layer's edges.

        Args:
            dtype: `torch.float32` widens float16 or bfloat16 rows as they are gathered.
            aggregate: with "mean" or "sum", node features go to `batch.aggregated_features`, as
                the first layer's destination rows and that of their neighbours' rows.
        """
        accept_tuning("fetch_feature", ignored)
        keys = feature_keys("node", node_feature_keys) + feature_keys("edge", edge_feature_keys)
        return self._then(FetchFeature(feature_store, keys, dtype=dtype, aggregate=aggregate))

    def copy_to(self, device: DeviceLike, **ignored: Any) -> Pipe:
        """Moves the batch. Features are gathered straight to this device."""
        accept_tuning("copy_to", ignored)
        return self._then(CopyTo(device))

    def transform(self, function: Callable[[Any], Any]) -> Pipe:
        """Replaces each batch by `function(batch)`, called once per batch and in order."""
        return self._then(Transform(function))

    def set_epoch(self, epoch: int) -> None:
        """Picks the epoch that the next `iter()` runs."""
        self.epochs.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        return self.epochs.state_dict()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.epochs.load_state_dict(state)

    def __len__(self) -> int:
        return len(self.epochs)

    def __iter__(self) -> Iterator[Any]:
        if lightning.answer_trial(self, self.epochs):
            return iter(())
        return self._run(Schedule(self.stages), self.epochs.begin())

    def _with_epochs(self, epochs: Epochs) -> Pipe:
        """For Lightning's ranks: the same stages, over a share of the items."""
        return Pipe(epochs, self.stages)

    def _run(self, schedule: Schedule, numbers: range) -> Iterator[Any]:
        early, late = schedule.head + schedule.middle, schedule.sampling + schedule.fetching
        for job in self.epochs.jobs(numbers):
            batch = schedule.deliver(schedule.run_here(job, early).run(late))
            self.epochs.mark_delivered(job.number)
            yield batch
        self.epochs.end()

    def _sample(self, sampler: NeighborSampler, name: str, ignored: Mapping[str, Any]) -> Pipe:
        accept_tuning(name, ignored)
        self._refuse_after(name, (FetchFeature, ExcludeSeedEdges))
        return self._then(SampleNeighbor(sampler, name))

    def _refuse_after(self, name: str, kinds: tuple[type[Stage], ...]) -> None:
        for stage in self.stages:
            if isinstance(stage, kinds):
                raise ValueError(f"{name} must come before {stage.name}")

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


_GRAPH_CACHE = {"num_gpu_cached_edges", "gpu_cache_threshold"}
_SAMPLER = {"overlap_fetch", "asynchronous", *_GRAPH_CACHE}
_WITHOUT_EFFECT = {
    "sample_neighbor": _SAMPLER,
    "sample_layer_neighbor": _SAMPLER,
    "exclude_seed_edges": {"asynchronous"},
    "fetch_feature": {"overlap_fetch"},
    "copy_to": {"non_blocking"},
    "DataLoader": {
        *("persistent_workers", "max_uva_threads", "overlap_feature_fetch", "overlap_graph_fetch"),
        *_GRAPH_CACHE,
    },
}
_ONLY_VALUE = {"cooperative": False, "batch_dependency": 1}  # Others would change the batches.


def accept_tuning(function: str, tuning: Mapping[str, Any]) -> None:
    """Lets through GraphBolt's arguments that only tune its own machinery, and refuses others."""
    for name, value in tuning.items():
        if name in _ONLY_VALUE:
            if value != _ONLY_VALUE[name]:
                raise NotImplementedError(f"{function} does not support {name}={value!r}")
        elif name not in _WITHOUT_EFFECT[function]:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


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
            split = RankSplit(communicator.rank, communicator.size, drop_uneven_inputs)
            Pipe.__init__(self, Epochs(item_set, batch_size, shuffle, drop_last, seed, split))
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
