"""Pipelines with GraphBolt's names: an item sampler, and stages chained onto it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe

from featstore.aggregation import Reduction
from featstore.distributed.communicator import connecting
from featstore.ids import as_integers
from featstore.pipeline import lightning
from featstore.pipeline.epochs import Epochs, RankSplit
from featstore.pipeline.stages import (
    CopyTo,
    ExcludeSeedEdges,
    FeatureNames,
    FetchFeature,
    Job,
    SampleNegative,
    SampleNeighbor,
    Schedule,
    Stage,
    Transform,
    feature_keys,
)
from featstore.pipeline.temporal import SampleInTime
from featstore.runtime.devices import DeviceLike
from featstore.sampling.graph import Graph
from featstore.sampling.items import HeteroItemSet, ItemSet
from featstore.sampling.minibatch import MiniBatch
from featstore.sampling.neighbor import NeighborSampler, Picker
from featstore.sampling.subgraph import as_tensors
from featstore.sampling.temporal import TemporalPicker, TemporalSampler, TimeRule
from featstore.sampling.types import as_given, by_type
from featstore.store import FeatureStore
from featstore_kernels.random import derive_key


class Pipe:
    """Each method returns a longer pipe. Iterating runs the next epoch on the calling thread."""

    def __init__(self, epochs: Epochs, stages: Sequence[Stage] = ()) -> None:
        self.epochs, self.stages = epochs, tuple(stages)

    def sample_uniform_negative(self, graph: Graph, negative_ratio: int) -> Pipe:
        """Add negative pairs: each seed pair's source, with destinations drawn from all nodes.

        `labels` becomes 1 for the given pairs and 0 for these. `indexes` names each one's seed.

        Args:
            graph: The graph whose nodes are drawn.
            negative_ratio: How many to add for each seed pair.

        Returns:
            The longer pipe.

        Raises:
            ValueError: If it comes after a sampler or a fetch.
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
        """Sample layers of in-neighbours around the seeds.

        Seeds that are pairs also come back as `compacted_seeds`, which are positions among the last
        layer's destinations.

        Args:
            graph: The graph to sample.
            fanouts: The most neighbours per node, for each of `sampled_subgraphs`. The last is the
                hop next to the seeds, and -1 takes every neighbour.
            replace: Whether an edge can be drawn more than once.
            prob_name: Weights or a mask of the graph's. An edge of weight zero is never taken.
            deduplicate: With False, each sampled edge has a source node of its own.
            **ignored: GraphBolt's tuning arguments, which change nothing here.

        Returns:
            The longer pipe.

        Raises:
            ValueError: If it comes after a fetch or `exclude_seed_edges`.
        """
        sampler = NeighborSampler(Picker(graph, replace, prob_name), fanouts, deduplicate)
        return self._add_sampler(sampler, "sample_neighbor", ignored)

    def sample_layer_neighbor(
        self,
        graph: Graph,
        fanouts: Sequence[Any],
        replace: bool = False,
        prob_name: str | None = None,
        deduplicate: bool = True,
        layer_dependency: bool = False,
        batch_dependency: int = 1,
        **ignored: Any,
    ) -> Pipe:
        """Sample as many edges as `sample_neighbor`, on fewer nodes.

        This is LABOR (Balin and Catalyurek 2023). A layer draws one random number for each source
        node, and not for each edge.

        Args:
            graph: The graph to sample.
            fanouts: The most neighbours per node, for each of `sampled_subgraphs`. The last is the
                hop next to the seeds, and -1 takes every neighbour.
            replace: Whether an edge can be drawn more than once.
            prob_name: Weights or a mask of the graph's. An edge of weight zero is never taken.
            deduplicate: With False, each sampled edge has a source node of its own.
            layer_dependency: Whether all layers share those numbers.
            batch_dependency: For how many batches a source keeps its number, so that consecutive
                batches share more rows. 0 or less is for ever.
            **ignored: GraphBolt's tuning arguments, which change nothing here.

        Returns:
            The longer pipe.

        Raises:
            ValueError: If it comes after a fetch or `exclude_seed_edges`.
        """
        picker = Picker(graph, replace, prob_name, by_source=True, lifetime=batch_dependency)
        sampler = NeighborSampler(picker, fanouts, deduplicate, layer_dependency)
        return self._add_sampler(sampler, "sample_layer_neighbor", ignored)

    def temporal_sample_neighbor(
        self,
        graph: Graph,
        fanouts: Sequence[Any],
        replace: bool = False,
        prob_name: str | None = None,
        node_timestamp_attr_name: str | None = None,
        edge_timestamp_attr_name: str | None = None,
        *,
        temporal_strategy: str = "uniform",
        time_window: int | None = None,
    ) -> Pipe:
        """Sample layers in which each seed sees only what came before its own time.

        The items need a column "timestamp" of integers. All hops of a seed go by its time, so each
        sampled edge has a source node of its own, and each end of a pair is a seed of its own.

        Args:
            graph: The graph to sample.
            fanouts: As for `sample_neighbor`.
            replace: As for `sample_neighbor`.
            prob_name: As for `sample_neighbor`.
            node_timestamp_attr_name: The nodes' times, by their name in `graph.node_attributes`.
            edge_timestamp_attr_name: The edges' times, by their name in `graph.edge_attributes`.
                With both, an edge's time is its own or its source's, whichever is later.
            temporal_strategy: "uniform", or "last" for the most recent edges.
            time_window: If given, a seed sees only the times above its own minus this.

        Returns:
            The longer pipe.

        Raises:
            TypeError: If the times are not integers.
            ValueError: If the graph lacks the times, or it comes after a fetch.

        Example:
            >>> graph = fs.Graph.from_edges([1, 2, 3], [4, 0, 0])
            >>> graph.add_edge_attribute("time", torch.tensor([10, 20, 99]), order="id")
            >>> items = fs.ItemSet(([0], [30]), ("seeds", "timestamp"))
            >>> pipe = fs.ItemSampler(items, 1)
            >>> pipe = pipe.temporal_sample_neighbor(graph, [5], edge_timestamp_attr_name="time")
            >>> next(iter(pipe)).input_nodes
            tensor([0, 2])
        """
        names = node_timestamp_attr_name, edge_timestamp_attr_name
        rule = TimeRule(*names, False, temporal_strategy, time_window)
        picker = TemporalPicker(graph, rule, replace, prob_name)
        return self._sample_in_time(picker, fanouts, "temporal_sample_neighbor")

    def temporal_sample_layer_neighbor(
        self,
        graph: Graph,
        fanouts: Sequence[Any],
        replace: bool = False,
        prob_name: str | None = None,
        node_timestamp_attr_name: str | None = None,
        edge_timestamp_attr_name: str | None = None,
        *,
        time_window: int | None = None,
    ) -> Pipe:
        """Do as `temporal_sample_neighbor` does, and pick among the earlier edges by LABOR.

        Args:
            graph: The graph to sample.
            fanouts: As for `sample_neighbor`.
            replace: As for `sample_neighbor`.
            prob_name: As for `sample_neighbor`.
            node_timestamp_attr_name: As for `temporal_sample_neighbor`.
            edge_timestamp_attr_name: As for `temporal_sample_neighbor`.
            time_window: As for `temporal_sample_neighbor`.

        Returns:
            The longer pipe.

        Raises:
            TypeError: If the times are not integers.
            ValueError: If the graph lacks the times, or it comes after a fetch.
        """
        names = node_timestamp_attr_name, edge_timestamp_attr_name
        rule = TimeRule(*names, with_ties=False, window=time_window)
        picker = TemporalPicker(graph, rule, replace, prob_name, by_source=True)
        return self._sample_in_time(picker, fanouts, "temporal_sample_layer_neighbor")

    def sample_in_subgraph(self, graph: Graph) -> Pipe:
        """Take one layer, of every edge into the seeds.

        Args:
            graph: The graph to take them from.

        Returns:
            The longer pipe.
        """
        return self.sample_neighbor(graph, [-1])

    def exclude_seed_edges(
        self,
        include_reverse_edges: bool = False,
        reverse_etypes_mapping: Mapping[str, str] | None = None,
        **ignored: Any,
    ) -> Pipe:
        """Remove the seed pairs from the sampled layers, so that a model cannot see them.

        Args:
            include_reverse_edges: Whether to remove each pair's reverse too.
            reverse_etypes_mapping: In a typed graph, the edge type of each type's reverses.
            **ignored: GraphBolt's tuning arguments, which change nothing here.

        Returns:
            The longer pipe.

        Raises:
            ValueError: If it comes after a fetch that aggregates.
        """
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
        """Read features of the input nodes, and of each layer's edges.

        Args:
            feature_store: The store that has them.
            node_feature_keys: Names, or in a typed graph a dict of them by type. The rows go to
                `batch.node_features`.
            edge_feature_keys: Likewise, for `batch.edge_features`.
            dtype: float32, float16 or bfloat16, to convert floats as they are gathered.
            aggregate: With "mean" or "sum", node features go to `batch.aggregated_features`, as
                the rows of the first layer's destinations and that of their neighbours' rows.
            **ignored: GraphBolt's tuning arguments, which change nothing here.

        Returns:
            The longer pipe.

        Raises:
            TypeError: If `feature_store` is not an `fs.FeatureStore`.
        """
        accept_tuning("fetch_feature", ignored)
        keys = feature_keys("node", node_feature_keys) + feature_keys("edge", edge_feature_keys)
        return self._then(FetchFeature(feature_store, keys, dtype=dtype, aggregate=aggregate))

    def copy_to(self, device: DeviceLike, **ignored: Any) -> Pipe:
        """Move the batch. Features are gathered straight to that device.

        Args:
            device: The CPU or a CUDA device. A sampler after this stage runs there if it can.
            **ignored: GraphBolt's tuning arguments, which change nothing here.

        Returns:
            The longer pipe.
        """
        accept_tuning("copy_to", ignored)
        return self._then(CopyTo(device))

    def transform(self, function: Callable[[Any], Any]) -> Pipe:
        """Replace each batch by `function(batch)`.

        Args:
            function: It is called once for each batch, in order.

        Returns:
            The longer pipe.
        """
        return self._then(Transform(function))

    def batch_for(self, seeds: Any, *, seed: int = 0, **columns: Any) -> Any:
        """Run the stages on the given seeds, on this thread. Many threads may call it at once.

        The pipe's own items and its place in an epoch play no part.

        Args:
            seeds: Nodes, or pairs of them. For a typed graph, a dict of those by type.
            seed: Equal requests give equal batches. Another number here draws another sample.
            **columns: What goes with each seed, such as the `timestamp` of a temporal sampler.

        Returns:
            The batch, as the last stage leaves it.

        Raises:
            IndexError: If a seed is not a node.
            ValueError: If a column does not have an entry for each seed.

        Example:
            >>> graph = fs.Graph.from_edges([1, 2, 3], [0, 0, 1])
            >>> pipe = fs.ItemSampler(fs.ItemSet(4), 2).sample_neighbor(graph, [5])
            >>> pipe.batch_for([1]).input_nodes
            tensor([1, 3])
        """
        key = derive_key(self.epochs.seed, "request", operator.index(seed))
        job = Job(0, key, _requested_batch(seeds, columns), run_key=key)
        return _run_here(Schedule(self.stages), job)

    def set_epoch(self, epoch: int) -> None:
        """Pick the epoch that the next `iter()` runs.

        Args:
            epoch: Its number, from 0. It fixes the order and the samples.
        """
        self.epochs.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        """Return where the pipe is, as `DataLoader.state_dict` does."""
        return self.epochs.state_dict()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go on from a saved place, as `DataLoader.load_state_dict` does.

        Args:
            state: What `state_dict` returned.
        """
        self.epochs.load_state_dict(state)

    def __len__(self) -> int:
        return len(self.epochs)

    def __repr__(self) -> str:
        stages = "".join(f" -> {stage.name}" for stage in self.stages)
        return f"Pipe({len(self.epochs.items)} items in {len(self)} batches{stages})"

    def __iter__(self) -> Iterator[Any]:
        if lightning.answer_trial(self, self.epochs):
            return iter(())
        return self._run(Schedule(self.stages), self.epochs.begin())

    if not TYPE_CHECKING:  # A type checker would accept any name.

        def __getattr__(self, name: str) -> Any:
            """Finds the stages that users have named with torch's `functional_datapipe`."""
            registered = IterDataPipe.functions.get(name)
            if isinstance(registered, partial) and issubclass(registered.args[0], Pipe):
                return partial(registered, self)
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _with_epochs(self, epochs: Epochs) -> Pipe:
        """For Lightning's ranks: the same stages, over a share of the items."""
        return Pipe(epochs, self.stages)

    def _run(self, schedule: Schedule, numbers: range) -> Iterator[Any]:
        for job in self.epochs.jobs(numbers):
            batch = _run_here(schedule, job)
            self.epochs.mark_delivered(job.number)
            yield batch
        self.epochs.end()

    def _add_sampler(self, sampler: NeighborSampler, name: str, ignored: Mapping[str, Any]) -> Pipe:
        accept_tuning(name, ignored)
        self._refuse_after(name, (FetchFeature, ExcludeSeedEdges))
        return self._then(SampleNeighbor(sampler, name))

    def _sample_in_time(self, picker: TemporalPicker, fanouts: Sequence[Any], name: str) -> Pipe:
        self._refuse_after(name, (FetchFeature, ExcludeSeedEdges))
        return self._then(SampleInTime(TemporalSampler(picker, fanouts), name))

    def _refuse_after(self, name: str, kinds: tuple[type[Stage], ...]) -> None:
        for stage in self.stages:
            if isinstance(stage, kinds):
                raise ValueError(f"{name} must come before {stage.name}")

    def _then(self, stage: Stage) -> Pipe:
        return Pipe(self.epochs, (*self.stages, stage))


def _run_here(schedule: Schedule, job: Job) -> Any:
    job = schedule.run_here(job, schedule.head + schedule.middle)
    return schedule.deliver(job.run(schedule.sampling + schedule.fetching))


def _requested_batch(seeds: Any, columns: Mapping[str, Any]) -> MiniBatch:
    """A batch with copies of the caller's seeds and columns."""
    ids = {
        kind: np.array(as_integers(own, "seeds"), np.int64, order="C", ndmin=1)
        for kind, own in by_type(seeds).items()
    }
    batch = MiniBatch(as_tensors(ids))
    for name, column in columns.items():
        typed = {
            k: torch.atleast_1d(torch.as_tensor(own)).clone() for k, own in by_type(column).items()
        }
        if typed.keys() != ids.keys() or any(len(typed[kind]) != len(ids[kind]) for kind in ids):
            raise ValueError(f"{name} needs an entry for each seed")
        setattr(batch, name, as_given(typed))
    return batch


class ItemSampler(Pipe):
    """The start of a pipe: batches of items. Its methods chain stages onto it.

    Args:
        item_set: The seeds, and what goes with each.
        batch_size: The number of items in a batch.
        shuffle: Whether each epoch is shuffled anew.
        drop_last: Whether to drop a last batch that has fewer than `batch_size` items.
        seed: Fixes the order and every sample. By default it is drawn from torch's generator.

    Raises:
        ValueError: If `batch_size` is below 1, or pairs of seeds are given as two rows.

    Example:
        >>> [batch.seeds.tolist() for batch in fs.ItemSampler(fs.ItemSet(5), batch_size=2)]
        [[0, 1], [2, 3], [4]]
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
