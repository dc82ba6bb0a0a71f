"""Describe a dataset: its graph, features and tasks. Text is read, to count its rows."""

from __future__ import annotations

import argparse
import math
import textwrap
from pathlib import Path

from featstore.datasets.array_files import ArrayFile
from featstore.datasets.derived import DerivedCache
from featstore.datasets.formats import read_spec
from featstore.datasets.spec import TIME_UNIT, FeatureSpec, TaskSpec, TypeName
from featstore.dtypes import scaled_shape
from featstore.runtime.limits import format_bytes
from featstore.terminal import aligned, printable

_MOST_CHARACTERS = 120
_LINE_WIDTH = 100
_SHOWN_KEYS = ("vocabulary", TIME_UNIT)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="an OnDiskDataset, or a download of OGB or IGB")


def run(args: argparse.Namespace) -> None:
    print(describe(args.path))


def describe(folder: Path) -> str:
    spec = read_spec(folder)
    rows = [("dataset", _shown(spec.name))]
    for name, count in spec.num_nodes.items():
        rows.append((_named("nodes", name), f"{count:,}"))
        if (isolated := spec.isolated.get(name)) is not None:
            rows.append(("  isolated", f"{isolated:,} ({isolated / max(count, 1):.1%})"))
    counts = {"node": spec.num_nodes, "edge": {n: t.count_rows() for n, t in spec.edges.items()}}
    for name, count in counts["edge"].items():
        mirrored = f", which open as {2 * count:,} directed ones" * spec.stores_one_direction
        rows.append((_named("edges", name), f"{count:,}{mirrored}"))
    for feature in spec.features:
        expected = counts.get(feature.domain, {}).get(feature.type)
        what = _named(f"{feature.domain} feature", feature.type, feature.name)
        rows.append((what + " (on the graph)" * feature.in_graph, _feature(feature, expected)))
        rows += [
            (f"  {key}", _shown(feature.metadata[key]))
            for key in _SHOWN_KEYS
            if key in feature.metadata
        ]
        if isinstance(feature.table, ArrayFile):
            spec.check_rows(feature, feature.table.shape[0], counts["edge"])
    for task in spec.tasks:
        rows += _task(task)
    rows += [("note", _shown(note)) for note in spec.notes]
    rows = _wrapped(rows)
    if (cache := DerivedCache(folder).folder).is_dir():
        size = sum(file.stat().st_size for file in cache.glob("[!.]*/*"))
        rows.append(("derived files", f"{format_bytes(size)} in {cache}"))
    return aligned(rows)


def _wrapped(rows: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Continues long values, such as a list of classes, on rows of their own."""
    width = max(_LINE_WIDTH - 2 - max(len(name) for name, _ in rows), _LINE_WIDTH // 2)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    return [
        ("" if number else name, line)
        for name, value in rows
        for number, line in enumerate(wrapper.wrap(printable(value)) or [""])
    ]


def _feature(feature: FeatureSpec, expected_rows: int | None) -> str:
    array = feature.table
    if isinstance(array, ArrayFile):
        shape, dtype = array.shape, array.dtype
    else:
        first = next(array.chunks())
        shape, dtype = (expected_rows or array.count_rows(), *first.shape[1:]), first.dtype
    size = format_bytes(math.prod(shape) * dtype.itemsize)
    name = dtype.names[0] if dtype.names else dtype  # A record's first field names our type.
    shape = *shape, *(scaled_shape(dtype) or ())
    return f"{' x '.join(f'{n:,}' for n in shape)} {name}, {size}"


def _task(task: TaskSpec) -> list[tuple[str, str]]:
    rows = [("task", _shown(task.metadata.get("name", "unnamed")))]
    details = ((key, value) for key, value in task.metadata.items() if value is not None)
    rows += [(f"  {_shown(key)}", _shown(value)) for key, value in details if key != "name"]
    for set_name, by_type in task.sets.items():
        for type_name, items in by_type.items():
            names = ", ".join(_shown(name) for name, _ in items)
            rows.append(
                (_named(f"  {set_name}", type_name), f"{items[0][1].count_rows():,} ({names})")
            )
    return rows


def _named(what: str, *names: TypeName) -> str:
    return " ".join([what, *(_shown(name) for name in names if name)])


def _shown(value: object) -> str:
    """Returns a value from a dataset's files as text that fits on a line."""
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
