"""Random training, validation and test sets."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from featstore.datasets.array_files import save_npy
from featstore.datasets.graphs import checked_edges, random_per_pair
from featstore.datasets.lazy_array import Array, ComputedArray, DatasetError, LazyArray, MemoryArray
from featstore.datasets.spec import (
    SET_NAMES,
    DatasetSpec,
    FeatureSpec,
    Items,
    TaskSpec,
    TypeName,
    check_lengths,
    end_types,
)

SplitFractions = tuple[float, float, float]


def split_bounds(fractions: SplitFractions) -> list[float]:
    """Returns the four numbers between 0 and 1 at which the three sets start and end."""
    # Without rounding, 0.7, 0.2 and 0.1 would not add up to 1.
    bounds = [round(cut, 9) for cut in accumulate(fractions, initial=0.0)]
    if not (all(fraction >= 0 for fraction in fractions) and 0 < bounds[-1] <= 1):
        raise DatasetError(f"--split takes three shares that add up to at most 1, not {fractions}")
    return bounds


def split(spec: DatasetSpec, bounds: list[float], seed: int, scratch: Path) -> DatasetSpec:
    """Splits the nodes of every node task afresh or, where there is no task, the edges."""
    if not spec.tasks:
        return _split_edges(spec, bounds, seed, scratch)
    tasks = [_split_nodes(task, bounds, seed) for task in spec.tasks]
    if not any(tasks):
        raise DatasetError("--split cannot deal out link tasks again: the graph depends on them")
    return replace(spec, tasks=[new or old for new, old in zip(tasks, spec.tasks, strict=True)])


def _split_nodes(task: TaskSpec, bounds: list[float], seed: int) -> TaskSpec | None:
    """Returns the task with new sets, or None if it is a link task."""
    sets: dict[str, dict[TypeName, Items]] = {}
    for node_type in dict.fromkeys(name for by_type in task.sets.values() for name in by_type):
        parts = [by_type[node_type] for by_type in task.sets.values() if node_type in by_type]
        if any(next(dict(items).get("seeds", items[0][1]).chunks()).ndim != 1 for items in parts):
            return None
        columns: dict[str | None, list[Array]] = {name: [] for name, _ in parts[0]}
        for items in parts:
            if [name for name, _ in items] != list(columns) or "seeds" not in columns:
                raise DatasetError(f"{items[0][1]}: --split needs the same items in every set")
            for name, table in items:
                columns[name].append(table.read())
            check_lengths(items, [len(column[-1]) for column in columns.values()])
        pooled = {name: np.concatenate(column) for name, column in columns.items()}
        # Nodes go by id, so that neither the files' order nor a node listed twice matters.
        order = np.unique(pooled["seeds"], return_index=True)[1]
        draws = np.random.default_rng(seed).permutation(len(order))
        for set_name, (low, high) in zip(SET_NAMES, pairwise(bounds), strict=True):
            chosen = order[np.sort(draws[round(low * len(order)) : round(high * len(order))])]
            if high > low:
                sets.setdefault(set_name, {})[node_type] = [
                    (name, MemoryArray(pooled[name][chosen], table.path))
                    for name, table in parts[0]
                ]
    return TaskSpec({key: value for key, value in task.metadata.items() if key != "split"}, sets)


def _split_edges(spec: DatasetSpec, bounds: list[float], seed: int, scratch: Path) -> DatasetSpec:
    """Keeps only training edges in the graph. An edge's repeats and reverse join its set."""
    if len(spec.edges) != 1:
        raise DatasetError("--split needs labels, or a graph with one type of edge")
    (edge_type,) = spec.edges
    edges = save_npy(checked_edges(spec, edge_type), scratch / "unsplit.npy")
    ordered = len(set(end_types(edge_type))) == 2

    def in_set(table: LazyArray, index: int, feature: FeatureSpec | None = None) -> LazyArray:
        def chunks() -> Iterator[Array]:
            start, chunk = 0, np.empty(0)
            for start, chunk in table.enumerate_chunks():
                pairs = edges.rows(start, start + len(chunk))
                if len(pairs) == len(chunk):
                    draws = random_per_pair(pairs, seed, ordered)
                    yield chunk[(bounds[index] <= draws) & (draws < bounds[index + 1])]
            if feature:
                spec.check_rows(feature, start + len(chunk), {edge_type: edges.shape[0]})

        return ComputedArray(chunks, table)

    features = [
        replace(f, table=in_set(f.table, 0, f)) if f.domain == "edge" else f for f in spec.features
    ]
    sets: dict[str, dict[TypeName, Items]] = {
        name: {edge_type: [("seeds", in_set(edges, i))]}
        for i, name in enumerate(SET_NAMES)
        if bounds[i + 1] > bounds[i]
    }
    task = TaskSpec({"name": "link_prediction"}, sets)
    return replace(spec, edges={edge_type: in_set(edges, 0)}, features=features, tasks=[task])
