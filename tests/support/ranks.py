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
import os
import pickle
import tempfile
import time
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
    multiprocessing.set_forkserver_preload(["torch", "torch.distributed"])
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
        dist.destroy_process_group()
