"""The graphs that the benchmarks run on, made once from a seed and kept outside the checkout.

Peers import this module from their own environments, so reading a workload needs no Numba.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

FANOUTS = (10, 10, 10)


@dataclass(frozen=True)
class Recipe:
    nodes: int
    mean_degree: int
    width: int
    communities: int
    inside_share: float
    """The share of edges with both ends in one community."""
    train_share: float
    train_communities: int
    batch_size: int
    epoch_batches: int


RECIPES = {
    # Like citation training, it has a small hot set: the seeds' communities are 3.9% of the nodes.
    "papers-like": Recipe(8_000_000, 24, 128, 256, 0.96, 0.011, 10, 128, 200),
    # It has almost no hot set. Quote the two together.
    "products-like": Recipe(2_400_000, 50, 100, 48, 0.80, 0.08, 48, 1024, 40),
}
WEB_GRAPH = "cnr-2000"


@dataclass(frozen=True)
class Workload:
    """A folder of .npy files: `indptr`, `indices`, `train_ids`, `labels` and `features`.

    The graph is symmetric CSC with shuffled node ids, and `labels` has an entry for every node.
    An epoch is the next `epoch_batches` batches of shuffled passes over `train_ids`.
    """

    name: str
    folder: Path
    batch_size: int
    epoch_batches: int

    def path(self, array: str) -> Path:
        return self.folder / f"{array}.npy"

    def array(self, array: str, *, mapped: bool = False) -> NDArray[Any]:
        loaded: NDArray[Any] = np.load(self.path(array), mmap_mode="r" if mapped else None)
        return loaded

    def tensor(self, array: str) -> torch.Tensor:
        """The array in RAM. NumPy asks for huge pages, so every contender gets them."""
        return torch.from_numpy(self.array(array))


def data_folder() -> Path:
    """Where benchmarks keep large files. It should be on the disk that you want measured."""
    default = Path.home() / ".cache" / "featstore" / "workloads"
    folder = Path(os.environ.get("FEATSTORE_BENCH_DIR", default)).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def drop_page_cache(path: Path) -> None:
    """Make the next reads of a file come from the disk. Pages that are mapped stay."""
    with path.open("rb") as file:
        os.fsync(file)  # Dirty pages would stay too.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def web_graph_file() -> Path | None:
    """cnr-2000 (LAW; Boldi and Vigna 2004), if FEATSTORE_TEST_DATA holds it."""
    root = os.environ.get("FEATSTORE_TEST_DATA")
    path = Path(root or "", WEB_GRAPH, "cnr-2000-csr.npz")
    return path if root and path.exists() else None


def load(name: str, scale: float = 1.0, seed: int = 0) -> Workload:
    """Return a workload, generating it on first use. `scale` shrinks its nodes and its epoch."""
    if name == WEB_GRAPH:
        return _load_web_graph(scale, seed)
    full = RECIPES[name]
    recipe = replace(
        full,
        nodes=max(round(full.nodes * scale / full.communities), 8) * full.communities,
        epoch_batches=_scaled_epoch(full.epoch_batches, scale),
    )

    def write(folder: Path) -> None:
        from bench.generate import write_community_graph

        write_community_graph(folder, recipe, seed)

    folder = _once(name, (recipe, seed), write)
    return Workload(name, folder, recipe.batch_size, recipe.epoch_batches)


def _load_web_graph(scale: float, seed: int) -> Workload:
    source = web_graph_file()
    if source is None:
        raise FileNotFoundError(f"set FEATSTORE_TEST_DATA to the folder that holds {WEB_GRAPH}/")

    def write(folder: Path) -> None:
        from bench.generate import write_web_graph

        write_web_graph(folder, source, seed)

    return Workload(WEB_GRAPH, _once(WEB_GRAPH, seed, write), 1024, _scaled_epoch(100, scale))


def _scaled_epoch(batches: int, scale: float) -> int:
    return max(round(batches * scale), 4)


def _once(name: str, parameters: object, write: Callable[[Path], None]) -> Path:
    """Return the folder for these parameters. It appears whole or not at all."""
    digest = hashlib.sha256(repr(parameters).encode()).hexdigest()[:8]
    folder = data_folder() / f"{name}-{digest}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
            draft = Path(scratch, name)
            draft.mkdir()
            write(draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # Otherwise another process has just made the same files.
                    raise
    return folder
