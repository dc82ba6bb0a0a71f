"""Whole-graph inference and single requests, by featstore and by PyG over pyg-lib."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch_geometric
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE
from torch_geometric.sampler import NeighborSampler

import featstore as fs
from bench import machine, workloads
from bench.contenders.pyg import edge_list
from bench.contenders.training import HIDDEN

WORKLOAD, LAYERS, FANOUTS = "papers-like", 2, [10, 10]
_INPUT_CACHE_SHARE = 1 / 16
_WARM_UP_REQUESTS, _REQUESTS = 200, 2000
_CHECKED_NODES = 32


def infer_ours(scale: float, share: float | None) -> dict[str, float]:
    """With a `share`, input and output are files, and all budgets are that part of the input."""
    data, model = workloads.load(WORKLOAD, scale), _model()
    graph = fs.Graph.from_csc(data.array("indptr"), data.array("indices"))
    layers = [model.convs[0], torch.relu, model.convs[1]]
    warm_up = fs.Graph.from_csc([0, 1], [0]), torch.zeros(1, model.in_channels)
    fs.infer(layers, *warm_up, progress=False)
    with tempfile.TemporaryDirectory(dir=workloads.data_folder()) as folder:
        options: dict[str, Any] = {}
        if share is None:
            feature = fs.Feature(data.tensor("features"))
        else:
            budget = share * data.path("features").stat().st_size
            feature = fs.Feature(data.path("features"), int(budget * _INPUT_CACHE_SHARE))
            working = int(budget * (1 - _INPUT_CACHE_SHARE))
            options = {"path": Path(folder, "out.npy"), "cpu_cache": working}
            workloads.drop_page_cache(data.path("features"))
        start = time.perf_counter()
        result = fs.infer(layers, graph, feature, progress=False, **options)
        seconds = time.perf_counter() - start
        passes = feature.stats().disk_bytes_read / feature.nbytes
        result.resize(0)
        _check(result, model, graph, feature)
    return {"seconds": seconds, "passes over the input": passes}


def serve_ours(scale: float, share: float | None) -> dict[str, float]:
    data = workloads.load(WORKLOAD, scale)
    graph = fs.Graph.from_csc(data.array("indptr"), data.array("indices"))
    if share is None:
        store = fs.FeatureStore({"feat": data.tensor("features")})
    else:
        path = data.path("features")
        store = fs.FeatureStore({"feat": path}, int(share * path.stat().st_size))
        workloads.drop_page_cache(path)
    pipe = fs.ItemSampler(fs.ItemSet(graph.total_num_nodes), 1).sample_neighbor(graph, FANOUTS)
    pipe = pipe.fetch_feature(store, ["feat"])
    return _time_requests(lambda ids: pipe.batch_for(ids).node_features["feat"], len(pipe))


def measure_pyg(scale: float, seconds: float) -> dict[str, Any]:
    """Times requests, and the body of `GraphSAGE.inference` on the first nodes, for `seconds`.

    Ids are shuffled, so those nodes stand for all. Both layers read rows of the input's width.
    """
    if not torch_geometric.typing.WITH_PYG_LIB:
        raise RuntimeError("PyG cannot import pyg-lib, so it would be measured below its best")
    data, model = workloads.load(WORKLOAD, scale), _model()
    x = data.tensor("features")
    graph = Data(edge_index=edge_list(data), num_nodes=len(x))
    sampler = NeighborSampler(graph, [-1], is_sorted=True)

    def time_inference(batch_size: int, workers: int) -> dict[str, float]:
        options = {"batch_size": batch_size, "num_workers": workers, "neighbor_sampler": sampler}
        total, fewest = 0.0, len(x)
        for layer in range(LAYERS):
            start, nodes = 0.0, 0
            for batch in NeighborLoader(graph, [-1], **options):
                model.inference_per_layer(layer, x[batch.n_id], batch.edge_index, batch.batch_size)
                nodes += batch.batch_size if start else 0  # The first batch is a warm-up.
                start = start or time.perf_counter()
                if nodes and time.perf_counter() - start > seconds:
                    break
            total += (time.perf_counter() - start) * len(x) / nodes
            fewest = min(fewest, nodes)
        return {"seconds": total, "share of nodes timed": fewest / len(x)}

    with torch.no_grad():
        settings = {
            f"batches of {size}, {workers} workers": time_inference(size, workers)
            for size in (512, 4096)
            for workers in (0, machine.cores())
        }
    graph.x = x
    loader = NeighborLoader(graph, FANOUTS, is_sorted=True)
    return {"inference": settings, "requests": _time_requests(lambda ids: loader(ids).x, len(x))}


def _model() -> GraphSAGE:
    torch.manual_seed(0)
    return GraphSAGE(workloads.RECIPES[WORKLOAD].width, HIDDEN, LAYERS).eval()


@torch.no_grad()
def _check(result: fs.Feature, model: GraphSAGE, graph: fs.Graph, feature: fs.Feature) -> None:
    """Compares some nodes' rows with PyG's layers on their whole neighbourhoods."""
    nodes = torch.randint(len(result), (_CHECKED_NODES,)).unique()
    batch = fs.ItemSampler(fs.ItemSet(0), 1).sample_neighbor(graph, [-1, -1]).batch_for(nodes)
    outer, inner = batch.sampled_subgraphs
    hidden = model.convs[0](*outer.to_pyg(feature.read(batch.input_nodes))).relu()
    expected = model.convs[1](*inner.to_pyg(hidden))
    torch.testing.assert_close(result.read(nodes), expected, rtol=1e-3, atol=1e-4)


def _time_requests(rows_for: Callable[[torch.Tensor], Any], nodes: int) -> dict[str, float]:
    """Seeds are drawn from all nodes, so a cache has no hot set to find."""
    seeds = np.random.default_rng(0).integers(nodes, size=(_WARM_UP_REQUESTS + _REQUESTS, 1))
    timings = []
    for ids in torch.from_numpy(seeds):
        start = time.perf_counter()
        rows = len(rows_for(ids))
        timings.append((1e6 * (time.perf_counter() - start), rows))
    micros, counts = np.array(timings[_WARM_UP_REQUESTS:]).T
    median, tail = np.percentile(micros, [50, 99])
    return {"median µs": median, "99th percentile µs": tail, "rows": counts.mean()}
