"""Runs a pipe on background threads, beside training."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import operator
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from typing import Any, Literal, SupportsIndex

import torch

from featstore.cache.lookahead import Lookahead
from featstore.pipeline import lightning, tuning
from featstore.pipeline.epochs import Epochs
from featstore.pipeline.fetch import FetchFeature
from featstore.pipeline.pace import Pace
from featstore.pipeline.pipe import Pipe
from featstore.pipeline.planner import Planner
from featstore.pipeline.route import Route, runs
from featstore.pipeline.stages import Job, Sampling
from featstore.runtime import registry
from featstore.runtime.limits import format_bytes, within_cpu_quota
from featstore.runtime.threads import OrderedMap
from featstore.stats import LoaderStats, Stats
from featstore_kernels.threads import limit_threads

_FEWEST_WORKERS, _MOST_WORKERS = 2, 4


class DataLoader:
    """Yields the same batches as iterating `datapipe`, prepared ahead of time where that gains.

    Args:
        num_workers: threads that each prepare a whole batch. 0 chooses for the machine.
        lookahead: the most batches whose rows are read ahead from disk. "auto" is as many as the
            budget allows, and 0 turns all planning off.
    """

    def __init__(
        self,
        datapipe: Pipe,
        num_workers: int = 0,
        lookahead: int | Literal["auto"] = "auto",
        **ignored: Any,
    ) -> None:
        tuning.accept("DataLoader", ignored)
        if not isinstance(datapipe, Pipe):
            raise TypeError(
                f"expected a pipe that starts with fs.ItemSampler, not {type(datapipe).__name__}; "
                "for other iterables, use FeatureStore.prefetch"
            )
        if lookahead != "auto" and not isinstance(lookahead, SupportsIndex):
            raise TypeError(f'lookahead is "auto" or a count, and 0 is off; not {lookahead!r}')
        ahead = None if lookahead == "auto" else operator.index(lookahead)
        if min(operator.index(num_workers), ahead or 0) < 0:
            raise ValueError("num_workers and lookahead must not be negative")
        self.datapipe, self._lookahead = datapipe, lookahead
        automatic = min(max(_cores(), _FEWEST_WORKERS), _MOST_WORKERS)
        self.num_workers = num_workers or automatic
        self._planner = Planner(datapipe.epochs, ahead, self.num_workers)
        self._pace = Pace()
        self._batches = 0
        self._wait_seconds: dict[str, float] = {}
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
        return len(self.datapipe)

    def __iter__(self) -> Iterator[Any]:
        """The next epoch. Its threads end with it, or as soon as the iterator is dropped."""
        if lightning.answer_trial(self, self.datapipe.epochs):
            return iter(())
        return self._run(Route(self.datapipe.stages), self.datapipe.epochs.begin())

    def with_epochs(self, epochs: Epochs) -> DataLoader:
        """For Lightning's ranks: a copy of this loader, over a share of the items."""
        share, pipe = copy.copy(self), self.datapipe.with_epochs(epochs)
        DataLoader.__init__(share, pipe, self.num_workers, self._lookahead)
        return share

    def set_epoch(self, epoch: int) -> None:
        self.datapipe.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        """Where the loader is: a few integers, which count only the batches that it has yielded."""
        return self.datapipe.state_dict()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next `iter()` yields the rest of the saved epoch, and later ones go on from there."""
        self.datapipe.load_state_dict(state)

    def stats(self) -> LoaderStats:
        graphs = {s.graph for s in self.datapipe.stages if isinstance(s, Sampling)}
        scratch = sum(graph.scratch.memory_bytes for graph in graphs)
        return LoaderStats(self._batches, self._wait_seconds.copy(), scratch)

    def _run(self, route: Route, numbers: range) -> Generator[Any, None, None]:
        if numbers:
            yield from self._batches_of(route, numbers)
        self.datapipe.epochs.end()

    def _batches_of(self, route: Route, numbers: range) -> Generator[Any, None, None]:
        out_of_memory = torch.cuda.OutOfMemoryError  # At exit, globals may go before this does.
        try:
            # The lookahead stops first, which frees any worker that is waiting for it.
            with contextlib.ExitStack() as workers, self._planner.plan(route, numbers) as planned:
                jobs, lookahead = planned
                if lookahead or route.needs_threads:
                    prepared = self._start(route, jobs, lookahead, workers)
                else:
                    prepared = self._pace.timed(self._paced(route, jobs, workers))
                for _ in numbers:
                    yield self._next(route, prepared)
        except out_of_memory as error:
            raise type(error)(f"{error}\n{self._memory_advice()}") from error

    def _paced(
        self, route: Route, jobs: Iterator[Job], workers: contextlib.ExitStack
    ) -> Iterator[Job]:
        stages = route.middle + route.sampling + route.fetching
        while True:
            if self._pace.on_threads:
                # Ctrl-C may have come between the end of a stretch and the choice of the next.
                stretch = itertools.islice(jobs, max(self._pace.left, 1))
                yield from self._start(route, stretch, None, workers)
                workers.close()
            elif torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
                yield next(jobs).run(stages)
            else:
                with torch.inference_mode(False):  # Which enables gradients too, as on a thread.
                    job = next(jobs).run(stages)
                yield job

    def _start(
        self,
        route: Route,
        jobs: Iterator[Job],
        lookahead: Lookahead | None,
        workers: contextlib.ExitStack,
    ) -> Iterator[Job]:
        kernel_threads = max(_cores() // self.num_workers, 1)

        def in_parallel(work: Callable[[Job], Job], jobs: Iterator[Job]) -> Iterator[Job]:
            def as_worker(job: Job) -> Job:
                limit_threads(kernel_threads)
                route.device.adopt_thread()
                return work(job)

            results = OrderedMap(as_worker, jobs, self.num_workers, self.num_workers + 1)
            return iter(workers.enter_context(contextlib.closing(results)))

        def finish(job: Job) -> Job:
            job.run(route.sampling)
            if lookahead is None:
                return job.run(route.fetching)
            start = time.perf_counter()
            lookahead.wait_for(job.number)
            job.spend("disk", start)
            lookahead.finish(job.run(route.fetching).number)
            return job

        for is_users, stages in runs(route.middle):
            if is_users:
                jobs = route.in_order(stages, jobs)
            else:
                jobs = in_parallel(partial(Job.run, stages=stages), jobs)
        return in_parallel(finish, jobs)

    def _next(self, route: Route, prepared: Iterator[Job]) -> Any:
        start = time.perf_counter()
        job = next(prepared)
        # A wait is shared out among the stages by the time that each spent on this batch.
        share = (time.perf_counter() - start) / (sum(job.seconds.values()) or 1)
        for name, seconds in job.seconds.items():
            self._wait_seconds[name] = self._wait_seconds.get(name, 0.0) + seconds * share
        job.seconds = self._wait_seconds  # What is left to do is waited for in full.
        batch = route.deliver(job)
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


def _cores() -> int:
    return within_cpu_quota(torch.get_num_threads())
