"""Link prediction: negative pairs, and keeping the pairs to predict out of the sampled edges."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featstore.sampling.graph import Graph
from featstore.sampling.minibatch import MiniBatch
from featstore.sampling.seeds import count_of, seeds_by_type
from featstore.sampling.subgraph import TypedIds, as_pairs, as_tensors
from featstore.sampling.types import Kind, as_given, by_type, endpoints


def add_negatives(batch: MiniBatch, graph: Graph, ratio: int, key: int) -> None:
    """Appends `ratio` pairs for each pair of seeds, with its source and a uniform destination."""
    generator = np.random.default_rng(key)
    seeds, labels, indexes = {}, {}, {}
    for kind, given in seeds_by_type(batch.seeds).items():
        positives = as_pairs(given, "the seeds of sample_uniform_negative")
        count = len(positives)
        indexes[kind] = np.concatenate([np.arange(count), np.arange(count).repeat(ratio)])
        seeds[kind] = positives[indexes[kind]]
        num_targets = count_of(graph, endpoints(kind)[1])
        seeds[kind][count:, 1] = generator.integers(num_targets, size=count * ratio)
        labels[kind] = (np.arange(len(indexes[kind])) < count).astype(np.float32)
    batch.seeds, batch.labels, batch.indexes = map(as_tensors, (seeds, labels, indexes))


def add_reverse_edges(
    edges: TypedIds, reverse_etypes_mapping: Mapping[str, str] | None = None
) -> TypedIds:
    """`[n, 2]` pairs and their reverses. Typed pairs need to be told each reverse's edge type."""
    if isinstance(edges, Mapping) and not reverse_etypes_mapping:
        raise ValueError("the reverses of typed edges need a reverse_etypes_mapping")
    given: dict[Any, Tensor] = by_type(edges)
    reverse_of: Any = reverse_etypes_mapping if isinstance(edges, Mapping) else {None: None}
    both = dict(given)
    for kind, pairs in given.items():
        if kind in reverse_of:
            if endpoints(reverse_of[kind]) != endpoints(kind)[::-1]:
                raise ValueError(f"{reverse_of[kind]!r} cannot be the reverse of {kind!r}")
            as_pairs(pairs, "edges")
            earlier = both.get(reverse_of[kind], pairs[:0])
            both[reverse_of[kind]] = torch.cat([earlier, pairs.flip(1)])
    return as_given(both)


def exclude_seed_edges(
    minibatch: MiniBatch,
    include_reverse_edges: bool = False,
    reverse_etypes_mapping: Mapping[str, str] | None = None,
) -> MiniBatch:
    """Removes the seed pairs from every layer, and from its edge features. The nodes stay."""
    pairs, layers = minibatch.seeds, minibatch.sampled_subgraphs
    if pairs is None or layers is None:
        raise ValueError("exclude_seed_edges must come after sample_neighbor")
    if reverse_etypes_mapping and layers:
        _check_reverses(reverse_etypes_mapping, by_type(pairs), by_type(layers[0].sampled_csc))
    if include_reverse_edges:
        pairs = add_reverse_edges(pairs, reverse_etypes_mapping)
    minibatch.sampled_subgraphs = []
    for number, layer in enumerate(layers):
        rest, kept = layer.without(pairs)
        minibatch.sampled_subgraphs.append(rest)
        features = minibatch.edge_features[number] if minibatch.edge_features else {}
        for key, rows in features.items():
            if (kind := key[0] if isinstance(key, tuple) else None) in kept:
                features[key] = rows[kept[kind].to(rows.device)]
    vars(minibatch).pop("blocks", None)
    return minibatch


def _check_reverses(
    mapping: Mapping[str, str], seeds: Collection[Kind], relations: Collection[Kind]
) -> None:
    """A mistake in the mapping would leave the answers in the batch without a sign."""
    for kind in (*mapping, *mapping.values()):
        if kind not in relations and kind not in seeds:
            known = list(relations)
            raise ValueError(f"reverse_etypes_mapping names {kind!r}; the graph has {known}")
    for kind, reverse in mapping.items():
        if reverse in seeds and reverse not in mapping:
            raise ValueError(
                f"reverse_etypes_mapping lacks the seeds' type: add {reverse!r}: {kind!r}"
            )
