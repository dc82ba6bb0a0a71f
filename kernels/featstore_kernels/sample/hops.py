"""Every pass of every hop in one call, for samples so small that the calls would cost the most."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from featstore_kernels.csc import Integers, expand_columns
from featstore_kernels.intrinsics import kernel
from featstore_kernels.sample import numba_kernel as passes

WORK_ROWS = 7


@kernel
def sample_hops(
    indptr: Integers,
    indices: Integers,
    edge_ids: Integers | None,
    seeds: Integers,
    plan: Integers,
    replace: bool,
    numbers: NDArray[np.uint32],
    base: int,
    work: Integers,
) -> None:
    """Expands each node once, and numbers them as `number_nodes` does, after `number_seeds`.

    Args:
        plan: `[2, hops]`, each hop's fanout and key. They are replaced by its new nodes and edges.
            A fanout is from 0 to `LONGEST_SCAN`.
        work: `[WORK_ROWS, n]`, where `n` is above the seeds and all the picks that they could make.
            Its first rows get the edges' sources, their destinations, their ids, and the nodes.
    """
    nodes, all_spans = work[3], work[5:].reshape(-1, 2)
    for i in range(len(seeds)):
        nodes[i] = seeds[i]
    low, high, start = 0, len(seeds), 0
    for hop in range(plan.shape[1]):
        offsets, spans = work[4, : high - low + 1], all_spans[: high - low]
        passes.find_spans(indptr, nodes[low:high], spans)
        stop = start + passes.count_picks(spans, plan[0, hop], replace, offsets)
        sources, edges = work[0, start:stop], work[2, start:stop]
        passes.pick_edges_with(spans, offsets, replace, plan[1, hop], edges[:0], edges)
        passes.load_neighbors(indices, edges, sources)
        if edge_ids is not None:
            passes.load_neighbors(edge_ids, edges, edges)
        expand_columns(offsets, low, work[1, start:stop])
        low, high = high, passes.number_nodes(sources, numbers, base, nodes, high)
        plan[0, hop], plan[1, hop], start = high - low, stop - start, stop
