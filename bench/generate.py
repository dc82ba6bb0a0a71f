"""Writes the files of a workload."""

from __future__ import annotations

from pathlib import Path

import numba
import numpy as np
from numpy.typing import NDArray

from bench.workloads import Recipe

Ids = NDArray[np.int32]
_CHUNK = 1 << 22


def write_community_graph(folder: Path, recipe: Recipe, seed: int) -> None:
    """Equal communities, each with a few hubs. A node's label is its community."""
    rng = np.random.default_rng(seed)
    members = rng.permutation(recipe.nodes).astype(np.int32).reshape(recipe.communities, -1)
    size = members.shape[1]

    ends = np.empty((2, recipe.nodes * recipe.mean_degree // 2), np.int32)
    for start in range(0, ends.shape[1], _CHUNK):
        source, target = ends[:, start : start + _CHUNK]
        count = len(source)
        home, abroad = rng.integers(recipe.communities, size=(2, count))
        other = np.where(rng.random(count) < recipe.inside_share, home, abroad)
        source[:] = members[home, (size * rng.random(count) ** 1.3).astype(np.int64)]
        target[:] = members[other, (size * rng.random(count) ** 3).astype(np.int64)]

    labels = np.empty(recipe.nodes, np.int64)
    labels[members] = np.arange(recipe.communities)[:, None]
    candidates = members[: recipe.train_communities].ravel()
    train_ids = rng.choice(candidates, round(recipe.nodes * recipe.train_share), replace=False)
    _write(folder, ends, labels, train_ids, recipe.width, rng)


def write_web_graph(folder: Path, source: Path, seed: int) -> None:
    """A real graph from a CSR file, made symmetric and shuffled, with random features."""
    rng = np.random.default_rng(seed)
    with np.load(source) as csr:
        indptr, indices = csr["indptr"], csr["indices"]
    nodes = len(indptr) - 1
    new_ids = rng.permutation(nodes).astype(np.int32)
    ends = np.stack([np.repeat(new_ids, np.diff(indptr)), new_ids[indices]])
    ends = np.unique(np.sort(ends, axis=0), axis=1)  # Pages that link to each other are one edge.
    _write(folder, ends, rng.integers(16, size=nodes), new_ids, 128, rng)


def write_features(path: Path, rows: int, width: int, rng: np.random.Generator) -> None:
    """Random float32 rows in an ordinary .npy, as `np.save` would write it."""
    header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (rows, width)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, rows * width, _CHUNK):
            file.write(rng.random(min(_CHUNK, rows * width - start), np.float32).data)


def _write(
    folder: Path,
    ends: Ids,
    labels: NDArray[np.int64],
    train_ids: Ids,
    width: int,
    rng: np.random.Generator,
) -> None:
    indptr, indices = numba.njit(_symmetric_csc)(ends[0], ends[1], len(labels))
    np.save(folder / "indptr.npy", indptr)
    np.save(folder / "indices.npy", indices)
    np.save(folder / "labels.npy", labels)
    np.save(folder / "train_ids.npy", np.sort(train_ids).astype(np.int64))
    write_features(folder / "features.npy", len(labels), width, rng)


def _symmetric_csc(source: Ids, target: Ids, nodes: int) -> tuple[NDArray[np.int64], Ids]:
    degrees = np.zeros(nodes + 1, np.int64)
    for edge in range(len(source)):
        degrees[source[edge] + 1] += 1
        degrees[target[edge] + 1] += 1
    indptr = np.cumsum(degrees)
    cursor = indptr.copy()
    indices = np.empty(indptr[-1], np.int32)
    for here, there in ((source, target), (target, source)):
        for edge in range(len(here)):
            indices[cursor[here[edge]]] = there[edge]
            cursor[here[edge]] += 1
    return indptr, indices
