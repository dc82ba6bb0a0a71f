"""A conversion, from reading its inputs to putting the finished folder in place."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from featstore.datasets import graphs, ondisk
from featstore.datasets.formats import read_layout
from featstore.datasets.layout import (
    Layout,
    label,
)
from featstore.datasets.limit import MemoryLimit
from featstore.datasets.splits import cuts_of, split
from featstore.datasets.tables import DatasetError
from featstore.datasets.writer import Options, Writer
from featstore.storage.atomic import Draft, drafting

if TYPE_CHECKING:
    from featstore.datasets.loose import Files

DEFAULT_SPLIT = (0.6, 0.2, 0.2)


def convert(
    source: Path | Files,
    out: Path,
    options: Options | None = None,
    report: Callable[[str], None] = lambda line: None,
) -> None:
    """`out` appears whole or not at all. `report` is told how the files were understood."""
    options, out = options or Options(), out.resolve()
    limit = MemoryLimit(options.memory_limit)
    with drafting(out) as draft:
        _check_replaceable(out, source, options.overwrite)
        cuts = cuts_of(options.split or DEFAULT_SPLIT)
        is_split = options.split is not None
        if isinstance(source, Path):
            layout = read_layout(source)
            for note in layout.notes:
                report(note)
            for path in source.glob("node-ids*.parquet"):
                shutil.copyfile(path, draft.folder / path.name)
        else:
            if is_split and source.sets:
                raise DatasetError("give either --split or files of ids for the sets, not both")
            layout = _read_files(source, draft, limit, report)
            is_split |= bool(layout.tasks) and not source.sets
        if is_split:
            layout = split(layout, cuts, options.seed, draft.scratch)
        if options.undirected:
            layout = graphs.with_reverse_relations(layout)
        files = [file for table in layout.tables() for file in table.files]
        _check_outside(out, files)
        Writer(layout, options, limit, draft).write()
        _check_replaceable(out, source, options.overwrite)
        draft.publish()


def _check_replaceable(out: Path, source: Path | Files, overwrite: bool) -> None:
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
        sources = [source.edges, *source.by_node_type()]
        _check_outside(out, [file.path for by_type in sources for file in by_type.values()])


def _check_outside(out: Path, inputs: list[Path]) -> None:
    for path in inputs:
        if path.resolve().is_relative_to(out):
            raise DatasetError(f"{out}: replacing it would delete the input {path}")


def _read_files(
    files: Files, draft: Draft, limit: MemoryLimit, report: Callable[[str], None]
) -> Layout:
    import pyarrow as pa
    from pyarrow.parquet import write_table

    from featstore.datasets.loose import LooseFiles

    loose = LooseFiles(files, limit, report)
    for node_type, nodes in loose.nodes.items():
        if nodes.ids:
            name = f"node-{label('ids', node_type)}.parquet"
            write_table(pa.table({"id": nodes.ids.originals()}), draft.folder / name)
            report(f"{draft.target / name} holds the original id of each node")
    return loose.layout(draft.target.name)
