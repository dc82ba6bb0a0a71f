"""One copy of a graph per host."""

from __future__ import annotations

import itertools
import mmap
import pickle
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch.distributed as dist

from featstore.distributed.channel import connecting
from featstore.runtime import shared_memory
from featstore.sampling.graph import Graph


class _Packed(NamedTuple):
    """A pickle whose arrays lie in shared memory."""

    pickled: bytes
    handle: shared_memory.Handle
    spans: list[slice]


def share_graph(build: Callable[[], Graph], group: dist.ProcessGroup | None = None) -> Graph:
    """Collective. Calls `build` on the first rank of each host, and gives all its ranks that copy.

    A graph of mapped files, as `open_dataset` gives, is held once without this.
    """
    with connecting(group or dist.group.WORLD) as channel:
        held = [shared_memory.SharedMemory(0)]
        probes = channel.gather("share_graph", held[0].handle)
        visible = (
            rank for rank, probe in enumerate(probes) if shared_memory.attach(probe) is not None
        )
        builder = next(visible, channel.rank)
        graphs: list[Graph] = []

        def offer() -> _Packed | None:
            return _pack(build(), held) if builder == channel.rank else None

        offers = channel.together("share_graph", offer)
        channel.together("share_graph", lambda: graphs.append(_unpack(offers[builder]) or build()))
    channel.leave()
    return graphs[0]


def _pack(graph: Graph, held: list[shared_memory.SharedMemory]) -> _Packed:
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
