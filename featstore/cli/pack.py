"""Copy a dataset's node features in the order that makes training read least from the disk."""

from __future__ import annotations

import argparse
from pathlib import Path

from featstore.datasets.dataset import Dataset, open_dataset
from featstore.datasets.pack import pack
from featstore.pipeline.pipe import ItemSampler, Pipe
from featstore.runtime.limits import format_bytes
from featstore.terminal import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=Path, help="an OnDiskDataset, or a download of OGB or IGB")
    add("--fanouts", nargs="+", required=True, metavar="N", help="as `sample_neighbor` takes them")
    add("--batch-size", type=int, default=1024, metavar="N", help="default: %(default)s")
    add("--task", type=int, default=0, metavar="INDEX", help="whose training set gives the seeds")
    add("--undirected", action=argparse.BooleanOptionalAction, help="as `open_dataset` takes it")


def run(args: argparse.Namespace) -> None:
    dataset, pipe = open_training(args)
    with dataset.feature:
        for path in pack(pipe):
            print(f"Wrote {format_bytes(path.stat().st_size)} to {printable(str(path))}")


def open_training(args: argparse.Namespace) -> tuple[Dataset, Pipe]:
    """The dataset that the arguments name, and a pipe that fetches all its node features."""
    words = " ".join(args.fanouts).replace(",", " ").split()
    if not all(word.removeprefix("-").isdecimal() for word in words):
        raise ValueError(f"--fanouts takes whole numbers, such as 15 10 5, not {words}")
    dataset = open_dataset(args.path, undirected=args.undirected)
    names: dict[str, list[str]] = {}
    for key in dataset.feature:
        if key.domain == "node":
            names.setdefault(key.type or "", []).append(key.name)
    if not names:
        raise ValueError(f"{dataset.dataset_name} has no node features to cache")
    if not 0 <= args.task < max(len(dataset.tasks), 1):
        raise ValueError(f"there is no task {args.task}, as the dataset has {len(dataset.tasks)}")
    items = (dataset.tasks[args.task].train_set if dataset.tasks else None) or dataset.all_nodes_set
    sampler = ItemSampler(items, batch_size=args.batch_size, shuffle=True, seed=0)
    pipe = sampler.sample_neighbor(dataset.graph, list(map(int, words)))
    return dataset, pipe.fetch_feature(dataset.feature, names.get("", names))
