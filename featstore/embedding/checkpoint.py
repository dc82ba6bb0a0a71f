"""Checkpoints of an embedding. docs/embeddings.md specifies the format.

A checkpoint is a folder of *parts*, files that each hold a run of rows, and a *manifest* that lists
them. Ranks write their parts into a new folder, and one rename of the manifest switches to it.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featstore.distributed.communicator import Communicator
from featstore.dtypes import Ids
from featstore.embedding.initial_values import STATE, WEIGHT, copy_from
from featstore.embedding.rows import OwnRows
from featstore.runtime.devices import CPU
from featstore.storage import npy
from featstore.storage.atomic import Draft, drafting, sync_path
from featstore.storage.files import LARGEST_SECTOR, RawFile, open_file
from featstore.storage.shard import Shard
from featstore.storage.source import RowSource
from featstore_kernels.threads import run_together

MANIFEST_NAME = "featstore-embedding.json"
FORMAT_VERSION = 1
"""Users keep checkpoints for good: a change needs a new number, and a reader for the old ones."""
PART_BYTES = 256 << 20
"""The largest part. A rank reads a whole part to verify it, even if it needs only a few rows."""
_EXTRA = "extra"
_ROWS_FOLDER = re.compile(r"rows-([0-9a-f]{16})")
"""The folder of one save's parts. The digits are the checkpoint's id."""
_READ_BYTES = 1 << 20
_LARGEST_LOADED_EXTRA = 256 << 20
"""A larger `extra` is mapped instead of read."""
_MOST_THREADS = 8


class CheckpointError(ValueError):
    """A checkpoint is damaged, has a newer format, or does not fit the embedding.

    The message names the file or the mismatch. `Embedding.load` raises it before it changes a row.

    Example:
        >>> fs.Embedding(10, 4, None).save("small")
        >>> try:
        ...     fs.Embedding(20, 4, None).load("small")
        ... except fs.CheckpointError as error:
        ...     print(error)
        small holds a table of shape (10, 4), but the embedding is (20, 4); say grow=True
    """


class Part(NamedTuple):
    """The manifest's entry for one file."""

    table: str
    file: str
    first_row: int
    rows: int
    bytes: int
    crc32: int

    @property
    def span(self) -> range:
        return range(self.first_row, self.first_row + self.rows)


class Manifest(NamedTuple):
    """The fields of the manifest, apart from its version and its checksum."""

    num_embeddings: int
    embedding_dim: int
    steps: int
    optimizer: dict[str, Any] | None
    parts: list[Part]

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        """Reads the folder's manifest, and checks it. It does not look at the parts' files."""
        path = folder / MANIFEST_NAME
        try:
            fields = json.loads(path.read_bytes())
            version = fields["format_version"]
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{folder} is not a checkpoint: it has no {MANIFEST_NAME}"
            ) from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise CheckpointError(f"{path} is damaged: {error!r}") from None
        if version != FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, and this featstore reads only "
                f"{FORMAT_VERSION}; upgrade featstore"
            )
        if fields.pop("crc32", None) != _json_checksum(fields):
            raise CheckpointError(f"{path} is damaged: its checksum is wrong")
        try:
            parts = fields["parts"] = [Part(**part) for part in fields["parts"]]
            manifest = cls(*(fields[name] for name in cls._fields))
            has_state = manifest.optimizer and manifest.optimizer["state"]
            if any([*map(type, part)] != [str, str, int, int, int, int] for part in parts):
                raise TypeError("a part has a field of the wrong type")
        except (KeyError, TypeError) as error:
            raise CheckpointError(f"{path} does not follow the format: {error!r}") from None
        for table in (WEIGHT, STATE) if has_state else (WEIGHT,):
            spans = [part.span for part in parts if part.table == table]
            starts, stops = [span.start for span in spans], [span.stop for span in spans]
            if [*starts, manifest.num_embeddings] != [0, *stops]:
                raise CheckpointError(f"{path} does not list each {table} row once and in order")
        return manifest

    def to_json(self) -> dict[str, Any]:
        parts = [part._asdict() for part in self.parts]
        fields = {"format_version": FORMAT_VERSION, **self._asdict(), "parts": parts}
        return {**fields, "crc32": _json_checksum(fields)}

    def publish(self, folder: Path, scratch: Path) -> None:
        """Replaces the folder's manifest in one step, by a rename from the folder `scratch`."""
        (draft := scratch / MANIFEST_NAME).write_text(json.dumps(self.to_json(), indent=1))
        sync_path(draft)
        draft.replace(folder / MANIFEST_NAME)
        sync_path(folder)
        sync_path(folder.absolute().parent)

    def check_fits(self, embedding: Manifest, folder: Path, grow: bool) -> None:
        """Raises unless the checkpoint has the embedding's shape and kind of optimizer."""
        is_shorter = self.embedding_dim == embedding.embedding_dim and self[0] < embedding[0]
        if self[:2] != embedding[:2] and not (grow and is_shorter):
            raise CheckpointError(
                f"{folder} holds a table of shape {self[:2]}, but the embedding is {embedding[:2]}"
                + "; say grow=True" * is_shorter
            )
        saved = self.optimizer["rule"] if self.optimizer else "no optimizer"
        if embedding.optimizer and saved != embedding.optimizer["rule"]:
            raise CheckpointError(
                f"{folder} was trained with {saved}, not {embedding.optimizer['rule']}; "
                "to take its rows alone, use assign(fs.checkpoint_files(path))"
            )


def checkpoint_files(path: str | os.PathLike[str]) -> list[Path]:
    """Return the files that hold a checkpoint's rows, after verifying their checksums.

    The list is a source for `Embedding.assign` or for a read-only `Feature`. It leaves out the
    optimizer's state. The next save to the same folder deletes the files.

    Args:
        path: The folder that `Embedding.save` wrote.

    Returns:
        The paths of `.npy` files, in the order of their rows.

    Raises:
        FileNotFoundError: If the folder has no checkpoint.
        CheckpointError: If the checkpoint is damaged, or has a newer format.

    Example:
        >>> embedding = fs.Embedding(10, 4, fs.SparseAdam())
        >>> embedding.save("trained")
        >>> feature = fs.Feature(fs.checkpoint_files("trained"))
        >>> torch.equal(feature.read([7]), embedding([7]))
        True
    """
    folder = Path(path).expanduser()
    parts = [part for part in Manifest.read(folder).parts if part.table == WEIGHT]
    _verify_all(folder, parts)
    return [folder / part.file for part in parts]


def wholegraph_files(
    prefix: str | os.PathLike[str], embedding_dim: int, dtype: torch.dtype = torch.float32
) -> list[RawFile]:
    """Return the files that WholeGraph's `embedding.save(prefix)` wrote.

    The list is a source for `Embedding.assign` or for a `Feature`. It leaves out the optimizer's
    state. The files have no header, so the width and the dtype must be given.

    Args:
        prefix: The start of the paths `{prefix}_embedding_tensor_part_{rank}_of_{world}`.
        embedding_dim: The number of values in a row.
        dtype: The type of the values.

    Returns:
        A `RawFile` for each rank that saved, in the order of their rows.

    Raises:
        FileNotFoundError: If no file has such a name.
        ValueError: If the files are from saves with different numbers of ranks.

    Example:
        >>> for rank in range(2):
        ...     np.full((3, 2), rank, np.float32).tofile(f"run_embedding_tensor_part_{rank}_of_2")
        >>> embedding = fs.Embedding(6, 2, None)
        >>> embedding.assign(fs.wholegraph_files("run", 2))
        >>> embedding([2, 3])
        tensor([[0., 0.],
                [1., 1.]])
    """
    stem = Path(f"{os.fspath(prefix)}_embedding_tensor_part_").expanduser()
    pattern = re.compile(re.escape(stem.name) + r"\d+_of_(\d+)")
    counts = {int(m[1]) for name in os.listdir(stem.parent) if (m := pattern.fullmatch(name))}
    if not counts:
        raise FileNotFoundError(f"no files are named {stem}RANK_of_WORLD")
    if len(counts) > 1:
        raise ValueError(f"{stem}* mixes saves from {sorted(counts)} ranks; keep only one of them")
    (count,) = counts
    return [RawFile(f"{stem}{rank}_of_{count}", dtype, embedding_dim) for rank in range(count)]


def new_id(communicator: Communicator) -> int:
    """Collective. Returns a random id, which names a save's folder and fits an int64 tensor."""
    return communicator.gather("save", secrets.randbits(63))[0]


def save(
    communicator: Communicator,
    checkpoint_id: int,
    path: str | os.PathLike[str],
    rows: OwnRows,
    is_writer: bool,
    manifest: Manifest,
    extra: Any,
) -> None:
    """Collective. The ranks of one reader group write the parts, which `manifest` lacks so far."""
    folder, is_first = Path(path).expanduser(), communicator.rank == 0
    rows_folder = folder / f"rows-{checkpoint_id:016x}"
    draft = Draft(folder / "rows").folder / rows_folder.name

    def begin() -> None:
        # The lock makes saves to one folder take turns, as each removes the rows of the others.
        lock.enter_context(drafting(folder / "rows"))
        draft.mkdir()

    def write() -> list[Part]:
        if not is_writer:
            return []
        if not draft.is_dir():
            raise FileNotFoundError(f"{folder} must be the same, shared folder on every rank")
        try:
            extras = [_write_extra(draft, extra)] if is_first and extra is not None else []
            return [
                *extras,
                *(p for span in _part_spans(rows) for p in _write_parts(draft, rows, span)),
            ]
        except OSError as error:
            if error.errno and not error.filename:  # A write does not say which disk is full.
                error.filename = str(folder)
            raise

    def publish() -> None:
        sync_path(draft)
        draft.rename(rows_folder)
        sync_path(folder)
        manifest._replace(parts=parts).publish(folder, rows_folder)
        for other in folder.iterdir():
            if _ROWS_FOLDER.fullmatch(other.name) and other != rows_folder:
                shutil.rmtree(other, ignore_errors=True)
        lock.close()

    with contextlib.ExitStack() as lock:
        communicator.together("save", lambda: begin() if is_first else None)
        parts = [part for own in communicator.together("save", write) for part in own]
        communicator.together("save", lambda: publish() if is_first else None)


def load(
    communicator: Communicator,
    path: str | os.PathLike[str],
    rows: OwnRows,
    expected: Manifest,
    grow: bool,
) -> tuple[Manifest, int, Any]:
    """Collective. Fills `rows`, and returns the checkpoint's manifest, id and `extra`.

    No row changes until every rank has verified and opened all the parts that it needs.
    """
    folder, manifest, extra = Path(path).expanduser(), expected, None
    tables: dict[str, tuple[RowSource, int]] = {}

    def check() -> dict[str, Any]:
        nonlocal manifest, extra
        manifest = Manifest.read(folder)
        manifest.check_fits(expected, folder, grow)
        own = [p for p in manifest.parts if p.table in rows.shapes and _overlap(p.span, rows.span)]
        extras = [part for part in manifest.parts if part.table == _EXTRA]
        _verify_all(folder, extras + own)
        for part in extras:
            extra = _load_extra(folder / part.file)
        for name, shape in rows.shapes.items() if own else ():
            parts = [part for part in own if part.table == name]
            # Open files outlast a save that replaces the checkpoint meanwhile.
            files = RowSource([_open_part(folder, part, shape) for part in parts], writable=False)
            opened.callback(files.close)
            tables[name] = files, parts[0].first_row
        return {"the checkpoint": manifest.to_json()["crc32"]}

    def take(name: str, ids: Ids, out: Tensor) -> None:
        files, first = tables[name]
        copy_from(files, int(ids[0]) - first, out)

    with contextlib.ExitStack() as opened:
        communicator.agree("load", check)
        communicator.together("load", lambda: rows.fill(take, stop=manifest.num_embeddings))
    names = (_ROWS_FOLDER.match(part.file) for part in manifest.parts)
    return manifest, next((int(m[1], 16) for m in names if m), 0), extra


def _open_part(folder: Path, part: Part, row_shape: tuple[int, ...]) -> Shard:
    shard = open_file(str(folder / part.file), writable=False)
    found, listed = (shard.num_rows, *shard.row_shape), (part.rows, *row_shape)
    if found != listed:
        raise CheckpointError(f"{shard.name} has shape {found}, but the manifest says {listed}")
    return shard


def _part_spans(rows: OwnRows) -> list[range]:
    """Divides this rank's rows into runs that each fit one part."""
    widest = max(map(math.prod, rows.shapes.values()))
    step = rows.in_sectors(PART_BYTES // (4 * widest))
    return [range(first, min(first + step, rows.span.stop)) for first in rows.span[::step]]


def _overlap(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)


class _PartFile(contextlib.ExitStack):
    """A part's `.npy` file while it is being written.

    Each block of rows goes to both `write` and `add_to_checksum`, which may run at the same time.
    Whole sectors are written with `O_DIRECT`, which spares a copy and the page cache's memory.
    """

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.path, header = path, npy.header(shape, np.dtype(np.float32))
        self._file = self.enter_context(path.open("xb"))
        self._direct: int | None = None
        with contextlib.suppress(AttributeError, OSError):  # Some systems have no O_DIRECT.
            self._direct = os.open(path, os.O_WRONLY | os.O_DIRECT)
            self.callback(os.close, self._direct)
        self._size, self.checksum = self._file.write(header), zlib.crc32(header)

    def write(self, rows: NDArray[Any]) -> None:
        data, done = rows.reshape(-1).view(np.uint8), 0
        if self._direct is not None and (self._size | data.ctypes.data) % LARGEST_SECTOR == 0:
            with contextlib.suppress(OSError):  # A lasting error recurs in the write below.
                whole = len(data) - len(data) % LARGEST_SECTOR
                done = os.pwrite(self._direct, data[:whole].data, self._size)
        self._file.seek(self._size + done)
        self._file.write(data[done:].data)
        self._size += len(data)

    def add_to_checksum(self, rows: NDArray[Any]) -> None:
        self.checksum = zlib.crc32(rows.data, self.checksum)


def _write_parts(draft: Path, rows: OwnRows, span: range) -> list[Part]:
    """Writes the rows `span` and their state together, as one read from disk brings both."""
    with contextlib.ExitStack() as opened:
        files = {
            name: opened.enter_context(
                _PartFile(draft / f"{name}-{span.start:012}.npy", (len(span), *shape))
            )
            for name, shape in rows.shapes.items()
        }
        for values in map(rows.get, rows.blocks(span)):
            jobs = itertools.product(reversed(files), (_PartFile.write, _PartFile.add_to_checksum))
            _in_parallel([partial(job, files[name], values[name]) for name, job in jobs])
    return [_sync_part(file.path, name, span, file.checksum) for name, file in files.items()]


def _in_parallel(jobs: Sequence[Callable[[], object]]) -> None:
    waiting = iter(jobs)

    def work() -> None:
        try:
            for job in waiting:
                job()
        finally:
            list(waiting)  # After an error or Ctrl-C, this leaves no job for other threads.

    run_together(work, min(len(jobs), _MOST_THREADS))


def _write_extra(draft: Path, extra: Any) -> Part:
    """Saves `extra` with no copy in memory, as it may hold the rows of another large table."""
    with (path := draft / "extra.pt").open("xb") as file:
        try:
            torch.save(extra, file)
        except RuntimeError as error:  # Torch hides a failed write's OSError behind this.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    try:  # A value that cannot be loaded should fail now, and not when the run resumes.
        _load_extra(path)
    except Exception as error:
        raise TypeError(
            f"extra must be plain data and tensors, as state dicts are: {error}"
        ) from None
    return _sync_part(path, _EXTRA, range(0), _file_checksum(path))


def _load_extra(path: Path) -> Any:
    is_large = path.stat().st_size > _LARGEST_LOADED_EXTRA
    return torch.load(str(path), map_location=CPU, weights_only=True, mmap=is_large)


def _sync_part(path: Path, table: str, span: range, checksum: int) -> Part:
    sync_path(path)
    name = f"{path.parent.name}/{path.name}"
    return Part(table, name, span.start, len(span), path.stat().st_size, checksum)


def _verify_all(folder: Path, parts: list[Part]) -> None:
    _in_parallel([partial(_verify, folder, part) for part in parts])


def _verify(folder: Path, part: Part) -> None:
    path = folder / part.file
    if not os.path.isfile(path):
        raise CheckpointError(f"{path} is missing from the checkpoint")
    if (size := path.stat().st_size) != part.bytes:
        problem = "is cut short" if size < part.bytes else "is too long"
        raise CheckpointError(f"{path} {problem}: it has {size:,} bytes, not {part.bytes:,}")
    if _file_checksum(path) != part.crc32:
        raise CheckpointError(f"{path} is damaged: its checksum differs from the manifest's")


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while data := file.read(_READ_BYTES):
            checksum = zlib.crc32(data, checksum)
    return checksum


def _json_checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
