"""A generated node classification dataset, for examples that are run with no arguments."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import yaml

CACHE = "64MiB"
"""Under half of the features at the default size, and enough to read the next batches ahead."""


def write_dataset(
    folder: str | Path, nodes: int = 300_000, width: int = 128, classes: int = 16, seed: int = 0
) -> Path:
    """Write a GraphBolt OnDiskDataset into `folder`, for `fs.open_dataset`.

    A node's own features say little about its class, but most of its neighbours share that class,
    so a model does well only if it gets the right rows for the right neighbours.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)

    members = rng.permutation(nodes // classes * classes).reshape(classes, -1)
    labels = np.empty(members.size, np.int64)
    labels[members] = np.arange(classes)[:, None]

    sources = np.repeat(np.arange(members.size), 6)
    same_class = rng.random(len(sources)) < 0.7
    target_classes = np.where(same_class, labels[sources], rng.integers(classes, size=len(sources)))
    ranks = (members.shape[1] * rng.random(len(sources)) ** 3).astype(np.int64)  # A few are hubs.
    edges = np.stack([sources, members[target_classes, ranks]])

    features = rng.standard_normal((members.size, width), np.float32)
    features += (rng.standard_normal((classes, width), np.float32) / width**0.5)[labels]

    def save(name: str, array: np.ndarray[Any, Any]) -> dict[str, str]:
        np.save(folder / f"{name}.npy", array)
        return {"format": "numpy", "path": f"{name}.npy"}

    def item_set(name: str, seeds: np.ndarray[Any, Any]) -> list[dict[str, Any]]:
        arrays = {"seeds": seeds, "labels": labels[seeds]}
        return [{"data": [{"name": k, **save(f"{name}-{k}", v)} for k, v in arrays.items()]}]

    labelled = rng.permutation(members.size)[: members.size // 30]
    train, validation, test = np.split(labelled, [len(labelled) * 6 // 10, len(labelled) * 7 // 10])
    task = {
        "name": "node_classification",
        "num_classes": classes,
        "train_set": item_set("train", train),
        "validation_set": item_set("validation", validation),
        "test_set": item_set("test", test),
    }
    metadata = {
        "dataset_name": "synthetic",
        "graph": {
            "nodes": [{"num": members.size}],
            "edges": [save("edges", np.hstack([edges, edges[::-1]]))],
        },
        "feature_data": [{"domain": "node", "name": "feat", **save("feat", features)}],
        "tasks": [task],
    }
    (folder / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    return folder
