"""Train GraphSAGE, and then score every node with `fs.infer`, from disk to disk.

It computes one layer at a time, so every neighbour is used and nothing is computed twice.
"""

from __future__ import annotations

import argparse
import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path

import synthetic
import torch
from node_classification import GraphSAGE, train

import featstore as fs
from featstore.datasets import Dataset


def infer(
    model: GraphSAGE, dataset: Dataset, path: Path, cpu_cache: int | str = "auto"
) -> fs.Feature:
    """Writes every node's logits to `path`."""
    first, second = copy.deepcopy(model.convs)
    for linear in (first.lin_l, first.lin_r):  # Scaling the weights saves a pass over the file.
        linear.weight.data *= model.scale
    layers, feat = [first, torch.relu, second], dataset.feature["feat"]
    return fs.infer(layers, dataset.graph, feat, path, cpu_cache=cpu_cache, overwrite=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", help="a folder for fs.open_dataset, with a feature 'feat'")
    parser.add_argument("--output", type=Path, help="a folder in which to keep logits.npy")
    parser.add_argument("--cpu-cache", help="such as 8GiB; by default a share of what is free")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--epochs", type=int, default=5, help="of training, before the inference")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        cache = args.cpu_cache or ("auto" if args.dataset else synthetic.CACHE)
        dataset = fs.open_dataset(
            args.dataset or synthetic.write_dataset(f"{scratch}/data"),
            cpu_cache=cache,
            cache_dir=None if args.dataset else f"{scratch}/derived",
        )
        model = train(dataset, args.device, args.epochs)
        monitor = fs.MemoryMonitor()
        monitor.reset_peaks()  # So that the last table is the inference's alone.
        dataset.feature.resize(cpu_cache=0)  # The inference gets the memory instead.
        logits = infer(model, dataset, Path(args.output or scratch, "logits.npy"), cache)
        seeds, labels = dataset.tasks[0].test_set[:]
        correct = logits.read(seeds).argmax(1) == labels.view(-1)
        print(f"layer-wise test accuracy: {correct.float().mean():.3f}")
        print(monitor.report())


if __name__ == "__main__":
    main()
