"""Predict edges with GraphSAGE, from negative samples and without seeing the edges to predict."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Sequence

import numpy as np
import synthetic
import torch
import torch.nn.functional as F
from torch_geometric.nn import SAGEConv

import featstore as fs


class LinkModel(torch.nn.Module):
    def __init__(self, features: int, hidden: int = 32) -> None:
        super().__init__()
        self.convs = torch.nn.ModuleList([SAGEConv(features, hidden), SAGEConv(hidden, hidden)])

    def forward(self, batch: fs.MiniBatch) -> torch.Tensor:
        x = batch.node_features["feat"]
        for conv, layer in zip(self.convs, batch.sampled_subgraphs, strict=True):
            x = conv(*layer.to_pyg(x)).tanh()
        sources, destinations = batch.compacted_seeds.T
        return (x[sources] * x[destinations]).sum(1)


def run(folder: str, nodes: int, device: str) -> None:
    path = synthetic.write_dataset(folder, nodes, width=32)
    store = fs.FeatureStore({"feat": path / "feat.npy"}, cpu_cache=synthetic.CACHE)
    # Each pair once, so that the reverse of a test pair cannot be among the graph's edges.
    pairs = np.unique(np.sort(np.load(path / "edges.npy").T), axis=0)
    test, known = np.split(np.random.default_rng(0).permutation(pairs), [2000])
    graph = fs.Graph.from_edges(*known.T, len(store["feat"]), undirected=True)

    def loader(pairs: np.ndarray, shuffle: bool) -> fs.DataLoader:
        return fs.DataLoader(
            fs.ItemSampler(fs.ItemSet(pairs, "seeds"), 256, shuffle=shuffle)
            .sample_uniform_negative(graph, 1)
            .sample_layer_neighbor(graph, [5, 10])
            .exclude_seed_edges(include_reverse_edges=True)
            .fetch_feature(store, ["feat"])
            .copy_to(device)
        )

    model = LinkModel(32).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    monitor = fs.MemoryMonitor()
    for batch in loader(known[:30_000], shuffle=True):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(batch), batch.labels).backward()
        optimizer.step()
        monitor.step()

    with torch.no_grad():
        scores = torch.cat([model(batch).view(2, -1) for batch in loader(test, False)], dim=1)
    print(f"test pairs that outscore their negative: {(scores[0] > scores[1]).float().mean():.3f}")
    print(monitor.report())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=50_000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        run(folder, args.nodes, args.device)


if __name__ == "__main__":
    main()
