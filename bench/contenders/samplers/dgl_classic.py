"""DGL's classic samplers, with 32-bit ids, which are its faster."""

from __future__ import annotations

from functools import partial
from typing import Any

import dgl
from dgl import dataloading

from bench.contenders.samplers import FANOUTS, HALVES, Inputs


def measure(scale: float, seconds: float) -> dict[str, Any]:
    given = Inputs(scale, seconds)
    graph = dgl.graph((given.sources, given.targets), num_nodes=given.num_nodes)
    graph.edata.update(w=given.weights, mask=given.mask)
    typed = dgl.heterograph(given.relations(), {"n": given.num_nodes}).formats("csc")
    graph = graph.formats(["coo", "csc"])
    graph.create_formats_()
    neighbors = partial(dataloading.NeighborSampler, fused=False)  # Fused, it mishandles such ids.
    links = dataloading.as_edge_prediction_sampler(
        neighbors(FANOUTS), exclude="self", negative_sampler=dataloading.negative_sampler.Uniform(1)
    )

    def time(sampler: Any, graph: Any = graph, seeds: Any = given.seeds, size: int = 0) -> Any:
        def loader(workers: int) -> Any:
            return dataloading.DataLoader(
                graph,
                {"n": seeds.int()} if graph is typed else seeds.int(),
                sampler,
                batch_size=size or given.batch_size,
                shuffle=True,
                num_workers=workers,
                persistent_workers=workers > 0,
            )

        return given.time(loader, lambda batch: batch[0], is_peer=True)

    return {
        "weights": time(neighbors(FANOUTS, prob="w")),
        "mask": time(neighbors(FANOUTS, mask="mask")),
        "LABOR": time(dataloading.LaborSampler(FANOUTS)),
        "links": time(links, seeds=given.link_ids, size=given.links_per_batch),
        "typed": time(neighbors(HALVES), typed),
    }
