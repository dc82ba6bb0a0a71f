"""Runs a pipe on background threads, beside training."""

from __future__ import annotations

import contextlib
import copy
import inspect
import operator
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from typing import Any, Literal, SupportsIndex, TypeVar

import torch

from featstore.cache.placement import MOST_BATCHES_AHEAD
from featstore.cache.prefetcher import BATCHES_HELD, IdsOf, Prefetcher
from featstore.dtypes import Ids
from featstore.pipeline import lightning
from featstore.pipeline.epochs import Epochs
from featstore.pipeline.groups import GroupSampler, KeptSamples
from featstore.pipeline.pipe import Pipe, accept_tuning
from featstore.pipeline.stages import (
    FetchFeature,
    Job,
    Sampling,
    Schedule,
    reads_its_tiers,
    split_after_gpu_sampler,
    split_at_transforms,
    wanted_ids,
)
from featstore.runtime import registry
from featstore.runtime.limits import allowed_cores, format_bytes, within_cpu_quota
from featstore.runtime.threads import Replay, ThreadGroup, Workers
from featstore.sampling.minibatch import MiniBatch, tensor_bytes
from featstore.stats import LoaderStats, Stats, WaitClock
from featstore.store import FeatureKey
from featstore_kernels.threads import limit_threads

T = TypeVar("T")
_FEWEST_WORKERS, _MOST_WORKERS = 2, 4
_SAMPLED_AHEAD = 8
# Reading ahead is skipped if an epoch reads fewer rows than this, and under this part of the table.
_FEWEST_ROWS, _SMALLEST_PART = 1 << 14, 1 / 8
_BAD_INPUT = (AttributeError, IndexError, TypeError, ValueError)


class DataLoader:
    """Yields the same batches as iterating `datapipe`, prepared on threads beside training.

    The threads are idle between epochs, and end when the loader is dropped.

    Args:
        datapipe: An `ItemSampler` with its stages.
        num_workers: How many threads prepare batches, one each. 0 chooses two to four.
        lookahead: The most batches whose rows are read ahead from disk. "auto" is as many as the
            budget allows, and 0 turns off reading ahead and the choice of hot rows.
        **ignored: GraphBolt's tuning arguments, which change nothing here.

    Raises:
        TypeError: If `datapipe` is any other iterable. `FeatureStore.prefetch` serves those.
        ValueError: If a count is negative.

    Example:
        >>> graph = fs.Graph.from_edges([0, 1, 2], [1, 2, 3])
        >>> store = fs.FeatureStore({"feat": torch.arange(4.0)})
        >>> pipe = fs.ItemSampler(fs.ItemSet(torch.tensor([1, 3])), batch_size=1)
        >>> pipe = pipe.sample_neighbor(graph, [5]).fetch_feature(store, ["feat"])
        >>> [batch.node_features["feat"] for batch in fs.DataLoader(pipe)]
        [tensor([1., 0.]), tensor([3., 2.])]
    """

    def __init__(
        self,
        datapipe: Pipe,
        num_workers: int = 0,
        lookahead: int | Literal["auto"] = "auto",
        **ignored: Any,
    ) -> None:
        accept_tuning("DataLoader", ignored)
        if not isinstance(datapipe, Pipe):
            raise TypeError(
                f"expected a pipe that starts with fs.ItemSampler, not {type(datapipe).__name__}; "
                "for other iterables, use FeatureStore.prefetch"
            )
        if lookahead != "auto" and not isinstance(lookahead, SupportsIndex):
            raise TypeError(f'lookahead is "auto" or a count, and 0 is off; not {lookahead!r}')
        if min(operator.index(num_workers), 0 if lookahead == "auto" else lookahead) < 0:
            raise ValueError("num_workers and lookahead must not be negative")
        self.datapipe, self._lookahead = datapipe, lookahead
        self._allowed_cores, self._cpu_quota = allowed_cores(), within_cpu_quota(sys.maxsize)
        self._given_workers = num_workers
        self.num_workers = num_workers or min(max(self._cores, _FEWEST_WORKERS), _MOST_WORKERS)
        self._workers = Workers()
        self._paused: Prefetcher | None = None
        """The prefetcher of the last whole epoch, whose sweep can go on in the next."""
        self._kept: KeptSamples | None = None
        self._replay: weakref.ref[Replay[Job]] | None = None
        self._epochs_prefetched = self._batches = 0
        self._most_rows: dict[FeatureKey, int] = {}
        """The largest number of rows that one batch has read, by feature."""
        self._waits = WaitClock()
        registry.loaders.add(self)

    def __init_subclass__(cls, **options: Any) -> None:
        """Wraps an `__iter__` that yields, since its body would not run at Lightning's trial."""
        super().__init_subclass__(**options)
        if inspect.isgeneratorfunction(batches := cls.__iter__):

            def __iter__(self: DataLoader) -> Iterator[Any]:
                is_trial = lightning.answer_trial(self, self.datapipe.epochs)
                return iter(()) if is_trial else batches(self)

            cls.__iter__ = __iter__  # type: ignore[method-assign]

    def __len__(self) -> int:
        return len(self.datapipe.epochs)

    def __iter__(self) -> Iterator[Any]:
        """Start the next epoch. Its work stops as soon as the iterator is dropped."""
        if lightning.answer_trial(self, self.datapipe.epochs):
            return iter(())
        return self._run(Schedule(self.datapipe.stages), self.datapipe.epochs.begin())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.datapipe!r}, num_workers={self.num_workers})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_paused": None, "_kept": None, "_replay": None}

    def set_epoch(self, epoch: int) -> None:
        """Pick the epoch that the next `iter()` runs. By default each runs the one after.

        Args:
            epoch: Its number, from 0. It fixes the order and the samples.

        Raises:
            ValueError: If it is negative.
        """
        self.datapipe.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        """Return where the loader is: a few integers, which count only the batches yielded."""
        return self.datapipe.state_dict()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Have the next `iter()` yield the rest of a saved epoch. Later ones go on from there.

        Args:
            state: What `state_dict` returned.

        Raises:
            ValueError: If it was saved with other items, or another batch size or world size.
        """
        self.datapipe.load_state_dict(state)

    def stats(self) -> LoaderStats:
        """Return the batches so far, how long training has waited, and the samplers' memory."""
        graphs = {s.graph for s in self.datapipe.stages if isinstance(s, Sampling)}
        scratch = sum(graph.scratch.memory_bytes for graph in graphs)
        on_gpu = sum(graph.scratch.most_gpu_bytes for graph in graphs)
        replay = self._replay() if self._replay else None
        held = tensor_bytes([job.batch for job in replay.held()]) if replay else 0
        return LoaderStats(self._batches, self._waits.seconds(), scratch, held, on_gpu)

    def _with_epochs(self, epochs: Epochs) -> DataLoader:
        """For Lightning's ranks: a copy of this loader, over a part of the items."""
        loader, pipe = copy.copy(self), self.datapipe._with_epochs(epochs)
        DataLoader.__init__(loader, pipe, self._given_workers, self._lookahead)
        return loader

    @property
    def _cores(self) -> int:
        return min(torch.get_num_threads(), self._cpu_quota)

    def _run(self, schedule: Schedule, numbers: range) -> Generator[Any, None, None]:
        """Yields the batches with these numbers."""
        out_of_memory = torch.cuda.OutOfMemoryError  # At exit, globals may go before this does.
        epochs = self.datapipe.epochs
        under_way: dict[int, Job] = {}

        def track(job: Job) -> Job:
            under_way[job.number] = job
            return job

        try:
            try:  # A table that fits its cache is loaded here.
                self._waits.begin(lambda: FetchFeature.name if schedule.fetches else Job.stage)
                prefetcher = self._prefetcher_for(schedule) if numbers else None
            finally:
                self._waits.end()
            self._kept = self._kept_samples(schedule, numbers.start) if prefetcher else None
            with ThreadGroup(self._workers) as threads:
                jobs: Iterator[Job] = map(track, epochs.jobs(numbers))
                jobs = schedule.in_order(schedule.head, jobs)
                if prefetcher:
                    jobs = self._start_prefetcher(prefetcher, schedule, jobs, numbers, threads)
                prepared = self._prepare(schedule, jobs, prefetcher, threads)
                for number in numbers:
                    yield self._next(schedule, prepared, number, under_way)
        except out_of_memory as error:
            raise type(error)(f"{error}\n{self._memory_advice()}") from error
        finally:
            under_way.clear()  # A traceback must not keep the coming batches in memory.
        self._paused = prefetcher
        self._epochs_prefetched += prefetcher is not None
        epochs.end()

    def _prepare(
        self,
        schedule: Schedule,
        jobs: Iterator[Job],
        prefetcher: Prefetcher | None,
        threads: ThreadGroup,
    ) -> Iterator[Job]:
        """Runs the stages between the head and the tail, on the workers."""
        kernel_threads = max(self._cores // self.num_workers, 1)
        takes_turns = self._takes_turns(schedule)
        depth, may_sample = self.num_workers + 1, threading.Semaphore(self.num_workers)

        def in_parallel(
            work: Callable[[Job], Job], jobs: Iterator[Job], count: int
        ) -> Iterator[Job]:
            def as_worker(job: Job) -> Job:
                limit_threads(kernel_threads)
                schedule.device.adopt_thread()
                return work(job)

            return threads.map("worker", as_worker, jobs, count, depth, takes_turns)

        def sample_and_fetch(job: Job) -> Job:
            with may_sample:
                job.run(sampling)
            if prefetcher is None:
                return job.run(schedule.fetching)
            job.stage, start = "disk", time.perf_counter()
            prefetcher.wait_for(job.number)
            job.spend(job.stage, start)
            prefetcher.finish(job.run(schedule.fetching).number)
            return job

        for is_transform, stages in split_at_transforms(schedule.middle):
            if is_transform:
                jobs = schedule.in_order(stages, jobs)
            else:
                jobs = in_parallel(partial(Job.run, stages=stages), jobs, self.num_workers)
        grouped, sampling = split_after_gpu_sampler(schedule.sampling)
        may_wait = schedule.caches_with_misses()
        # After a transform, a job comes only once it is ready, which may wait for those before it.
        if not grouped or (prefetcher and schedule.head):
            sampling = schedule.sampling
        elif prefetcher and may_wait:
            sampler = GroupSampler(grouped, self._kept)
            jobs = sampler.one_by_one(jobs, prefetcher.wait_for, schedule.fetches)
        else:
            jobs = GroupSampler(grouped).overlapped(jobs)
        # With a thread each, all the batches under way can share a pass over a file.
        return in_parallel(sample_and_fetch, jobs, depth if may_wait else self.num_workers)

    def _takes_turns(self, schedule: Schedule) -> bool:
        """Whether the workers should rest while the loop trains, and work while it waits.

        If torch has a thread on every core, a worker beside training holds up one of them, and the
        others wait for that. This costs more than it saves, unless batches wait for something
        other than the CPU: a GPU, a disk, or code of the user's that we know nothing about.
        """
        caches = [cache for cache, _ in schedule.caches().values()]
        are_ours = all(reads_its_tiers(f.store[key]) for f in schedule.fetches for key in f.keys)
        in_memory = are_ours and all(cache.tiers and not cache.tiers.fetcher for cache in caches)
        uses_gpu = schedule.gpus or torch.cuda.is_initialized()
        fills_cores = self._cores >= min(self._allowed_cores, self._cpu_quota)
        is_cpu_work = in_memory and not (uses_gpu or schedule.head or schedule.middle)
        return is_cpu_work and fills_cores and not self._given_workers

    def _prefetcher_for(self, schedule: Schedule) -> Prefetcher | None:
        """None if the epoch has nothing to read ahead."""
        epochs = self.datapipe.epochs
        if self._lookahead != "auto":
            ahead = operator.index(self._lookahead)
        elif self._epochs_prefetched and self._most_rows and self._reads_little(schedule):
            ahead = 0
        else:
            ahead = min(BATCHES_HELD if schedule.head else MOST_BATCHES_AHEAD, len(epochs))
        paused, self._paused = self._paused, None
        prefetcher = (ahead and paused) or Prefetcher(schedule.caches, ahead, epochs.shuffle)
        return prefetcher if prefetcher.is_needed() else None

    def _kept_samples(self, schedule: Schedule, first: int) -> KeptSamples | None:
        """Where a GPU's early samples wait until they are due. The largest cache gives the room."""
        grouped, _ = split_after_gpu_sampler(schedule.sampling)
        caches = schedule.caches_with_misses() if grouped and not schedule.head else []
        lender = max(caches, key=lambda cache: cache.granted.gpu, default=None)
        if lender is None or not lender.capacity.gpu_slots:
            return None
        kept = self._kept
        goes_on = kept and kept.lender is lender and kept.has(first)
        return kept if goes_on else KeptSamples(lender)

    def _reads_little(self, schedule: Schedule) -> bool:
        return all(
            self._most_rows.get(key, 0) * len(self.datapipe.epochs)
            < min(_FEWEST_ROWS, _SMALLEST_PART * cache.source.num_rows)
            for key, (cache, _) in schedule.caches().items()
        )

    def _start_prefetcher(
        self,
        prefetcher: Prefetcher,
        schedule: Schedule,
        jobs: Iterator[Job],
        numbers: range,
        threads: ThreadGroup,
    ) -> Iterator[Job]:
        """Starts the prefetcher, for which each batch is sampled early. Returns the jobs to run."""
        epochs, most_rows, count = self.datapipe.epochs, self._most_rows, self.num_workers
        samples = self._kept
        # A user's transform must run once, so the batches that one may have changed are kept.
        replay = Replay(jobs, numbers.start) if schedule.head else None
        self._replay = weakref.ref(replay) if replay else None

        def jobs_from(first: int) -> Iterator[Job]:
            if replay:
                kept = replay.peek_from(first)
                return (Job(j.number, j.key, copy.copy(j.batch), j.run_key) for j in kept)
            # Only a training loader is likely to be run again, and so looks past its epoch.
            goes_on = epochs.shuffle and (self._epochs_prefetched or prefetcher.has_profiled)
            return epochs.jobs(range(first, sys.maxsize if goes_on else numbers.stop))

        def ids_of(batch: MiniBatch, key: FeatureKey) -> Ids:
            ids = wanted_ids(batch, key)
            most_rows[key] = max(most_rows.get(key, 0), len(ids))
            return ids

        def upcoming(first: int, digest: Callable[[IdsOf], T], threads: ThreadGroup) -> Iterator[T]:
            def sample(job: Job) -> T:
                schedule.device.adopt_thread()
                return digest(partial(ids_of, job.run(samplers).batch))

            grouped, samplers = split_after_gpu_sampler(schedule.samplers)
            jobs = jobs_from(first)
            jobs = GroupSampler(grouped, samples).for_prefetcher(jobs) if grouped else jobs
            # A bad batch ends the lookahead. A worker raises its error when it samples it again.
            with contextlib.suppress(*_BAD_INPUT):
                yield from threads.map("sampler", sample, jobs, count, _SAMPLED_AHEAD)

        prefetcher.start(threads, numbers.start, upcoming, schedule.device)
        return replay.take_from(numbers.start, prefetcher.wait_for) if replay else jobs

    def _next(
        self, schedule: Schedule, prepared: Iterator[Job], number: int, under_way: dict[int, Job]
    ) -> Any:
        """Waits for batch `number`, and takes its job out of `under_way`."""
        blame: dict[str, float] = {}
        try:
            start = self._waits.begin(lambda: under_way.get(number, Job).stage)
            job = next(prepared)
            # A wait is shared out among the stages by the time that each spent on this batch.
            share = (time.perf_counter() - start) / (sum(job.seconds.values()) or 1)
            blame = {name: seconds * share for name, seconds in job.seconds.items()}
            job.seconds = blame  # Later stages run here, so all their time is waiting.
            batch = schedule.deliver(job)
        finally:
            self._waits.end(blame)
        del under_way[number]
        self._batches += 1
        self.datapipe.epochs.mark_delivered(job.number)
        return batch

    def _memory_advice(self) -> str:
        stores = {s.store for s in self.datapipe.stages if isinstance(s, FetchFeature)}
        stats = Stats.total(store.stats() for store in stores)
        return (
            f"featstore's GPU tier holds {format_bytes(stats.gpu.memory_bytes)} and its CPU tier "
            f"{format_bytes(stats.cpu.memory_bytes)}, and up to {self.num_workers + 1} batches are "
            "on their way to the GPU. Lower gpu_cache (store.resize does it without a restart), "
            "then num_workers, the batch size or the fanouts."
        )
