"""Converts a dataset, or a user's own files, into an OnDiskDataset that is ready to sample."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import yaml

from featstore.datasets import graphs
from featstore.datasets.array_files import ArrayFile, ScratchArray, save_npy, write_npy
from featstore.datasets.derived import BUNDLED, entry_name
from featstore.datasets.formats import ondisk, read_spec
from featstore.datasets.graphs import mark_unpaired_edges, marked_rows, missing_loops, reverse
from featstore.datasets.lazy_array import Array, DatasetError, progress
from featstore.datasets.memory_limit import MemoryLimit
from featstore.datasets.narrowing import Narrowed, holds_floats
from featstore.datasets.original_ids import read_ids, write_ids
from featstore.datasets.spec import (
    UNSPLIT,
    DatasetSpec,
    FeatureSpec,
    TaskSpec,
    TypeName,
    check_lengths,
    end_types,
    file_stem,
)
from featstore.datasets.splits import SplitFractions, SplitRule, split
from featstore.datasets.tabular.id_map import id_keys
from featstore.datasets.tabular.raw_files import FileOptions, RawFilesReader
from featstore.ids import index_dtype
from featstore.storage.atomic import Draft, drafting

DEFAULT_SPLIT = (0.6, 0.2, 0.2)
_SPLIT_OPTIONS = "split", "split_by_time", "seed"
RECIPE = "undirected", "self_loops", "dtype", *_SPLIT_OPTIONS
"""The options that a dataset records, so that an append can follow them."""
MIRRORS = "reverse_relations"
"""The key under which it records the relations that --undirected made."""
SPLIT_TYPES = "split_node_types"
"""The key for the node types that came with labels but no sets, and so were split at random."""


@dataclass(frozen=True)
class Options:
    """The options of `featstore convert` that apply to any input, under the same names."""

    undirected: bool | None = None
    self_loops: bool = False
    dtype: str | None = None
    split: SplitFractions | None = None
    split_by_time: Sequence[str] | None = None
    seed: int | None = None
    memory_limit: int | None = None
    overwrite: bool = False

    @property
    def asks_for_split(self) -> bool:
        return self.split is not None or self.split_by_time is not None

    def split_rule(self) -> SplitRule:
        return SplitRule(self.split or DEFAULT_SPLIT, self.seed or 0, self.split_by_time)

    def recipe(self) -> dict[str, Any]:
        """Returns those of `RECIPE` that were given."""
        values = {n: value for n in RECIPE if (value := getattr(self, n)) != getattr(Options, n)}
        return {
            n: list(value) if isinstance(value, tuple) else value for n, value in values.items()
        }


def convert(
    source: Path | FileOptions,
    out: Path,
    options: Options | None = None,
    report: Callable[[str], None] = lambda line: None,
) -> None:
    """Writes the folder `out`, which appears whole or not at all.

    `report` is called with each line that tells the user how the files were understood.
    """
    options, out = options or Options(), out.resolve()
    limit = MemoryLimit(options.memory_limit)
    with drafting(out) as draft:
        _check_replaceable(out, source, options.overwrite)
        rule, is_asked = options.split_rule(), options.asks_for_split
        if isinstance(source, Path):
            spec = read_spec(source)
            for note in spec.notes:
                report(note)
            for node_type, files in spec.id_files.items():
                if files:
                    write_ids(read_ids(files), draft.folder / ondisk.ids_file(node_type))
        else:
            if is_asked and source.sets:
                raise DatasetError("give either --split or files of ids for the sets, not both")
            reader = RawFilesReader(source, options.dtype, draft.scratch, limit, report)
            spec = reader.spec(draft.target.name, uses_set_columns=not is_asked)
            spec = replace(spec, recipe={"columns": reader.feature_columns()})
            _save_ids(reader, draft, report)
            del reader
        if is_asked or any(UNSPLIT in task.sets for task in spec.tasks):
            ids = cache(partial(_load_id_keys, draft.folder))
            whole, spec = spec, split(spec, rule, ids, draft.scratch, only_unsplit=not is_asked)
            # Holding edges out moves the rows of the others.
            unmoved = [name for name in whole.implied if spec.edges[name] is whole.edges[name]]
            spec = replace(spec, implied={name: whole.implied[name] for name in unmoved})
            # An earlier conversion's rule no longer describes the sets.
            recipe = {k: v for k, v in (spec.recipe or {}).items() if k not in _SPLIT_OPTIONS}
            unsplit = [name for task in whole.tasks for name in task.sets.get(UNSPLIT, ())]
            spec = replace(spec, recipe=recipe | {SPLIT_TYPES: unsplit})
        if options.undirected:
            listed, spec = spec.edges, graphs.with_reverse_relations(spec)
            if mirrors := [name for name in spec.edges if name not in listed]:
                recipe = spec.recipe or {}
                mirrors += recipe.get(MIRRORS, [])
                spec = replace(spec, recipe=recipe | {MIRRORS: mirrors})
        _check_outside(out, [file for table in spec.tables() for file in table.files])
        Writer(spec, options, limit, draft, report).write()
        _check_replaceable(out, source, options.overwrite)
        draft.publish()


def _check_replaceable(out: Path, source: Path | FileOptions, overwrite: bool) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        if not overwrite:
            raise DatasetError(f"{out}: already exists; choose another --out, or say --overwrite")
        if not (out / ondisk.METADATA).is_file():
            raise DatasetError(f"{out}: is not a dataset, so even --overwrite leaves it alone")
    if out == Path.cwd() or os.path.ismount(out):
        raise DatasetError(f"{out}: cannot be swapped for the result; name a new folder inside it")
    if isinstance(source, Path):
        _check_outside(out, [source])
    else:
        _check_outside(out, [path for file in source.inputs() for path in file.paths])


def _check_outside(out: Path, inputs: list[Path]) -> None:
    for path in inputs:
        if path.resolve().is_relative_to(out):
            raise DatasetError(f"{out}: replacing it would delete the input {path}")


def _save_ids(reader: RawFilesReader, draft: Draft, report: Callable[[str], None]) -> None:
    for node_type, nodes in reader.nodes.items():
        if (ids := nodes.originals()) is not None:
            path = draft.folder / ondisk.ids_file(node_type)
            write_ids(ids, path)
            report(f"{draft.target / path.name} holds the original id of each node")


def _load_id_keys(folder: Path, node_type: TypeName) -> Array | None:
    """Returns a number for each node's original id, or None where the ids are the rows."""
    if not (path := folder / ondisk.ids_file(node_type)).exists():
        return None
    with pq.ParquetFile(path) as file:
        keys = [id_keys(batch.column("id"))[0] for batch in file.iter_batches()]
    return np.concatenate(keys) if keys else None


def bundle_csc(
    spec: DatasetSpec,
    edge_type: TypeName,
    folder: Path,
    limit: MemoryLimit,
    is_mirrored: bool,
    build: Callable[[Path, Path], None] | None = None,
) -> list[Path]:
    """Builds a CSC in a dataset's folder, so that no `open_dataset` has to. Returns its names."""
    what, files, by_sorting = graphs.csc_recipe(spec, edge_type, None, False, limit)
    entries = [entry := folder / BUNDLED / entry_name(folder, what, files)]
    if not entry.is_dir():
        with drafting(entry) as draft:
            (build or by_sorting)(draft.folder, draft.scratch)
            draft.publish()
    if is_mirrored:  # Opening it as undirected would build the same graph.
        what, files, _ = graphs.csc_recipe(spec, edge_type, True, False, limit)
        entries.append(entry.with_name(entry_name(folder, what, files)))
        with suppress(OSError):  # Not every file system has links.
            entries[-1].symlink_to(entry.name)
    return entries


class Writer:
    """Writes a dataset's arrays into a draft folder, and the metadata.yaml that names them.

    In an append, `old` is the dataset so far, whose nodes and edges have their rows already.
    """

    def __init__(
        self,
        spec: DatasetSpec,
        options: Options,
        limit: MemoryLimit,
        draft: Draft,
        report: Callable[[str], None],
        old: DatasetSpec | None = None,
    ) -> None:
        self._report, self._old_edges = report, old.edges if old else {}
        self._old_nodes = old.num_nodes if old else dict.fromkeys(spec.num_nodes, 0)
        added = {name: count - self._old_nodes[name] for name, count in spec.num_nodes.items()}
        self._added = replace(spec, num_nodes=added)
        self._spec, self._options, self._limit, self._draft = spec, options, limit, draft
        self._edge_counts: dict[TypeName, int] = {}
        self._linked = graphs.LinkedNodes(spec.num_nodes, limit)
        self._reversed: dict[TypeName, Array | None] = {}
        """For each edge type that gains reverses, the bits that say which edges get one."""

    def write(self) -> None:
        spec, folder, entries = self._spec, self._draft.folder, self.write_arrays()
        isolated = [_typed(n, {"num": self._linked.count_isolated(n)}) for n in spec.num_nodes]
        recipe = (spec.recipe or {}) | self._options.recipe()
        if spec.stores_one_direction:
            recipe.setdefault("undirected", True)
        ours = {"version": ondisk.UNAPPENDED_VERSION, "isolated_nodes": isolated, "recipe": recipe}
        metadata = {"dataset_name": spec.name, "featstore": ours, **entries}
        (folder / ondisk.METADATA).write_text(yaml.safe_dump(metadata, sort_keys=False))
        written = ondisk.read(folder)
        for edge_type in written.edges:
            bundle_csc(written, edge_type, folder, self._limit, edge_type in self._reversed)

    def write_arrays(self) -> dict[str, Any]:
        """Returns the entries of metadata.yaml that name them."""
        spec = self._spec
        for feature in spec.features:  # A wrong length should not show only after hours of work.
            if isinstance(feature.table, ArrayFile):
                self._added.check_rows(feature, feature.table.shape[0], {})
        graph: dict[str, Any] = {
            "nodes": [_typed(name, {"num": count}) for name, count in spec.num_nodes.items()],
            "edges": [self._edges(edge_type) for edge_type in spec.edges],
        }
        if in_graph := [self._feature(f) for f in spec.features if f.in_graph]:
            graph["feature_data"] = in_graph
        return {
            "graph": graph,
            "feature_data": [self._feature(f) for f in spec.features if not f.in_graph],
            "tasks": [self._task(i, task) for i, task in enumerate(spec.tasks)],
        }

    def _edges(self, edge_type: TypeName) -> dict[str, Any]:
        spec, limit, scratch = self._spec, self._limit, self._draft.scratch
        edges = graphs.checked_edges(spec, edge_type)
        edges = edges.map(lambda _, rows: self._linked.add(edge_type, rows))
        reverses = graphs.reverses_for(spec, edge_type, self._options.undirected)
        loops = self._options.self_loops and len(set(end_types(edge_type))) == 1
        if loops and spec.has_edge_features(edge_type):
            raise DatasetError(
                f"{edges}: its edges have features, which --self-loops cannot invent; "
                "--ignore-columns leaves out a file's columns"
            )
        added: list[Iterator[Array]] = []
        if loops or reverses != "none":
            edges = saved = save_npy(edges, scratch / "edges.npy")
            self._edge_counts[edge_type] = saved.shape[0]
            if reverses != "none":
                bits = mark_unpaired_edges(saved, scratch, limit) if reverses == "missing" else None
                self._reversed[edge_type] = bits
                added.append(map(reverse, marked_rows(saved, bits)))
            if loops:
                first = self._old_nodes[end_types(edge_type)[0]]
                added.append(missing_loops(saved, spec.end_counts(edge_type)[0], limit, first))
        # GraphBolt numbers all types of nodes together, in the dtype of the edges.
        dtype = index_dtype(sum(spec.num_nodes.values()))
        chunks = (chunk.astype(dtype, copy=False) for chunk in chain(edges.chunks(), *added))
        path = f"{file_stem('edges', edge_type)}.npy"
        count = write_npy(self._draft.folder / path, progress(chunks, path), transpose=True)
        self._record_implied(edge_type, self._edge_counts.setdefault(edge_type, count), count)
        (scratch / "edges.npy").unlink(missing_ok=True)
        return _typed(edge_type, {"format": "numpy", "path": path})

    def _record_implied(self, edge_type: TypeName, start: int, stop: int) -> None:
        """Saves `DatasetSpec.implied`, with one more run: these rows of the edges just written."""
        known = self._spec.implied.get(edge_type)
        first = self._old_edges[edge_type].count_rows() if self._old_edges else 0
        if known or start < stop:
            bounds = [*(known.chunks() if known else ()), first + np.array([start, stop], np.int64)]
            write_npy(self._draft.folder / ondisk.implied_file(edge_type), bounds)

    def _feature(self, feature: FeatureSpec) -> dict[str, Any]:
        table = feature.rows()
        dtype = self._options.dtype if feature.domain == "node" and not feature.in_graph else None
        # --dtype leaves alone integer features such as years, but not `feat`.
        if dtype and (feature.name == "feat" or holds_floats(next(table.chunks()).dtype)):
            table = Narrowed(table, dtype)

        def chunks() -> Iterator[Array]:
            rows = 0
            for chunk in table.chunks():
                rows += len(chunk)
                yield chunk
            self._added.check_rows(feature, rows, self._edge_counts)
            if feature.domain == "edge" and feature.type in self._reversed:
                yield from marked_rows(table, self._reversed[feature.type])

        path = f"{'graph-features' if feature.in_graph else 'features'}/{feature.file_stem}.npy"
        total = self._added.num_nodes[feature.type] if feature.domain == "node" else None
        saved = feature.table.finished_file if isinstance(feature.table, ScratchArray) else None
        if saved and feature.domain == "node" and feature.name == "feat" and not dtype:
            self._added.check_rows(feature, saved.shape[0], {})
            (self._draft.folder / path).parent.mkdir(exist_ok=True)
            saved.path.rename(self._draft.folder / path)
        else:
            write_npy(self._draft.folder / path, progress(chunks(), path, total))
        if isinstance(table, Narrowed):
            self._report(f"{path} is {dtype}: {table.error_meter}")
        entry = {"domain": feature.domain, "name": feature.name, "format": "numpy", "path": path}
        # Unlike the graph's entries, these may have a null type, and GraphBolt's scripts need it.
        return {"type": feature.type, **entry, "in_memory": feature.in_graph, **feature.metadata}

    def _task(self, index: int, task: TaskSpec) -> dict[str, Any]:
        folder, labels = self._draft.folder, []
        sets: dict[str, list[dict[str, Any]]] = {name: [] for name in task.sets}
        for set_name, by_type in task.sets.items():
            for type_name, items in by_type.items():
                data, lengths = [], []
                for i, (name, table) in enumerate(self._spec.checked_items(items, type_name)):
                    path = f"tasks/{file_stem(index, set_name, type_name, name or i)}.npy"
                    lengths.append(write_npy(folder / path, table.chunks()))
                    data.append({"name": name, "format": "numpy", "path": path})
                    if name == "labels":
                        labels.append(ArrayFile(folder / path).chunks())
                check_lengths(items, lengths)
                sets[set_name].append(_typed(type_name, {"data": data}))
        return {**task.complete_metadata(chain(*labels)), **sets}


def _typed(type_name: TypeName, entry: dict[str, Any]) -> dict[str, Any]:
    """Adds the key `type` if there is one. Even a null would make GraphBolt see a typed graph."""
    return entry if type_name is None else {"type": type_name, **entry}
