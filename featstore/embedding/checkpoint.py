"""Checkpoints of an embedding. docs/embeddings.md specifies the format.

Ranks write their rows into a new folder, and one rename of the manifest makes it the checkpoint.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from featstore.distributed.communicator import Communicator
from featstore.dtypes import Ids
from featstore.embedding.manifest import CheckpointError, Description, Manifest, Part
from featstore.embedding.part_file import PartFile
from featstore.embedding.rows import OwnRows
from featstore.embedding.start import copy_from
from featstore.runtime.devices import CPU
from featstore.storage.atomic import Draft, drafting, sync_path
from featstore.storage.files import open_file
from featstore.storage.shard import Shard
from featstore.storage.source import RowSource
from featstore_kernels.threads import run_together

PART_BYTES = 256 << 20
"""A rank must check the whole of each part that it needs, so this bounds what it reads in vain."""
_EXTRA = "extra"
_GENERATION = re.compile(r"rows-([0-9a-f]{16})")
_IDS = 2**63
_READ_BYTES = 1 << 20
_LARGEST_LOADED_EXTRA = 256 << 20
_MOST_THREADS = 8


def new_id(channel: Communicator) -> int:
    """Collective. What a save's folder of rows is named for, and state dicts refer to it by."""
    return channel.gather("save", secrets.randbelow(_IDS))[0]


def save(
    channel: Communicator,
    checkpoint_id: int,
    path: str | os.PathLike[str],
    rows: OwnRows,
    is_writer: bool,
    description: Description,
    extra: Any,
) -> None:
    """Collective. The writers are the ranks of one reader group."""
    folder, is_first = Path(path).expanduser(), channel.rank == 0
    generation = folder / f"rows-{checkpoint_id:016x}"
    draft = Draft(folder / "rows").folder / generation.name

    def begin() -> None:
        # Saves take turns, as each removes the rows of the others.
        turn.enter_context(drafting(folder / "rows"))
        draft.mkdir()

    def write() -> list[Part]:
        if not is_writer:
            return []
        if not draft.is_dir():
            raise FileNotFoundError(f"{folder} must be the same, shared folder on every rank")
        try:
            extras = [_write_extra(draft, extra)] if is_first and extra is not None else []
            return [*extras, *(p for span in _spans(rows) for p in _write(draft, rows, span))]
        except OSError as error:
            if error.errno and not error.filename:  # A write does not say which disk is full.
                error.filename = str(folder)
            raise

    def publish() -> None:
        sync_path(draft)
        draft.rename(generation)
        sync_path(folder)
        Manifest(description, parts).publish(folder, generation)
        for other in folder.iterdir():
            if _GENERATION.fullmatch(other.name) and other != generation:
                shutil.rmtree(other, ignore_errors=True)
        turn.close()

    with contextlib.ExitStack() as turn:
        channel.together("save", lambda: begin() if is_first else None)
        parts = [part for own in channel.together("save", write) for part in own]
        channel.together("save", lambda: publish() if is_first else None)


def load(
    channel: Communicator, path: str | os.PathLike[str], rows: OwnRows, expected: Description
) -> tuple[Description, int, Any]:
    """Collective. Returns its description, id and `extra`.

    No row changes until every rank has checked all that it needs.
    """
    folder = Path(path).expanduser()
    manifests: list[Manifest] = []
    tables: dict[str, tuple[RowSource, int]] = {}
    extras: list[Any] = [None]

    def check() -> dict[str, Any]:
        manifests.append(manifest := Manifest.read(folder))
        manifest.description.check_fits(expected, folder)
        own = [p for p in manifest.parts if p.table in rows.shapes and _overlap(p.span, rows.span)]
        extra = [part for part in manifest.parts if part.table == _EXTRA]
        verify(folder, extra + own)
        for part in extra:
            extras[0] = _load_extra(folder / part.file)
        for name, shape in rows.shapes.items() if own else ():
            parts = [part for part in own if part.table == name]
            # Open files outlast a save that replaces the checkpoint meanwhile.
            files = RowSource([_open(folder, part, shape) for part in parts], writable=False)
            opened.callback(files.close)
            tables[name] = files, parts[0].first_row
        return {"the checkpoint": manifest.checksum}

    def take(name: str, ids: Ids, out: Tensor) -> None:
        files, first = tables[name]
        copy_from(files, int(ids[0]) - first, out)

    with contextlib.ExitStack() as opened:
        channel.agree("load", check)
        channel.together("load", lambda: rows.fill(take))
    names = (_GENERATION.match(part.file) for part in manifests[0].parts)
    return manifests[0].description, next((int(m[1], 16) for m in names if m), 0), extras[0]


def _open(folder: Path, part: Part, row_shape: tuple[int, ...]) -> Shard:
    shard = open_file(str(folder / part.file), writable=False)
    found, listed = (shard.num_rows, *shard.row_shape), (part.rows, *row_shape)
    if found != listed:
        raise CheckpointError(f"{shard.name} has shape {found}, but the manifest says {listed}")
    return shard


def _spans(rows: OwnRows) -> list[range]:
    widest = max(map(math.prod, rows.shapes.values()))
    step = rows.in_sectors(PART_BYTES // (4 * widest))
    return [range(first, min(first + step, rows.span.stop)) for first in rows.span[::step]]


def _overlap(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)


def _write(draft: Path, rows: OwnRows, span: range) -> list[Part]:
    """A part of each table. They are written together, as a row on disk is read with its state."""
    with contextlib.ExitStack() as opened:
        files = {
            name: opened.enter_context(
                PartFile(draft / f"{name}-{span.start:012}.npy", (len(span), *shape))
            )
            for name, shape in rows.shapes.items()
        }
        for values in map(rows.get, rows.blocks(span)):
            jobs = itertools.product(reversed(files), (PartFile.write, PartFile.add_up))
            _at_once([partial(job, files[name], values[name]) for name, job in jobs])
    return [_finished(file.path, name, span, file.checksum) for name, file in files.items()]


def _at_once(jobs: Sequence[Callable[[], object]]) -> None:
    waiting = iter(jobs)

    def work() -> None:
        try:
            for job in waiting:
                job()
        finally:
            list(waiting)  # After an error or Ctrl-C, no thread begins another.

    run_together(work, min(len(jobs), _MOST_THREADS))


def _write_extra(draft: Path, extra: Any) -> Part:
    """It goes straight to its file, as it may hold the rows of another large table."""
    with (path := draft / "extra.pt").open("xb") as file:
        try:
            torch.save(extra, file)
        except RuntimeError as error:  # Torch raises one over a failed write's own error.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    try:  # Better now than when the checkpoint is needed.
        _load_extra(path)
    except Exception as error:
        raise TypeError(
            f"extra must be plain data and tensors, as state dicts are: {error}"
        ) from None
    return _finished(path, _EXTRA, range(0), _checksum(path))


def _load_extra(path: Path) -> Any:
    is_large = path.stat().st_size > _LARGEST_LOADED_EXTRA
    return torch.load(str(path), map_location=CPU, weights_only=True, mmap=is_large)


def _finished(path: Path, table: str, span: range, checksum: int) -> Part:
    sync_path(path)
    name = f"{path.parent.name}/{path.name}"
    return Part(table, name, span.start, len(span), path.stat().st_size, checksum)


def verify(folder: Path, parts: list[Part]) -> None:
    _at_once([partial(_verify, folder, part) for part in parts])


def _verify(folder: Path, part: Part) -> None:
    path = folder / part.file
    if not os.path.isfile(path):
        raise CheckpointError(f"{path} is missing from the checkpoint")
    if (size := path.stat().st_size) != part.bytes:
        problem = "is cut short" if size < part.bytes else "is too long"
        raise CheckpointError(f"{path} {problem}: it has {size:,} bytes, not {part.bytes:,}")
    if _checksum(path) != part.crc32:
        raise CheckpointError(f"{path} is damaged: its checksum differs from the manifest's")


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while data := file.read(_READ_BYTES):
            checksum = zlib.crc32(data, checksum)
    return checksum
