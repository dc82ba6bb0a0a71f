"""The file that says what a checkpoint consists of."""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from featstore.embedding.start import STATE, WEIGHT
from featstore.storage.atomic import sync_path

NAME = "featstore-embedding.json"
FORMAT_VERSION = 1
"""Users keep checkpoints for good: a change needs a new number, and a reader for the old ones."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, or is not of this embedding."""


class Description(NamedTuple):
    num_embeddings: int
    embedding_dim: int
    steps: int
    optimizer: dict[str, Any] | None

    def check_fits(self, embedding: Description, folder: Path) -> None:
        if self[:2] != embedding[:2]:
            raise CheckpointError(
                f"{folder} holds a table of shape {self[:2]}, but the embedding is {embedding[:2]}"
            )
        saved = self.optimizer["rule"] if self.optimizer else "no optimizer"
        if embedding.optimizer and saved != embedding.optimizer["rule"]:
            raise CheckpointError(
                f"{folder} was trained with {saved}, not {embedding.optimizer['rule']}; "
                "to take its rows alone, use assign(fs.checkpoint_files(path))"
            )


class Part(NamedTuple):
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
    description: Description
    parts: list[Part]

    @property
    def checksum(self) -> int:
        return _checksum(self._fields_by_name())

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        path = folder / NAME
        try:
            fields = json.loads(path.read_bytes())
            version = fields["format_version"]
        except FileNotFoundError:
            raise FileNotFoundError(f"{folder} is not a checkpoint: it has no {NAME}") from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise CheckpointError(f"{path} is damaged: {error!r}") from None
        if version != FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, and this featstore reads only "
                f"{FORMAT_VERSION}; upgrade featstore"
            )
        if fields.pop("crc32", None) != _checksum(fields):
            raise CheckpointError(f"{path} is damaged: its checksum is wrong")
        try:
            description = Description(*(fields[name] for name in Description._fields))
            parts = [Part(**part) for part in fields["parts"]]
            has_state = description.optimizer and description.optimizer["state"]
            if any([*map(type, part)] != [str, str, int, int, int, int] for part in parts):
                raise TypeError("a part has a field of the wrong type")
        except (KeyError, TypeError) as error:
            raise CheckpointError(f"{path} does not follow the format: {error!r}") from None
        for table in (WEIGHT, STATE) if has_state else (WEIGHT,):
            spans = [part.span for part in parts if part.table == table]
            starts, stops = [span.start for span in spans], [span.stop for span in spans]
            if [*starts, description.num_embeddings] != [0, *stops]:
                raise CheckpointError(f"{path} does not list each {table} row once and in order")
        return cls(description, parts)

    def publish(self, folder: Path, scratch: Path) -> None:
        """Replaces the folder's manifest in one step."""
        fields = {**self._fields_by_name(), "crc32": self.checksum}
        (draft := scratch / NAME).write_text(json.dumps(fields, indent=1))
        sync_path(draft)
        draft.replace(folder / NAME)
        sync_path(folder)
        sync_path(folder.absolute().parent)

    def _fields_by_name(self) -> dict[str, Any]:
        parts = [part._asdict() for part in self.parts]
        return {"format_version": FORMAT_VERSION, **self.description._asdict(), "parts": parts}


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
