"""For functions that run on ranks: smaller groups, random partitions and pretended hosts."""

import contextlib
import os
from unittest import mock

import numpy as np
import torch.distributed as dist

from featstore.runtime import shared_memory


def last_ranks(count):
    """Collective. A group whose ranks are not the global ones, or None for those left out."""
    world = dist.get_world_size()
    group = dist.new_group(list(range(world - count, world)))
    return group if dist.get_rank() >= world - count else None


def random_partition(num_rows, members, seed):
    """Often with zeros."""
    generator = np.random.default_rng(seed)
    cuts = generator.integers(num_rows + 1, size=members - 1)
    cuts[generator.random(members - 1) < 0.25] = generator.choice([0, num_rows])
    return np.diff([0, *sorted(cuts), num_rows]).tolist()


@contextlib.contextmanager
def hosts_of(size):
    """Collective. Within this, only each `size` consecutive ranks can map each other's memory."""
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    first, attach = dist.get_rank() // size * size, shared_memory.attach
    near = tuple(f"/proc/{pid}/" for pid in pids[first : first + size])
    with mock.patch.object(
        shared_memory, "attach", lambda h: attach(h) if h.path.startswith(near) else None
    ):
        yield


def shared_memory_in_use(pid="self"):
    """The names of the store's shared memory that a process has mapped."""
    with open(f"/proc/{pid}/maps") as maps:
        return {line.split()[5] for line in maps if "/memfd:featstore-" in line}
