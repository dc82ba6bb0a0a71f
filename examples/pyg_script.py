"""An ordinary PyG script, moved to featstore by its loader's import and by `x`."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Sequence

import numpy as np
import synthetic
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

import featstore as fs
from featstore.interop.pyg import NeighborLoader  # In place of torch_geometric.loader's.


def run(folder: str, nodes: int, device: str) -> None:
    path = synthetic.write_dataset(folder, nodes, width=32, classes=4)

    def load(name: str) -> torch.Tensor:
        return torch.from_numpy(np.load(path / f"{name}.npy"))

    x = fs.Feature(path / "feat.npy", cpu_cache=synthetic.CACHE)  # In place of a tensor.
    data = Data(x=x, edge_index=load("edges"), y=torch.full((len(x),), -1))
    for split in ("train", "test"):
        data.y[load(f"{split}-seeds")] = load(f"{split}-labels")
    train_loader = NeighborLoader(data, [10, 10], load("train-seeds"), batch_size=128, shuffle=True)
    test_loader = NeighborLoader(data, [10, 10], load("test-seeds"), batch_size=512)

    model = GraphSAGE(32, 64, num_layers=2, out_channels=4, dropout=0.7).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def predict(batch: Data) -> tuple[torch.Tensor, torch.Tensor]:
        batch = batch.to(device)
        return model(batch.x, batch.edge_index)[: batch.batch_size], batch.y[: batch.batch_size]

    monitor = fs.MemoryMonitor()
    for _ in range(10):
        for batch in train_loader:
            optimizer.zero_grad()
            F.cross_entropy(*predict(batch)).backward()
            optimizer.step()
            monitor.step()
    model.eval()
    correct = [logits.argmax(1) == labels for logits, labels in map(predict, test_loader)]
    print(f"test accuracy: {torch.cat(correct).float().mean():.3f}")
    print(monitor.report())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100_000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        run(folder, args.nodes, args.device)


if __name__ == "__main__":
    main()
