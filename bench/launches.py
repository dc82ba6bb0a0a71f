"""Counts what the host asks of a GPU, with the real launch path on the tests' stand-in for CUDA.

The batches are tiny, and the thresholds that would spare them work are switched off. Python calls
are those that cProfile would see, of Python and C functions on all threads. They include torch's
and Triton's, down to what the stand-in replaces: streams, events and a kernel's last wrapper count
as one call each. A torch operation counts as one launch, though a sort or a scan is several.

Each function needs `TRITON_INTERPRET=1`. With `tree`, it needs a process of its own too, and
measures the source in that folder. Loaders need Python 3.11, as a profile function of 3.10 writes
old values back to the variables that threads share.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

Counts = dict[str, float]

NODES, WIDTH, BATCH, FANOUTS = 20_000, 128, 2, [3, 2, 2]
TABLE_BYTES = NODES * WIDTH * 4
CPU_CACHE, GPU_CACHE = TABLE_BYTES // 4, TABLE_BYTES // 20
SHORT, LONG = 16, 24
"""Batches in two epochs. Their difference leaves out what an epoch costs whatever its length."""

GPU_SAMPLING = {"launches and copies": 8, "waits": 1, "Python calls": 700}
LOADERS: dict[str, tuple[dict[str, bool], Counts]] = {
    "GPU sampling, GPU and pinned tiers": ({"on_gpu": True, "on_disk": False}, GPU_SAMPLING),
    "GPU sampling, with a disk tier": (
        {"on_gpu": True, "on_disk": True},
        {name: 2 * most for name, most in GPU_SAMPLING.items()},
    ),
    "CPU sampling, GPU and pinned tiers": (
        {"on_gpu": False, "on_disk": False},
        {"launches": 2, "uploads": 1, "waits": 1},
    ),
}
"""Each loader's arguments for `count_loader`, and the most that a batch may take."""

READS = {
    "all rows on the GPU": (TABLE_BYTES, False),
    "all rows pinned": (0, False),
    "hot rows on the GPU, the rest pinned": (GPU_CACHE, True),
    "GPU slots with no ranking, the rest pinned": (GPU_CACHE, False),
}
"""For each, the GPU's budget and whether a loader has ranked the rows."""


def count_loader(on_gpu: bool, on_disk: bool, tree: str | None = None) -> dict[str, Counts]:
    """What each further "batch" of three layers costs, and what an "epoch" costs besides."""
    # The first epoch with rows that are not hot may compile further kernels for the CPU.
    _, few, many = count_epochs([SHORT // 2, SHORT, LONG], on_gpu, on_disk, tree)
    batch = {name: (many[name] - few[name]) / (LONG - SHORT) for name in many}
    return {"batch": batch, "epoch": {name: few[name] - SHORT * batch[name] for name in few}}


def count_epochs(
    lengths: list[int], on_gpu: bool, on_disk: bool, tree: str | None = None
) -> list[Counts]:
    """Each epoch has seeds of its own. An earlier one has compiled, and learned the hot rows."""
    with _stand_in(tree) as (fs, cuda), tempfile.TemporaryDirectory() as folder:
        source: Any = _table()
        if on_disk:
            np.save(source := Path(folder, "feat.npy"), _table().numpy())
        graph, starts = _graph(fs, NODES, 4), itertools.accumulate([0, SHORT, *lengths])
        with fs.FeatureStore({"feat": source}, CPU_CACHE, GPU_CACHE) as store:
            spans = itertools.starmap(range, itertools.pairwise(starts))
            loaders = (_loader(fs, graph, store, on_gpu, batches) for batches in spans)
            return [_count(cuda, partial(_run, loader)) for loader in loaders][1:]


def count_read(tiers: str, tree: str | None = None) -> Counts:
    """One `Feature.read` of ids on the GPU. `tiers` is a key of `READS`."""
    gpu_cache, has_hot_rows = READS[tiers]
    with _stand_in(tree) as (fs, cuda):
        store = fs.FeatureStore({"feat": _table()}, gpu_cache=gpu_cache)
        if has_hot_rows:
            _run(_loader(fs, _graph(fs, NODES, 4), store, False, range(2)))
        ids = torch.randperm(NODES, generator=torch.Generator().manual_seed(0))[:300].cuda()
        for part in ids.split(100):
            counts = _count(cuda, partial(store["feat"].read, part))
        store.close()
    return counts


def count_topology(batch_size: int, tree: str | None = None) -> Counts:
    """Sends one batch with the usual fanouts from the CPU's sampler, with no features."""
    with _stand_in(tree) as (fs, cuda):
        pipe = _items(fs, range(1), batch_size)
        pipe = pipe.sample_neighbor(_graph(fs, 1 << 19, 12), [15, 10, 5]).copy_to("cuda")
        counts = _count(cuda, partial(_run, pipe))
    del counts["Python calls"]  # This one batch also compiles.
    return counts


@contextlib.contextmanager
def _stand_in(tree: str | None) -> Iterator[tuple[Any, Any]]:
    """Yields the package to measure, and the simulated card."""
    from featstore.cache import sweep
    from featstore_kernels import gather
    from tests.support import cuda

    with contextlib.ExitStack() as stack:
        card = stack.enter_context(cuda.simulated_cuda(count_calls=True, host_offset=0))
        # A batch of the usual size has its ids sorted, and a turn of the disk's sweep to itself.
        stack.enter_context(mock.patch.object(sweep, "_ROWS_PER_TURN", 1))
        stack.enter_context(mock.patch.multiple(gather, SMALLEST_SORTED_TABLE=0, FEWEST_SORTED=0))
        if tree:
            cuda.kernels.CachedLauncher = lambda kernel: kernel  # 0.2.0 uses Triton's own dispatch.
            for name in [name for name in sys.modules if name.startswith("featstore")]:
                del sys.modules[name]
            sys.path[:0] = tree, f"{tree}/kernels"
        import featstore

        yield featstore, card


def _count(cuda: Any, work: Callable[[], object]) -> Counts:
    cuda.reset_counts()
    work()
    calls = cuda.python_calls
    counts = cuda.counts
    launches = counts["kernels"] + counts["torch ops"]
    return {
        "launches and copies": launches + counts["uploads"] + counts["downloads"],
        "launches": launches,
        **{name: counts[name] for name in ("torch ops", "uploads", "downloads", "waits")},
        "Python calls": calls,
        "uploaded bytes": counts["uploaded bytes"],
    }


def _run(batches: Any) -> None:
    for _ in batches:
        pass


def _table() -> torch.Tensor:
    return torch.zeros(NODES, WIDTH)


def _graph(fs: Any, nodes: int, degree: int) -> Any:
    sources = np.random.default_rng(0).integers(nodes, size=nodes * degree)
    return fs.Graph.from_edges(sources, np.arange(nodes).repeat(degree), nodes)


def _items(fs: Any, batches: range, batch_size: int) -> Any:
    seeds = torch.arange(batches.start * batch_size, batches.stop * batch_size)
    return fs.ItemSampler(fs.ItemSet((seeds, seeds % 7)), batch_size, seed=0)


def _loader(fs: Any, graph: Any, store: Any, on_gpu: bool, batches: range) -> Any:
    """Its seeds are not shuffled, so it does not read into the next epoch."""
    pipe = _items(fs, batches, BATCH)
    pipe = (pipe.copy_to("cuda") if on_gpu else pipe).sample_neighbor(graph, FANOUTS)
    return fs.DataLoader(pipe.fetch_feature(store, ["feat"]).copy_to("cuda"), 2, lookahead=SHORT)
