"""Which edges each node takes: evenly, by weight, or in step with other nodes (LABOR)."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from featstore.dtypes import Ids
from featstore.ids import as_integers
from featstore.sampling.graph import Graph
from featstore.sampling.types import Kind, endpoints
from featstore_kernels import sample as kernels
from featstore_kernels.random import derive_key
from featstore_kernels.sample import race

_LARGEST_FANOUT = 2**31 - 1
_ENTRANTS_AT_ONCE = 1 << 17  # Their times and rates stay in the processor's cache.


class Picks(NamedTuple):
    """Node `i` picked the edges at the positions `edges[offsets[i] : offsets[i + 1]]`."""

    offsets: Ids
    edges: Ids
    sources: Ids
    """Those edges' sources, which a sampler replaces by their numbers."""


class Draw(NamedTuple):
    """Relations into one node type that share a fanout."""

    relations: list[Kind]
    fanout: int
    target: Kind


class Picker:
    """Picks edges by their positions in `relations`, which lack those of weight zero.

    With `by_source`, all edges from one node share their random number, so that destinations tend
    to pick the same sources.
    """

    def __init__(
        self,
        graph: Graph,
        replace: bool = False,
        prob_name: str | None = None,
        by_source: bool = False,
    ) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"expected an fs.Graph, not {type(graph).__name__}")
        self.graph, self._replace, self._by_source = graph, replace, by_source
        weighted = graph.weighted(prob_name)
        self.relations = {kind: own.edges for kind, own in weighted.items()}
        self.ends = {kind: endpoints(kind) for kind in weighted}
        self._weights = {k: own.weights for k, own in weighted.items() if own.weights is not None}
        self.is_uniform = not (by_source or self._weights)

    def draws(self, fanout: Any) -> list[Draw]:
        """A number is the total over a node's relations. A sequence has one for each relation."""
        numbers = as_integers(fanout, "fanouts").reshape(-1).tolist()
        if not all(-1 <= number <= _LARGEST_FANOUT for number in numbers):
            raise ValueError(
                f"a fanout must be -1 or in range({_LARGEST_FANOUT + 1}), not {fanout}"
            )
        relations = list(self.relations)
        if len(numbers) == 1:
            by_target: dict[Kind, list[Kind]] = {}
            for kind in relations:
                by_target.setdefault(self.ends[kind][1], []).append(kind)
            return [Draw(kinds, numbers[0], target) for target, kinds in by_target.items()]
        if len(numbers) != len(relations):
            raise ValueError(f"the graph has {len(relations)} relations, but a fanout is {fanout}")
        return [Draw([k], n, self.ends[k][1]) for k, n in zip(relations, numbers, strict=True)]

    def replaces(self, fanout: int) -> bool:
        return self._replace and fanout >= 0

    def key_of(self, number: int, key: int) -> int:
        """For a layer's draw with that number."""
        return key if self._by_source else derive_key(key, number)

    def pick(self, draws: list[Draw], targets: dict[Kind, Ids], key: int) -> dict[Kind, Picks]:
        """In the order of `relations`, less those that have no node or no fanout to pick with."""
        picks: dict[Kind, Picks] = {}
        for number, draw in enumerate(draws):
            if draw.fanout and len(nodes := targets[draw.target]):
                self._pick(draw, nodes, self.key_of(number, key), picks)
        return {k: picks[k] for k in self.relations if k in picks} if len(picks) > 1 else picks

    def edge_ids(self, kind: Kind, edges: Ids) -> Ids:
        ids = self.relations[kind].edge_ids
        return edges if ids is None else self._load(ids, edges)

    def _load(self, values: Any, edges: Ids) -> Ids:
        loaded = self.graph.scratch.empty(len(edges))
        kernels.load_neighbors(values, edges, loaded)
        return loaded

    def _pick(self, draw: Draw, nodes: Ids, key: int, picks: dict[Kind, Picks]) -> None:
        empty, kinds = self.graph.scratch.empty, draw.relations
        spans = empty(len(kinds), len(nodes), 2)
        for number, kind in enumerate(kinds):
            kernels.find_spans(self.relations[kind].indptr, nodes, spans[number])
        # Several relations are drawn from as if their edges were laid end to end.
        joined = spans[0] if len(kinds) == 1 else spans.sum(axis=0) * np.array([0, 1])
        replace = self.replaces(draw.fanout)
        offsets = empty(len(nodes) + 1)
        edges = empty(kernels.count_picks(joined, draw.fanout, replace, offsets))
        races = not self.is_uniform and (self._by_source or self._weights.keys() & kinds)
        if races and draw.fanout > 0:
            self._race(draw, spans, joined, key, offsets, edges)
        else:
            kernels.pick_edges(joined, offsets, draw.fanout, replace, key, edges)
        for number, kind in enumerate(kinds):
            own_offsets, own = offsets, edges
            if len(kinds) > 1:
                own_offsets, own = empty(len(offsets)), empty(len(edges))
                own = own[: kernels.take_picks(spans[number], offsets, edges, own_offsets, own)]
            picks[kind] = Picks(own_offsets, own, self._load(self.relations[kind].indices, own))

    def _race(
        self, draw: Draw, spans: Ids, joined: Ids, key: int, offsets: Ids, edges: Ids
    ) -> None:
        degrees = joined[:, 1]
        entrants = degrees if self._replace else degrees * (degrees > draw.fanout)
        starts = np.concatenate([[0], np.cumsum(entrants)])
        cuts = np.searchsorted(starts, np.arange(_ENTRANTS_AT_ONCE, starts[-1], _ENTRANTS_AT_ONCE))
        work = self.graph.scratch.empty(int(entrants.max(initial=0)))
        winners = self.graph.scratch.empty(2 * len(work) * self._replace)
        for low, high in pairwise(dict.fromkeys([0, *cuts.tolist(), len(degrees)])):
            own = starts[low : high + 1]
            entered = self._enter(draw, spans[:, low:high], own, key)
            common = joined[low:high], offsets[low : high + 1], own - own[0], *entered
            if self._replace:
                race.pick_arrivals(*common, work.view(np.float64), winners, edges)
            else:
                race.pick_earliest(*common, work, edges)

    def _enter(
        self, draw: Draw, spans: Ids, starts: Ids, key: int
    ) -> tuple[race.Floats, race.Floats]:
        """The times and rates of some nodes' entrants."""
        count = int(starts[-1] - starts[0])
        times, rates = self.graph.scratch.empty(count).view(np.float32).reshape(2, count)
        if not (weighted := self._weights.keys() & draw.relations):
            rates = rates[:0]
        elif len(weighted) < len(draw.relations):
            rates[:] = 1
        cursors, idle = starts[:-1] - starts[0], starts[:-1] == starts[1:]
        for kind, span in zip(draw.relations, spans, strict=True):
            cursors[idle] = -1
            if self._by_source:
                own_key = derive_key(key, self.ends[kind][0] or "")
                race.draw_by_source(self.relations[kind].indices, span, cursors, own_key, times)
            if kind in weighted:
                race.load_rates(self._weights[kind], span, cursors, rates)
            cursors += span[:, 1]
        if not self._by_source:
            race.draw_by_edge(key, int(starts[0]), times)
        if self._replace or not self._by_source:  # LABOR races on uniform times.
            np.log(times, out=times)
        return times, rates
