"""Turns PyG's input for one batch, which is nodes or links, into the nodes to sample around."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling
from torch_geometric.sampler.neighbor_sampler import edge_sample

from featstore.dtypes import Ids
from featstore.ids import as_integers, checked_ids
from featstore.sampling.graph import Graph
from featstore.sampling.neighbor import count_of
from featstore.sampling.timeline import as_times
from featstore.sampling.types import Kind, as_given, by_type
from featstore.sampling.weights import version_of
from featstore_kernels.random import derive_key


class Seeds(NamedTuple):
    nodes: Any
    """A tensor, or a dict of them by node type."""
    times: Ids | None
    """The time of each node, type after type."""
    metadata: tuple[Any, ...]
    """What PyG's loaders expect in a sampler's output."""
    links: Ids | None = None
    """In a disjoint sample, the given link that each node belongs to."""


def node_seeds(index: Any, node_times: Mapping[Kind, Ids]) -> Seeds:
    """Seeds that were given no times take those of their nodes."""
    kind, times = index.input_type, None
    if index.time is not None:
        times = as_times(index.time, "input_time")
    elif kind in node_times:
        nodes = as_integers(index.node, "input_nodes")
        times = node_times[kind][
            checked_ids(nodes, len(node_times[kind]), kind or "the graph", "nodes")
        ]
    return Seeds(as_given({kind: index.node}), times, (index.input_id, index.time))


def link_seeds(index: Any, negatives: Any, graph: Graph, disjoint: bool) -> Seeds:
    """PyG's own function lays the links and negatives out. We note what it asks to have sampled."""
    for end in _end_types(index):
        count_of(graph, end)

    def note(nodes: Any, times: Any) -> Any:
        trees = torch.arange(sum(map(len, by_type(nodes).values())))
        batch = trees if index.input_type is None else {None: trees}
        return SimpleNamespace(nodes=nodes, times=times, batch=batch)

    noted = edge_sample(index, note, graph.num_nodes, disjoint, None, negatives)
    times = None
    if noted.times is not None:
        times = as_times(torch.cat(list(by_type(noted.times).values())), "edge_label_time")
    links = by_type(noted.batch)[None].numpy() if disjoint else None
    return Seeds(noted.nodes, times, noted.metadata, links)


class _Candidates:
    """The nodes of one type that negatives are drawn from, in order of time if they have times."""

    def __init__(self, count: int, times: Ids | None, weights: Tensor | None) -> None:
        self._count, self._nodes, self._times, self._sums = count, None, None, None
        if weights is not None:
            chances = weights.detach().cpu().double().reshape(-1).numpy()
            if len(chances) != count:
                raise ValueError(f"neg_sampling has {len(chances)} weights, for {count} nodes")
            if not (np.isfinite(chances).all() and chances.min(initial=0) >= 0 and chances.any()):
                raise ValueError(
                    "neg_sampling's weights must be finite, not negative, and not all 0"
                )
            self._nodes = np.flatnonzero(chances)
            self._count = len(self._nodes)
        if not self._count:
            raise ValueError("there are no nodes to draw negatives from")
        if times is not None:
            nodes = np.arange(count) if self._nodes is None else self._nodes
            self._nodes = nodes[times[nodes].argsort(kind="stable")]
            self._times = times[self._nodes]
        if weights is not None:
            self._sums = chances[self._nodes].cumsum()

    def draw(self, generator: np.random.Generator, count: int, times: Ids | None) -> Any:
        """Draw `i` is among the nodes that exist at `times[i]`, or else is the earliest node."""
        stops: Any = self._count
        if self._times is not None and times is not None:
            stops = np.maximum(self._times.searchsorted(np.resize(times, count), "right"), 1)
        if self._sums is None:
            places = generator.integers(stops, size=count)
        else:
            targets = generator.random(count) * self._sums[stops - 1]
            places = np.minimum(self._sums.searchsorted(targets, "right"), stops - 1)
        return places if self._nodes is None else self._nodes[places]


class NegativeNodes:
    """Draws negatives from a batch's key. PyG draws them from torch's global generator."""

    def __init__(self, counts: Mapping[Kind, int], times: Mapping[Kind, Ids]) -> None:
        self._counts, self._times = counts, times
        self._built: dict[tuple[Kind, str], tuple[Tensor | None, object, _Candidates]] = {}

    def for_batch(self, settings: Any, index: Any, key: int) -> Any:
        """A copy of PyG's `NegativeSampling`, whose `sample` draws for the links of `index`."""
        generator = np.random.default_rng(derive_key(key, "negatives"))
        kinds = dict(zip(("src", "dst"), _end_types(index), strict=True))
        times = None if index.time is None else as_times(index.time, "edge_label_time")
        # PyG asks for the sources and then the destinations, or for triplets only the latter.
        ends = iter(("dst",) if settings.is_triplet() else ("src", "dst"))

        def sample(count: int, *_: object) -> Tensor:
            end = next(ends)
            # PyG 2.5 has one `weight` for both ends.
            weights = getattr(settings, f"{end}_weight", getattr(settings, "weight", None))
            candidates = self._candidates(kinds[end], end, weights)
            return torch.from_numpy(candidates.draw(generator, count, times))

        negatives = NegativeSampling(settings.mode, settings.amount)
        negatives.sample = sample
        return negatives

    def _candidates(self, kind: Kind, end: str, weights: Tensor | None) -> _Candidates:
        version = None if weights is None else version_of(weights)
        built = self._built.get((kind, end))
        if built is None or built[0] is not weights or built[1] != version:
            candidates = _Candidates(self._counts[kind], self._times.get(kind), weights)
            built = self._built[kind, end] = weights, version, candidates
        return built[2]


def _end_types(index: Any) -> tuple[Kind, Kind]:
    return (None, None) if index.input_type is None else index.input_type[::2]
