"""Readers of the formats that datasets are published in."""

from __future__ import annotations

from pathlib import Path

from featstore.datasets.formats import igb, ogb, ondisk
from featstore.datasets.lazy_array import DatasetError
from featstore.datasets.spec import DatasetSpec


def read_spec(folder: Path) -> DatasetSpec:
    """Recognises the folder's format, and describes the dataset. It reads no large file."""
    if not folder.exists():
        raise FileNotFoundError(f"{folder} does not exist")
    if (folder / ondisk.METADATA).is_file():
        return ondisk.read(folder)
    if ogb.is_dataset(folder):
        return ogb.read(folder)
    for inner in (folder, folder / "processed"):
        if igb.is_dataset(inner):
            return igb.read(inner)
    if folder.suffix in (".zip", ".tar", ".tgz"):
        raise DatasetError(f"{folder}: unpack the archive, and name the folder in it")
    raise DatasetError(
        f"{folder}: not a folder with GraphBolt's metadata.yaml, OGB's raw/ or IGB's "
        "paper__cites__paper/; for other files, see `featstore convert --help`"
    )
