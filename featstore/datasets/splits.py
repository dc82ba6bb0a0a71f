"""Random training, validation and test sets."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from featstore.datasets.edges import pair_draws
from featstore.datasets.graphs import checked_edges, parsed_edges
from featstore.datasets.layout import (
    SET_NAMES,
    FeatureLayout,
    Items,
    Layout,
    TaskLayout,
    TypeName,
    check_lengths,
    ends,
)
from featstore.datasets.tables import Array, Computed, DatasetError, InMemory, Table

Shares = tuple[float, float, float]


def cuts_of(shares: Shares) -> list[float]:
    # Rounded, so that shares such as 0.7, 0.2 and 0.1 reach 1.
    cuts = [round(cut, 9) for cut in accumulate(shares, initial=0.0)]
    if not (all(share >= 0 for share in shares) and 0 < cuts[-1] <= 1):
        raise DatasetError(f"--split takes three shares that add up to at most 1, not {shares}")
    return cuts


def split(layout: Layout, cuts: list[float], seed: int, scratch: Path) -> Layout:
    """Deals out the nodes of every node task again or, where there is no task, the edges."""
    if not layout.tasks:
        return _split_edges(layout, cuts, seed, scratch)
    tasks = [_split_nodes(task, cuts, seed) for task in layout.tasks]
    if not any(tasks):
        raise DatasetError("--split cannot deal out link tasks again: the graph depends on them")
    return replace(layout, tasks=[new or old for new, old in zip(tasks, layout.tasks, strict=True)])


def _split_nodes(task: TaskLayout, cuts: list[float], seed: int) -> TaskLayout | None:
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
        # By id, so that neither the order of the files nor a node listed twice matters.
        order = np.unique(pooled["seeds"], return_index=True)[1]
        draws = np.random.default_rng(seed).permutation(len(order))
        for set_name, (low, high) in zip(SET_NAMES, pairwise(cuts), strict=True):
            chosen = order[np.sort(draws[round(low * len(order)) : round(high * len(order))])]
            if high > low:
                sets.setdefault(set_name, {})[node_type] = [
                    (name, InMemory(pooled[name][chosen], table.files[0]))
                    for name, table in parts[0]
                ]
    return TaskLayout({key: value for key, value in task.metadata.items() if key != "split"}, sets)


def _split_edges(layout: Layout, cuts: list[float], seed: int, scratch: Path) -> Layout:
    """Only training edges stay in the graph. An edge's repeats and its reverse go where it goes."""
    if len(layout.edges) != 1:
        raise DatasetError("--split needs labels, or a graph with one type of edge")
    (edge_type,) = layout.edges
    edges = parsed_edges(checked_edges(layout, edge_type), scratch / "unsplit.npy")
    ordered = len(set(ends(edge_type))) == 2

    def share(table: Table, index: int, feature: FeatureLayout | None = None) -> Table:
        def chunks() -> Iterator[Array]:
            start, chunk = 0, np.empty(0)
            for start, chunk in table.numbered():
                pairs = edges.rows(start, start + len(chunk))
                if len(pairs) == len(chunk):
                    draws = pair_draws(pairs, seed, ordered)
                    yield chunk[(cuts[index] <= draws) & (draws < cuts[index + 1])]
            if feature:
                layout.check_rows(feature, start + len(chunk), {edge_type: edges.shape[0]})

        return Computed(chunks, table)

    features = [
        replace(f, table=share(f.table, 0, f)) if f.domain == "edge" else f for f in layout.features
    ]
    sets: dict[str, dict[TypeName, Items]] = {
        name: {edge_type: [("seeds", share(edges, i))]}
        for i, name in enumerate(SET_NAMES)
        if cuts[i + 1] > cuts[i]
    }
    task = TaskLayout({"name": "link_prediction"}, sets)
    return replace(layout, edges={edge_type: share(edges, 0)}, features=features, tasks=[task])
