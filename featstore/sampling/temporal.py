"""Temporal sampling: each seed has a time, and all its hops see only the edges before that."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from featstore.dtypes import Ids
from featstore.ids import as_integers, checked_ids
from featstore.sampling.neighbor import (
    Draw,
    NeighborSampler,
    Picker,
    checked_seeds,
    column_types,
    number_sources,
    seeds_by_type,
)
from featstore.sampling.scratch import NumberingWithRepeats
from featstore.sampling.subgraph import SampledSubgraph, TypedIds, as_tensors
from featstore.sampling.timeline import LATEST, as_times, timelines
from featstore.sampling.topology import Topology
from featstore.sampling.types import Kind, by_type
from featstore_kernels.sample.temporal import EARLIEST, narrow_spans


@dataclass(frozen=True)
class TimeRule:
    """Which of a node's edges a seed may see."""

    node_time: str | None
    """The name of one of the graph's node attributes. It applies to an edge's source."""
    edge_time: str | None
    with_ties: bool
    """Whether a seed sees what happened at its own time. PyG says yes, and GraphBolt no."""
    strategy: str = "uniform"
    window: int | None = None

    def __post_init__(self) -> None:
        if self.node_time is None and self.edge_time is None:
            raise ValueError("give node_timestamp_attr_name, edge_timestamp_attr_name or both")
        if self.strategy not in ("uniform", "last"):
            raise ValueError(f'temporal_strategy is "uniform" or "last", not {self.strategy!r}')
        if self.window is not None and not 0 <= operator.index(self.window) <= LATEST:
            raise ValueError(f"time_window must be in range(2**63), but is {self.window}")


class TemporalPicker(Picker):
    """Picks among the edges that `rule` allows. A relation with no times allows them all."""

    def __init__(
        self,
        graph: Topology,
        rule: TimeRule,
        replace: bool = False,
        prob_name: str | None = None,
        by_source: bool = False,
    ) -> None:
        super().__init__(graph, replace, prob_name, by_source)
        self.rule, self._times = rule, {}
        self._window = -1 if rule.window is None else operator.index(rule.window)
        for kind, timeline in timelines(graph, rule.node_time, rule.edge_time, prob_name).items():
            (self.relations[kind], weights), self._times[kind] = timeline
            if weights is not None:
                self._weights[kind] = weights

    def draws(self, fanout: Any) -> list[Draw]:
        draws = super().draws(fanout)
        for kinds, count, _ in draws if self.rule.strategy == "last" else ():
            timeless = [kind for kind in kinds if kind not in self._times]
            if count > 0 and 0 < len(timeless) < len(kinds):
                raise ValueError(
                    f'temporal_strategy="last" cannot rank the edges of {timeless[0]}, which have '
                    "no times, among those of other relations; give a fanout for each relation"
                )
        return draws

    def _spans(self, draw: Draw, nodes: Ids, times: Ids | None) -> Ids:
        assert times is not None
        spans = super()._spans(draw, nodes, times)
        for kind, own in zip(draw.relations, spans, strict=True):
            if kind in self._times:
                narrow_spans(self._times[kind], times, self.rule.with_ties, self._window, own)
        if self.rule.strategy == "last" and draw.fanout > 0 and draw.relations[0] in self._times:
            counts = self._count_newest(draw, spans)
            spans[..., 0] += spans[..., 1] - counts
            spans[..., 1] = counts
        return spans

    def _count_newest(self, draw: Draw, spans: Ids) -> Ids:
        """How many of each node's `fanout` newest edges are in each relation."""
        degrees = spans[..., 1]
        if len(draw.relations) == 1:
            return np.minimum(degrees, draw.fanout)
        counts = np.zeros_like(degrees)
        crowded = np.flatnonzero(degrees.sum(axis=0) > draw.fanout)
        firsts, left = spans[:, crowded, 0], degrees[:, crowded]
        for _ in range(draw.fanout if len(crowded) else 0):
            newest, is_open = np.full(left.shape, EARLIEST), left > 0
            for own, kind, last, has in zip(
                newest, draw.relations, firsts + left - 1, is_open, strict=True
            ):
                own[has] = self._times[kind][last[has]]
            winners = (is_open & (newest == newest.max(axis=0))).argmax(axis=0)
            left[winners, np.arange(len(crowded))] -= 1
        counts[:, crowded] = left
        return degrees - counts


class TemporalSampler(NeighborSampler):
    """Samples layers as GraphBolt does. Every edge has its own source, which inherits the time."""

    def __init__(self, picker: TemporalPicker, fanouts: Sequence[Any]) -> None:
        super().__init__(picker, fanouts, deduplicate=False)

    def sample_at(self, seeds: Any, times: Mapping[Kind, Ids], key: int) -> list[SampledSubgraph]:
        picker = self.picker
        layers: list[SampledSubgraph] = []
        nodes = checked_seeds(self.graph, seeds)
        numberings = {kind: NumberingWithRepeats(ids) for kind, ids in nodes.items()}
        times = {kind: times.get(kind, np.empty(0, np.int64)) for kind in nodes}
        for draws, own_key in self.outwards(key):
            if layers:
                times = self._inherited(times, layers[-1])
            targets, picks = nodes, picker.pick(draws, nodes, own_key, times)
            nodes = number_sources(picker, picks, numberings)
            layers.append(self._layer(targets, nodes, picks))
        return layers[::-1]

    def _inherited(self, times: Mapping[Kind, Ids], layer: SampledSubgraph) -> dict[Kind, Ids]:
        """The times of a layer's sources, from those of its destinations."""
        parts = {kind: [own] for kind, own in times.items()}
        for kind, csc in by_type(layer.sampled_csc).items():
            source, target = self.picker.ends[kind]
            parts[source].append(times[target].repeat(np.diff(csc.indptr.numpy())))
        return {kind: np.concatenate(own) for kind, own in parts.items()}


def timed_nodes(
    graph: Topology | None, seeds: Any, times: Any, indexes: Any
) -> tuple[Any, dict[Kind, Ids], TypedIds | None]:
    """The seeds' nodes, their times, and for seeds that are rows, the rows as positions.

    A node stays in the list as often as it occurs, as it may have another time each time.
    """
    if times is None:
        raise ValueError('temporal sampling needs items named "timestamp", a time for each seed')
    typed, given, pairs = seeds_by_type(seeds), by_type(times), by_type(indexes)
    typed_times = {k: _seed_times(rows, given.get(k), pairs.get(k), k) for k, rows in typed.items()}
    if any(rows.ndim != 2 for rows in typed.values()):
        return seeds, typed_times, None
    nodes: dict[Kind, list[Any]] = {}
    node_times: dict[Kind, list[Ids]] = {}
    compacted = {kind: np.empty(rows.shape, np.int64) for kind, rows in typed.items()}
    for kind, rows in typed.items():
        for node_type, part in column_types(graph, kind, rows.shape[1]):
            ids, first = rows[:, part], sum(map(len, nodes.setdefault(node_type, [])))
            compacted[kind][:, part] = np.arange(first, first + ids.size).reshape(ids.shape)
            nodes[node_type].append(ids.ravel().astype(np.int64))
            node_times.setdefault(node_type, []).append(typed_times[kind].repeat(ids.shape[1]))
    joined = [{k: np.concatenate(v) for k, v in own.items()} for own in (nodes, node_times)]
    return as_tensors(joined[0]), joined[1], as_tensors(compacted)


def _seed_times(seeds: Any, given: Any, indexes: Any, kind: Kind) -> Ids:
    """A time for each seed. A negative has that of the pair which `indexes` names."""
    if given is None:
        raise ValueError(f"the seeds of {kind or 'the graph'} have no timestamp")
    times = as_times(given, "timestamp")
    if len(times) == len(seeds):
        return times
    if seeds.ndim != 2 or indexes is None or len(indexes) != len(seeds):
        advice = "; added pairs need `indexes`, the position of each one's time" * (seeds.ndim == 2)
        raise ValueError(
            f"there are {len(seeds)} seeds, but timestamp has {len(times)} times{advice}"
        )
    return times[checked_ids(as_integers(indexes, "indexes"), len(times), "timestamp", "times")]
