"""Run a function on real ranks: processes of their own, joined in a process group.

def add_up(rank, start):  # at module level, so that it pickles
    total = torch.tensor(start + rank)
    dist.all_reduce(total)
    return total.item()

assert run_ranks(add_up, 2, 10) == [21, 21]
"""

import contextlib
import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing


def run_ranks(function, world_size, *args, **options):
    """Return `function(rank, *args)` of each rank, or raise with the first failure's traceback."""
    with start_ranks(function, world_size, *args, **options) as ranks:
        return ranks.results()


@contextlib.contextmanager
def start_ranks(function, world_size, *args, backend="gloo", timeout=60):
    """Like `run_ranks`, for a test that acts while they run. No rank outlives the block."""
    # Ranks fork from a clean server that has imported torch, which saves seconds per test.
    multiprocessing.set_forkserver_preload(["torch", "torch.distributed", "numba"])
    with tempfile.TemporaryDirectory() as directory:
        context = torch.multiprocessing.start_processes(
            _rank_main,
            (function, args, world_size, backend, timeout, Path(directory), dict(os.environ)),
            nprocs=world_size,
            join=False,
            start_method="forkserver",
        )
        try:
            yield Ranks(context, Path(directory), timeout)
        finally:
            for process in context.processes:
                process.kill()
                process.join()


class Ranks:
    def __init__(self, context, directory, timeout):
        self.pids = context.pids()
        self._context, self._directory, self._timeout = context, directory, timeout

    def results(self):
        deadline = time.monotonic() + self._timeout
        while not self._context.join(timeout=0.1):
            if time.monotonic() > deadline:
                raise TimeoutError(f"the ranks were still running after {self._timeout} s")
        files = [self._directory / f"result-{rank}" for rank in range(len(self.pids))]
        return [pickle.loads(file.read_bytes()) for file in files]


class Team:
    """Ranks that stay for many functions, which spares each test their start-up."""

    def __init__(self, world_size, timeout=60):
        self._world_size, self._timeout = world_size, timeout
        self._running, self._pipes = contextlib.ExitStack(), []

    def run(self, function, *args):
        """As `run_ranks`. After a failure, the next function gets fresh ranks."""
        if not self._pipes:
            ends = [multiprocessing.Pipe() for _ in range(self._world_size)]
            self._pipes, theirs = map(list, zip(*ends, strict=True))
            launch = start_ranks(_take_jobs, self._world_size, theirs, timeout=self._timeout)
            self._running.enter_context(launch)
        try:
            for pipe in self._pipes:
                pipe.send_bytes(pickle.dumps((function, args)))
            results = {}
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, self._timeout)
                assert ready, f"the ranks were still running after {self._timeout} s"
                failure, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
                assert not failure, f"rank {self._pipes.index(ready[0])} failed:\n{failure}"
            return [results[pipe] for pipe in self._pipes]
        except BaseException:
            self.stop()
            raise

    def stop(self):
        self._pipes = []
        self._running.close()


def _take_jobs(rank, pipes):
    while True:
        try:
            function, args = pickle.loads(pipes[rank].recv_bytes())
            outcome = None, function(rank, *args)
        except BaseException:
            outcome = traceback.format_exc(), None
        pipes[rank].send_bytes(pickle.dumps(outcome))


def _rank_main(rank, function, args, world_size, backend, timeout, directory, environment):
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    dist.init_process_group(
        backend,
        init_method=(directory / "rendezvous").as_uri(),
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(seconds=timeout),
    )
    result = function(rank, *args)
    (directory / f"result-{rank}").write_bytes(pickle.dumps(result))
    if dist.is_initialized():
        dist.barrier()  # A rank that left early would break its peers' last collective.
        # Old torch joins gloo's threads with the GIL held, which they need to free the last work.
        time.sleep(0.2)
        dist.destroy_process_group()
