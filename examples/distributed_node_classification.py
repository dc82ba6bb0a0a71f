"""Train GraphSAGE with DDP, on features that the ranks hold once between them.

    python examples/distributed_node_classification.py --ranks 2 --shares 1 3 --learn-embeddings
    torchrun --nproc-per-node 8 examples/distributed_node_classification.py --dataset DIR \\
        --page --report run.html

With no dataset it generates one, and then runs on one host only.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import synthetic
import torch
import torch.distributed as dist
import torch.nn.functional as F
from node_classification import BATCH_SIZE, FANOUTS, GraphSAGE, batch_size, labelled_task
from torch.nn.parallel import DistributedDataParallel

import featstore as fs
from featstore.datasets import Dataset

EMBEDDING_DIM = 32


class Model(torch.nn.Module):
    """GraphSAGE on the features, with a learned row per node beside them if there is a table."""

    def __init__(self, features: int, classes: int, embedding: fs.Embedding | None) -> None:
        super().__init__()
        self.embedding = embedding
        self.sage = GraphSAGE(features + (EMBEDDING_DIM if embedding else 0), classes)

    def forward(self, batch: fs.MiniBatch) -> torch.Tensor:
        if self.embedding:
            parts = batch.node_features["feat"], self.embedding(batch.input_nodes)
            batch.node_features["feat"] = torch.cat(parts, dim=1)
        return self.sage(batch)


def make_loader(
    dataset: Dataset, items: fs.ItemSet, device: torch.device, training: bool = False
) -> fs.DataLoader:
    size = batch_size(items, dist.get_world_size()) if training else BATCH_SIZE
    # Training steps are collective, so ranks need equally many. Reads are not.
    return fs.DataLoader(
        fs.DistributedItemSampler(items, size, shuffle=training, drop_uneven_inputs=training)
        .sample_neighbor(dataset.graph, FANOUTS)
        .fetch_feature(dataset.feature, node_feature_keys=["feat"])
        .copy_to(device)
    )


@torch.no_grad()
def accuracy(model: Model, loader: fs.DataLoader, device: torch.device) -> float:
    model.eval()
    counts = torch.zeros(2, dtype=torch.int64, device=device)
    for batch in loader:
        counts[0] += (model(batch).argmax(1) == batch.labels.view(-1)).sum()
        counts[1] += len(batch.labels)
    dist.all_reduce(counts)
    return (counts[0] / counts[1]).item()


def train(
    dataset: Dataset, embedding: fs.Embedding | None, device: torch.device, args: argparse.Namespace
) -> None:
    task = labelled_task(dataset)
    train_loader = make_loader(dataset, task.train_set, device, training=True)
    if not len(train_loader):
        raise ValueError(f"there are more ranks than training nodes ({len(task.train_set)})")
    validation_loader = make_loader(dataset, task.validation_set, device)
    (width,) = dataset.feature.size("node", None, "feat")
    model = Model(width, task.metadata["num_classes"], embedding).to(device)
    model.sage.fit_scale(dataset.feature["feat"])
    replicated = DistributedDataParallel(model)
    optimizers = [torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)]
    optimizers += [embedding.optimizer] if embedding else []
    monitor = fs.MemoryMonitor()
    if args.page is not None or args.report:
        say(f"live page: {monitor.serve(args.page or 0, report=args.report)}")

    for epoch in range(1, args.epochs + 1):
        model.train()
        for batch in train_loader:
            F.cross_entropy(replicated(batch), batch.labels.view(-1).long()).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            monitor.step()
        score = accuracy(model, validation_loader, device)
        say(f"epoch {epoch:2}: validation accuracy {score:.3f}")

    score = accuracy(model, make_loader(dataset, task.test_set, device), device)
    say(f"test accuracy: {score:.3f}")
    say(monitor.report())
    if args.report:
        say(f"\nOpen {args.report} to see the live page after the job has ended.")


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def run_rank(rank: int, args: argparse.Namespace, scratch: str, rendezvous: str | None) -> None:
    device = torch.device("cpu")
    if args.device == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.getenv("LOCAL_RANK", rank))))
    if rendezvous:
        torch.set_num_threads(max(torch.get_num_threads() // args.ranks, 1))
    world_size = args.ranks if rendezvous else int(os.environ["WORLD_SIZE"])
    backend = "nccl" if args.device == "cuda" else "gloo"
    dist.init_process_group(backend, rendezvous, rank=rank, world_size=world_size)
    torch.manual_seed(args.seed + rank)

    folders = [args.dataset, None]
    if not args.dataset and rank == 0:
        folders = [synthetic.write_dataset(f"{scratch}/data"), f"{scratch}/derived"]
    dist.broadcast_object_list(folders)

    def partition(num_rows: int, budgets: list[int]) -> list[int]:
        return fs.split_by_capacity(num_rows, args.shares or budgets)

    spread = {
        "group": dist.group.WORLD,
        "partition": partition,
        "read_group_size": args.read_group_size,
    }
    dataset = fs.open_dataset(
        folders[0], args.cpu_cache, args.gpu_cache, cache_dir=folders[1], **spread
    )
    say(f"rows per rank of a reader group: {dataset.feature['feat'].partition}")
    with dataset.feature, contextlib.ExitStack() as closing:  # Ranks serve until all have closed.
        embedding = None
        if args.learn_embeddings:
            nodes, optimizer = dataset.graph.total_num_nodes, fs.SparseAdam(lr=0.01)
            embedding = fs.Embedding(nodes, EMBEDDING_DIM, optimizer, std=0.01, **spread)
            closing.enter_context(embedding)
        train(dataset, embedding, device, args)
    dist.destroy_process_group()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dataset", help="a folder for fs.open_dataset, with a feature 'feat'")
    parser.add_argument("--ranks", type=int, help="how many to start, when not under torchrun")
    parser.add_argument("--read-group-size", type=int, help="by default all ranks")
    parser.add_argument(
        "--shares",
        type=float,
        nargs="+",
        help="of the rows, per group member; by default by budget",
    )
    parser.add_argument("--learn-embeddings", action="store_true")
    parser.add_argument(
        "--page",
        type=int,
        nargs="?",
        const=0,
        metavar="PORT",
        help="serve the live page while training; by default on a free port",
    )
    parser.add_argument("--report", metavar="FILE", help="keep an HTML report of the run there")
    parser.add_argument("--cpu-cache", default="auto", help="per rank, such as 8GiB")
    parser.add_argument("--gpu-cache", default="auto", help="likewise")
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    args.ranks = args.ranks or (torch.cuda.device_count() if args.device == "cuda" else 2)

    with tempfile.TemporaryDirectory() as scratch:
        if dist.is_torchelastic_launched():
            run_rank(int(os.environ["RANK"]), args, scratch, None)
        else:
            rendezvous = Path(scratch, "rendezvous").as_uri()
            torch.multiprocessing.spawn(run_rank, (args, scratch, rendezvous), nprocs=args.ranks)


if __name__ == "__main__":
    main()
