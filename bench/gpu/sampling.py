"""Sampled batches delivered to the GPU: by the CPU's kernels, and by the GPU's own."""

from __future__ import annotations

import time
from itertools import islice
from typing import Any

import torch

from bench.gpu import card, training
from bench.harness import Run

SAMPLERS = {"CPU": None, "GPU, pinned graph": "pinned", "GPU, graph on the GPU": "cuda"}
WARMUP_BATCHES = 8


def main(run: Run) -> None:
    run.measure(training.prepare, scale=run.scale)
    rows = card.measure(run, time_samplers, scale=run.scale)
    run.table(f"Sampling {training.WORKLOAD} through a loader", rows)


def time_samplers(toy: bool, scale: float) -> list[dict[str, Any]]:
    """Each sampler's rate, after a check that its first batches are the CPU's."""
    import featstore as fs
    from bench.contenders.ours import sampling_pipe
    from bench.contenders.timing import passes

    data, rows, expected = training.load(toy, scale), [], None
    checked, timed = (1, 1) if toy else (WARMUP_BATCHES, 2 * data.epoch_batches)
    with card.open_card(toy):
        for name, gpu_graph in SAMPLERS.items():
            batches = passes(fs.DataLoader(sampling_pipe(data, gpu_graph).copy_to("cuda")))
            first = [tensor for batch in islice(batches, checked) for tensor in _contents(batch)]
            expected = expected or first
            if not all(torch.equal(*pair) for pair in zip(first, expected, strict=True)):
                raise AssertionError(f"the batches of {name} differ from the CPU's")
            start = time.perf_counter()
            nodes = sum(len(batch.input_nodes) for batch in islice(batches, timed))
            milliseconds = 1e3 * (time.perf_counter() - start) / timed
            batches.close()
            rows.append({"sampler": name, "ms a batch": milliseconds, "nodes": nodes / timed})
            print(rows[-1])
    return rows


def _contents(batch: Any) -> list[torch.Tensor]:
    return [
        tensor
        for layer in batch.sampled_subgraphs
        for tensor in (layer.original_row_node_ids, *vars(layer.sampled_csc).values())
    ]
