"""An ordinary GraphBolt script, moved to featstore by its import.

With `--dgl`, DGL's GraphBolt runs the pipeline, and only the feature store is ours.
"""

from __future__ import annotations

import argparse
import importlib
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import synthetic
import torch
import torch.nn.functional as F

import featstore as fs


def run(gb: Any, folder: str, nodes: int, device: str) -> None:
    path = synthetic.write_dataset(folder, nodes, width=32, classes=4)

    def load(name: str) -> torch.Tensor:
        return torch.from_numpy(np.load(path / f"{name}.npy"))

    sources, targets = load("edges")
    indptr = F.pad(targets.bincount().cumsum(0), (1, 0))
    graph = gb.fused_csc_sampling_graph(indptr, sources[targets.argsort()])
    features = fs.FeatureStore({"feat": path / "feat.npy"}, cpu_cache=synthetic.CACHE)

    def loader(split: str) -> Any:
        items = gb.ItemSet((load(f"{split}-seeds"), load(f"{split}-labels")), ("seeds", "labels"))
        pipe = gb.ItemSampler(items, batch_size=128, shuffle=split == "train")
        pipe = pipe.sample_neighbor(graph, [10, 10])
        pipe = pipe.fetch_feature(features, node_feature_keys=["feat"])
        return gb.DataLoader(pipe.copy_to(device))

    model = torch.nn.Linear(32, 4).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

    def predict(batch: Any) -> torch.Tensor:
        x = model(batch.node_features["feat"])
        for layer in batch.sampled_subgraphs:  # The mean over each node's neighbours.
            csc = layer.sampled_csc
            x = F.embedding_bag(csc.indices, x, csc.indptr, include_last_offset=True)
        return x

    monitor = fs.MemoryMonitor()
    train_loader = loader("train")
    for _ in range(10):
        for batch in train_loader:
            optimizer.zero_grad()
            F.cross_entropy(predict(batch), batch.labels).backward()
            optimizer.step()
            monitor.step()
    correct = [predict(batch).argmax(1) == batch.labels for batch in loader("test")]
    print(f"test accuracy: {torch.cat(correct).float().mean():.3f}")
    print(monitor.report())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dgl", action="store_true")
    parser.add_argument("--nodes", type=int, default=100_000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    gb = importlib.import_module("dgl.graphbolt" if args.dgl else "featstore.graphbolt")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        run(gb, folder, args.nodes, args.device)


if __name__ == "__main__":
    main()
