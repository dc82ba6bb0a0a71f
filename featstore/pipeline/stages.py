"""The steps that a batch goes through. Each works on a `Job` in place."""

from __future__ import annotations

import operator
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from featstore.runtime.cuda import open_device
from featstore.runtime.device import Device, DeviceLike
from featstore.sampling.graph import Graph
from featstore.sampling.links import add_negatives, exclude_seed_edges
from featstore.sampling.minibatch import MiniBatch, map_tensors
from featstore.sampling.neighbor import NeighborSampler, compact
from featstore_kernels.random import derive_key

if TYPE_CHECKING:
    from featstore.sampling.gpu_neighbor import GpuNeighborSampler

T = TypeVar("T")


@dataclass
class Job:
    """A batch on its way, with what the pipeline must know whatever a transform does to it."""

    number: int
    """Counts on across epochs."""
    key: int
    """The source of all its randomness."""
    batch: Any
    seconds: dict[str, float] = field(default_factory=dict)
    versions: dict[object, object] = field(default_factory=dict)
    """For each fetch, what the features' versions were."""
    finished: dict[int, Tensor] = field(default_factory=dict)
    """By `id`, what samplers and reads have made and waited for, and no user has touched since."""

    def finish(self, made: T) -> T:
        if isinstance(made, Tensor):
            self.finished[id(made)] = made
        else:
            map_tensors(made, lambda tensor: self.finished.setdefault(id(tensor), tensor))
        return made

    def spend(self, name: str, since: float) -> None:
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - since

    def run(self, stages: Iterable[Stage]) -> Job:
        for stage in stages:
            start = time.perf_counter()
            stage(self)
            self.spend(stage.name, start)
        return self


class Stage(ABC):
    """Any stage but a `Transform` can run on any thread, in any order, and more than once."""

    name: str

    @abstractmethod
    def __call__(self, job: Job) -> None: ...

    @property
    def runs_users_code(self) -> bool:
        return False

    def minibatch(self, job: Job) -> MiniBatch:
        if not isinstance(job.batch, MiniBatch):
            raise TypeError(
                f"{self.name} needs a MiniBatch, but a transform before it returned "
                f"{type(job.batch).__name__}"
            )
        return job.batch


class Sampling(Stage):
    """Decides which nodes a batch has, so the lookahead runs it too, on a shallow copy.

    It must replace the batch's attributes, and not change them in place.
    """

    graph: Graph


class SampleNegative(Sampling):
    name = "sample_uniform_negative"

    def __init__(self, graph: Graph, ratio: int) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"expected an fs.Graph, not {type(graph).__name__}")
        if operator.index(ratio) < 1:
            raise ValueError(f"negative_ratio must be at least 1, not {ratio}")
        self.graph, self.ratio = graph, operator.index(ratio)

    def __call__(self, job: Job) -> None:
        add_negatives(self.minibatch(job), self.graph, self.ratio, derive_key(job.key, self.name))


class SampleNeighbor(Sampling):
    def __init__(self, sampler: NeighborSampler | GpuNeighborSampler, name: str) -> None:
        self.graph, self.sampler, self.name = sampler.graph, sampler, name
        self.gpu = None if isinstance(sampler, NeighborSampler) else sampler.device

    def on(self, device: Device) -> SampleNeighbor:
        """This stage with a GPU's kernels, or as it is where there are none."""
        from featstore.sampling.gpu_neighbor import GpuNeighborSampler  # Triton is optional.

        assert isinstance(self.sampler, NeighborSampler)
        sampler = GpuNeighborSampler.like(self.sampler, device)
        return SampleNeighbor(sampler, self.name) if sampler else self

    def __call__(self, job: Job) -> None:
        batch = self.minibatch(job)
        nodes, batch.compacted_seeds = compact(self.graph, batch.seeds)
        batch.sampled_subgraphs = self.sampler.sample(nodes, job.key)
        batch.input_nodes = batch.sampled_subgraphs[0].original_row_node_ids
        if self.gpu:
            job.finish(batch.sampled_subgraphs)


@dataclass(eq=False)
class IdsToHost(Stage):
    """Shows the lookahead what a GPU has sampled."""

    device: Device
    with_edges: bool

    name = "ids_to_host"

    def __call__(self, job: Job) -> None:
        batch, download = self.minibatch(job), self.device.download
        batch.input_nodes = map_tensors(batch.input_nodes, download)
        for layer in (self.with_edges and batch.sampled_subgraphs) or ():
            layer.original_edge_ids = map_tensors(layer.original_edge_ids, download)
        self.device.wait()


@dataclass(eq=False)
class ExcludeSeedEdges(Stage):
    """It only takes edges away, so the lookahead loses nothing by leaving it out."""

    include_reverse_edges: bool
    reverse_etypes_mapping: Mapping[str, str] | None

    name = "exclude_seed_edges"

    def __call__(self, job: Job) -> None:
        batch = self.minibatch(job)
        exclude_seed_edges(batch, self.include_reverse_edges, self.reverse_etypes_mapping)


class CopyTo(Stage):
    name = "copy_to"

    def __init__(self, device: DeviceLike) -> None:
        self.device = torch.device(device)

    def __call__(self, job: Job) -> None:
        device = open_device(self.device)

        def upload(tensor: Tensor) -> Tensor:
            # Uploading a tensor that is there would put the side stream behind training.
            is_there = id(tensor) in job.finished and device.holds(tensor)
            return tensor if is_there else device.upload(tensor)

        try:
            job.batch = map_tensors(job.batch, upload)
            if not isinstance(job.batch, MiniBatch | dict | list | tuple | torch.Tensor):
                job.batch = job.batch.to(device.torch_device)  # Such as a transform's PyG Data.
        finally:
            device.wait()


class Transform(Stage):
    name = "transform"

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    @property
    def runs_users_code(self) -> bool:
        function = self.function.func if isinstance(self.function, partial) else self.function
        return function is not exclude_seed_edges

    def __call__(self, job: Job) -> None:
        job.finished.clear()
        job.batch = self.function(job.batch)
        if job.batch is None:
            raise TypeError(f"the transform {self.function!r} returned None instead of the batch")
