"""A pipe's stages, made ready to run and cut where their order or their thread matters."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from featstore.cache.prefetcher import Caches
from featstore.pipeline.stages import (
    CopyTo,
    ExcludeSeedEdges,
    FetchFeature,
    IdsToHost,
    Job,
    SampleNegative,
    SampleNeighbor,
    Sampling,
    Stage,
    Transform,
)
from featstore.runtime.cuda import open_device
from featstore.runtime.device import HOST
from featstore.sampling.minibatch import map_tensors


class Schedule:
    """A pipe's stages in five consecutive parts, cut where a user's transform sets a limit.

    Attributes:
        head: Up to the last transform before sampling. It may choose the seeds, so it runs once.
        middle: Up to the last transform before the first fetch.
        sampling: Up to that fetch.
        fetching: Up to the next transform. It runs again if the features change.
        tail: The rest. It runs on the thread that trains, on batches that are known to be fresh.
        samplers: The stages that the prefetcher runs early, to learn which rows a batch will read.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        ordered = _with_devices(_copies_last(_sampling_where_copied(stages)))
        fetch = _first(FetchFeature, ordered)
        seeding = itertools.takewhile(_leaves_seeds_open, ordered[:fetch])
        head = _after_last_transform(list(seeding))
        middle = _after_last_transform(ordered[:fetch])
        tail = fetch + _first(Transform, ordered[fetch:])
        self.head, self.middle = ordered[:head], ordered[head:middle]
        self.sampling, self.fetching = ordered[middle:fetch], ordered[fetch:tail]
        self.tail = ordered[tail:]
        self.samplers: list[Stage] = [s for s in ordered[head:fetch] if isinstance(s, Sampling)]
        self.fetches = [stage for stage in self.fetching if isinstance(stage, FetchFeature)]
        last = self.samplers[-1] if self.samplers else None
        if isinstance(last, SampleNeighbor) and last.gpu:
            edges = any(key.domain == "edge" for fetch in self.fetches for key in fetch.keys)
            self.samplers.append(IdsToHost(last.gpu, edges))

        devices = [open_device(stage.device) for stage in ordered if isinstance(stage, CopyTo)]
        devices += [device for _, device in self.caches().values()]
        self.gpus = [device for device in dict.fromkeys(devices) if device.is_gpu]
        self.device = self.gpus[0] if self.gpus else HOST

    def caches(self) -> Caches:
        """The caches that `fetching` reads."""
        parts = (fetch.store._caches(fetch.keys, fetch.device) for fetch in self.fetches)
        return {key: cache for part in parts for key, cache in part.items()}

    def in_order(self, stages: list[Stage], jobs: Iterator[Job]) -> Iterator[Job]:
        """Runs `stages` on whichever background thread asks for the next job."""
        for job in jobs:
            self.device.adopt_thread()
            yield self.run_here(job, stages)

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
        def hand_over(tensor: Tensor) -> Tensor:
            for gpu in self.gpus:
                gpu.hand_over(tensor)
            return tensor

        if self.gpus:
            job.batch = map_tensors(job.batch, hand_over)


def runs(stages: Iterable[Stage]) -> list[tuple[bool, list[Stage]]]:
    """Consecutive transforms (marked True), and the consecutive other stages between them."""
    groups = itertools.groupby(stages, lambda stage: isinstance(stage, Transform))
    return [(is_users, list(run)) for is_users, run in groups]


def _sampling_where_copied(stages: Sequence[Stage]) -> Iterator[Stage]:
    """A sampler after `copy_to` runs on that device if it can, and its results go there anyway."""
    copy = None
    is_edited_on_host = any(isinstance(stage, ExcludeSeedEdges) for stage in stages)
    for stage in stages:
        if isinstance(stage, CopyTo):
            copy = stage
        elif copy and isinstance(stage, SampleNeighbor) and not is_edited_on_host:
            device = open_device(copy.device)
            stage = stage.on(device) if device.is_gpu else stage
        yield stage
        if copy and isinstance(stage, Sampling):
            yield copy


def _copies_last(stages: Iterable[Stage]) -> list[Stage]:
    """Seeds are checked on the host, so a batch stays there until a user could tell."""
    ordered: list[Stage] = []
    for _, run in runs(stages):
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


def _first(kind: type[Stage], stages: Sequence[Stage]) -> int:
    return next((i for i, stage in enumerate(stages) if isinstance(stage, kind)), len(stages))


def _after_last_transform(stages: Sequence[Stage]) -> int:
    return len(stages) - _first(Transform, stages[::-1])
