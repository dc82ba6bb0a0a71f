"""One copy of a graph per host."""

from __future__ import annotations

import itertools
import mmap
import pickle
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch.distributed as dist

from featstore.distributed.communicator import connecting
from featstore.runtime import shared_memory
from featstore.sampling.graph import Graph


class _Packed(NamedTuple):
    """A pickle whose arrays lie in shared memory."""

    pickled: bytes
    handle: shared_memory.Handle
    spans: list[slice]


def share_graph(build: Callable[[], Graph], group: dist.ProcessGroup | None = None) -> Graph:
    """Build a graph once on each host, in memory that all the host's ranks share.

    Every rank of `group` must call this. A graph of mapped files, as `open_dataset` gives, is held
    once without it.

    Args:
        build: Returns the graph. It is called on the first rank of each host, and on any rank that
            cannot map that rank's memory. An error that it raises is raised on every rank.
        group: The ranks that take part. By default, all ranks, or this process alone if
            `torch.distributed` is not initialised.

    Returns:
        The host's copy of the graph.

    Raises:
        TypeError: If `build` does not return a `Graph`.
        RankLostError: If another rank dies, or does not come within the group's timeout.

    Example:
        >>> indptr, indices = torch.tensor([0, 1, 2]), torch.tensor([1, 0])
        >>> fs.share_graph(lambda: fs.Graph.from_csc(indptr, indices)).num_nodes
        2
    """
    with connecting(group or dist.group.WORLD) as communicator:
        # Two ranks are on one host if one can map an empty probe that the other has made.
        held = [shared_memory.SharedMemory(0)]
        probes = communicator.gather("share_graph", held[0].handle)
        visible = (
            rank for rank, probe in enumerate(probes) if shared_memory.attach(probe) is not None
        )
        builder = next(visible, communicator.rank)
        graphs: list[Graph] = []

        def offer() -> _Packed | None:
            return _pack(build(), held) if builder == communicator.rank else None

        offers = communicator.together("share_graph", offer)
        communicator.together(
            "share_graph", lambda: graphs.append(_unpack(offers[builder]) or build())
        )
    communicator.leave()
    return graphs[0]


def _pack(graph: Graph, held: list[shared_memory.SharedMemory]) -> _Packed:
    """Copy `graph` to shared memory, which `held` keeps open until the other ranks have it."""
    if not isinstance(graph, Graph):
        raise TypeError(f"build must return an fs.Graph, not {type(graph).__name__}")
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(graph, protocol=5, buffer_callback=buffers.append)
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    padded = (len(array) + -len(array) % mmap.PAGESIZE for array in arrays)
    *starts, size = itertools.accumulate(padded, initial=0)
    spans = [slice(start, start + len(a)) for start, a in zip(starts, arrays, strict=True)]
    held.append(memory := shared_memory.SharedMemory(size))
    for span, array in zip(spans, arrays, strict=True):
        memory.bytes[span] = array
    return _Packed(pickled, memory.handle, spans)


def _unpack(packed: _Packed | None) -> Graph | None:
    if packed is None or (memory := shared_memory.attach(packed.handle)) is None:
        return None
    graph: Graph = pickle.loads(packed.pickled, buffers=[memory[span] for span in packed.spans])
    return graph
