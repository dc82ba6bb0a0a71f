"""PyG's way to sample: each hop expands only the nodes that the last one found."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from featstore.dtypes import Ids
from featstore.sampling.neighbor import as_layer
from featstore.sampling.picks import Picker
from featstore.sampling.scratch import Scratch
from featstore.sampling.seeds import checked_nodes
from featstore.sampling.subgraph import SampledSubgraph
from featstore.sampling.types import Kind, endpoints
from featstore_kernels.random import derive_key
from featstore_kernels.sample.pairs import number_in_trees, repeat_columns


class Hops(NamedTuple):
    layers: list[SampledSubgraph]
    """From the seeds outwards. A layer's columns are only the nodes that it expanded."""
    nodes: dict[Kind, Ids]
    bounds: dict[Kind, list[int]]
    """Hop `i` expanded `nodes[bounds[i] : bounds[i + 1]]`. The last bound is their number."""
    trees: dict[Kind, Ids] | None
    """In a disjoint sample, the seed that each node belongs to."""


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
        with contextlib.ExitStack() as stack:
            found: dict[Kind, Any] = {}
            if self._disjoint:
                # Trees are numbered through the seeds in the order given.
                for kind in (*(seeds if isinstance(seeds, Mapping) else ()), *checked):
                    first = sum(len(forest.nodes) for forest in found.values())
                    found.setdefault(kind, Forest(checked[kind], first, self.graph.scratch))
            else:
                found = stack.enter_context(self.graph.scratch.numberings())
                for kind, ids in checked.items():
                    found[kind].start(ids)
            bounds = {kind: [0, len(ids)] for kind, ids in checked.items()}
            layers = [self._hop(hop, found, bounds, key) for hop in range(len(self._hops))]
            trees = {kind: own.trees for kind, own in found.items()} if self._disjoint else None
            return Hops(layers, {kind: own.nodes for kind, own in found.items()}, bounds, trees)

    def _hop(
        self, hop: int, found: Mapping[Kind, Any], bounds: Mapping[Kind, list[int]], key: int
    ) -> SampledSubgraph:
        newest = {kind: slice(*own[-2:]) for kind, own in bounds.items()}
        targets = {kind: own.nodes[newest[kind]] for kind, own in found.items()}
        picks = self._picker.pick(self._hops[hop], targets, derive_key(key, hop))
        sources = {}
        for kind, own in picks.items():
            source, target = endpoints(kind)
            sources[kind] = self._picker.sources(kind, own)
            owners = (own.offsets, found[target].trees[newest[target]]) if self._disjoint else ()
            found[source].extend(sources[kind], *owners)
        nodes = {kind: own.nodes for kind, own in found.items()}
        for kind, ids in nodes.items():
            bounds[kind].append(len(ids))
        return as_layer(self._picker, picks, sources, targets, nodes)
