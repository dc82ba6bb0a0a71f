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
from featstore.sampling.types import Kind, as_given
from featstore_kernels.random import derive_key


class Appending:
    """In place of a `Numbering`: every source is a new node, even one that was seen before."""

    def __init__(self, seeds: Ids) -> None:
        self.nodes = seeds

    def extend(self, *parts: Ids) -> None:
        known, self.nodes = len(self.nodes), np.concatenate([self.nodes, *parts])
        for ids in parts:
            ids[:] = np.arange(known, known + len(ids))
            known += len(ids)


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
        self.graph.check_files()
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
        picker, layers = self.picker, []
        nodes = {kind: numbering.nodes for kind, numbering in numberings.items()}
        for draws, own_key in self.outwards(key):
            targets, picks = nodes, picker.pick(draws, nodes, own_key)
            nodes = number_sources(picker, picks, numberings)
            columns = {}
            for kind, (_, target) in picker.ends.items():
                offsets, _, sources = picks.get(kind) or _no_picks(len(targets[target]))
                columns[kind] = CSCFormatBase(torch.from_numpy(offsets), torch.from_numpy(sources))
            ids = as_tensors(targets), as_tensors(nodes), partial(_edge_ids, picker, picks)
            layers.append(SampledSubgraph(as_given(columns), *ids))
        return layers[::-1]


def number_sources(
    picker: Picker, picks: Mapping[Kind, Picks], numberings: Mapping[Kind, Numbering | Appending]
) -> dict[Kind, Ids]:
    """Replaces the picks' sources by their positions in the nodes that it returns."""
    parts: dict[Kind, list[Ids]] = {}
    for kind, own in picks.items():
        parts.setdefault(picker.ends[kind][0], []).append(own.sources)
    for kind, sources in parts.items():
        numberings[kind].extend(*sources)
    return {kind: numbering.nodes for kind, numbering in numberings.items()}


def _no_picks(nodes: int) -> Picks:
    return Picks(np.zeros(nodes + 1, np.int64), np.empty(0, np.int64), np.empty(0, np.int64))


def _edge_ids(picker: Picker, picks: Mapping[Kind, Picks]) -> TypedIds:
    picker.graph.check_files()  # The ids may be asked for long after the sampling.
    edges = {kind: (picks.get(kind) or _no_picks(0)).edges for kind in picker.relations}
    return as_tensors({kind: picker.edge_ids(kind, own) for kind, own in edges.items()})
