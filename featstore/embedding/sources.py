"""Saved embeddings as sources, for `Embedding.assign` or for a read-only `Feature`."""

from __future__ import annotations

import os
import re
from pathlib import Path

import torch

from featstore.embedding.checkpoint import verify
from featstore.embedding.manifest import Manifest
from featstore.embedding.start import WEIGHT
from featstore.storage.files import RawFile


def checkpoint_files(path: str | os.PathLike[str]) -> list[Path]:
    """The files with a checkpoint's rows, in order. Their checksums are verified."""
    folder = Path(path).expanduser()
    parts = [part for part in Manifest.read(folder).parts if part.table == WEIGHT]
    verify(folder, parts)
    return [folder / part.file for part in parts]


def wholegraph_files(
    prefix: str | os.PathLike[str], embedding_dim: int, dtype: torch.dtype = torch.float32
) -> list[RawFile]:
    """The part files that WholeGraph's `embedding.save(prefix)` wrote, in order."""
    stem = Path(f"{os.fspath(prefix)}_embedding_tensor_part_").expanduser()
    pattern = re.compile(re.escape(stem.name) + r"\d+_of_(\d+)")
    counts = {int(m[1]) for name in os.listdir(stem.parent) if (m := pattern.fullmatch(name))}
    if not counts:
        raise FileNotFoundError(f"no files are named {stem}RANK_of_WORLD")
    if len(counts) > 1:
        raise ValueError(f"{stem}* mixes saves from {sorted(counts)} ranks; keep only one of them")
    (count,) = counts
    return [RawFile(f"{stem}{rank}_of_{count}", dtype, embedding_dim) for rank in range(count)]
