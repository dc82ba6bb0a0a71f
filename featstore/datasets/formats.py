"""Tells the formats of dataset folders apart."""

from __future__ import annotations

from pathlib import Path

from featstore.datasets import igb, ogb, ondisk
from featstore.datasets.layout import Layout
from featstore.datasets.tables import DatasetError


def read_layout(folder: Path) -> Layout:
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
