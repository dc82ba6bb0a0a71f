"""Neighbour sampling on the CPU, layer by layer from the seeds outwards."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from featstore.dtypes import Ids
from featstore.ids import as_integers, checked_ids
from featstore.sampling.scratch import AnyNumbering, NumberingWithRepeats
from featstore.sampling.subgraph import CSCFormatBase, SampledSubgraph, TypedIds, as_tensors
from featstore.sampling.topology import Topology
from featstore.sampling.types import Kind, as_given, by_type, endpoints
from featstore_kernels.random import derive_key
from featstore_kernels.sample import numba_kernel as kernels
from featstore_kernels.sample import race

_LARGEST_FANOUT = 2**31 - 1
_NO_IDS = np.empty(0, np.int64)


class NeighborSampler:
    """Samples a layer for each fanout. A layer's sources are the destinations of the one before.

    `fanouts[i]` belongs to layer `i`, so the last is the hop next to the seeds. A fanout of -1
    takes every neighbour. On a typed graph a number is the total over a node's relations, and a
    sequence has one entry per relation, in `edge_type_to_id` order.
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

    def at_step(self, step: int) -> NeighborSampler:
        """This sampler for one of a row of batches that share a key; see `Picker.lifetime`."""
        sampler = copy.copy(self)
        sampler.picker = copy.copy(self.picker)
        sampler.picker.step = step
        return sampler

    def sample(self, seeds: Any, key: int) -> list[SampledSubgraph]:
        """The layers, outermost first. They are a function of the seeds and `key` alone."""
        checked = checked_seeds(self.graph, seeds)
        if not self.deduplicate:
            return self._sample(
                {kind: NumberingWithRepeats(ids) for kind, ids in checked.items()}, key
            )
        with self.graph.scratch.numberings() as numberings:
            for kind, ids in checked.items():
                numberings[kind].start(ids)
            return self._sample(numberings, key)

    def _sample(self, numberings: Mapping[Kind, AnyNumbering], key: int) -> list[SampledSubgraph]:
        picker, layers = self.picker, []
        nodes = {kind: numbering.nodes for kind, numbering in numberings.items()}
        for draws, own_key in self.outwards(key):
            targets, picks = nodes, picker.pick(draws, nodes, own_key)
            nodes = number_sources(picker, picks, numberings)
            layers.append(self._layer(targets, nodes, picks))
        return layers[::-1]

    def _layer(
        self, targets: Mapping[Kind, Ids], nodes: Mapping[Kind, Ids], picks: Mapping[Kind, Picks]
    ) -> SampledSubgraph:
        ids = as_tensors(targets), as_tensors(nodes), partial(_edge_ids, self.picker, picks)
        return SampledSubgraph(_columns(self.picker, picks, targets), *ids)


class Picks(NamedTuple):
    """Node `i` picked the edges at the positions `edges[offsets[i] : offsets[i + 1]]`."""

    offsets: Ids
    edges: Ids
    sources: Ids
    """The sources of those edges. A sampler replaces them by their positions in its nodes."""


class Draw(NamedTuple):
    """Relations into one node type, among whose edges each node picks `fanout` in all."""

    relations: list[Kind]
    fanout: int
    target: Kind


class Picker:
    """Picks edges for nodes: uniformly, by weight, or by LABOR.

    Picks are positions in `relations`, which are the graph's without its edges of weight zero.
    With `by_source` (LABOR), all edges from one node share their random number, so that
    destinations tend to pick the same sources. A picker for just one hop is told its `targets`, so
    that it need not read every weight.
    """

    def __init__(
        self,
        graph: Topology,
        replace: bool = False,
        prob_name: str | None = None,
        by_source: bool = False,
        lifetime: int = 1,
        targets: Mapping[Kind, Ids] | None = None,
    ) -> None:
        if not isinstance(graph, Topology):
            raise TypeError(f"expected an fs.Graph, not {type(graph).__name__}")
        self.graph, self._replace, self._by_source = graph, replace, by_source
        self.lifetime, self.step = max(operator.index(lifetime), 0), 0
        """For how many steps a source keeps its LABOR number under one key. 0 is for ever."""
        weighted = graph.weighted(prob_name, targets)
        self.relations = {kind: own.edges for kind, own in weighted.items()}
        self.ends = {kind: endpoints(kind) for kind in weighted}
        self._weights = {k: own.weights for k, own in weighted.items() if own.weights is not None}
        self.is_uniform = not (by_source or self._weights)

    def draws(self, fanout: Any) -> list[Draw]:
        """A layer's draws. `fanout` is a total over a node's relations, or a number for each."""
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
        """The key of draw `number` in the layer whose key is `key`."""
        return key if self._by_source else derive_key(key, number)

    def pick(
        self,
        draws: list[Draw],
        targets: dict[Kind, Ids],
        key: int,
        times: Mapping[Kind, Ids] | None = None,
    ) -> dict[Kind, Picks]:
        """The picks, in the order of `relations`. Those with no target or no fanout are absent.

        Only a temporal picker needs the targets' `times`.
        """
        picks: dict[Kind, Picks] = {}
        for number, draw in enumerate(draws):
            if draw.fanout and len(nodes := targets[draw.target]):
                spans = self._spans(draw, nodes, times[draw.target] if times else None)
                self._pick(draw, spans, self.key_of(number, key), picks)
        return {k: picks[k] for k in self.relations if k in picks} if len(picks) > 1 else picks

    def edge_ids(self, kind: Kind, edges: Ids) -> Ids:
        ids = self.relations[kind].edge_ids
        return edges if ids is None else self._load(ids, edges)

    def _load(self, values: Any, edges: Ids) -> Ids:
        loaded = self.graph.scratch.empty(len(edges))
        kernels.load_neighbors(values, edges, loaded)
        return loaded

    def _spans(self, draw: Draw, nodes: Ids, times: Ids | None) -> Ids:
        """`[relations, nodes, 2]`: the first edge that a node may pick, and how many it may."""
        spans = self.graph.scratch.empty(len(draw.relations), len(nodes), 2)
        for number, kind in enumerate(draw.relations):
            kernels.find_spans(self.relations[kind].indptr, nodes, spans[number])
        return spans

    def _pick(self, draw: Draw, spans: Ids, key: int, picks: dict[Kind, Picks]) -> None:
        empty, (kinds, fanout, _) = self.graph.scratch.empty, draw
        # Several relations are drawn from as if their edges were laid end to end.
        joined = spans[0] if len(kinds) == 1 else spans.sum(axis=0) * np.array([0, 1])
        replace, offsets = self.replaces(fanout), empty(len(joined) + 1)
        edges = empty(kernels.count_picks(joined, fanout, replace, offsets))
        if fanout > 0 and not self.is_uniform and (self._by_source or self._weights.keys() & kinds):
            racing = [self._for_race(kind, key) for kind in kinds]
            race.pick_edges(racing, spans, joined, offsets, fanout, replace, key, empty, edges)
        else:
            taken = empty(4 * min(fanout, len(edges))) if fanout > kernels.LONGEST_SCAN else _NO_IDS
            kernels.pick_edges(joined, offsets, replace, key, taken, edges)
        for number, kind in enumerate(kinds):
            own_offsets, own = offsets, edges
            if len(kinds) > 1:
                own_offsets, own = empty(len(offsets)), empty(len(edges))
                own = own[: kernels.take_picks(spans[number], offsets, edges, own_offsets, own)]
            picks[kind] = Picks(own_offsets, own, self._load(self.relations[kind].indices, own))

    def _for_race(self, kind: Kind, key: int) -> race.Relation:
        source_key = derive_key(key, self.ends[kind][0] or "") if self._by_source else None
        arrays = self.relations[kind].indices, self._weights.get(kind)
        return race.Relation(*arrays, source_key, self.step, self.lifetime)


def sample_edges(
    graph: Topology, seeds: Any, fanout: Any, key: int, **options: Any
) -> SampledSubgraph:
    """One hop, whose sources keep the graph's ids. The `options` are those of `Picker`."""
    targets = checked_seeds(graph, seeds)
    picker = Picker(graph, targets=targets, **options)
    picks = picker.pick(picker.draws(fanout), targets, key)
    return SampledSubgraph(
        _columns(picker, picks, targets), original_edge_ids=_edge_ids(picker, picks)
    )


def _columns(picker: Picker, picks: Mapping[Kind, Picks], targets: Mapping[Kind, Ids]) -> Any:
    columns = {}
    for kind, (_, target) in picker.ends.items():
        offsets, _, sources = picks.get(kind) or no_picks(len(targets[target]))
        columns[kind] = CSCFormatBase(torch.from_numpy(offsets), torch.from_numpy(sources))
    return as_given(columns)


def number_sources(
    picker: Picker, picks: Mapping[Kind, Picks], numberings: Mapping[Kind, AnyNumbering]
) -> dict[Kind, Ids]:
    """Returns the nodes found so far, and replaces the picks' sources by positions in them."""
    parts: dict[Kind, list[Ids]] = {}
    for kind, own in picks.items():
        parts.setdefault(picker.ends[kind][0], []).append(own.sources)
    for kind, sources in parts.items():
        numberings[kind].extend(*sources)
    return {kind: numbering.nodes for kind, numbering in numberings.items()}


def no_picks(nodes: int) -> Picks:
    return Picks(np.zeros(nodes + 1, np.int64), np.empty(0, np.int64), np.empty(0, np.int64))


def _edge_ids(picker: Picker, picks: Mapping[Kind, Picks]) -> TypedIds:
    picker.graph.check_files()  # The ids may be asked for long after the sampling.
    edges = {kind: (picks.get(kind) or no_picks(0)).edges for kind in picker.relations}
    return as_tensors({kind: picker.edge_ids(kind, own) for kind, own in edges.items()})


def checked_seeds(graph: Topology, seeds: Any) -> dict[Kind, Ids]:
    """Checks the seeds and the graph's files. Returns a copy of the seeds for every node type."""
    for file in graph.files:
        file.check()
    checked: dict[Kind, Ids] = {kind: np.empty(0, np.int64) for kind in graph.node_counts}
    for kind, given in seeds_by_type(seeds).items():
        if given.ndim != 1:
            raise ValueError(
                f"seeds must be a list of nodes or of pairs, but have shape {given.shape}"
            )
        checked[kind] = _checked(graph, kind, given)
    return checked


def compact(graph: Topology, seeds: Any) -> tuple[Any, TypedIds | None]:
    """For seeds that are rows, such as pairs: their distinct nodes, and the rows as positions.

    A plain list of nodes is returned as it is, with None.
    """
    if getattr(seeds, "ndim", None) == 1:
        return seeds, None
    typed = seeds_by_type(seeds)
    if any(rows.ndim != 2 for rows in typed.values()):
        return seeds, None
    compacted = {}
    with graph.scratch.numberings() as numberings:
        for kind, rows in typed.items():
            compacted[kind] = positions = np.empty(rows.shape, np.int64)
            for node_type, part in column_types(graph, kind, rows.shape[1]):
                ids = _checked(graph, node_type, rows[:, part])
                numberings[node_type].extend(ids)
                positions[:, part] = ids.reshape(positions[:, part].shape)
        nodes = {kind: numbering.nodes for kind, numbering in numberings.items()}
    return as_tensors(nodes), as_tensors(compacted)


def seeds_by_type(seeds: Any) -> dict[Kind, Any]:
    if seeds is None:
        raise ValueError('sampling needs items named "seeds"')
    return {kind: as_integers(ids, "seeds") for kind, ids in by_type(seeds).items()}


def count_of(graph: Topology, kind: Kind) -> int:
    if kind not in graph.node_counts:
        known = list(graph.node_counts)
        raise ValueError(f"the seeds' node type is {kind!r}; the graph has {known}")
    return graph.node_counts[kind]


def _checked(graph: Topology, kind: Kind, ids: Any) -> Ids:
    return checked_ids(ids, count_of(graph, kind), kind or "the graph", "nodes").copy()


def column_types(graph: Topology | None, kind: Kind, width: int) -> list[tuple[Kind, slice]]:
    """Each column's node type. "a:b:c" names the types of three columns, or a pair's relation."""
    if kind is None:
        return [(None, slice(None))]
    names = kind.split(":")
    known = names if graph is None else list(graph.node_counts)
    if len(names) != width or (width == 3 and names[1] not in known):
        names = names[::2]
    if len(names) != width:
        raise ValueError(
            f"the seeds of {kind!r} have {width} columns, which that does not name among the node "
            f"types {known}; pairs need the shape (n, 2), so transpose (2, n)"
        )
    return [(name, slice(i, i + 1)) for i, name in enumerate(names)]
