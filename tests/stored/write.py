"""Writes a tiny file of each stored format, from synthetic data, for tests/test_stored_formats.py.

`a042298.tar.gz` is what it wrote with that commit's packages on the path:

    PYTHONPATH=$OLD:$OLD/kernels python tests/stored/write.py tests/stored/a042298.tar.gz

Never write that archive again with newer code. A later release gets an archive of its own.
"""

import itertools
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch

import featstore as fs
from tests.support.ranks import run_ranks

NODES, WIDTH = 24, 4
ROWS = torch.arange(NODES * WIDTH).reshape(NODES, WIDTH) / 4
LABELS = torch.arange(NODES) % 3
EDGES = torch.tensor([[(i * i + 5 * j) % NODES, i] for i in range(NODES) for j in range(4)])
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}
LOADERS = "nodes", "links", "labor"
OPTIMIZERS = {"sgd": fs.SparseSGD, "adagrad": fs.SparseAdagrad, "adam": fs.SparseAdam}


class Model(torch.nn.Module):
    def __init__(self, rule, seed, **settings):
        super().__init__()
        self.table = fs.Embedding(NODES, WIDTH, OPTIMIZERS[rule](**settings), seed=seed)
        self.scale = torch.nn.Parameter(torch.full((WIDTH,), float(seed)))
        self.dense = torch.optim.SGD([self.scale], lr=0.01, momentum=0.9)

    def step(self):
        """Trains on some of the rows, and returns all of them."""
        (self.table(EDGES[:30, 0]) * self.scale).sin().sum().backward()
        for optimizer in (self.dense, self.table.optimizer):
            optimizer.step()
            optimizer.zero_grad()
        return self.table(torch.arange(NODES)).detach()


def make_loader(kind, seed):
    graph = fs.Graph.from_edges(*EDGES.T, NODES)
    sampler = fs.DistributedItemSampler if kind == "distributed" else fs.ItemSampler
    items = fs.ItemSet(EDGES[::4] if kind == "links" else torch.arange(NODES), names="seeds")
    pipe = sampler(items, 2 if kind == "distributed" else 5, shuffle=True, seed=seed)
    pipe = pipe.sample_uniform_negative(graph, 1) if kind == "links" else pipe
    sample = pipe.sample_layer_neighbor if kind == "labor" else pipe.sample_neighbor
    return fs.DataLoader(sample(graph, [2, 2]))


def as_lists(batches):
    return [
        [batch.seeds.tolist(), batch.input_nodes.tolist()]
        + [layer.sampled_csc.edge_index().tolist() for layer in batch.sampled_subgraphs]
        for batch in batches
    ]


def write_datasets(folder, scratch):
    np.savetxt(scratch / "edges.csv", EDGES, fmt="%d", delimiter=",")
    np.save(scratch / "feat.npy", ROWS)
    np.save(scratch / "labels.npy", LABELS)
    options = ["--edges", "edges.csv", "--features", "feat.npy", "--labels", "labels.npy", "--out"]
    command = [sys.executable, "-m", "featstore", "convert", *options, folder / "converted"]
    subprocess.run(command, cwd=scratch, check=True)
    task = fs.open_dataset(folder / "converted").tasks[0]

    # OGB's text files, whose graph, features and labels all have to be derived.
    tables = {"edge": EDGES, "node-feat": ROWS, "node-label": LABELS, "num-node-list": [NODES]}
    tables = {f"raw/{name}": table for name, table in tables.items()}
    for name, ids in zip(("train", "valid", "test"), torch.arange(NODES).chunk(3), strict=True):
        tables[f"split/thirds/{name}"] = ids
    for name, table in tables.items():
        (path := folder / "text" / f"{name}.csv.gz").parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(path, table, fmt="%g", delimiter=",")
    fs.open_dataset(folder / "text", cache_dir=scratch / "cache")
    (derived,) = (scratch / "cache").iterdir()
    derived.rename(folder / "derived")
    return [own[:][0].tolist() for own in (task.train_set, task.validation_set, task.test_set)]


def write_checkpoint(folder, rule):
    model = Model(rule, seed=1, lr=0.05)
    model.step()
    rows = model.step()
    parts = {"model": model, "dense": model.dense, "sparse": model.table.optimizer}
    model.table.save(folder / rule, extra={name: own.state_dict() for name, own in parts.items()})
    return {"rows": rows, "rows after another step": model.step()}


def loader_state(kind, batches):
    """The state after some or all batches of the second epoch, and what two more loops yield."""
    loader = make_loader(kind, seed=7)
    list(loader)
    epoch = iter(loader)
    list(itertools.islice(epoch, batches))
    state = loader.state_dict()
    return state, [as_lists(rest) or as_lists(loader) for rest in (epoch, loader)]


def rank_state(rank):
    return loader_state("distributed", 1)


def write(folder, scratch):
    for name, dtype in DTYPES.items():
        with fs.Feature.create(folder / f"{name}.npy", ROWS.shape, dtype) as feature:
            feature.update(ROWS[1:].to(dtype), torch.arange(1, NODES))
    expected = {
        "sets": write_datasets(folder, scratch),
        "checkpoints": {rule: write_checkpoint(folder, rule) for rule in OPTIMIZERS},
        "loaders": {kind: [loader_state(kind, count) for count in (2, None)] for kind in LOADERS},
        "ranks": list(run_ranks(rank_state, 4)),
    }
    # Derived files are named for their sources' times, which an archive rounds.
    expected["times"] = {
        str(path.relative_to(folder)): path.stat().st_mtime_ns for path in folder.rglob("*")
    }
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as kept, tempfile.TemporaryDirectory() as scratch:
        os.environ["FEATSTORE_CACHE_DIR"] = str(Path(scratch, "unused"))
        write(Path(kept), Path(scratch))
        with tarfile.open(sys.argv[1], "w:gz") as archive:
            archive.add(kept, ".")
