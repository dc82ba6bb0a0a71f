"""Samples a loader's batches on a GPU in groups, which share their launches, copies and waits."""

from __future__ import annotations

import copy
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from featstore.cache.row_cache import RowCache
from featstore.pipeline.stages import FetchFeature, Job, SampleOnGpu, Stage
from featstore.runtime.devices import Gpu
from featstore.sampling.minibatch import map_tensors

if TYPE_CHECKING:
    from featstore.sampling.gpu_neighbor import Sample, Seeds

_accounting = threading.Lock()

Group = list[tuple[Job, "Seeds"]]
Steps = Iterator[bool]
"""Queues a group's work, and yields True wherever the device must finish that before it goes on."""


class KeptSamples:
    """Keeps what a GPU has sampled for the prefetcher until it is due, as far as a budget allows.

    A sample depends only on its key and its seeds. So one that is lost is simply drawn again.
    """

    def __init__(self, lender: RowCache) -> None:
        self.lender, self.memory_bytes = lender, 0
        self._samples: dict[int, tuple[int, Seeds, Sample, int]] = {}
        lender.lend_gpu_bytes()
        lender.borrowers.add(self)

    def keep(self, job: Job, seeds: Seeds, sample: Sample) -> None:
        size, lender = sum([tensor.nbytes for tensor in sample.tensors]), self.lender
        with _accounting:
            taken = sum([own.memory_bytes for own in lender.borrowers.alive()])
            if job.number not in self._samples and taken + size <= lender.capacity.lent_bytes:
                self._samples[job.number] = job.key, seeds, sample, size
                self.memory_bytes += size

    def has(self, number: int) -> bool:
        return number in self._samples

    def find(self, job: Job, seeds: Seeds) -> Sample | None:
        if (kept := self._samples.get(job.number)) is None:
            return None
        key, own, sample, _ = kept
        is_same = key == job.key and all(own[k].tobytes() == seeds[k].tobytes() for k in seeds)
        return sample if is_same else None

    def clear(self, stop: float = math.inf) -> None:
        """Drops the samples of the batches before number `stop`."""
        with _accounting:
            for number in [number for number in self._samples if number < stop]:
                self.memory_bytes -= self._samples.pop(number)[-1]


class GroupSampler:
    """Runs some stages that end with a GPU's sampler, as an iterator over jobs.

    Any thread may advance it. A job's tensors are finished when it is yielded, and its error is
    raised in its turn.
    """

    def __init__(self, stages: Sequence[Stage], kept: KeptSamples | None = None) -> None:
        *self._before, last = stages
        assert isinstance(last, SampleOnGpu)
        self._stage, self._sampler, self._kept = last, last.sampler, kept

    def overlapped(self, jobs: Iterator[Job]) -> Iterator[Job]:
        """For batches whose rows are in memory. This adds no wait to that of each batch's read.

        Each step is queued with the gathers, a whole group before its results are needed. So the
        wait for one of those gathers has covered it.
        """
        device = self._sampler.device
        return self._run(jobs, lambda group: self._for_training(group, device), device, ahead=True)

    def one_by_one(
        self, jobs: Iterator[Job], wait_for: Callable[[int], None], fetches: Sequence[FetchFeature]
    ) -> Iterator[Job]:
        """For batches that wait for a disk. A group begins after `wait_for(its first number)`.

        Their reads need the host, so the group's ids are looked up here, with one wait for all.
        """
        device = self._sampler.device.for_ids

        def steps(group: Group) -> Steps:
            wait_for(group[0][0].number)
            return self._for_training(group, device, fetches)

        return self._run(jobs, steps, device, ahead=False)

    def for_prefetcher(self, jobs: Iterator[Job]) -> Iterator[Job]:
        """The batches get only the ids that features are read by, on the host."""
        device = self._sampler.device.for_ids

        def on_host(layer: Any) -> Any:
            layer = copy.copy(layer)
            layer.original_edge_ids = map_tensors(layer.original_edge_ids, device.download)
            return layer

        def steps(group: Group) -> Steps:
            samples = yield from self._sample(group, device)
            for (job, _), (layers, _) in zip(group, samples, strict=True):
                nodes = layers[0].original_row_node_ids
                job.batch.input_nodes = map_tensors(nodes, device.download)
                if self._sampler.loads_edge_ids:
                    job.batch.sampled_subgraphs = list(map(on_host, layers))
            yield True
            if self._kept:
                for (job, seeds), sample in zip(group, samples, strict=True):
                    self._kept.keep(job, seeds, sample)

        return self._run(jobs, steps, device, ahead=False)

    def _for_training(
        self, group: Group, device: Gpu, fetches: Sequence[FetchFeature] = ()
    ) -> Steps:
        samples = yield from self._sample(group, device)
        if self._kept:
            self._kept.clear(group[-1][0].number + 1)
        for (job, _), sample in zip(group, samples, strict=True):
            self._stage.attach(job, sample, device)
        for fetch, (job, _) in itertools.product(fetches, group):
            fetch.look_up(job, device)
        yield True

    def _sample(self, group: Group, device: Gpu) -> Generator[bool, None, list[Sample]]:
        kept = [self._kept.find(*member) if self._kept else None for member in group]
        new: Iterator[Sample] = iter(())
        if rest := [member for member, own in zip(group, kept, strict=True) if own is None]:
            keys = [job.key for job, _ in rest]
            padded = self._sampler.queue([seeds for _, seeds in rest], keys, device)
            yield True
            new = iter(padded.cut())
        return [own or next(new) for own in kept]

    def _run(
        self, jobs: Iterator[Job], begin: Callable[[Group], Steps], device: Gpu, ahead: bool
    ) -> Iterator[Job]:
        """Takes each group through its steps. With `ahead`, a new group joins at every step."""
        errors: list[Exception] = []
        groups, mark = self._groups(jobs, errors), 0
        under_way: deque[tuple[Group, Steps]] = deque()
        try:
            while True:
                start = time.perf_counter()
                device.adopt_thread()
                if (ahead or not under_way) and (group := next(groups, None)):
                    under_way.append((group, begin(group)))
                if not under_way:
                    break
                device.wait_for(mark)
                try:
                    with device.queueing():
                        has_ended = [not next(steps, False) for _, steps in under_way]
                finally:
                    mark = device.mark()
                if has_ended[0]:
                    group, _ = under_way.popleft()
                    group[0][0].spend(self._stage.name, start)
                    while group:  # A batch's memory must not be held for the rest of its group.
                        yield group.pop(0)[0]
        finally:
            if under_way:  # The queued kernels read a graph that may be unlocked after this.
                device.wait_for(mark)
        if errors:
            raise errors.pop()

    def _groups(self, jobs: Iterator[Job], errors: list[Exception]) -> Iterator[Group]:
        """Groups end at multiples of their size, so that every run over the jobs has the same."""
        group: Group = []
        size = 0
        try:
            for job in jobs:
                group.append((job, seeds := self._stage.seeds_of(job.run(self._before))))
                size = size if len(group) > 1 else self._sampler.batches_together(seeds)
                if (job.number + 1) % size == 0:
                    yield group
                    group = []
        except Exception as error:
            errors.append(error)
        if group:
            yield group
