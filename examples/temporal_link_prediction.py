"""Predict whom a student writes to next, from only the messages that were sent before.

It reads CollegeMsg.txt (Panzarasa, Opsahl and Carley 2009), from
https://snap.stanford.edu/data/CollegeMsg.html, or any file with lines "sender recipient seconds".
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GINEConv

import featstore as fs
from featstore.interop.pyg import LinkNeighborLoader

WIDTH, DAY = 64, 24 * 3600


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = GINEConv(torch.nn.Linear(WIDTH, WIDTH), edge_dim=4, aggr="mean")
        self.score = torch.nn.Linear(2 * WIDTH, 1)

    def forward(self, batch: Data) -> torch.Tensor:
        # `batch.batch` tells which link a node was sampled for, and so which time it looks from.
        now = batch.edge_label_time[batch.batch[batch.edge_index[1]]]
        age = ((now - batch.time) / DAY).log1p()
        h = self.conv(batch.x, batch.edge_index, torch.cat([batch.edge_attr, age[:, None]], 1))
        senders, recipients = batch.edge_label_index
        pairs = torch.cat([h[senders] * batch.x[recipients], h[recipients].relu()], 1)
        return self.score(pairs).squeeze(1)


def write_graph(messages: np.ndarray, folder: Path) -> Data:
    """Each message is an edge both ways. The file has no features, so we make some."""
    senders, recipients, seconds = messages.T
    count = int(messages[:, :2].max()) + 1
    np.save(folder / "x.npy", np.random.default_rng(0).standard_normal((count, WIDTH), np.float32))
    hour, is_reverse = np.tile(2 * np.pi * seconds / DAY, 2), np.repeat([0, 1], len(seconds))
    np.save(folder / "edge.npy", np.stack([np.sin(hour), np.cos(hour), is_reverse], 1, dtype="f4"))
    return Data(
        x=fs.Feature(folder / "x.npy", cpu_cache="256KiB"),
        edge_attr=fs.Feature(folder / "edge.npy", cpu_cache="1MiB"),
        edge_index=torch.from_numpy(np.hstack([[senders, recipients], [recipients, senders]])),
        time=torch.from_numpy(np.tile(seconds, 2)),
    )


def run(messages: np.ndarray, folder: Path, epochs: int, device: str) -> None:
    data = write_graph(messages, folder)

    def loader(part: np.ndarray, shuffle: bool) -> LinkNeighborLoader:
        columns = torch.from_numpy(part.T)
        return LinkNeighborLoader(
            data,
            num_neighbors=[10],
            edge_label_index=columns[:2],
            edge_label_time=columns[2] - 1,  # A link sees its own time, and so would see itself.
            time_attr="time",
            temporal_strategy="last",
            neg_sampling="binary",
            batch_size=512,
            shuffle=shuffle,
            device=device,
        )

    in_order = messages[messages[:, 2].argsort(kind="stable")]
    earlier, later = np.split(in_order, [int(0.85 * len(messages))])
    model, training = Model().to(device), loader(earlier, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(epochs):
        for batch in training:
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(batch), batch.edge_label).backward()
            optimizer.step()

    with torch.no_grad():
        scores = torch.cat([model(batch).view(2, -1) for batch in loader(later, False)], dim=1)
    print(
        f"later messages that outscore a random pair: {(scores[0] > scores[1]).float().mean():.3f}"
    )
    print(f"read from disk: {data.edge_attr.stats().disk_bytes_read / 1e6:.1f} MB of edge features")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("messages", type=Path, help="the path of CollegeMsg.txt")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        run(np.loadtxt(args.messages, np.int64), Path(folder), args.epochs, args.device)


if __name__ == "__main__":
    main()
