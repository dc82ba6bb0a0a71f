"""The base class of a user's own subgraph sampler."""

from __future__ import annotations

from typing import Any

import torch

from featstore.graphbolt.compaction import unique_and_compact
from featstore.graphbolt.minibatch_transformer import MiniBatchTransformer, checked_pipe
from featstore.pipeline.pipe import Pipe
from featstore.pipeline.stages import EndOfUserSampler
from featstore.sampling.minibatch import map_tensors
from featstore.sampling.neighbor import column_types, seeds_by_type
from featstore.sampling.subgraph import TypedIds, as_tensors
from featstore.sampling.temporal import timed_nodes
from featstore.sampling.types import Kind, as_given, by_type


class SubgraphSampler(MiniBatchTransformer):
    """A stage that samples in your own way. A subclass defines `sample_subgraphs`.

    It runs once for each batch, in order, so it may be random in any way. A loader runs it early
    and keeps the results, and so reads their rows ahead.

    Args:
        datapipe: The pipe so far.
        *args: For `sampling_stages`.
        **kwargs: Likewise.

    Example:
        >>> import featstore.graphbolt as gb
        >>> class OneHop(gb.SubgraphSampler):
        ...     def sample_subgraphs(self, seeds, seeds_timestamp):
        ...         edges = graph.sample_neighbors(seeds, 5).sampled_csc
        ...         nodes, edges, _ = gb.unique_and_compact_csc_formats(edges, seeds)
        ...         return nodes, [gb.SampledSubgraphImpl(edges, seeds, nodes)]
        >>> graph = fs.Graph.from_edges([2, 3], [0, 1])
        >>> (batch,) = OneHop(gb.ItemSampler(gb.ItemSet(1), 1))
        >>> batch.input_nodes
        tensor([0, 2])
    """

    def __init__(self, datapipe: Pipe, *args: Any, **kwargs: Any) -> None:
        pipe = self.sampling_stages(checked_pipe(datapipe).transform(_find_nodes), *args, **kwargs)
        super().__init__(checked_pipe(pipe)._then(EndOfUserSampler(_forget_nodes)))

    def sampling_stages(self, datapipe: Pipe) -> Pipe:
        """Adds the stage that calls `sample_subgraphs`. A subclass may add its own instead.

        Args:
            datapipe: A pipe whose batches have `_seed_nodes` and `_seeds_timestamp`.

        Returns:
            A longer pipe, whose batches have `input_nodes` and `sampled_subgraphs`.
        """
        return datapipe.transform(self._sample)

    def sample_subgraphs(
        self, seeds: TypedIds, seeds_timestamp: TypedIds | None
    ) -> tuple[TypedIds, list[Any]]:
        """Samples one batch. A subclass must define it.

        Args:
            seeds: The seed nodes, or a dict of them by node type. For pairs, they are the nodes
                that `compacted_seeds` points to.
            seeds_timestamp: The time of each, if the items have a `timestamp`, and otherwise None.

        Returns:
            The batch's `input_nodes`, and its `sampled_subgraphs`, which may be of any class.

        Raises:
            NotImplementedError: If the subclass does not define it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define sample_subgraphs")

    def _sample(self, batch: Any) -> Any:
        given = batch._seed_nodes, batch._seeds_timestamp
        batch.input_nodes, batch.sampled_subgraphs = self.sample_subgraphs(*given)
        return batch


def _find_nodes(batch: Any) -> Any:
    """Sets the nodes to sample around. Where the seeds are rows, those are the nodes in them."""
    seeds, times = seeds_by_type(batch.seeds), getattr(batch, "timestamp", None)
    found = batch.seeds, times
    if all(rows.ndim == 2 for rows in seeds.values()):
        if times is None:
            nodes, batch.compacted_seeds = _distinct_nodes(seeds)
        else:
            given = batch.seeds, times, batch.indexes
            nodes, typed_times, batch.compacted_seeds = timed_nodes(None, *given)
            times = as_tensors(typed_times)
        device = next(iter(by_type(batch.seeds).values())).device
        found = map_tensors((nodes, times), lambda tensor: tensor.to(device))
    batch._seed_nodes, batch._seeds_timestamp = found
    return batch


def _distinct_nodes(seeds: dict[Kind, Any]) -> tuple[TypedIds, TypedIds]:
    """The distinct nodes in rows of seeds, and the rows as positions among them."""
    columns = {kind: column_types(None, kind, rows.shape[1]) for kind, rows in seeds.items()}
    parts: dict[Kind, list[Any]] = {}
    for kind, rows in seeds.items():
        for node_type, part in columns[kind]:
            parts.setdefault(node_type, []).append(rows[:, part])
    nodes, numbered, _ = unique_and_compact(as_given(parts))
    positions = {node_type: iter(own) for node_type, own in by_type(numbered).items()}
    rows_of = {
        k: [next(positions[node_type]) for node_type, _ in own] for k, own in columns.items()
    }
    return nodes, as_given({kind: torch.cat(own, dim=1) for kind, own in rows_of.items()})


def _forget_nodes(batch: Any) -> Any:
    del batch._seed_nodes, batch._seeds_timestamp
    return batch
