"""Uniform neighbour sampling, layer by layer from the seeds outwards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from featstore.dtypes import Ids
from featstore.ids import as_integers, checked_ids
from featstore.sampling.graph import Graph
from featstore.sampling.scratch import Numbering
from featstore.sampling.subgraph import CSCFormatBase, SampledSubgraph
from featstore.sampling.types import Kind, as_given, by_type, endpoints
from featstore_kernels import sample as kernels
from featstore_kernels.random import derive_key

_LARGEST_FANOUT = 2**31 - 1


class Picks(NamedTuple):
    """Node `i` picked the edges at the positions `edges[offsets[i] : offsets[i + 1]]`."""

    offsets: Ids
    edges: Ids


class Draw(NamedTuple):
    """Relations into one node type that share a fanout."""

    relations: list[Kind]
    fanout: int


class NeighborSampler:
    """`fanouts[i]` belongs to layer `i`, so the last is the hop next to the seeds.

    A fanout of -1 takes every neighbour. On a typed graph a number is the total over a node's
    relations, and a sequence has one entry per relation, in `edge_type_to_id` order.
    """

    def __init__(self, graph: Graph, fanouts: Sequence[Any], replace: bool = False) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"expected an fs.Graph, not {type(graph).__name__}")
        if not len(fanouts):
            raise ValueError("fanouts needs an entry for each layer, but is empty")
        self.graph, self._replace = graph, replace
        self._layers = [self._draws(fanout) for fanout in fanouts]

    def sample(self, seeds: Any, key: int) -> list[SampledSubgraph]:
        """The layers, outermost first. They are a function of the seeds and `key` alone."""
        checked = self._checked(seeds)
        with self.graph.scratch.numberings() as numberings:
            for kind, ids in checked.items():
                numberings[kind].start(ids)
            layers = [
                self._sample_layer(numberings, self._layers[layer], derive_key(key, layer))
                for layer in reversed(range(len(self._layers)))
            ]
        return layers[::-1]

    def _sample_layer(
        self, numberings: Mapping[Kind, Numbering], draws: list[Draw], key: int
    ) -> SampledSubgraph:
        targets = {kind: numbering.nodes for kind, numbering in numberings.items()}
        picks: dict[Kind, Picks] = {}
        for number, draw in enumerate(draws):
            nodes = targets[endpoints(draw.relations[0])[1]]
            picks.update(self._pick(draw, nodes, derive_key(key, number)))

        columns = {}
        for kind, relation in self.graph.relations.items():
            offsets, edges = picks[kind]
            sources = self.graph.scratch.empty(len(edges))
            kernels.load_neighbors(relation.indices, edges, sources)
            numberings[endpoints(kind)[0]].extend(sources)
            columns[kind] = CSCFormatBase(torch.from_numpy(offsets), torch.from_numpy(sources))
        return SampledSubgraph(
            as_given(columns),
            _as_tensors(targets),
            _as_tensors({kind: numbering.nodes for kind, numbering in numberings.items()}),
            partial(_edge_ids, self.graph, picks),
        )

    def _pick(self, draw: Draw, nodes: Ids, key: int) -> dict[Kind, Picks]:
        empty = self.graph.scratch.empty
        spans = empty(len(draw.relations), len(nodes), 2)
        for kind, span in zip(draw.relations, spans, strict=True):
            kernels.find_spans(self.graph.relations[kind].indptr, nodes, span)
        # Several relations are drawn from as if their edges were laid end to end.
        joined = spans[0] if len(spans) == 1 else spans.sum(axis=0) * np.array([0, 1])
        replace = self._replace and draw.fanout >= 0
        offsets = empty(len(nodes) + 1)
        edges = empty(kernels.count_picks(joined, draw.fanout, replace, offsets))
        kernels.pick_edges(joined, offsets, draw.fanout, replace, key, edges)
        if len(spans) == 1:
            return {draw.relations[0]: Picks(offsets, edges)}
        picks = {}
        for kind, span in zip(draw.relations, spans, strict=True):
            own_offsets, own_edges = empty(len(offsets)), empty(len(edges))
            count = kernels.take_picks(span, offsets, edges, own_offsets, own_edges)
            picks[kind] = Picks(own_offsets, own_edges[:count])
        return picks

    def _draws(self, fanout: Any) -> list[Draw]:
        numbers = as_integers(fanout, "fanouts").reshape(-1).tolist()
        if not all(-1 <= number <= _LARGEST_FANOUT for number in numbers):
            raise ValueError(
                f"a fanout must be -1 or in range({_LARGEST_FANOUT + 1}), not {fanout}"
            )
        relations = list(self.graph.relations)
        if len(numbers) == 1:
            by_target: dict[Kind, list[Kind]] = {}
            for kind in relations:
                by_target.setdefault(endpoints(kind)[1], []).append(kind)
            return [Draw(kinds, numbers[0]) for kinds in by_target.values()]
        if len(numbers) != len(relations):
            raise ValueError(f"the graph has {len(relations)} relations, but a fanout is {fanout}")
        return [Draw([kind], number) for kind, number in zip(relations, numbers, strict=True)]

    def _checked(self, seeds: Any) -> dict[Kind, Ids]:
        if seeds is None:
            raise ValueError('sample_neighbor needs items named "seeds"')
        counts, checked = self.graph.node_counts, {}
        for kind, ids in by_type(seeds).items():
            if kind not in counts:
                raise ValueError(f"the seeds' node type is {kind!r}; the graph has {list(counts)}")
            given = as_integers(ids, "seeds")
            if given.ndim != 1:
                raise ValueError(f"seeds must be a list of nodes, but have shape {given.shape}")
            name = "the graph" if kind is None else kind
            checked[kind] = checked_ids(given, counts[kind], name, "nodes").copy()
        return checked


def _as_tensors(typed: Mapping[Kind, Ids]) -> Tensor | dict[str, Tensor]:
    return as_given({kind: torch.from_numpy(ids) for kind, ids in typed.items()})


def _edge_ids(graph: Graph, picks: Mapping[Kind, Picks]) -> Tensor | dict[str, Tensor]:
    typed = {}
    for kind, relation in graph.relations.items():
        typed[kind] = edges = picks[kind].edges
        if relation.edge_ids is not None:
            typed[kind] = graph.scratch.empty(len(edges))
            kernels.load_neighbors(relation.edge_ids, edges, typed[kind])
    return _as_tensors(typed)
