"""Infer every node's class one layer at a time, with each layer's output on disk.

A layer needs only one hop, so every neighbour is used and nothing is computed twice. Memory holds
the caches and a few batches, however large the graph is.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import synthetic
import torch
from node_classification import GraphSAGE, train
from tqdm import tqdm

import featstore as fs
from featstore.datasets import Dataset

BATCH_SIZE = 1024


@torch.no_grad()
def infer(model: GraphSAGE, dataset: Dataset, folder: Path, device: str) -> fs.Feature:
    """Writes `layer-N.npy` into `folder` for each layer, and returns the last."""
    model.eval()
    store, nodes = dataset.feature, dataset.all_nodes_set
    inputs = "feat"
    for number, conv in enumerate(model.convs, start=1):
        name = f"layer-{number}"
        shape = (len(nodes), conv.out_channels)
        output = fs.Feature.create(folder / f"{name}.npy", shape, torch.float32)
        loader = fs.DataLoader(
            fs.ItemSampler(nodes, batch_size=BATCH_SIZE)
            .sample_neighbor(dataset.graph, [-1])
            .fetch_feature(store, node_feature_keys=[inputs])
            .copy_to(device)
        )
        for batch in tqdm(loader, desc=name, leave=False):
            (layer,) = batch.sampled_subgraphs
            x, edge_index, size = layer.to_pyg(batch.node_features[inputs].float())
            x = conv(x, edge_index, size=size)
            output.update(x if conv is model.convs[-1] else x.relu(), batch.seeds)
        output.flush()
        del store[inputs]  # The next layer's input gets the whole budget.
        store[name], inputs = output, name
    return output


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", help="a folder for fs.open_dataset, with a feature 'feat'")
    parser.add_argument("--output", type=Path, help="where to keep the layers' files")
    parser.add_argument("--cpu-cache", help="such as 8GiB; by default a share of what is free")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--epochs", type=int, default=5, help="of training, before the inference")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        dataset = fs.open_dataset(
            args.dataset or synthetic.write_dataset(f"{scratch}/data"),
            cpu_cache=args.cpu_cache or ("auto" if args.dataset else synthetic.CACHE),
            cache_dir=None if args.dataset else f"{scratch}/derived",
        )
        folder = args.output or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        model = train(dataset, args.device, args.epochs)
        monitor = fs.MemoryMonitor()
        monitor.reset_peaks()  # So that the last table is the inference's alone.
        logits = infer(model, dataset, folder, args.device)
        seeds, labels = dataset.tasks[0].test_set[:]
        correct = logits.read(seeds).argmax(1) == labels.view(-1)
        print(f"layer-wise test accuracy: {correct.float().mean():.3f}")
        print(monitor.report())


if __name__ == "__main__":
    main()
