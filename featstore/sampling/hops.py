"""PyG's way to sample: each hop expands only the nodes that the last one found."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from featstore.dtypes import Ids
from featstore.sampling.neighbor import Picker, Picks, checked_seeds, number_sources
from featstore.sampling.scratch import Scratch
from featstore.sampling.topology import Topology
from featstore.sampling.types import Kind, endpoints
from featstore_kernels.csc import expand_columns
from featstore_kernels.random import derive_key
from featstore_kernels.sample.numba_kernel import (
    append_hop,
    find_spans,
    load_neighbors,
    number_in_trees,
)


class Edges(NamedTuple):
    """One relation's sampled edges, from all hops."""

    ends: Ids
    """`[2, n]`: the sources and the destinations, as positions among the sampled nodes."""
    ids: Ids
    counts: list[int]
    """The number of edges in each hop."""


class Hops(NamedTuple):
    nodes: dict[Kind, Ids]
    counts: dict[Kind, list[int]]
    """The number of seeds, and of the nodes that each hop found."""
    edges: Callable[[], dict[Kind, Edges]]
    """Joins the hops' edges when called, as reading ahead seldom needs them."""
    trees: dict[Kind, Ids] | None = None
    """In a disjoint sample, the seed that each node belongs to."""


class NumberingBySeed:
    """Numbers a node once for each seed that reaches it. A seed and its nodes form a *tree*."""

    def __init__(self, seeds: Ids, first_tree: int, scratch: Scratch) -> None:
        self.nodes, self.trees = seeds, np.arange(first_tree, first_tree + len(seeds))
        self._scratch = scratch

    def extend(self, ids: Ids, offsets: Ids, column_trees: Ids) -> None:
        empty, known = self._scratch.empty, len(self.nodes)
        most = known + len(ids)
        nodes, trees, owners = empty(most), empty(most), empty(len(ids))
        nodes[:known], trees[:known] = self.nodes, self.trees
        expand_columns(offsets, 0, owners)
        load_neighbors(column_trees, owners, owners)
        cells = empty(2 * most + 1)
        count = number_in_trees(
            ids, owners, cells.view(np.int32) if most < 2**31 else cells, nodes, trees, known
        )
        self.nodes, self.trees = nodes[:count], trees[:count]


class HopSampler:
    """Samples a hop for each fanout. `fanouts[0]` is the hop next to the seeds."""

    def __init__(self, picker: Picker, fanouts: Sequence[Any], disjoint: bool = False) -> None:
        self.graph, self._picker, self._disjoint = picker.graph, picker, disjoint
        self._hops = [picker.draws(fanout) for fanout in fanouts]

    def sample(self, seeds: Any, key: int, times: Ids | None = None) -> Hops:
        """A temporal picker needs disjoint samples, and the seeds' `times`, type after type."""
        checked = checked_seeds(self.graph, seeds)
        if self._disjoint:
            # Trees are numbered in the order of the seeds, across their types.
            by_seed: dict[Kind, NumberingBySeed] = {}
            for kind in (*(seeds if isinstance(seeds, Mapping) else ()), *checked):
                first = sum(len(own.nodes) for own in by_seed.values())
                by_seed.setdefault(kind, NumberingBySeed(checked[kind], first, self.graph.scratch))
            return self._sample(by_seed, checked, key, times)
        with self.graph.scratch.numberings() as numberings:
            for kind, ids in checked.items():
                numberings[kind].start(ids)
            return self._sample(numberings, checked, key, None)

    def _sample(
        self, found: Mapping[Kind, Any], seeds: dict[Kind, Ids], key: int, times: Ids | None
    ) -> Hops:
        picker, hops = self._picker, []
        # Hop `i` expands `nodes[bounds[i] : bounds[i + 1]]`.
        bounds = {kind: [0, len(ids)] for kind, ids in seeds.items()}
        nodes = {kind: own.nodes for kind, own in found.items()}
        for hop, draws in enumerate(self._hops):
            newest = {kind: ids[bounds[kind][hop] :] for kind, ids in nodes.items()}
            limits = None
            if times is not None:
                limits = {k: times.take(own.trees[bounds[k][hop] :]) for k, own in found.items()}
            hops.append(picks := picker.pick(draws, newest, derive_key(key, hop), limits))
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
        counts = {kind: [high - low for low, high in pairwise(own)] for kind, own in bounds.items()}
        return Hops(nodes, counts, partial(self._join, hops, bounds), owners)

    def _join(
        self, hops: list[dict[Kind, Picks]], bounds: dict[Kind, list[int]]
    ) -> dict[Kind, Edges]:
        empty, joined = self.graph.scratch.empty, {}
        for kind, own in self._picker.relations.items():
            counts = [len(hop[kind].edges) if kind in hop else 0 for hop in hops]
            ends, ids, start = empty(2, sum(counts)), empty(sum(counts)), 0
            for hop, first in zip(hops, bounds[self._picker.ends[kind][1]], strict=False):
                if kind in hop:
                    start = append_hop(*hop[kind], own.edge_ids, first, start, ends, ids)
            joined[kind] = Edges(ends, ids, counts)
        return joined


def induced_edges(graph: Topology, nodes: dict[Kind, Ids]) -> dict[Kind, Edges]:
    """Every edge of the graph between two of `nodes`. They belong to no hop."""
    graph.check_files()
    empty, induced = graph.scratch.empty, {}
    with graph.scratch.numberings() as numberings:
        for kind, ids in nodes.items():
            numberings[kind].start(ids)
        for kind, own in graph.relations.items():
            source, target = endpoints(kind)
            find_spans(own.indptr, nodes[target], spans := empty(len(nodes[target]), 2))
            offsets, edges = numberings[source].edges_from_known(own.indices, spans)
            load_neighbors(own.indices, edges, sources := empty(len(edges)))
            numberings[source].extend(sources)
            ends, ids = empty(2, len(edges)), empty(len(edges))
            append_hop(offsets, edges, sources, own.edge_ids, 0, 0, ends, ids)
            induced[kind] = Edges(ends, ids, [])
    return induced
