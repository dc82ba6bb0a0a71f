"""The steps that a batch goes through, and the order and the threads that they run in."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import operator
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from featstore.aggregation import Aggregated, Reduction, check_reduction
from featstore.cache.gpu_index import Lookup, ReadyGpuIds
from featstore.cache.prefetcher import Caches
from featstore.cache.row_cache import RowCache
from featstore.dtypes import Ids
from featstore.feature import Feature
from featstore.ids import as_integers, flat_ids
from featstore.runtime.devices import CPU, HOST, Device, DeviceLike, Gpu, open_device
from featstore.runtime.parcels import can_pack
from featstore.sampling.graph import Graph
from featstore.sampling.keys import keys_from
from featstore.sampling.links import add_negatives, exclude_seed_edges
from featstore.sampling.minibatch import MiniBatch, map_tensors, move_foreign_layers
from featstore.sampling.neighbor import NeighborSampler, checked_seeds, compact
from featstore.sampling.subgraph import CSCFormatBase
from featstore.sampling.topology import Topology
from featstore.sampling.types import Kind, by_type
from featstore.store import FeatureKey, FeatureStore
from featstore_kernels.random import derive_key

if TYPE_CHECKING:
    from featstore.sampling.gpu_neighbor import GpuNeighborSampler, Sample, Seeds


@dataclass
class Job:
    """A batch on its way, with what the pipeline must know whatever a transform does to it."""

    number: int
    """Counts on across epochs."""
    key: int
    """The source of all its randomness."""
    batch: Any
    run_key: int = 0
    """The same for all of a rank's batches, for randomness that they share."""
    transforms: int = 0
    """How many transforms have run, which gives each its own random keys."""
    seconds: dict[str, float] = field(default_factory=dict)
    stage: str = "other"
    """The name of the stage that began last, which is what training waits for meanwhile."""
    versions: dict[object, object] = field(default_factory=dict)
    """For each fetch, what the features' versions were."""
    ready: dict[int, Tensor] = field(default_factory=dict)
    """Tensors that our stages made and waited for, by `id()`. A transform clears this."""
    node_counts: Mapping[Kind, int] = field(default_factory=dict)
    """Those of the graph that a GPU has sampled, which bound the ready input nodes."""
    lookups: dict[tuple[FeatureKey, int], Lookup | None] = field(default_factory=dict)
    """Those that were begun with the sampling, by feature and by the `id()` of the ready ids."""
    holder: Gpu | None = None
    """If set, `ready` has every tensor of the batch, and they are all on this GPU."""
    copies: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Tensors that are on their way to a GPU, each with its copy there, by `id()`."""

    def mark_ready(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            self.ready[id(tensor)] = tensor
            if self.holder and not self.holder.holds(tensor):
                self.holder = None

    def spend(self, name: str, since: float) -> None:
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - since

    def run(self, stages: Iterable[Stage]) -> Job:
        for stage in stages:
            self.stage, start = stage.name, time.perf_counter()
            stage(self)
            self.spend(stage.name, start)
        return self


class Stage(ABC):
    """Any stage but a `Transform` can run on any thread, in any order, and more than once."""

    name: str

    @abstractmethod
    def __call__(self, job: Job) -> None: ...

    def minibatch(self, job: Job) -> MiniBatch:
        if not isinstance(job.batch, MiniBatch):
            raise TypeError(
                f"{self.name} needs a MiniBatch, but a transform before it returned "
                f"{type(job.batch).__name__}"
            )
        return job.batch


class Sampling(Stage):
    """Decides which nodes a batch has, so the prefetcher runs it too, on a shallow copy.

    It must replace the batch's attributes, and not change them in place.
    """

    graph: Topology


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
    def __init__(self, sampler: NeighborSampler, name: str) -> None:
        self.graph, self.sampler, self.name = sampler.graph, sampler, name

    def on(self, device: Gpu, loads_edge_ids: bool) -> Sampling:
        """This stage with a GPU's kernels, or as it is where there are none."""
        from featstore.sampling.gpu_neighbor import GpuNeighborSampler  # Triton is optional.

        sampler = GpuNeighborSampler.like(self.sampler, device, loads_edge_ids)
        return SampleOnGpu(sampler, self.name) if sampler else self

    def __call__(self, job: Job) -> None:
        batch = self.minibatch(job)
        nodes, batch.compacted_seeds = compact(self.graph, batch.seeds)
        sampler, key = self.sampler, job.key
        if sampler.picker.lifetime != 1:
            sampler, key = sampler.at_step(job.number), job.run_key
        batch.sampled_subgraphs = sampler.sample(nodes, key)
        batch.input_nodes = batch.sampled_subgraphs[0].original_row_node_ids


class SampleOnGpu(Sampling):
    """Samples one batch when it is called. A loader gives it several at once; see `groups`."""

    takes_items = False
    """Whether the rest of the batch may go to the GPU now, as no later stage needs it here."""

    def __init__(self, sampler: GpuNeighborSampler, name: str) -> None:
        self.graph, self.sampler, self.name = sampler.graph, sampler, name

    def __call__(self, job: Job) -> None:
        device, seeds = self.sampler.device.for_ids, self.seeds_of(job)
        try:
            with device.queueing():
                padded = self.sampler.queue([seeds], [job.key], device)
                device.wait()
                self.attach(job, padded.cut()[0], device)
        finally:
            device.wait()

    def seeds_of(self, job: Job) -> Seeds:
        batch = self.minibatch(job)
        nodes, batch.compacted_seeds = compact(self.graph, batch.seeds)
        return checked_seeds(self.graph, nodes)

    def attach(self, job: Job, sample: Sample, device: Gpu) -> None:
        """Puts the sample in the batch. The caller must wait for `device` before anyone uses it."""
        batch, tensors = job.batch, sample.tensors.copy()

        def upload(tensor: Tensor) -> Tensor:
            tensors.append(device.upload(tensor))
            return tensors[-1]

        batch.sampled_subgraphs = batch.input_nodes = None
        if self.takes_items:
            map_tensors(batch, upload)
            job.holder = self.sampler.device
        batch.sampled_subgraphs = sample.layers
        batch.input_nodes = sample.layers[0].original_row_node_ids
        job.node_counts = self.graph.node_counts
        job.ready.update(zip(map(id, tensors), tensors, strict=True))


@dataclass(eq=False)
class ExcludeSeedEdges(Stage):
    """It only takes edges away, so the prefetcher loses nothing by leaving it out."""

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
        if job.holder is (device := open_device(self.device)):
            return
        copies, job.copies, job.holder = job.copies, {}, None

        def upload(tensor: Tensor) -> Tensor:
            # Uploading a tensor that is there would put the side stream behind training.
            is_there = id(tensor) in job.ready and device.holds(tensor)
            return tensor if is_there else device.upload(tensor)

        try:
            job.batch = map_tensors(job.batch, upload, copies)
            if not isinstance(job.batch, MiniBatch | dict | list | tuple | torch.Tensor):
                job.batch = job.batch.to(device.torch_device)  # Such as a transform's PyG Data.
            elif isinstance(job.batch, MiniBatch):
                move_foreign_layers(job.batch, device.torch_device)
        finally:
            device.wait_for()


@dataclass(eq=False)
class BeginCopy(Stage):
    """Goes before the fetches, so that the batch shares one copy and one wait with their ids."""

    device: Gpu

    name = CopyTo.name

    def __call__(self, job: Job) -> None:
        def upload(tensor: Tensor) -> Tensor:
            if can_pack(tensor) and not self.device.holds(tensor):
                job.copies[id(tensor)] = tensor, self.device.upload(tensor)
            return tensor

        with self.device.queueing():
            map_tensors(job.batch, upload)


class Transform(Stage):
    name = "transform"

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, job: Job) -> None:
        job.ready.clear()
        job.holder = None
        job.transforms += 1
        with keys_from(job.key, self.name, job.transforms):
            job.batch = self.function(job.batch)
        if job.batch is None:
            raise TypeError(f"the transform {self.function!r} returned None instead of the batch")


class EndOfUserSampler(Transform):
    """Ends the transforms of a user's sampler. The prefetcher cannot run those a second time."""


FeatureNames = Sequence[str] | Mapping[str, Sequence[str]]


def feature_keys(domain: str, names: FeatureNames | None) -> list[FeatureKey]:
    return [
        FeatureKey(domain, kind, name)
        for kind, own in by_type(names or ()).items()
        for name in ([own] if isinstance(own, str) else own)
    ]


@dataclass(eq=False)
class FetchFeature(Stage):
    store: FeatureStore
    keys: list[FeatureKey]
    device: torch.device = CPU
    """Where the pipeline goes, for features with no device of their own."""
    dtype: torch.dtype | None = None
    aggregate: Reduction | None = None

    name = "fetch_feature"

    def __post_init__(self) -> None:
        if not isinstance(self.store, FeatureStore):
            raise TypeError(f"expected an fs.FeatureStore, not {type(self.store).__name__}")
        if self.aggregate is not None:
            check_reduction(self.aggregate)
            if any(key.type is not None for key in self.keys):
                raise ValueError("aggregate= does not support typed graphs; fetch without it")

    def __call__(self, job: Job) -> None:
        batch = self.minibatch(job)
        job.versions[self] = self._versions()  # Before reading, so that no update slips between.
        for key in self.keys:
            name = key.name if key.type is None else (key.type, key.name)
            if key.domain == "edge":
                rows = [self._read(job, key, ids) for ids in _edge_ids(batch, key)]
                batch.edge_features = batch.edge_features or [{} for _ in rows]
                for features, part in zip(batch.edge_features, rows, strict=True):
                    features[name] = part
            elif self.aggregate is None:
                batch.node_features = batch.node_features or {}
                batch.node_features[name] = self._read(job, key, _node_ids(batch, key))
            else:
                batch.aggregated_features = batch.aggregated_features or {}
                batch.aggregated_features[key.name] = self._aggregate(job, key, self.aggregate)
        vars(batch).pop("blocks", None)

    def look_up(self, job: Job, queue: Gpu) -> None:
        """Begins to look up a batch that `queue` has sampled. Wait for that before the fetch."""
        for key in self.keys:
            with contextlib.suppress(KeyError, ValueError):  # The fetch raises it in its turn.
                if reads_its_tiers(feature := self.store[key]):
                    for ids in _ids_by_layer(job.batch, key):
                        # An earlier fetch's lookup must live until its kernel has run.
                        if (key, id(ids)) not in job.lookups:
                            job.lookups[key, id(ids)] = feature._cache.look_up(queue, ids)

    def is_stale(self, job: Job) -> bool:
        return job.versions[self] != self._versions()

    def _versions(self) -> list[tuple[int, int]]:
        return list(map(self.store.version, self.keys))

    def _read(self, job: Job, key: FeatureKey, ids: Tensor) -> Tensor:
        feature = self.store[key]
        if reads_its_tiers(feature):
            rows = feature.read(_as_ready_ids(job, key, ids), device=self.device, dtype=self.dtype)
            job.mark_ready(rows)
            return rows
        rows, job.holder = self.store.read(*key, ids), None
        return rows if self.dtype is None else rows.to(self.dtype)

    def _aggregate(self, job: Job, key: FeatureKey, reduce: Reduction) -> Aggregated:
        batch = self.minibatch(job)
        feature, ids = self.store[key], _node_ids(batch, key)
        if not reads_its_tiers(feature):
            raise TypeError(
                f"aggregate= needs an fs.Feature, but {key.name!r} is read by "
                f"{type(feature).__name__}.read; fetch it in a fetch_feature of its own"
            )
        csc = batch.sampled_subgraphs[0].sampled_csc if batch.sampled_subgraphs else None
        if not isinstance(csc, CSCFormatBase):
            raise ValueError("aggregate= needs a sampled layer; put sample_neighbor before it")
        layer = _as_ready_ids(job, key, ids, csc.indptr, csc.indices), csc.indptr, csc.indices
        results = feature.aggregate(*layer, reduce, device=self.device, dtype=self.dtype)
        job.mark_ready(*results)
        return results


def _as_ready_ids(job: Job, key: FeatureKey, ids: Tensor, *edges: Tensor) -> Tensor | ReadyGpuIds:
    if not job.ready.keys() >= {id(ids), *map(id, edges)}:
        return ids
    stop = job.node_counts.get(key.type) if key.domain == "node" else None
    return ReadyGpuIds(ids, stop, job.lookups.pop((key, id(ids)), None))


def reads_its_tiers(feature: object) -> TypeGuard[Feature]:
    """False for a user's own feature, and for a subclass with a `read` of its own."""
    return isinstance(feature, Feature) and type(feature).read is Feature.read


def wanted_ids(batch: MiniBatch, key: FeatureKey) -> Ids:
    """Every id that a batch reads from a feature."""
    parts = [flat_ids(as_integers(ids, "ids")) for ids in _ids_by_layer(batch, key)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _ids_by_layer(batch: MiniBatch, key: FeatureKey) -> list[Tensor]:
    return _edge_ids(batch, key) if key.domain == "edge" else [_node_ids(batch, key)]


def _node_ids(batch: MiniBatch, key: FeatureKey) -> Tensor:
    """With no sampler, the seeds are the nodes."""
    return _of_type(batch.seeds if batch.input_nodes is None else batch.input_nodes, key)


def _edge_ids(batch: MiniBatch, key: FeatureKey) -> list[Tensor]:
    given = [batch.edge_ids(layer) for layer in range(batch.num_layers())]
    return [_of_type(ids, key) for ids in given or [None]]


def _of_type(ids: Any, key: FeatureKey) -> Tensor:
    if ids is None:
        raise ValueError(f"the batch has no {key.domain}s to fetch {key.name!r} for")
    if isinstance(ids, Mapping) != (key.type is not None):
        raise ValueError("give feature keys as a dict by type for a typed batch, else as a list")
    own: Tensor | None = ids if key.type is None else ids.get(key.type)
    return torch.empty(0, dtype=torch.int64) if own is None else own


class Schedule:
    """A pipe's stages in five parts. Transforms divide them, as those run once and in order.

    Attributes:
        head: Up to the last transform before our samplers. It may choose nodes, so it runs once.
        middle: Up to the last transform before the first fetch.
        sampling: Up to that fetch.
        fetching: Up to the next transform. It runs again if the features change.
        tail: The rest. It runs on the thread that trains, on batches that are known to be fresh.
        samplers: The stages that the prefetcher runs early, to learn which rows a batch will read.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        ordered = _with_devices(_copies_last(_sampling_where_copied(stages)))
        fetch = _first(FetchFeature, ordered)
        own = _after_last(EndOfUserSampler, ordered[:fetch])
        seeding = itertools.takewhile(_leaves_seeds_open, ordered[own:fetch])
        head = own + _after_last(Transform, list(seeding))
        middle = _after_last(Transform, ordered[:fetch])
        tail = fetch + _first(Transform, ordered[fetch:])
        self.head, self.middle = ordered[:head], ordered[head:middle]
        self.sampling, self.fetching = ordered[middle:fetch], ordered[fetch:tail]
        self.tail = ordered[tail:]
        self.samplers: list[Stage] = [s for s in ordered[head:fetch] if isinstance(s, Sampling)]
        self.fetches = [stage for stage in self.fetching if isinstance(stage, FetchFeature)]
        for stage, after in itertools.pairwise(s for s in ordered if s not in self.fetches):
            if isinstance(stage, SampleOnGpu):
                stage.takes_items = _destination(after) is stage.sampler.device
        gpu = _destination(self.fetching[-1]) if self.fetching else HOST
        if isinstance(gpu, Gpu) and not any(isinstance(s, SampleOnGpu) for s in self.sampling):
            self.fetching.insert(0, BeginCopy(gpu))

        devices = [*map(_destination, ordered), *(device for _, device in self.caches().values())]
        self.gpus = [device for device in dict.fromkeys(devices) if device.is_gpu]
        self.device = self.gpus[0] if self.gpus else HOST

    def caches(self) -> Caches:
        """The caches that `fetching` reads."""
        parts = (fetch.store._caches(fetch.keys, fetch.device) for fetch in self.fetches)
        return {key: cache for part in parts for key, cache in part.items()}

    def caches_with_misses(self) -> list[RowCache]:
        """Those of the caches, which must have claimed their bytes, that have rows to fetch."""
        caches = [cache for cache, _ in self.caches().values()]
        return [c for c in caches if not (c.capacity.whole_on_cpu or c.capacity.whole_on_gpu)]

    def in_order(self, stages: list[Stage], jobs: Iterator[Job]) -> Iterator[Job]:
        """Runs `stages` on whichever background thread asks for the next job."""

        def run(job: Job) -> Job:
            self.device.adopt_thread()
            return self.run_here(job, stages)

        return map(run, jobs) if stages else jobs

    def deliver(self, job: Job) -> Any:
        """The last steps, on the thread that trains."""
        for gpu in self.gpus if self.head or self.middle else ():
            gpu.follow_transforms()
        for fetch in self.fetches:
            if fetch.is_stale(job):
                self._hand_over(job)
                job.run(self.fetching)
                break
        return self.run_here(job, self.tail).batch

    def run_here(self, job: Job, stages: Sequence[Stage]) -> Job:
        """Runs stages on a thread where the user's code may see the batch between them."""
        if not self.gpus:
            return job.run(stages)
        self._hand_over(job)
        for stage in stages:
            job.run([stage])
            if not isinstance(stage, Transform):
                self._hand_over(job)
        return job

    def _hand_over(self, job: Job) -> None:
        if job.holder:
            job.holder.hand_over(*job.ready.values())
        elif self.gpus:
            tensors: dict[int, Tensor] = {}
            job.batch = map_tensors(
                job.batch, lambda tensor: tensors.setdefault(id(tensor), tensor)
            )
            for gpu in self.gpus:
                gpu.hand_over(*tensors.values())


def split_at_transforms(stages: Iterable[Stage]) -> list[tuple[bool, list[Stage]]]:
    """Consecutive transforms (marked True), and the consecutive other stages between them."""
    groups = itertools.groupby(stages, lambda stage: isinstance(stage, Transform))
    return [(is_transform, list(run)) for is_transform, run in groups]


def split_after_gpu_sampler(stages: list[Stage]) -> tuple[list[Stage], list[Stage]]:
    """The stages up to the last sampler if that is a GPU's, or else none; and the rest."""
    stop = _after_last(Sampling, stages)
    stop = stop if stop and isinstance(stages[stop - 1], SampleOnGpu) else 0
    return stages[:stop], stages[stop:]


def _destination(stage: Stage) -> Device:
    return open_device(stage.device) if isinstance(stage, CopyTo) else HOST


def _sampling_where_copied(stages: Sequence[Stage]) -> Iterator[Stage]:
    """A sampler after `copy_to` runs on that device if it can, and its results go there anyway."""
    copy = None
    is_edited_on_host = any(isinstance(stage, ExcludeSeedEdges) for stage in stages)
    keys = [key for stage in stages if isinstance(stage, FetchFeature) for key in stage.keys]
    reads_edges = any(key.domain == "edge" for key in keys)
    for stage in stages:
        if isinstance(stage, CopyTo):
            copy = stage
        elif copy and isinstance(stage, SampleNeighbor) and not is_edited_on_host:
            device = open_device(copy.device)
            stage = stage.on(device, reads_edges) if isinstance(device, Gpu) else stage
        yield stage
        if copy and isinstance(stage, Sampling | EndOfUserSampler):
            yield copy


def _copies_last(stages: Iterable[Stage]) -> list[Stage]:
    """Delays each `copy_to` until the next transform or the end, as samplers need host seeds."""
    ordered: list[Stage] = []
    for _, run in split_at_transforms(stages):
        ordered += [stage for stage in run if not isinstance(stage, CopyTo)]
        ordered += [stage for stage in run if isinstance(stage, CopyTo)][-1:]
    return ordered


def _with_devices(stages: list[Stage]) -> list[Stage]:
    """Tells each fetch the device of the next `copy_to`, or else of the last."""
    copies = [(i, stage.device) for i, stage in enumerate(stages) if isinstance(stage, CopyTo)]
    for i, stage in enumerate(stages):
        if isinstance(stage, FetchFeature) and copies:
            device = next((device for at, device in copies if at > i), copies[-1][1])
            stages[i] = dataclasses.replace(stage, device=device)
    return stages


def _leaves_seeds_open(stage: Stage) -> bool:
    return isinstance(stage, SampleNegative) or not isinstance(stage, Sampling)


def _first(kind: type, stages: Sequence[Stage]) -> int:
    return next((i for i, stage in enumerate(stages) if isinstance(stage, kind)), len(stages))


def _after_last(kind: type, stages: Sequence[Stage]) -> int:
    return len(stages) - _first(kind, stages[::-1])
