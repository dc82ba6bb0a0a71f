"""Neighbour sampling, layer by layer from the seeds outwards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from featstore.dtypes import Ids
from featstore.sampling.picks import Draw, Picker, Picks
from featstore.sampling.scratch import Numbering
from featstore.sampling.seeds import checked_nodes
from featstore.sampling.subgraph import CSCFormatBase, SampledSubgraph, TypedIds, as_tensors
from featstore.sampling.types import Kind, as_given, endpoints
from featstore_kernels.random import derive_key


class Appending:
    """In place of a `Numbering`: every source is a new node, even one that was seen before."""

    def __init__(self, seeds: Ids) -> None:
        self.nodes = seeds

    def extend(self, ids: Ids) -> None:
        known, self.nodes = len(self.nodes), np.concatenate([self.nodes, ids])
        ids[:] = np.arange(known, len(self.nodes))


class NeighborSampler:
    """`fanouts[i]` belongs to layer `i`, so the last is the hop next to the seeds.

    A fanout of -1 takes every neighbour. On a typed graph a number is the total over a node's
    relations, and a sequence has one entry per relation, in `edge_type_to_id` order.
    """

    def __init__(
        self,
        picker: Picker,
        fanouts: Sequence[Any],
        deduplicate: bool = True,
        layer_dependency: bool = False,
    ) -> None:
        if isinstance(fanouts, int):
            raise TypeError(f"fanouts needs an entry for each layer, as in [{fanouts}, {fanouts}]")
        if not len(fanouts):
            raise ValueError("fanouts needs an entry for each layer, but is empty")
        self.graph, self.picker = picker.graph, picker
        self.deduplicate, self._layer_dependency = deduplicate, layer_dependency
        self._layers = [picker.draws(fanout) for fanout in fanouts]

    def outwards(self, key: int) -> Iterator[tuple[list[Draw], int]]:
        """Each layer's draws and key, from the seeds outwards."""
        for layer in reversed(range(len(self._layers))):
            yield self._layers[layer], derive_key(key, 0 if self._layer_dependency else layer)

    def sample(self, seeds: Any, key: int) -> list[SampledSubgraph]:
        """The layers, outermost first. They are a function of the seeds and `key` alone."""
        checked = checked_nodes(self.graph, seeds)
        if not self.deduplicate:
            return self._sample({kind: Appending(ids) for kind, ids in checked.items()}, key)
        with self.graph.scratch.numberings() as numberings:
            for kind, ids in checked.items():
                numberings[kind].start(ids)
            return self._sample(numberings, key)

    def _sample(
        self, numberings: Mapping[Kind, Numbering | Appending], key: int
    ) -> list[SampledSubgraph]:
        return [self._sample_layer(numberings, *layer) for layer in self.outwards(key)][::-1]

    def _sample_layer(
        self, numberings: Mapping[Kind, Numbering | Appending], draws: list[Draw], key: int
    ) -> SampledSubgraph:
        targets = {kind: numbering.nodes for kind, numbering in numberings.items()}
        picks = self.picker.pick(draws, targets, key)
        sources = {}
        for kind, own in picks.items():
            sources[kind] = self.picker.sources(kind, own)
            numberings[endpoints(kind)[0]].extend(sources[kind])
        nodes = {kind: numbering.nodes for kind, numbering in numberings.items()}
        return as_layer(self.picker, picks, sources, targets, nodes)


def as_layer(
    picker: Picker,
    picks: Mapping[Kind, Picks],
    sources: Mapping[Kind, Ids],
    targets: Mapping[Kind, Ids],
    nodes: Mapping[Kind, Ids],
) -> SampledSubgraph:
    """`targets` made `picks`, whose `sources` are positions in `nodes`."""
    columns = {
        kind: CSCFormatBase(torch.from_numpy(own.offsets), torch.from_numpy(sources[kind]))
        for kind, own in picks.items()
    }
    return SampledSubgraph(
        as_given(columns), as_tensors(targets), as_tensors(nodes), partial(_edge_ids, picker, picks)
    )


def _edge_ids(picker: Picker, picks: Mapping[Kind, Picks]) -> TypedIds:
    return as_tensors({kind: picker.edge_ids(kind, own) for kind, own in picks.items()})
