"""PyG's way to sample: each hop expands only the nodes that the last one found."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from featstore.dtypes import Ids
from featstore.sampling.neighbor import number_sources
from featstore.sampling.picks import Picker, Picks
from featstore.sampling.scratch import Numbering, Scratch
from featstore.sampling.seeds import checked_nodes
from featstore.sampling.types import Kind
from featstore_kernels.random import derive_key
from featstore_kernels.sample.hops import WORK_ROWS, sample_hops
from featstore_kernels.sample.numba_kernel import LONGEST_SCAN
from featstore_kernels.sample.pairs import append_hop, number_in_trees, repeat_columns

_MOST_AT_ONCE = 4096
"""Nodes that a sample could have. For more, a call for each pass costs little."""


class Edges(NamedTuple):
    """One relation's, through all hops."""

    ends: Ids
    """`[2, n]`: positions among the nodes."""
    ids: Ids
    counts: list[int]
    """For each hop."""


class Hops(NamedTuple):
    nodes: dict[Kind, Ids]
    counts: dict[Kind, list[int]]
    """The number of seeds, and of the nodes that each hop found."""
    edges: Callable[[], dict[Kind, Edges]]
    """It joins the hops, which the lookahead seldom needs."""
    trees: dict[Kind, Ids] | None = None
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
        self._fanouts = [draws[0].fanout for draws in self._hops if draws]
        is_plain = None in picker.relations and picker.is_uniform and not disjoint
        self._nodes_per_seed = _MOST_AT_ONCE + 1
        if is_plain and all(0 <= fanout <= LONGEST_SCAN for fanout in self._fanouts):
            self._nodes_per_seed = 1 + sum(accumulate(self._fanouts, operator.mul))

    def sample(self, seeds: Any, key: int) -> Hops:
        self.graph.check_files()
        checked = checked_nodes(self.graph, seeds)
        if self._disjoint:
            # Trees are numbered through the seeds in the order given.
            forests: dict[Kind, Forest] = {}
            for kind in (*(seeds if isinstance(seeds, Mapping) else ()), *checked):
                first = sum(len(forest.nodes) for forest in forests.values())
                forests.setdefault(kind, Forest(checked[kind], first, self.graph.scratch))
            return self._sample(forests, checked, key)
        with self.graph.scratch.numberings() as numberings:
            for kind, ids in checked.items():
                numberings[kind].start(ids)
            if 0 < len(checked.get(None, ())) * self._nodes_per_seed <= _MOST_AT_ONCE:
                return self._sample_at_once(numberings[None], key)
            return self._sample(numberings, checked, key)

    def _sample_at_once(self, found: Numbering, key: int) -> Hops:
        """The same sample as `_sample` gives."""
        picker, seeds = self._picker, found.nodes
        keys = [picker.key_of(0, derive_key(key, hop)) for hop in range(len(self._hops))]
        plan = np.array([self._fanouts, keys], np.int64)
        work = np.empty((WORK_ROWS, len(seeds) * self._nodes_per_seed + 1), np.int64)
        own = picker.relations[None]
        arrays = own.indptr, own.indices, own.edge_ids
        sample_hops(*arrays, seeds, plan, picker.replaces(0), found.numbers, found.base, work)
        new_nodes, counts = plan.tolist()
        found.nodes, picked = work[3, : len(seeds) + sum(new_nodes)].copy(), sum(counts)
        edges: dict[Kind, Edges] = {
            None: Edges(work[:2, :picked].copy(), work[2, :picked].copy(), counts)
        }
        return Hops({None: found.nodes}, {None: [len(seeds), *new_nodes]}, edges.copy)

    def _sample(self, found: Mapping[Kind, Any], seeds: dict[Kind, Ids], key: int) -> Hops:
        picker, hops = self._picker, []
        # Hop `i` expands `nodes[bounds[i] : bounds[i + 1]]`.
        bounds = {kind: [0, len(ids)] for kind, ids in seeds.items()}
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
