"""Peak reserved GPU memory over irregular batches, with and without expandable segments."""

from __future__ import annotations

import random
from itertools import islice
from typing import Any

import torch

from bench import workloads
from bench.gpu import card, training
from bench.harness import Run

SMALLEST_BATCH, LARGEST_BATCH = 128, 4096


def main(run: Run) -> None:
    run.measure(training.prepare, scale=run.scale)
    rows = []
    for choice in (False, True):
        env = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{choice}"}
        peaks = card.measure(run, measure_peaks, env, scale=run.scale)
        rows.append({"expandable segments": "on" if choice else "off", **peaks})
    run.table(f"Training on batches of {SMALLEST_BATCH} to {LARGEST_BATCH:,} seeds", rows)


def measure_peaks(toy: bool, scale: float) -> dict[str, Any]:
    import featstore as fs
    from bench.model import Trainer

    data = workloads.load(training.WORKLOAD, scale)
    graph = fs.Graph.from_csc(data.tensor("indptr"), data.tensor("indices"))
    seeds = data.tensor("train_ids")
    items = fs.ItemSet((seeds, data.tensor("labels")[seeds]), names=("seeds", "labels"))
    sizes = random.Random(0).choices(range(SMALLEST_BATCH, LARGEST_BATCH + 1), k=2 if toy else 40)
    with card.open_card(toy) as device:
        store = fs.FeatureStore({"feat": data.tensor("features")}, gpu_cache=0)
        trainer = Trainer(workloads.RECIPES[training.WORKLOAD], device.torch_device)
        for size in sizes:
            pipe = fs.ItemSampler(items, batch_size=size, shuffle=True, seed=size)
            pipe = pipe.sample_neighbor(graph, list(workloads.FANOUTS))
            # Without a loader nothing is prepared ahead, so both runs allocate in the same order.
            trainer.train(islice(pipe.fetch_feature(store, ["feat"]).copy_to("cuda"), 2))
    return {
        "peak reserved, MB": None if toy else torch.cuda.max_memory_reserved() / 1e6,
        "peak allocated, MB": None if toy else torch.cuda.max_memory_allocated() / 1e6,
        "rows read": store.stats().rows_requested,
    }
