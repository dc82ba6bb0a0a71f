"""Checks each kernel and tier on a device against plain torch, through the public interface."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from featstore.datasets.array_files import ArrayFile, save_npy
from featstore.datasets.narrowing import Narrowed
from featstore.embedding.module import Embedding
from featstore.embedding.optimizers import SparseAdagrad, SparseAdam, SparseSGD
from featstore.feature import Feature
from featstore.pipeline.loader import DataLoader
from featstore.pipeline.pipe import ItemSampler, Pipe
from featstore.sampling.graph import Graph
from featstore.sampling.items import HeteroItemSet, ItemSet
from featstore.store import FeatureStore
from featstore_kernels import gather

ROWS, WIDTH = 20_000, 32
_EDGES_PER_NODE, _FANOUTS, _BATCHES = 6, [4, 3], 3


@dataclass
class Trial:
    """The data that all checks share. `folder` takes their files."""

    device: torch.device
    folder: Path

    def __post_init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.table = torch.randn(ROWS, WIDTH, generator=self.generator)
        self.ids = self.random_ids(ROWS // 4)
        self.edges = self.random_ids(2 * _EDGES_PER_NODE * ROWS).view(2, -1)
        self.budget = self.table.nbytes // 4
        self._file_numbers = itertools.count()

    def random_ids(self, count: int, stop: int | None = None) -> Tensor:
        return torch.randint(stop or ROWS, (count,), generator=self.generator)

    def save(self, table: Tensor) -> Path:
        np.save(path := self.folder / f"{next(self._file_numbers)}.npy", table.numpy())
        return path

    def shards(self, table: Tensor) -> list[Tensor | Path]:
        """A third each in the device's memory, in the host's and on disk."""
        first, second, third = table.chunk(3)
        return [first.to(self.device, copy=True), second.clone(), self.save(third)]

    def check_reads(self, feature: Feature, table: Tensor, **options: Any) -> None:
        """With ids on the host and on the device. The second read finds what the first cached."""
        for ids in (self.ids, self.ids.to(self.device)):
            _check_equal(feature.read(ids, **options), table[self.ids], self.device)


def _check_equal(actual: Tensor, expected: Tensor, device: torch.device, error: float = 0) -> None:
    torch.testing.assert_close(actual, expected.to(device), rtol=error, atol=error)


def reads_from_each_tier(trial: Trial) -> None:
    table, path = trial.table, trial.save(trial.table)
    sources = table.to(trial.device), table.clone(), path
    for source, budget in [*((source, 0) for source in sources), (path, trial.budget)]:
        with Feature(source, budget, budget, trial.device) as feature:
            trial.check_reads(feature, table)


def unaligned_rows_in_mixed_shards(trial: Trial) -> None:
    table = trial.table.view(torch.uint8)[:, :33].contiguous()
    with Feature(trial.shards(table), 0, 0, trial.device) as feature:
        trial.check_reads(feature, table)


def sorted_reads_of_a_large_table(trial: Trial) -> None:
    """A GPU sorts many ids for a large table on the host. A repeated shard saves memory."""
    shard = trial.table.pin_memory() if trial.device.type == "cuda" else trial.table
    count = gather.SMALLEST_SORTED_TABLE // shard.nbytes + 1
    ids = trial.random_ids(gather.FEWEST_SORTED, count * ROWS)
    with Feature([shard] * count, 0, 0, trial.device) as feature:
        for own in (ids, ids.to(trial.device)):
            _check_equal(feature.read(own), trial.table[ids % ROWS], trial.device)


def updates_of_cached_rows(trial: Trial) -> None:
    table, budget = trial.table.clone(), trial.budget
    with Feature(trial.shards(table), budget, budget, trial.device, writable=True) as feature:
        trial.check_reads(feature, table)
        changed = trial.ids[::2].unique()
        table[changed] += 1
        feature.update(table[changed].to(trial.device), changed.to(trial.device))
        trial.check_reads(feature, table)


def narrow_rows(trial: Trial) -> None:
    with Feature(halves := trial.table.bfloat16(), 0, 0, trial.device) as feature:
        trial.check_reads(feature, halves.float(), dtype=torch.float32)
    path = trial.folder / "int8.npy"
    save_npy(Narrowed(ArrayFile(trial.save(trial.table)), "int8"), path)
    stored = np.load(path)
    with Feature(path, trial.budget, trial.budget, trial.device) as feature:
        trial.check_reads(feature, torch.from_numpy(stored["int8"] * stored["scale"][:, None]))


def fused_reads(trial: Trial) -> None:
    ids, targets = trial.ids, len(trial.ids) // 4
    indptr = F.pad(trial.random_ids(targets, 8).cumsum(0), (1, 0))
    indices = trial.random_ids(int(indptr[-1]), len(ids))
    means = F.embedding_bag(indices, trial.table[ids], indptr[:-1], mode="mean")
    with Feature(trial.shards(trial.table), trial.budget, trial.budget, trial.device) as feature:
        own, neighbors = feature.aggregate(ids, indptr, indices, "mean")
    _check_equal(own, trial.table[ids[:targets]], trial.device)
    _check_equal(neighbors, means, trial.device, 1e-5)


def embeddings(trial: Trial) -> None:
    """Each optimizer has its table in another place: the device, host memory or a working file."""
    cases: list[tuple[Any, Any, int, int]] = [
        (SparseAdam, torch.optim.SparseAdam, 16 * trial.budget, 16 * trial.budget),
        (SparseAdagrad, torch.optim.Adagrad, 16 * trial.budget, trial.budget),
        (SparseSGD, torch.optim.SGD, 2 * trial.budget, 0),
    ]
    everything, device = torch.arange(ROWS), trial.device
    for ours, torchs, cpu_cache, gpu_cache in cases:
        budgets: dict[str, Any] = {"cpu_cache": cpu_cache, "gpu_cache": gpu_cache}
        optimizer = ours(lr=0.1)
        embedding = Embedding(
            ROWS, WIDTH, optimizer, seed=0, device=device, directory=trial.folder, **budgets
        )
        start, is_sparse = embedding(everything).detach().cpu(), torchs is torch.optim.SparseAdam
        reference = torch.nn.Embedding.from_pretrained(start, freeze=False, sparse=is_sparse)
        reference_optimizer = torchs(reference.parameters(), lr=0.1)
        for ids in trial.ids.chunk(2):
            weights = 1 + trial.table[: len(ids)].abs()
            (embedding(ids.to(device)) * weights.to(device)).sum().backward()
            optimizer.step()
            reference_optimizer.zero_grad()
            (reference(ids) * weights).sum().backward()
            reference_optimizer.step()
        _check_equal(embedding(everything).detach(), reference.weight.detach(), device, 1e-4)
        embedding.close()


def sampling(trial: Trial) -> None:
    """Every sampled edge is one of the graph's, and the device picks the CPU's."""
    graph = Graph.from_edges(trial.edges[0], trial.edges[1], ROWS)
    expected = list(_items().sample_neighbor(graph, _FANOUTS))
    for memory in _graph_memories(trial):
        pipe = _sampled(trial, graph, memory).copy_to(trial.device)
        for layer, same in _layers_beside(DataLoader(pipe), expected):
            _check_equal(layer.original_edge_ids, same.original_edge_ids, trial.device)
            csc = layer.sampled_csc
            targets = layer.original_column_node_ids.repeat_interleave(csc.indptr.diff())
            ends = torch.stack([layer.original_row_node_ids[csc.indices], targets])
            _check_equal(ends, trial.edges[:, same.original_edge_ids], trial.device)


def sampling_of_several_relations(trial: Trial) -> None:
    edges = {name: tuple(trial.random_ids(4 * ROWS).chunk(2)) for name in ("n:a:n", "n:b:n")}
    graph = Graph.from_edges(edges, num_nodes={"n": ROWS})
    expected = list(_items("n").sample_neighbor(graph, _FANOUTS))
    pipe = _sampled(trial, graph, _graph_memories(trial)[-1], "n")
    for layer, same in _layers_beside(pipe.copy_to(trial.device), expected):
        for name in edges:
            _check_equal(layer.original_edge_ids[name], same.original_edge_ids[name], trial.device)


def loading_from_disk(trial: Trial) -> None:
    """With each sampler, while the prefetcher fills the tiers."""
    graph, path = Graph.from_edges(trial.edges[0], trial.edges[1], ROWS), trial.save(trial.table)
    for memory in _graph_memories(trial)[:2]:
        with FeatureStore({"feat": path}, trial.budget, trial.budget) as store:
            pipe = _sampled(trial, graph, memory)
            for batch in DataLoader(pipe.fetch_feature(store, ["feat"]).copy_to(trial.device)):
                rows = trial.table[batch.input_nodes.cpu()]
                _check_equal(batch.node_features["feat"], rows, trial.device)


def _graph_memories(trial: Trial) -> list[str]:
    return ["cpu", "pinned", "cuda"] if trial.device.type == "cuda" else ["cpu"]


def _sampled(trial: Trial, graph: Graph, memory: str, node_type: str | None = None) -> Pipe:
    """The device samples if the items go there first, and the graph is where it can read it."""
    items = _items(node_type) if memory == "cpu" else _items(node_type).copy_to(trial.device)
    return items.sample_neighbor(graph.to(memory), _FANOUTS)


def _items(node_type: str | None = None) -> ItemSampler:
    batch_size = ROWS // 50
    seeds = ItemSet(torch.arange(_BATCHES * batch_size), names="seeds")
    items = HeteroItemSet({node_type: seeds}) if node_type else seeds
    return ItemSampler(items, batch_size, shuffle=True, seed=0)


def _layers_beside(batches: Any, expected: list[Any]) -> Iterator[tuple[Any, Any]]:
    for batch, same in zip(batches, expected, strict=True):
        yield from zip(batch.sampled_subgraphs, same.sampled_subgraphs, strict=True)


CHECKS: list[Callable[[Trial], None]] = [
    reads_from_each_tier,
    unaligned_rows_in_mixed_shards,
    sorted_reads_of_a_large_table,
    updates_of_cached_rows,
    narrow_rows,
    fused_reads,
    embeddings,
    sampling,
    sampling_of_several_relations,
    loading_from_disk,
]
