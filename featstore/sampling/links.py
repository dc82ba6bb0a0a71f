"""Link prediction: negative pairs, and keeping the pairs to predict out of the sampled edges."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor

from featstore.sampling.minibatch import MiniBatch
from featstore.sampling.neighbor import count_of, seeds_by_type
from featstore.sampling.subgraph import TypedIds, as_pairs, as_tensors
from featstore.sampling.topology import Topology
from featstore.sampling.types import Kind, by_type, endpoints
from featstore_kernels.sample.pairs import draw_negatives


def add_negatives(batch: MiniBatch, graph: Topology, ratio: int, key: int) -> None:
    """Appends `ratio` pairs for each pair of seeds, with its source and a uniform destination."""
    seeds, labels, indexes = {}, {}, {}
    for number, (kind, given) in enumerate(seeds_by_type(batch.seeds).items()):
        positives = as_pairs(given, "the seeds of sample_uniform_negative")
        count, num_targets = len(positives) * (1 + ratio), count_of(graph, endpoints(kind)[1])
        if count and not num_targets:
            raise ValueError(f"{kind or 'the graph'} has no destination nodes to draw from")
        seeds[kind], indexes[kind] = np.empty((count, 2), np.int64), np.empty(count, np.int64)
        labels[kind] = np.empty(count, np.float32)
        draw_negatives(
            positives, num_targets, key, number, seeds[kind], labels[kind], indexes[kind]
        )
    batch.seeds, batch.indexes = as_tensors(seeds), as_tensors(indexes)
    batch.labels = as_tensors(labels)


def add_reverse_edges(
    edges: TypedIds, reverse_etypes_mapping: Mapping[str, str] | None = None
) -> TypedIds:
    """Append the reverse of each pair of nodes.

    Args:
        edges: A tensor of `[n, 2]` pairs, or a dict of them by edge type.
        reverse_etypes_mapping: For typed pairs, the edge type of each type's reverses. Types that
            it leaves out get none.

    Returns:
        The pairs and then their reverses, in the form of `edges`.

    Raises:
        TypeError: If the pairs are not a tensor of integers.
        ValueError: If they are not `[n, 2]`, typed pairs come with no mapping, or a type and its
            reverse do not join the same node types.

    Example:
        >>> fs.add_reverse_edges(torch.tensor([[0, 1], [2, 3]])).tolist()
        [[0, 1], [2, 3], [1, 0], [3, 2]]
    """
    for pairs in by_type(edges).values():
        if not isinstance(pairs, Tensor):
            raise TypeError(f"edges must be a tensor of shape (n, 2), not {type(pairs).__name__}")
        if pairs.ndim != 2 or pairs.shape[1] != 2 or pairs.is_floating_point():
            as_pairs(pairs, "edges")  # This raises. Valid pairs skip it, as it copies from a GPU.
    if isinstance(edges, Tensor):
        return torch.cat([edges, edges.flip(1)])
    if not reverse_etypes_mapping:
        raise ValueError("the reverses of typed edges need a reverse_etypes_mapping")
    both = dict(edges)
    for kind, pairs in edges.items():
        if (reverse := reverse_etypes_mapping.get(kind)) is not None:
            if endpoints(reverse) != endpoints(kind)[::-1]:
                raise ValueError(f"{reverse!r} cannot be the reverse of {kind!r}")
            both[reverse] = torch.cat([both.get(reverse, pairs[:0]), pairs.flip(1)])
    return both


def exclude_seed_edges(
    minibatch: MiniBatch,
    include_reverse_edges: bool = False,
    reverse_etypes_mapping: Mapping[str, str] | None = None,
) -> MiniBatch:
    """Remove the edges between the seed pairs from every layer, and from its edge features.

    This keeps a link predictor from seeing the edges that it must predict. The nodes stay.

    Args:
        minibatch: A sampled batch whose seeds are pairs. It is changed in place.
        include_reverse_edges: Whether to remove the reverses of the pairs too.
        reverse_etypes_mapping: On a typed graph, the edge type of each type's reverses.

    Returns:
        `minibatch`.

    Raises:
        ValueError: If the batch is not sampled yet or is aggregated already, its seeds are not
            pairs, or the mapping does not fit the graph and the seeds.

    Example:
        >>> graph = fs.Graph.from_edges([0, 2], [1, 1])
        >>> pairs = fs.ItemSet(torch.tensor([[0, 1]]))
        >>> (batch,) = fs.ItemSampler(pairs, 1).sample_neighbor(graph, [-1])
        >>> batch.edge_ids(0)
        tensor([0, 1])
        >>> fs.exclude_seed_edges(batch).edge_ids(0)
        tensor([1])
    """
    pairs, layers = minibatch.seeds, minibatch.sampled_subgraphs
    if pairs is None or layers is None:
        raise ValueError("exclude_seed_edges must come after sample_neighbor")
    if minibatch.aggregated_features:
        raise ValueError("exclude_seed_edges must come before a fetch_feature that aggregates")
    if reverse_etypes_mapping and layers:
        _check_reverses(reverse_etypes_mapping, by_type(pairs), by_type(layers[0].sampled_csc))
    if include_reverse_edges:
        pairs = add_reverse_edges(pairs, reverse_etypes_mapping)
    remaining = []
    for number, layer in enumerate(layers):
        rest, kept = layer.without(pairs)
        remaining.append(rest)
        features = minibatch.edge_features[number] if minibatch.edge_features else {}
        for key, rows in features.items():
            if (kind := key[0] if isinstance(key, tuple) else None) in kept:
                features[key] = rows[kept[kind].to(rows.device)]
    minibatch.sampled_subgraphs = remaining
    vars(minibatch).pop("blocks", None)
    return minibatch


def _check_reverses(
    mapping: Mapping[str, str], seeds: Collection[Kind], relations: Collection[Kind]
) -> None:
    """Refuses a mistaken mapping, which would silently leave the edges to predict in the batch."""
    for kind in (*mapping, *mapping.values()):
        if kind not in relations and kind not in seeds:
            known = list(relations)
            raise ValueError(f"reverse_etypes_mapping names {kind!r}; the graph has {known}")
    for kind, reverse in mapping.items():
        if reverse in seeds and reverse not in mapping:
            raise ValueError(
                f"reverse_etypes_mapping lacks the seeds' type: add {reverse!r}: {kind!r}"
            )
