"""Seconds per epoch to train GraphSAGE on features that are all in RAM, beside DGL and PyG.

All have the same layer sizes, optimizer and threads, and compute only the rows that a loss needs.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch

from bench import disk, peers, workloads
from bench.contenders.timing import WARMUP_BATCHES, time_settings
from bench.harness import Run

WORKLOAD = "papers-like"
OURS = {"featstore, fused": True, "featstore, unfused": False}


def main(run: Run) -> None:
    workloads.load(WORKLOAD, run.scale)
    ours = _measure_ours(run, tuned=False)
    fused, unfused = ours.values()
    if not math.isclose(fused["loss"], unfused["loss"], rel_tol=1e-3):
        raise AssertionError(f"the losses differ: {fused['loss']} and {unfused['loss']}")
    rows = [{"contender": name, "peak MB": own["peak_bytes"] / 1e6} for name, own in ours.items()]
    run.table("Memory that training takes, beyond the table and the graph", rows)

    speedup = _compare(run, ours, tuned=False)
    run.target(f"fused training, {WORKLOAD}, times the fastest peer", speedup, at_least=3)
    _compare(run, _measure_ours(run, tuned=True), tuned=True)


def _measure_ours(run: Run, tuned: bool) -> dict[str, Any]:
    options = {"scale": run.scale, "seconds": 2 * run.peer_seconds}
    env = peers.TUNED_MALLOC if tuned else None
    return {name: run.measure(time_ours, env=env, fused=f, **options) for name, f in OURS.items()}


def _compare(run: Run, ours: dict[str, Any], tuned: bool) -> float:
    """Returns the fused form's speedup over the fastest peer."""
    own = [peers.Timing.best(name, tuned, measured) for name, measured in ours.items()]
    theirs = peers.time_peers(run, WORKLOAD, tuned=tuned, train=True)
    to_beat = peers.fastest(theirs).epoch_seconds
    rows = [{**t.row(), "times the fastest peer": to_beat / t.epoch_seconds} for t in own + theirs]
    run.table(f"Training, {WORKLOAD}, {'tuned' if tuned else 'default'} malloc", rows)
    return to_beat / own[0].epoch_seconds


def with_model(pipe: Any, data: workloads.Workload, fused: bool) -> tuple[Any, Any]:
    """A sampling pipe with the fetch of features added, and a trainer for its batches."""
    import featstore as fs
    from bench.model import Trainer

    store = fs.FeatureStore({"feat": data.tensor("features")})
    pipe = pipe.fetch_feature(store, ["feat"], aggregate="mean" if fused else None)
    return pipe, Trainer(workloads.RECIPES[WORKLOAD], torch.device("cpu"))


def time_ours(scale: float, seconds: float, fused: bool) -> dict[str, Any]:
    import featstore as fs
    from bench.contenders.ours import sampling_pipe

    data, losses = workloads.load(WORKLOAD, scale), []
    pipe, trainer = with_model(sampling_pipe(data), data, fused)

    def count_rows(batch: fs.MiniBatch) -> int:
        losses.append(trainer.step(batch).item())
        return len(batch.input_nodes)

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    baseline = disk.resident_bytes()
    settings = {"0 workers": lambda: pipe, "DataLoader": lambda: fs.DataLoader(pipe)}
    measured = time_settings(settings, count_rows, data, seconds)
    peak = disk.resident_bytes("VmHWM") - baseline
    return {**measured, "peak_bytes": peak, "loss": losses[WARMUP_BATCHES]}
