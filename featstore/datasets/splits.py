"""Training, validation and test sets: at random, or in the order of time.

A random set is drawn from the seed and the original id alone, so it stays when the data grows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa

from featstore.datasets.array_files import ArrayFile, save_npy
from featstore.datasets.graphs import checked_edges, random_per_pair
from featstore.datasets.lazy_array import Array, ComputedArray, DatasetError, LazyArray, MemoryArray
from featstore.datasets.spec import (
    SET_NAMES,
    TIME_UNIT,
    UNSPLIT,
    DatasetSpec,
    FeatureSpec,
    Items,
    TaskSpec,
    TypeName,
    check_lengths,
    end_types,
)
from featstore.datasets.tabular import cells
from featstore_kernels.random import derive_key

SplitFractions = tuple[float, float, float]
IdKeys = Callable[[TypeName], Array | None]
"""Returns a number for each original id of a node type, or None where the ids are the rows."""
_MOST_TIMES = 1 << 22
"""Of more times than this, an even sample is used to find where the sets begin."""


class SplitRule:
    """The shares of the sets. With `times`, rows go by time: cut at those two, or by the shares."""

    def __init__(self, fractions: SplitFractions, seed: int, times: Sequence[str] | None) -> None:
        # Without rounding, 0.7, 0.2 and 0.1 would not add up to 1.
        self.bounds = [round(cut, 9) for cut in accumulate(fractions, initial=0.0)]
        if not (all(fraction >= 0 for fraction in fractions) and 0 < self.bounds[-1] <= 1):
            raise DatasetError(
                f"--split takes three shares that add up to at most 1, not {fractions}"
            )
        if times and len(times) != 2:
            raise DatasetError("--split-by-time takes no times, or those of validation and test")
        self.seed, self.times = seed, times
        self.names = [n for n, share in zip(SET_NAMES, fractions, strict=True) if share or times]

    def time_cuts(self, features: list[FeatureSpec]) -> list[int]:
        """Returns the first time of the second set, of the third, and perhaps of no set."""
        if self.times:
            cuts = [_parse_time(text, features[0].metadata[TIME_UNIT]) for text in self.times]
            if cuts[0] > cuts[1]:
                raise DatasetError("--split-by-time needs its earlier time first")
            return cuts
        step = sum(feature.table.count_rows() for feature in features) // _MOST_TIMES + 1
        parts = [chunk[::step].copy() for feature in features for chunk in feature.table.chunks()]
        times = np.sort(np.concatenate(parts))
        places = [round(bound * len(times)) for bound in self.bounds[1:]]
        return [int(times[place]) for place in places if place < len(times)]


def split(
    spec: DatasetSpec, rule: SplitRule, keys: IdKeys, scratch: Path, *, only_unsplit: bool
) -> DatasetSpec:
    """Splits the nodes of node tasks afresh or, where there is no task, the edges."""
    if not spec.tasks:
        return _split_edges(spec, rule, keys, scratch)
    tasks = [
        None if only_unsplit and UNSPLIT not in task.sets else _split_nodes(spec, task, rule, keys)
        for task in spec.tasks
    ]
    if not any(tasks):
        raise DatasetError("--split cannot deal out link tasks again: the graph depends on them")
    return replace(spec, tasks=[new or old for new, old in zip(tasks, spec.tasks, strict=True)])


def _parse_time(text: str, unit: str) -> int:
    kind = cells.TIME if unit == "ns" else pa.int64()
    try:
        return int(cells.convert(pa.array([text]), kind, (), None).cast(pa.int64())[0].as_py())
    except cells.BAD_CELL:
        wanted = "an ISO 8601 time" if unit == "ns" else "a whole number"
        raise DatasetError(f"--split-by-time: {text!r} is not {wanted}, as the times are") from None


def _time_feature(spec: DatasetSpec, domain: str, type_name: TypeName) -> FeatureSpec:
    for f in spec.features:
        if (f.domain, f.type) == (domain, type_name) and f.in_graph and TIME_UNIT in f.metadata:
            return f
    raise DatasetError(f"--split-by-time needs the time of each {domain}; give --time-column")


def _draw(rule: SplitRule, keys: IdKeys, types: Sequence[TypeName], pairs: Array) -> Array:
    """Returns the number of each pair's set, or 3 for none."""
    keyed = np.empty(pairs.shape, np.int64)
    for side, node_type in enumerate(types):
        own, rows = keys(node_type), pairs[:, side].astype(np.int64)
        keyed[:, side] = (rows if own is None else own[rows]) ^ derive_key(node_type or "")
    return np.searchsorted(rule.bounds[1:], random_per_pair(keyed, rule.seed), "right")


def _split_nodes(
    spec: DatasetSpec, task: TaskSpec, rule: SplitRule, keys: IdKeys
) -> TaskSpec | None:
    """Returns the task with new sets, or None if it is a link task."""
    sets: dict[str, dict[TypeName, Items]] = {}
    for node_type in dict.fromkeys(name for by_type in task.sets.values() for name in by_type):
        parts = [by_type[node_type] for by_type in task.sets.values() if node_type in by_type]
        if any(next(dict(items).get("seeds", items[0][1]).chunks()).ndim != 1 for items in parts):
            return None
        pooled, path = _pool([spec.checked_items(p, node_type) for p in parts]), parts[0][0][1].path
        seeds = pooled["seeds"]
        if rule.times is None:
            numbers = _draw(rule, keys, [node_type] * 2, np.column_stack([seeds, seeds]))
        else:
            feature = _time_feature(spec, "node", node_type)
            times = pooled["timestamp"] = feature.table.read()[seeds]
            cuts = rule.time_cuts([replace(feature, table=MemoryArray(times, path))])
            numbers = np.searchsorted(cuts, times, "right")
        for name in rule.names:
            chosen = numbers == SET_NAMES.index(name)
            items: Items = [(key, MemoryArray(all_[chosen], path)) for key, all_ in pooled.items()]
            sets.setdefault(name, {})[node_type] = items
    return TaskSpec({key: value for key, value in task.metadata.items() if key != "split"}, sets)


def _pool(parts: list[Items]) -> dict[str | None, Array]:
    """Joins the items of several sets, with each node once and in order."""
    columns: dict[str | None, list[Array]] = {name: [] for name, _ in parts[0]}
    for items in parts:
        if [name for name, _ in items] != list(columns) or "seeds" not in columns:
            raise DatasetError(f"{items[0][1]}: --split needs the same items in every set")
        for name, table in items:
            columns[name].append(table.read())
        check_lengths(items, [len(column[-1]) for column in columns.values()])
    pooled = {name: np.concatenate(column) for name, column in columns.items()}
    pooled["seeds"] = pooled["seeds"].astype(np.int64)
    order = np.unique(pooled["seeds"], return_index=True)[1]
    return {name: values[order] for name, values in pooled.items()}


def _split_edges(spec: DatasetSpec, rule: SplitRule, keys: IdKeys, scratch: Path) -> DatasetSpec:
    """Keeps only training edges in the graph. At random, an edge's repeats and reverse join it."""
    is_timed = rule.times is not None
    times = {name: _time_feature(spec, "edge", name) for name in spec.edges if is_timed}
    cuts = rule.time_cuts(list(times.values())) if is_timed else []
    edges, set_numbers = dict(spec.edges), {}
    sets: dict[str, dict[TypeName, Items]] = {name: {} for name in rule.names}
    for i, edge_type in enumerate(spec.edges):
        pairs = save_npy(checked_edges(spec, edge_type), scratch / f"unsplit-{i}.npy")
        columns: Items = [("seeds", pairs)]
        if is_timed:
            columns.append(("timestamp", table := times[edge_type].table))
            numbers = table.map(lambda _, some: np.searchsorted(cuts, some, "right"))
        else:
            ends = end_types(edge_type)
            numbers = pairs.map(lambda _, some: _draw(rule, keys, ends, some))  # noqa: B023
        numbers = numbers.map(lambda _, some: some.astype(np.int8))
        set_numbers[edge_type] = saved = save_npy(numbers, scratch / f"sets-{i}.npy")
        for name in rule.names:
            number = SET_NAMES.index(name)
            sets[name][edge_type] = [(key, _in_set(all_, saved, number)) for key, all_ in columns]
        edges[edge_type] = _in_set(pairs, saved, 0)
    features = [
        replace(f, table=_in_set(f.table, set_numbers[f.type], 0)) if f.domain == "edge" else f
        for f in spec.features
    ]
    task = TaskSpec({"name": "link_prediction"}, sets)
    return replace(spec, edges=edges, features=features, tasks=[task])


def _in_set(table: LazyArray, set_numbers: ArrayFile, number: int) -> LazyArray:
    """Returns the rows of a table of edges that are in one set."""

    def chunks() -> Iterator[Array]:
        rows, count = 0, set_numbers.shape[0]
        for chunk in table.chunks():
            rows += len(chunk)
            if rows <= count:
                yield chunk[set_numbers.rows(rows - len(chunk), rows) == number]
        if rows != count:
            raise DatasetError(f"{table}: has {rows:,} rows, but there are {count:,} edges")

    return ComputedArray(chunks, table)
