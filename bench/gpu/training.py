"""GraphSAGE from pinned memory and from disk, beside a torch pipeline with the same budgets.

All sample with featstore, so they train on the same batches. The torch pipeline does so on the CPU.
The graph is in host memory for all, so that none takes more of the GPU.
"""

from __future__ import annotations

import math
import time
from itertools import islice
from typing import Any

from torch import Tensor

from bench import workloads
from bench.gpu import card
from bench.harness import Run

WORKLOAD = "papers-like"
GPU_SHARE, CPU_SHARE = 0.02, 0.08
EPOCHS = 2
OURS: dict[str, dict[str, Any]] = {
    "featstore, GPU sampling, fused": {"gpu_graph": "pinned", "aggregate": "mean"},
    "featstore, GPU sampling": {"gpu_graph": "pinned"},
    "featstore, CPU sampling": {},
}
"""The target is for the first, from disk."""


def from_pinned_memory(run: Run) -> None:
    where = f"pinned memory, with {GPU_SHARE:.0%} of the table on the GPU"
    _compare(run, where, in_memory=True)


def from_disk(run: Run) -> None:
    budgets = f"{GPU_SHARE:.0%} of the table on the GPU and {CPU_SHARE:.0%} in host memory"
    _compare(run, f"a cold disk, with {budgets}", in_memory=False)


def _compare(run: Run, where: str, in_memory: bool) -> None:
    run.measure(prepare, scale=run.scale)
    (first, options), *others = OURS.items()
    rows: dict[str, dict[str, Any]] = {}
    for name, own in [(first, options), ("torch", {"baseline": True}), *others]:
        with run.attempt(name):
            rows[name] = card.measure(run, time_epochs, scale=run.scale, in_memory=in_memory, **own)
            run.say(f"{name}: {rows[name]}")
    table = [{"pipeline": name, **result} for name, result in rows.items()]
    run.table(f"Training on {WORKLOAD} from {where}", table)
    losses = [result["loss"] for result in rows.values()]
    if not all(math.isclose(loss, losses[0], rel_tol=0.02) for loss in losses):
        raise AssertionError(f"the losses differ: {losses}")
    if not in_memory and {first, "torch"} <= set(rows):
        theirs, ours = (rows[name][f"epoch {EPOCHS}, s"] for name in ("torch", first))
        card.target(run, "training epoch, times the torch pipeline", theirs / ours, 2)


def prepare(scale: float) -> None:
    """Generate the workload in a child process, where the deadline can stop it."""
    workloads.load(WORKLOAD, scale)


class _ToyWorkload(workloads.Workload):
    def tensor(self, array: str) -> Tensor:
        count = self.batch_size * self.epoch_batches if array == "train_ids" else None
        return super().tensor(array)[:count]


def load(toy: bool, scale: float) -> workloads.Workload:
    """The interpreter would take many seconds to sample one batch of the full size."""
    data = workloads.load(WORKLOAD, scale)
    return _ToyWorkload(data.name, data.folder, batch_size=1, epoch_batches=2) if toy else data


def time_epochs(
    toy: bool,
    scale: float,
    in_memory: bool,
    baseline: bool = False,
    gpu_graph: str | None = None,
    aggregate: Any = None,
) -> dict[str, Any]:
    """The first epoch includes profiling, preloading and compiling."""
    import featstore as fs
    from bench.contenders.ours import sampling_pipe
    from bench.contenders.timing import passes
    from bench.gpu.torch_tiers import TorchTiers
    from bench.model import Trainer
    from featstore.runtime.threads import ThreadGroup, Workers

    data = load(toy, scale)
    path = data.path("features")
    cpu_cache, gpu_cache = (int(path.stat().st_size * share) for share in (CPU_SHARE, GPU_SHARE))
    if in_memory:
        cpu_cache = path.stat().st_size
    result: dict[str, Any] = {}
    with card.open_card(toy) as device:
        trainer = Trainer(workloads.RECIPES[WORKLOAD], device.torch_device)
        pipe = sampling_pipe(data, gpu_graph)
        source = data.tensor("features") if in_memory and not baseline else path
        workloads.drop_page_cache(path)
        start = time.perf_counter()
        if baseline:
            loader = fs.DataLoader(pipe)
            loader.set_epoch(1000)  # Profile on other samples than those that it trains on.
            profile = islice(passes(loader), data.epoch_batches)
            tiers = TorchTiers(path, profile, cpu_cache, gpu_cache, device.torch_device)
            del profile
            loader.set_epoch(0)

            def fetched():
                with ThreadGroup(Workers()) as group:
                    yield from group.map("worker", tiers.fetch, passes(loader), threads=4, depth=5)

            batches = running = fetched()
        else:
            store = fs.FeatureStore({"feat": source}, cpu_cache=cpu_cache, gpu_cache=gpu_cache)
            pipe = pipe.fetch_feature(store, ["feat"], aggregate=aggregate).copy_to("cuda")
            batches = running = passes(fs.DataLoader(pipe, lookahead=2 if toy else "auto"))

        for epoch in range(1, EPOCHS + 1):
            loss = trainer.train(islice(batches, data.epoch_batches))
            result[f"epoch {epoch}, s"] = time.perf_counter() - start
            print(result)
            if baseline:
                tiers.unmap_pages()
                workloads.drop_page_cache(path)
            start = time.perf_counter()
        running.close()
    result["loss"] = loss
    if not baseline:
        result |= {f"{tier} hits": rate for tier, rate in store.stats().hit_rates.items()}
    return result
