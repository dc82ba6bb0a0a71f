"""Checkpoints of an embedding. docs/embeddings.md specifies the format.

Ranks write their rows into a new folder, and one rename of the manifest makes it the checkpoint.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from featstore.device import CPU
from featstore.distributed.channel import Channel
from featstore.embedding.manifest import CheckpointError, Description, Manifest, Part
from featstore.embedding.rows import OwnRows
from featstore.feature import Feature
from featstore.storage import npy
from featstore.storage.atomic import Draft, drafting, sync_path

PART_BYTES = 256 << 20
"""A rank must check the whole of each part that it needs, so this bounds what it reads in vain."""
_EXTRA = "extra"
_GENERATION = re.compile(r"rows-[0-9a-f]{16}")
_READ_BYTES = 4 << 20


def save(
    channel: Channel,
    path: str | os.PathLike[str],
    rows: OwnRows,
    is_writer: bool,
    description: Description,
    extra: Any,
) -> None:
    """Collective. The writers are the ranks of one reader group."""
    folder, is_first = Path(path).expanduser(), channel.rank == 0
    generation = folder / channel.gather("save", f"rows-{secrets.token_hex(8)}")[0]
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
        extras = [_write_extra(draft, extra)] if is_first and extra is not None else []
        return [*extras, *(part for name in rows.shapes for part in _write(draft, rows, name))]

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
    channel: Channel, path: str | os.PathLike[str], rows: OwnRows, expected: Description
) -> tuple[Description, Any]:
    """Collective. No row changes until every rank has checked all that it needs."""
    folder = Path(path).expanduser()
    manifests: list[Manifest] = []
    needed: list[Part] = []
    extras: list[Any] = [None]

    def check() -> dict[str, Any]:
        manifests.append(manifest := Manifest.read(folder))
        manifest.description.check_fits(expected, folder)
        for part in manifest.parts:
            if part.table == _EXTRA:
                verify(folder, part)
                extras[0] = torch.load(folder / part.file, map_location=CPU, weights_only=True)
            elif part.table in rows.shapes and any(rows.blocks(part.table, part.span)):
                verify(folder, part)
                needed.append(part)
        return {"the checkpoint": manifest.checksum}

    def take() -> None:
        for part in needed:
            with Feature(folder / part.file, 0, 0, CPU) as table:
                rows.copy(part.table, table, part.first_row)

    channel.agree("load", check)
    channel.together("load", take)
    return manifests[0].description, extras[0]


def _write(draft: Path, rows: OwnRows, name: str) -> Iterator[Part]:
    shape = torch.Size(rows.shapes[name])
    step = max(PART_BYTES // (4 * shape.numel()), 1)
    for first in rows.span[::step]:
        span = range(first, min(first + step, rows.span.stop))
        path = draft / f"{name}-{first:012}.npy"
        offset = npy.create(path, (len(span), *shape), torch.float32)
        with path.open("r+b") as file:
            checksum = zlib.crc32(file.read(offset))
            file.seek(offset)
            for block in rows.blocks(name, span):
                file.write(values := rows.get(name, block).numpy().data)
                checksum = zlib.crc32(values, checksum)
        yield _finished(path, name, span, checksum)


def _write_extra(draft: Path, extra: Any) -> Part:
    torch.save(extra, buffer := io.BytesIO())
    try:  # Better now than when the checkpoint is needed.
        torch.load(io.BytesIO(buffer.getvalue()), map_location=CPU, weights_only=True)
    except Exception as error:
        raise TypeError(
            f"extra must be plain data and tensors, as state dicts are: {error}"
        ) from None
    (path := draft / "extra.pt").write_bytes(buffer.getbuffer())
    return _finished(path, _EXTRA, range(0), zlib.crc32(buffer.getbuffer()))


def _finished(path: Path, table: str, span: range, checksum: int) -> Part:
    sync_path(path)
    name = f"{path.parent.name}/{path.name}"
    return Part(table, name, span.start, len(span), path.stat().st_size, checksum)


def verify(folder: Path, part: Part) -> None:
    path, checksum = folder / part.file, 0
    if not os.path.isfile(path):
        raise CheckpointError(f"{path} is missing from the checkpoint")
    if (size := path.stat().st_size) != part.bytes:
        problem = "is cut short" if size < part.bytes else "is too long"
        raise CheckpointError(f"{path} {problem}: it has {size:,} bytes, not {part.bytes:,}")
    with path.open("rb") as file:
        while data := file.read(_READ_BYTES):
            checksum = zlib.crc32(data, checksum)
    if checksum != part.crc32:
        raise CheckpointError(f"{path} is damaged: its checksum differs from the manifest's")
