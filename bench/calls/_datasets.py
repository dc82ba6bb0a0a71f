"""One small node-classification dataset, written in each format that featstore reads."""

from __future__ import annotations

import gzip
import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import yaml
from pyarrow import csv

from bench.calls._cases import Trial

MEAN_DEGREE, WIDTH, CLASSES = 12, 48, 19
SETS = {"train": "train_set", "valid": "validation_set", "test": "test_set"}


class Files:
    """`trial.size` edges. Each method writes them in one format, and returns the folder."""

    def __init__(self, trial: Trial) -> None:
        self.folder, rng = trial.folder / "source", trial.rng
        self.nodes = nodes = max(trial.size // MEAN_DEGREE, 8)
        ranks = nodes * rng.random((trial.size, 2)) ** np.array([1.5, 2.5])
        self.edges = rng.permutation(nodes)[ranks.astype(np.int64)]
        self.features = rng.standard_normal((nodes, WIDTH)).round(6).astype(np.float32)
        self.labels = rng.integers(CLASSES, size=nodes)
        self.sets = dict(zip(SETS, np.array_split(rng.permutation(nodes), 3), strict=True))

    def graphbolt(self, edge_format: str) -> Path:
        def array(stem: str, values: Any, **fields: Any) -> dict[str, Any]:
            self.write(f"{stem}.npy", values)
            return {"format": "numpy", "path": f"{stem}.npy", **fields}

        edges = array("edges", np.ascontiguousarray(self.edges.T))
        if edge_format == "csv":
            edges = {"format": "csv", "path": self.write("edges.csv", self.edges).name}
        task: dict[str, Any] = {"name": "node_classification", "num_classes": CLASSES}
        for name, ids in self.sets.items():
            labels = array(f"{name}-labels", self.labels[ids], name="labels")
            task[SETS[name]] = [{"data": [array(name, ids, name="seeds"), labels]}]
        features = array("feat", self.features, domain="node", name="feat", in_memory=False)
        graph = {"nodes": [{"num": self.nodes}], "edges": [edges]}
        fields = {"dataset_name": "a", "graph": graph, "feature_data": [features], "tasks": [task]}
        (self.folder / "metadata.yaml").write_text(yaml.safe_dump(fields))
        return self.folder

    def ogb(self, raw_format: str) -> Path:
        for name, ids in self.sets.items():
            self.write(f"split/random/{name}.csv.gz", ids)
        if raw_format == "csv":
            self.write("raw/num-node-list.csv.gz", np.array([self.nodes]))
            self.write("raw/edge.csv.gz", self.edges)
            self.write("raw/node-feat.csv.gz", self.features)
            self.write("raw/node-label.csv.gz", self.labels)
        else:
            (raw := self.folder / "raw").mkdir()
            edges, nodes = np.ascontiguousarray(self.edges.T), [self.nodes]
            np.savez_compressed(
                raw / "data.npz", edge_index=edges, node_feat=self.features, num_nodes_list=nodes
            )
            np.savez_compressed(raw / "node-label.npz", node_label=self.labels[:, None])
        return self.folder

    def igb(self) -> Path:
        self.write("paper__cites__paper/edge_index.npy", self.edges)
        self.write("paper/node_feat.npy", self.features)
        self.write("paper/node_label_19.npy", self.labels.astype(np.float32))
        return self.folder

    def write(self, name: str, values: Any) -> Path:
        """An array, or named columns, in the format that `name` ends with."""
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".npy"):
            np.save(path, values)
        elif name.endswith(".parquet"):
            from pyarrow.parquet import write_table

            write_table(pa.table(values), path)
        else:
            if not (is_named := isinstance(values, dict)):
                values = {str(i): c for i, c in enumerate(values.reshape(len(values), -1).T)}
            with gzip.open(path, "wb", 1) if name.endswith(".gz") else path.open("wb") as file:
                options = csv.WriteOptions(include_header=is_named, quoting_style="none")
                csv.write_csv(pa.table(values), file, options)
        with path.open("rb") as file:  # Otherwise a contender's sync would wait for this too.
            os.fsync(file.fileno())
        return path
