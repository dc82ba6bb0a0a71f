"""Train GraphSAGE on features that stay on disk, behind a CPU cache and a GPU cache.

With no arguments it trains on a generated graph whose features are over twice its cache.
"""

from __future__ import annotations

import argparse
import copy
import math
import tempfile
from collections.abc import Sequence

import synthetic
import torch
import torch.nn.functional as F
from torch_geometric.nn import SAGEConv
from tqdm import tqdm

import featstore as fs
from featstore.datasets import Dataset, Task

FANOUTS = [10, 10]
BATCH_SIZE = 512


class GraphSAGE(torch.nn.Module):
    def __init__(self, features: int, classes: int, hidden: int = 128) -> None:
        super().__init__()
        self.convs = torch.nn.ModuleList([SAGEConv(features, hidden), SAGEConv(hidden, classes)])
        self.scale: torch.Tensor
        self.register_buffer("scale", torch.ones(features))

    def fit_scale(self, feature: fs.Feature) -> None:
        """Shrinks columns of large values, such as prices, which would drown out the others."""
        ids = torch.arange(0, feature.count(), math.ceil(feature.count() / 1000))
        rms = feature.read(ids).double().square().mean(0).sqrt()
        self.scale[: len(rms)] = 1 / rms.clamp(min=1)

    def forward(self, batch: fs.MiniBatch) -> torch.Tensor:
        (first, *convs), (outermost, *layers) = self.convs, batch.sampled_subgraphs
        if batch.aggregated_features:  # The store has taken the first layer's mean already.
            own, neighbors = batch.aggregated_features["feat"].to(torch.float32)
            x = first.lin_l(neighbors * self.scale) + first.lin_r(own * self.scale)
        else:
            x = first(*outermost.to_pyg(batch.node_features["feat"].float() * self.scale))
        for conv, layer in zip(convs, layers, strict=True):
            x = conv(*layer.to_pyg(F.dropout(x.relu(), 0.8, self.training)))
        return x


def labelled_task(dataset: Dataset) -> Task:
    if not dataset.tasks or not dataset.tasks[0].metadata.get("num_classes"):
        raise SystemExit(
            "This script needs nodes with classes, and the dataset has none.\n"
            "Convert it again with --labels FILE or --label-column COLUMN."
        )
    return dataset.tasks[0]


def batch_size(items: fs.ItemSet, ranks: int = 1) -> int:
    """Returns BATCH_SIZE, or less for a small set, so that each rank still takes a few steps."""
    return min(BATCH_SIZE, math.ceil(len(items) / (4 * ranks)))


def make_loader(
    dataset: Dataset, items: fs.ItemSet, device: str, shuffle: bool = False
) -> fs.DataLoader:
    aggregate = "mean" if dataset.feature["feat"].dtype.is_floating_point else None
    return fs.DataLoader(
        fs.ItemSampler(items, batch_size(items) if shuffle else BATCH_SIZE, shuffle=shuffle)
        .sample_neighbor(dataset.graph, FANOUTS)
        .fetch_feature(dataset.feature, node_feature_keys=["feat"], aggregate=aggregate)
        .copy_to(device)
    )


@torch.no_grad()
def accuracy(model: GraphSAGE, loader: fs.DataLoader, name: str) -> float:
    model.eval()
    batches = tqdm(loader, desc=name, leave=False, disable=None)
    correct = [model(batch).argmax(1) == batch.labels.view(-1) for batch in batches]
    return torch.cat(correct).float().mean().item()


def train(dataset: Dataset, device: str, epochs: int) -> GraphSAGE:
    task = labelled_task(dataset)
    train_loader = make_loader(dataset, task.train_set, device, shuffle=True)
    validation_loader = make_loader(dataset, task.validation_set, device)
    (width,) = dataset.feature.size("node", None, "feat")
    model = GraphSAGE(width, task.metadata["num_classes"]).to(device)
    model.fit_scale(dataset.feature["feat"])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    monitor = fs.MemoryMonitor()

    best, best_weights = 0.0, model.state_dict()
    for epoch in range(1, epochs + 1):
        model.train()
        for batch in tqdm(train_loader, desc=f"epoch {epoch}", leave=False, disable=None):
            loss = F.cross_entropy(model(batch), batch.labels.view(-1).long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            monitor.step()
        score = accuracy(model, validation_loader, "validation")
        print(f"epoch {epoch:2}: validation accuracy {score:.3f}")
        if score > best:
            best, best_weights = score, copy.deepcopy(model.state_dict())

    model.load_state_dict(best_weights)
    score = accuracy(model, make_loader(dataset, task.test_set, device), "test")
    print(f"test accuracy: {score:.3f}\n")
    print(monitor.report())
    return model


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", help="a folder for fs.open_dataset, with a feature 'feat'")
    parser.add_argument("--cpu-cache", help="such as 8GiB; by default a share of what is free")
    parser.add_argument("--gpu-cache", help="likewise")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", metavar="FILE", help="where to save the best epoch's weights")
    args = parser.parse_args(argv)

    torch.manual_seed(args.seed)  # The loaders draw their seeds from torch too.
    default_cache = "auto" if args.dataset else synthetic.CACHE
    with tempfile.TemporaryDirectory() as scratch:
        dataset = fs.open_dataset(
            args.dataset or synthetic.write_dataset(f"{scratch}/data"),
            cpu_cache=args.cpu_cache or default_cache,
            gpu_cache=args.gpu_cache or default_cache,
            cache_dir=None if args.dataset else f"{scratch}/derived",
        )
        model = train(dataset, args.device, args.epochs)
    if args.save:
        torch.save(model.state_dict(), args.save)


if __name__ == "__main__":
    main()
