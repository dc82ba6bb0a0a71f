"""`featstore info`."""

from __future__ import annotations

import argparse
import math
from pathlib import Path

from featstore.datasets.arrays import ArrayFile
from featstore.datasets.derived import DerivedCache
from featstore.datasets.formats import read_layout
from featstore.datasets.layout import FeatureLayout, TaskLayout, TypeName
from featstore.datasets.tables import Table, progress
from featstore.runtime.limits import format_bytes
from featstore.terminal import aligned

_MOST_CHARACTERS = 120


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="an OnDiskDataset, or a download of OGB or IGB")


def run(args: argparse.Namespace) -> None:
    print(describe(args.path))


def describe(folder: Path) -> str:
    layout = read_layout(folder)
    rows = [("dataset", _shown(layout.name))]
    rows += [(_named("nodes", name), f"{count:,}") for name, count in layout.num_nodes.items()]
    counts = {"node": layout.num_nodes, "edge": {n: _count(t) for n, t in layout.edges.items()}}
    for name, count in counts["edge"].items():
        mirrored = f", which open as {2 * count:,} directed ones" * layout.stores_one_direction
        rows.append((_named("edges", name), f"{count:,}{mirrored}"))
    for feature in layout.features:
        expected = counts.get(feature.domain, {}).get(feature.type)
        what = _named(f"{feature.domain} feature", feature.type, feature.name)
        rows.append((what, _feature(feature, expected)))
        if isinstance(feature.table, ArrayFile):
            layout.check_rows(feature, feature.table.shape[0], counts["edge"])
    for task in layout.tasks:
        rows += _task(task)
    rows += [("note", _shown(note)) for note in layout.notes]
    if (cache := DerivedCache(folder).folder).is_dir():
        size = sum(file.stat().st_size for file in cache.glob("[!.]*/*"))
        rows.append(("derived files", f"{format_bytes(size)} in {cache}"))
    return aligned(rows)


def _feature(feature: FeatureLayout, expected_rows: int | None) -> str:
    array = feature.table
    if isinstance(array, ArrayFile):
        shape, dtype = array.shape, array.dtype
    else:
        first = next(array.chunks())
        shape, dtype = (expected_rows or _count(array), *first.shape[1:]), first.dtype
    size = format_bytes(math.prod(shape) * dtype.itemsize)
    return f"{' x '.join(f'{n:,}' for n in shape)} {dtype}, {size}"


def _task(task: TaskLayout) -> list[tuple[str, str]]:
    rows = [("task", _shown(task.metadata.get("name", "unnamed")))]
    details = ((key, value) for key, value in task.metadata.items() if value is not None)
    rows += [(f"  {_shown(key)}", _shown(value)) for key, value in details if key != "name"]
    for set_name, by_type in task.sets.items():
        for type_name, items in by_type.items():
            names = ", ".join(_shown(name) for name, _ in items)
            rows.append((_named(f"  {set_name}", type_name), f"{_count(items[0][1]):,} ({names})"))
    return rows


def _count(table: Table) -> int:
    if isinstance(table, ArrayFile):
        return table.shape[0]
    return sum(map(len, progress(table.chunks(), f"counting {table.files[0].name}")))


def _named(what: str, *names: TypeName) -> str:
    return " ".join([what, *(_shown(name) for name in names if name)])


def _shown(value: object) -> str:
    """Text from a dataset's files, cut to a line."""
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
