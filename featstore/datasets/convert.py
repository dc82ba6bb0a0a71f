"""Converts a dataset, or a user's own files, into an OnDiskDataset that is ready to sample."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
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


@dataclass(frozen=True)
class Options:
    """The options of `featstore convert` that apply to any input, under the same names."""

    undirected: bool | None = None
    self_loops: bool = False
    dtype: str | None = None
    split: SplitFractions | None = None
    split_by_time: Sequence[str] | None = None
    seed: int = 0
    memory_limit: int | None = None
    overwrite: bool = False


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
        rule = SplitRule(options.split or DEFAULT_SPLIT, options.seed, options.split_by_time)
        is_asked = options.split is not None or options.split_by_time is not None
        if isinstance(source, Path):
            spec = read_spec(source)
            for note in spec.notes:
                report(note)
            for path in source.glob("node-ids*.parquet"):
                shutil.copyfile(path, draft.folder / path.name)
        else:
            if is_asked and source.sets:
                raise DatasetError("give either --split or files of ids for the sets, not both")
            reader = RawFilesReader(source, options.dtype, draft.scratch, limit, report)
            spec = reader.spec(draft.target.name, uses_set_columns=not is_asked)
            _save_ids(reader, draft, report)
            del reader
        if is_asked or any(UNSPLIT in task.sets for task in spec.tasks):
            ids = cache(partial(_load_id_keys, draft.folder))
            spec = split(spec, rule, ids, draft.scratch, only_unsplit=not is_asked)
        if options.undirected:
            spec = graphs.with_reverse_relations(spec)
        _check_outside(out, [file for table in spec.tables() for file in table.files])
        _Writer(spec, options, limit, draft, report).write()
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


def _ids_file(node_type: TypeName) -> str:
    return f"node-{file_stem('ids', node_type)}.parquet"


def _save_ids(reader: RawFilesReader, draft: Draft, report: Callable[[str], None]) -> None:
    for node_type, nodes in reader.nodes.items():
        if (ids := nodes.originals()) is not None:
            path = draft.folder / _ids_file(node_type)
            pq.write_table(pa.table({"id": ids}), path, use_dictionary=False)
            report(f"{draft.target / path.name} holds the original id of each node")


def _load_id_keys(folder: Path, node_type: TypeName) -> Array | None:
    """Returns a number for each node's original id, or None where the ids are the rows."""
    if not (path := folder / _ids_file(node_type)).exists():
        return None
    with pq.ParquetFile(path) as file:
        keys = [id_keys(batch.column("id"))[0] for batch in file.iter_batches()]
    return np.concatenate(keys) if keys else None


class _Writer:
    """Writes a dataset's arrays into a draft folder, and the metadata.yaml that names them."""

    def __init__(
        self,
        spec: DatasetSpec,
        options: Options,
        limit: MemoryLimit,
        draft: Draft,
        report: Callable[[str], None],
    ) -> None:
        self._report = report
        self._spec, self._options, self._limit, self._draft = spec, options, limit, draft
        self._edge_counts: dict[TypeName, int] = {}
        self._linked = graphs.LinkedNodes(spec.num_nodes, limit)
        self._reversed: dict[TypeName, Array | None] = {}
        """For each edge type that gains reverses, the bits that say which edges get one."""

    def write(self) -> None:
        spec = self._spec
        for feature in spec.features:  # A wrong length should not show only after hours of work.
            if isinstance(feature.table, ArrayFile):
                spec.check_rows(feature, feature.table.shape[0], {})
        graph: dict[str, Any] = {
            "nodes": [_typed(name, {"num": count}) for name, count in spec.num_nodes.items()],
            "edges": [self._edges(edge_type) for edge_type in spec.edges],
        }
        if in_graph := [self._feature(f) for f in spec.features if f.in_graph]:
            graph["feature_data"] = in_graph
        isolated = [_typed(n, {"num": self._linked.count_isolated(n)}) for n in spec.num_nodes]
        metadata = {
            "dataset_name": spec.name,
            "featstore": {"version": ondisk.FORMAT_VERSION, "isolated_nodes": isolated},
            "graph": graph,
            "feature_data": [self._feature(f) for f in spec.features if not f.in_graph],
            "tasks": [self._task(i, task) for i, task in enumerate(spec.tasks)],
        }
        text = yaml.safe_dump(metadata, sort_keys=False)
        (self._draft.folder / ondisk.METADATA).write_text(text)
        self._bundle_graph()

    def _bundle_graph(self) -> None:
        """Builds the CSC now, so that the first `open_dataset` does not have to."""
        folder, limit = self._draft.folder, self._limit
        spec = ondisk.read(folder)
        for edge_type in spec.edges:
            what, files, build = graphs.csc_recipe(spec, edge_type, None, False, limit)
            entry = folder / BUNDLED / entry_name(folder, what, files)
            entry.mkdir(parents=True)
            build(entry, self._draft.scratch)
            if edge_type in self._reversed:  # Opening it as undirected would build the same graph.
                what, files, _ = graphs.csc_recipe(spec, edge_type, True, False, limit)
                with suppress(OSError):  # Not every file system has links.
                    entry.with_name(entry_name(folder, what, files)).symlink_to(entry.name)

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
                added.append(missing_loops(saved, spec.end_counts(edge_type)[0], limit))
        # GraphBolt numbers all types of nodes together, in the dtype of the edges.
        dtype = index_dtype(sum(spec.num_nodes.values()))
        chunks = (chunk.astype(dtype, copy=False) for chunk in chain(edges.chunks(), *added))
        path = f"{file_stem('edges', edge_type)}.npy"
        count = write_npy(self._draft.folder / path, progress(chunks, path), transpose=True)
        self._edge_counts.setdefault(edge_type, count)
        (scratch / "edges.npy").unlink(missing_ok=True)
        return _typed(edge_type, {"format": "numpy", "path": path})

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
            self._spec.check_rows(feature, rows, self._edge_counts)
            if feature.domain == "edge" and feature.type in self._reversed:
                yield from marked_rows(table, self._reversed[feature.type])

        path = f"{'graph-features' if feature.in_graph else 'features'}/{feature.file_stem}.npy"
        total = self._spec.num_nodes[feature.type] if feature.domain == "node" else None
        saved = feature.table.finished_file if isinstance(feature.table, ScratchArray) else None
        if saved and feature.domain == "node" and feature.name == "feat" and not dtype:
            self._spec.check_rows(feature, saved.shape[0], {})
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
