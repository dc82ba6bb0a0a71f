"""PyG's way to sample: each hop expands only the nodes that the last one found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from featstore.dtypes import Ids
from featstore.sampling.neighbor import number_sources
from featstore.sampling.picks import Picker, Picks
from featstore.sampling.scratch import Scratch
from featstore.sampling.seeds import checked_nodes
from featstore.sampling.types import Kind
from featstore_kernels.random import derive_key
from featstore_kernels.sample.pairs import append_hop, number_in_trees, repeat_columns


@dataclass
class Hops:
    picker: Picker
    picks: list[dict[Kind, Picks]]
    """From the seeds outwards. A hop's columns are only the nodes that it expanded."""
    nodes: dict[Kind, Ids]
    bounds: dict[Kind, list[int]]
    """Hop `i` expanded `nodes[bounds[i] : bounds[i + 1]]`. The last bound is their number."""
    trees: dict[Kind, Ids] | None
    """In a disjoint sample, the seed that each node belongs to."""
    _edges: dict[Kind, Edges] | None = None

    def counts(self, kind: Kind) -> list[int]:
        """The number of seeds, and of the nodes that each hop found."""
        return [stop - start for start, stop in pairwise(self.bounds[kind])]

    @property
    def edges(self) -> dict[Kind, Edges]:
        """Each relation's, through all hops. They are joined when first asked for."""
        if self._edges is None:
            self._edges = {kind: self._join(kind) for kind in self.picker.relations}
        return self._edges

    def _join(self, kind: Kind) -> Edges:
        counts = [len(hop[kind].edges) if kind in hop else 0 for hop in self.picks]
        empty, ids = self.picker.graph.scratch.empty, self.picker.relations[kind].edge_ids
        edges, start = Edges(empty(2, sum(counts)), empty(sum(counts)), counts), 0
        for hop, first in zip(self.picks, self.bounds[self.picker.ends[kind][1]], strict=False):
            if kind in hop:
                start = append_hop(*hop[kind], ids, first, start, edges.ends, edges.ids)
        return edges


class Edges(NamedTuple):
    ends: Ids
    """`[2, n]`: positions among the nodes."""
    ids: Ids
    counts: list[int]
    """For each hop."""


class Forest:
    """In place of a `Numbering`: a node is numbered once for each seed that reaches it."""

    def __init__(self, seeds: Ids, first_tree: int, scratch: Scratch) -> None:
        self.nodes, self.trees = seeds, np.arange(first_tree, first_tree + len(seeds))
        self._scratch = scratch

    def extend(self, ids: Ids, offsets: Ids, column_trees: Ids) -> None:
        empty, known = self._scratch.empty, len(self.nodes)
        most = known + len(ids)
        nodes, trees, owners = empty(most), empty(most), empty(len(ids))
        nodes[:known], trees[:known] = self.nodes, self.trees
        repeat_columns(offsets, column_trees, owners)
        cells = empty(2 * most + 1)
        count = number_in_trees(
            ids, owners, cells.view(np.int32) if most < 2**31 else cells, nodes, trees, known
        )
        self.nodes, self.trees = nodes[:count], trees[:count]


class HopSampler:
    """`fanouts[0]` is the hop next to the seeds."""

    def __init__(self, picker: Picker, fanouts: Sequence[Any], disjoint: bool = False) -> None:
        self.graph, self._picker, self._disjoint = picker.graph, picker, disjoint
        self._hops = [picker.draws(fanout) for fanout in fanouts]

    def sample(self, seeds: Any, key: int) -> Hops:
        checked = checked_nodes(self.graph, seeds)
        bounds = {kind: [0, len(ids)] for kind, ids in checked.items()}
        if self._disjoint:
            # Trees are numbered through the seeds in the order given.
            forests: dict[Kind, Forest] = {}
            for kind in (*(seeds if isinstance(seeds, Mapping) else ()), *checked):
                first = sum(len(forest.nodes) for forest in forests.values())
                forests.setdefault(kind, Forest(checked[kind], first, self.graph.scratch))
            return self._sample(forests, bounds, key)
        with self.graph.scratch.numberings() as numberings:
            for kind, ids in checked.items():
                numberings[kind].start(ids)
            return self._sample(numberings, bounds, key)

    def _sample(self, found: Mapping[Kind, Any], bounds: dict[Kind, list[int]], key: int) -> Hops:
        picker, hops = self._picker, []
        nodes = {kind: own.nodes for kind, own in found.items()}
        for hop, draws in enumerate(self._hops):
            newest = {kind: ids[bounds[kind][hop] :] for kind, ids in nodes.items()}
            hops.append(picks := picker.pick(draws, newest, derive_key(key, hop)))
            if self._disjoint:
                for kind, own in picks.items():
                    source, target = picker.ends[kind]
                    trees = found[target].trees[bounds[target][hop] : bounds[target][hop + 1]]
                    found[source].extend(own.sources, own.offsets, trees)
                nodes = {kind: own.nodes for kind, own in found.items()}
            else:
                nodes = number_sources(picker, picks, found)
            for kind, ids in nodes.items():
                bounds[kind].append(len(ids))
        owners = {kind: own.trees for kind, own in found.items()} if self._disjoint else None
        return Hops(picker, hops, nodes, bounds, owners)
