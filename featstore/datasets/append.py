"""Adds raw files to a converted dataset.

An append writes its edges, rows and items into a folder of their own, and merges its edges into a
new copy of the graph. No old file changes. One rename of metadata.yaml then names the new files.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from featstore.datasets import graphs
from featstore.datasets.array_files import ArrayFile, JoinedFiles, write_npy
from featstore.datasets.convert import MIRRORS, RECIPE, SPLIT_TYPES, Options, Writer, bundle_csc
from featstore.datasets.derived import BUNDLED, DerivedCache
from featstore.datasets.formats import ondisk
from featstore.datasets.implied_edges import without_implied
from featstore.datasets.lazy_array import Array, ComputedArray, DatasetError, LazyArray, MemoryArray
from featstore.datasets.memory_limit import MemoryLimit
from featstore.datasets.original_ids import write_ids
from featstore.datasets.spec import (
    SET_NAMES,
    TIME_UNIT,
    UNSPLIT,
    DatasetSpec,
    FeatureSpec,
    TaskSpec,
    TypeName,
    end_types,
)
from featstore.datasets.splits import split
from featstore.datasets.tabular.added_files import AddedFilesReader
from featstore.datasets.tabular.id_map import id_keys
from featstore.datasets.tabular.raw_files import FileOptions
from featstore.ids import index_dtype
from featstore.sampling.sorting import merged_columns, sort_by_column
from featstore.storage.atomic import drafting, sync_path

Entry = dict[str, Any]
"""A mapping in metadata.yaml."""


def append(
    files: FileOptions,
    out: Path,
    options: Options | None = None,
    report: Callable[[str], None] = lambda line: None,
) -> None:
    """Adds new nodes, edges and labels to the dataset `out`, wholly or not at all."""
    out = out.resolve()
    if not (out / ondisk.METADATA).is_file():
        raise DatasetError(f"{out}: is not a dataset, so there is nothing to --append to")
    with drafting(out) as turn:  # Conversions of one dataset take turns.
        old, metadata = ondisk.read(out), yaml.safe_load((out / ondisk.METADATA).read_bytes())
        options = _as_before(options or Options(), old, out)
        limit, ours = MemoryLimit(options.memory_limit), metadata["featstore"]
        ours.update(version=ondisk.FORMAT_VERSION, appends=ours.get("appends", 0) + 1)
        ours.pop("isolated_nodes", None)  # Counting them again would take a pass over all edges.
        with drafting(out / ondisk.appended_folder(ours["appends"])) as draft:
            if any(task.metadata.get("name") == "node_regression" for task in old.tasks):
                files = replace(files, regression=files.regression or bool(files.labels))
            reader = AddedFilesReader(old, files, options.dtype, draft.scratch, limit, report)
            added = without_implied(_added_spec(reader, old, options, draft.scratch), old, limit)
            for node_type, nodes in reader.nodes.items():
                if (ids := nodes.ids_to_save()) is not None and len(ids):
                    write_ids(ids, draft.folder / ondisk.ids_file(node_type))
            entries = Writer(added, options, limit, draft, report, old).write_arrays()
            _merge(metadata, entries, out, draft.folder, draft.target)
            draft.publish()
        sync_path(out)
        (next_file := turn.folder / ondisk.METADATA).write_text(
            yaml.safe_dump(metadata, sort_keys=False)
        )
        sync_path(next_file)
        bundled = _bundle_graph(old, ondisk.parse(metadata, out), out, limit)
        next_file.replace(out / ondisk.METADATA)
        sync_path(out)
        for entry in {*(out / BUNDLED).iterdir()} - bundled:
            entry.unlink() if entry.is_symlink() else shutil.rmtree(entry, ignore_errors=True)


def _as_before(options: Options, old: DatasetSpec, out: Path) -> Options:
    """Returns the options that the dataset was converted with, if `options` do not differ."""
    if old.recipe is None:
        raise DatasetError(
            f"{out}: does not record how it was converted; convert its original files again, with "
            "any --undirected, --self-loops, --dtype, --split and --seed that later files need"
        )
    if options.overwrite:
        raise DatasetError("give either --append or --overwrite, not both")
    before = {name: old.recipe[name] for name in RECIPE if name in old.recipe}
    for name, value in options.recipe().items():
        if value != ({"undirected": False, "seed": 0} | before).get(name):
            flag = f"--{name.replace('_', '-')}"
            raise DatasetError(f"{out}: was converted with another {flag}; leave that out")
    return replace(options, **before)


def _added_spec(
    reader: AddedFilesReader, old: DatasetSpec, options: Options, scratch: Path
) -> DatasetSpec:
    """Describes what is added, with the dataset's own codes, dtypes and rule for the sets."""
    for node_type, columns in reader.feature_columns().items():
        if (old.recipe or {}).get("columns", {}).get(node_type, columns) != columns:
            raise DatasetError(
                "the columns of the features differ from the dataset's, in their names or order; "
                "--feature-columns can choose and order them"
            )
    spec = reader.spec(old.name, uses_set_columns=not options.asks_for_split)
    known = {feature.key: feature for feature in old.features}
    features = [_like(known.get(f.key), f, options) for f in spec.features]
    spec = replace(spec, num_nodes=old.num_nodes | spec.num_nodes, features=features)
    if not options.asks_for_split:
        _check_sets_are_given(spec.tasks, old)
    splits_edges = options.asks_for_split and [*map(_name, old.tasks)] == ["link_prediction"]
    if any(UNSPLIT in task.sets for task in spec.tasks) or (
        splits_edges and spec.edges and not spec.tasks
    ):
        spec = _split(spec, reader, known, options, scratch)
    if mirrors := (old.recipe or {}).get(MIRRORS):
        for edge_type in spec.edges.keys() & mirrors:
            raise DatasetError(f"--undirected makes the edges of {edge_type!r}, so list none")
        both = graphs.with_reverse_relations(spec)
        edges = {n: table for n, table in both.edges.items() if n in spec.edges or n in mirrors}
        kept = [f for f in both.features if f.domain != "edge" or f.type in edges]
        spec = replace(both, edges=edges, features=kept)
    for edge_type in spec.edges.keys() - old.edges.keys():
        raise DatasetError(f"the dataset's types of edges are {[*old.edges]}, not {edge_type!r}")
    grown = {name for name, count in spec.num_nodes.items() if count > old.num_nodes[name]}
    for key in known.keys() - {feature.key for feature in spec.features}:
        if key[1] in {"node": grown, "edge": spec.edges}.get(key[0], ()):
            raise DatasetError(f"the new {key[0]}s lack the dataset's feature {key[2]!r}")
    if options.self_loops:  # New nodes get their loops even where no edge of a type is listed.
        none = MemoryArray(np.empty((0, 2), np.int64), scratch)
        looped = [name for name in old.edges for own in grown if end_types(name) == (own, own)]
        spec = replace(spec, edges=dict.fromkeys(looped, none) | spec.edges)
    return replace(spec, tasks=_like_tasks(old, spec.tasks))


def _check_sets_are_given(tasks: list[TaskSpec], old: DatasetSpec) -> None:
    """Keeps new nodes from being dealt at random into sets that the user chose."""
    labelled = {name for task in old.tasks for by_type in task.sets.values() for name in by_type}
    chosen = labelled - set((old.recipe or {}).get(SPLIT_TYPES, ()))
    for task in tasks:
        for node_type, [(_, seeds), *_] in task.sets.get(UNSPLIT, {}).items():
            if node_type in chosen and seeds.count_rows():
                raise DatasetError(
                    f"{seeds}: the dataset's sets were given and not drawn at random, so these "
                    "labelled nodes need theirs too; give --train, --valid or --test, or a column "
                    "that names each row's set"
                )


def _split(
    spec: DatasetSpec,
    reader: AddedFilesReader,
    known: dict[Any, FeatureSpec],
    options: Options,
    scratch: Path,
) -> DatasetSpec:
    if options.split_by_time is not None and not options.split_by_time:
        raise DatasetError(
            "the dataset was split by shares of its times, which more rows would move; convert it "
            "with the two times of --split-by-time"
        )

    @cache
    def keys(node_type: TypeName) -> Array | None:
        ids = reader.nodes[node_type].originals()
        return None if ids is None else id_keys(ids)[0]

    if not spec.tasks:
        return split(spec, options.split_rule(), keys, scratch, only_unsplit=False)
    added = {f.key: f.table for f in spec.features}
    times = [
        replace(f, table=_joined(f.table, added[key]) if key in added else f.table)
        for key, f in known.items()
        if f.domain == "node" and f.in_graph
    ]
    whole = split(
        replace(spec, features=times), options.split_rule(), keys, scratch, only_unsplit=True
    )
    return replace(spec, tasks=whole.tasks)


def _joined(old: LazyArray, new: LazyArray) -> LazyArray:
    return ComputedArray(lambda: [*old.chunks(), *new.chunks()], new, old)


def _name(task: TaskSpec) -> object:
    return task.metadata.get("name")


def _like(old: FeatureSpec | None, new: FeatureSpec, options: Options) -> FeatureSpec:
    """Returns the new rows of a feature in the codes and the dtype of its old ones."""
    if old is None:
        raise DatasetError(f"{new.table}: the dataset has no {new.domain} feature {new.name!r}")
    table, metadata = new.table, dict(old.metadata)
    kinds = [(m.get(TIME_UNIT), "vocabulary" in m) for m in (metadata, new.metadata)]
    if kinds[0] != kinds[1]:
        raise DatasetError(f"{table}: {new.name!r} is not of the dataset's kind; see --time-column")
    if "vocabulary" in metadata:
        metadata["vocabulary"], codes = _recoded(metadata["vocabulary"], new.metadata["vocabulary"])
        table = table.map(lambda _, rows: codes[rows])
    if not (options.dtype and new.domain == "node"):
        table = _exactly_as(table, next(old.table.chunks()).dtype)
    return replace(new, table=table, metadata=metadata)


def _recoded(old: list[Any], new: list[Any]) -> tuple[list[Any], Array]:
    """Returns a vocabulary in which the old words keep their codes, and the codes of the new."""
    places = {str(word): code for code, word in enumerate(old)}
    words = old + [word for word in new if str(word) not in places]
    places |= {str(word): code for code, word in enumerate(words)}
    return words, np.array([places[str(word)] for word in new], np.int64)


def _exactly_as(table: LazyArray, dtype: np.dtype[Any]) -> LazyArray:
    def convert(start: int, rows: Array) -> Array:
        if rows.dtype == dtype or dtype.names or rows.dtype.names:
            return rows
        with np.errstate(all="ignore"):
            kept = rows.astype(dtype)
        is_same = (kept == rows) | (np.isnan(kept) & np.isnan(rows))
        table.check_values(is_same, start, rows, f"the dataset's {dtype} cannot hold {{}}")
        return kept

    return table.map(convert)


def _like_tasks(old: DatasetSpec, tasks: list[TaskSpec]) -> list[TaskSpec]:
    """Returns what each of the dataset's tasks gains, in their order."""

    def key(task: TaskSpec) -> tuple[object, ...]:
        types = {name for by_type in task.sets.values() for name in by_type}
        return _name(task) == "link_prediction" or types, task.metadata.get("split")

    for task in tasks:
        if key(task) not in map(key, old.tasks):
            raise DatasetError("the dataset has no task for these labels and sets")
    found = [(own, next((t for t in tasks if key(t) == key(own)), None)) for own in old.tasks]
    return [_like_task(own, new) if new else TaskSpec(own.metadata, {}) for own, new in found]


def _like_task(old: TaskSpec, new: TaskSpec) -> TaskSpec:
    metadata = dict(old.metadata)
    if _name(old) == "link_prediction":
        return replace(new, metadata=metadata)
    before = [dict(items) for by_type in old.sets.values() for items in by_type.values()]
    taken, like = np.concatenate([items["seeds"].read() for items in before]), before[0]["labels"]
    dtype, names = next(like.chunks()).dtype, new.metadata.get("class_names")

    def labels_as_before(table: LazyArray) -> LazyArray:
        labels = table.read()
        if "class_names" in metadata:
            found, places = np.unique(labels, return_inverse=True)
            words = [names[code] for code in found] if names else found.tolist()
            are_words = any(isinstance(name, str) for name in metadata["class_names"])
            if are_words and not all(isinstance(word, str) for word in words):
                # The class "01" would have been read as 1, and become a class of its own.
                raise DatasetError(
                    f"{table}: the labels are numbers, but the dataset's classes are names; "
                    "say --categorical for their column"
                )
            metadata["class_names"], codes = _recoded(metadata["class_names"], words)
            labels, metadata["num_classes"] = codes[places], len(metadata["class_names"])
        elif names:
            if not all(
                isinstance(name, int) and (name >= 0 or dtype.kind == "f") for name in names
            ):
                raise DatasetError(f"{table}: the dataset's labels are numbers, unlike {names[:5]}")
            labels = np.array(names)[labels]
        if labels.ndim == 1 and "num_classes" in metadata:
            metadata["num_classes"] = max(metadata["num_classes"], int(labels.max(initial=0)) + 1)
        return _exactly_as(MemoryArray(labels, table.path), dtype)

    for items in (items for by_type in new.sets.values() for items in by_type.values()):
        columns = dict(items)
        if np.isin(taken, columns["seeds"].read()).any():
            raise DatasetError(f"{columns['seeds']}: labels a node that is in a set already")
        items[:] = (columns | {"labels": labels_as_before(columns["labels"])}).items()
    return replace(new, metadata=metadata)


def _merge(metadata: Entry, added: Entry, out: Path, draft: Path, target: Path) -> None:
    """Lists in `metadata` the arrays of `added`, which are in `draft` on their way to `target`."""

    def merge(olds: list[Entry], news: list[Entry], *keys: str) -> None:
        for new in news:
            same = (old for old in olds if all(old.get(key) == new.get(key) for key in keys))
            if (old := next(same, None)) is None:
                olds.append(old := new | ({"data": []} if "data" in new else {"path": []}))
            if "data" in new:
                if old["data"] and [d["name"] for d in old["data"]] != [
                    d["name"] for d in new["data"]
                ]:
                    raise DatasetError("the new items of a set have other columns than the old")
                merge(old["data"], new["data"], "name")
                continue
            paths = old["path"] if isinstance(old["path"], list) else [old["path"]]
            if paths and "name" in new:
                _check_fits(ArrayFile(out / paths[0]), ArrayFile(draft / new["path"]), new)
            old.update(new, path=[*paths, str(target.relative_to(out) / new["path"])])

    graph, new_graph = metadata["graph"], added["graph"]
    graph["nodes"] = new_graph["nodes"]
    merge(graph["edges"], new_graph["edges"], "type")
    for old, new in ((graph, new_graph), (metadata, added)):
        merge(old.get("feature_data", []), new.get("feature_data", []), "domain", "type", "name")
    for old, new in zip(metadata["tasks"], added["tasks"], strict=True):
        for key, value in new.items():
            if key in SET_NAMES:
                merge(old.setdefault(key, []), value, "type")
            else:
                old[key] = value


def _check_fits(old: ArrayFile, new: ArrayFile, entry: Entry) -> None:
    if old.shape[1:] != new.shape[1:] or (old.dtype != new.dtype and entry["name"] != "seeds"):
        raise DatasetError(
            f"the dataset's {entry['name']!r} has rows of {old.dtype} {old.shape[1:]}, but the new "
            f"ones are {new.dtype} {new.shape[1:]}"
        )


def _bundle_graph(old: DatasetSpec, new: DatasetSpec, out: Path, limit: MemoryLimit) -> set[Path]:
    """Writes the CSC of each type of edge that has changed. Returns all the entries in use."""
    entries: set[Path] = set()
    for edge_type in new.edges:

        def build(folder: Path, scratch: Path, edge_type: TypeName = edge_type) -> None:
            before = DerivedCache(out).get(*graphs.csc_recipe(old, edge_type, None, False, limit))
            table, added = new.edges[edge_type], np.empty((0, 2), np.int64)
            if isinstance(table, JoinedFiles) and table.files != old.edges[edge_type].files:
                limit.check(32 * table.parts[-1].count_rows(), "merging the new edges")
                added = table.parts[-1].read()
            has_ids = new.has_edge_features(edge_type)
            _extend_csc(before, added, new.end_counts(edge_type), has_ids, folder)

        is_mirrored = graphs.reverses_for(
            new, edge_type, (new.recipe or {}).get("undirected") or None
        )
        entries.update(bundle_csc(new, edge_type, out, limit, is_mirrored != "none", build))
    return entries


def _extend_csc(old: Path, edges: Array, shape: tuple[int, int], has_ids: bool, new: Path) -> None:
    """Copies a CSC from one folder to another, and puts each new edge at the end of its column."""
    sources, targets = (np.ascontiguousarray(ends) for ends in edges.T)
    starts, sources, ids = sort_by_column(sources, targets, *shape, both_ways=False)
    indptr, positions = merged_columns(ArrayFile(old / "indptr.npy").read(), starts)
    count = int(indptr[-1])

    def merged(name: str, values: Array, largest: int) -> Iterator[Array]:
        done = 0
        for start, chunk in ArrayFile(old / name).enumerate_chunks():
            own = slice(done, done := int(positions.searchsorted(start + len(chunk), "right")))
            wide = chunk.astype(index_dtype(largest), copy=False)
            yield np.insert(wide, positions[own] - start, values[own])

    write_npy(new / "indptr.npy", [indptr])
    write_npy(new / "indices.npy", merged("indices.npy", sources, shape[0]))
    if has_ids:
        ids = ids.astype(np.int64) + count - len(ids)
        write_npy(new / "edge_ids.npy", merged("edge_ids.npy", ids, count))
    (new / "counts.json").write_text(json.dumps({"source_edges": count}))
