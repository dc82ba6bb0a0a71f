"""Short epochs of small batches, from `iter()` to the end. Features are in RAM by default.

The peers have no worker processes, which take several times as long over such batches.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

import featstore as fs
import featstore.graphbolt as ours
from bench.calls._cases import OURS, Contenders, Trial, case
from bench.calls._epochs import SEEDS, WORKS, Inputs, Work, epochs

_WORKS = WORKS | {
    "a mask": Work(prob_name="mask", batches=10),
    "LABOR": Work(labor=True, batches=10),
    "links": Work(links=True, batches=5),
}


def _beside_dgl(work: Work, trial: Trial) -> Contenders:
    import dgl.graphbolt as gb

    inputs = Inputs(trial, work)
    loaders = {
        OURS: ours.DataLoader(inputs.graphbolt(ours)()),
        "GraphBolt": gb.DataLoader(inputs.graphbolt(gb)()),
    }
    return epochs(loaders if work.disjoint else loaders | {"DGL": inputs.dgl()()})


EPOCHS = [
    case(f"DataLoader, {name}", SEEDS, "seeds", "dgl")(partial(_beside_dgl, work))
    for name, work in _WORKS.items()
]


@case("DataLoader, built and run to its first batch", (1, 256), "seeds", "dgl")
def first_batch(trial: Trial) -> Contenders:
    import dgl.graphbolt as gb

    inputs = Inputs(trial, Work())
    own, theirs, classic = inputs.graphbolt(ours), inputs.graphbolt(gb), inputs.dgl()
    return {
        OURS: lambda: next(iter(ours.DataLoader(own()))),
        "GraphBolt": lambda: next(iter(gb.DataLoader(theirs()))),
        "DGL": lambda: next(iter(classic())),
    }


# The sampling, which takes most of the time, is GraphBolt's in both.
@case("GraphBolt's pipe, with our store", SEEDS, "seeds", "dgl", at_least=0.95)
def store_in_graphbolt(trial: Trial) -> Contenders:
    import dgl.graphbolt as gb

    inputs = Inputs(trial, Work(batches=10))
    return epochs({OURS: inputs.graphbolt(gb, ours)(), "its store": inputs.graphbolt(gb)()})


@case("DataLoader, with no sampler", (1, 256, 4096), "seeds", "dgl")
def rows_alone(trial: Trial) -> Contenders:
    inputs = Inputs(trial, Work())
    pipe = fs.ItemSampler(fs.ItemSet(inputs.seeds), trial.size, shuffle=True)
    pipe = pipe.fetch_feature(fs.FeatureStore({"x": inputs.x}), ["x"])
    seeds: Any = inputs.seeds
    order = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(seeds), trial.size, False)
    theirs = torch.utils.data.DataLoader(
        seeds, None, sampler=order, collate_fn=partial(torch.index_select, inputs.x, 0)
    )
    return epochs({OURS: fs.DataLoader(pipe), "torch's DataLoader": theirs})


def _pipe(trial: Trial, work: Work, on_disk: bool = False) -> Any:
    inputs = Inputs(trial, work)
    source: Any = inputs.x
    if on_disk:
        np.save(source := trial.folder / "x.npy", inputs.x.numpy())
    pipe = fs.ItemSampler(fs.ItemSet(inputs.seeds), trial.size, shuffle=True)
    pipe = pipe.sample_neighbor(fs.Graph.from_pyg(inputs.topology.pyg()), work.fanouts)
    return pipe.fetch_feature(fs.FeatureStore({"x": source}, inputs.x.nbytes // 8), ["x"])


# The loader also keeps statistics, and tries its threads now and then.
@case("DataLoader, beside its pipe", (1, 16, 64, 256, 1024), "seeds", at_least=0.9)
def loader_beside_pipe(trial: Trial) -> Contenders:
    pipe = _pipe(trial, Work(batches=50))
    return epochs({OURS: fs.DataLoader(pipe), "the pipe": pipe})


@case("DataLoader, beside its pipe, on disk", (1, 16, 128), "seeds", at_least=0.9)
def disk_beside_pipe(trial: Trial) -> Contenders:
    # A store each, or the pipe would use the hot rows that the loader finds.
    own, plain = (_pipe(_again(trial, name), Work(batches=10), True) for name in ("own", "plain"))
    return epochs({OURS: fs.DataLoader(own), "the pipe": plain})


def _again(trial: Trial, name: str) -> Trial:
    (folder := trial.folder / name).mkdir()
    return Trial(trial.size, trial.scale, folder, np.random.default_rng(trial.size))


@case("DataLoader, beside its pipe, with a model", (16, 256), "seeds", at_least=0.95)
def training_beside_pipe(trial: Trial) -> Contenders:
    pipe, model = _pipe(trial, Work(batches=30)), torch.nn.Linear(Work.width, 128)

    def train(batches: Iterable[fs.MiniBatch]) -> None:
        for batch in batches:
            model(batch.node_features["x"]).relu().sum().backward()

    return {OURS: partial(train, fs.DataLoader(pipe)), "the pipe": partial(train, pipe)}
