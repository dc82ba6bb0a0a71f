"""Whole-graph inference and requests, with other layers, widths and degrees than the suite's."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import featstore as fs
from bench.calls._cases import OURS, Contenders, Trial, case
from bench.calls._tables import WIDTH, in_ram
from bench.workloads import sync

NODES = (2_000, 20_000)


def _edges(trial: Trial, nodes: int, degree: int) -> Tensor:
    ranks = nodes * trial.rng.random((2, nodes * degree)) ** 2
    return torch.from_numpy(trial.rng.permutation(nodes)[ranks.astype(np.int64)])


def _infer(conv: Any, edges: Tensor, x: Tensor, source: Any, **options: Any) -> Contenders:
    """The rival is the layer on the whole graph, which is PyG's quickest way while that fits."""
    graph = fs.Graph.from_edges(*edges, len(x))
    ours = partial(fs.infer, [conv], graph, source, progress=False, **options)
    theirs = partial(conv.requires_grad_(False).eval(), x, edges)
    torch.testing.assert_close(ours().read(), theirs(), rtol=1e-3, atol=1e-3)
    return {OURS: ours, "PyG, in RAM": theirs}


@case("infer, GATv2 in RAM", NODES, "nodes", "pyg")
def attention(trial: Trial) -> Contenders:
    from torch_geometric.nn import GATv2Conv

    x = in_ram(trial, trial.size)
    return _infer(GATv2Conv(WIDTH, 24, heads=4), _edges(trial, len(x), 20), x, x)


@case("infer, GCN on a dense graph in RAM", NODES, "nodes", "pyg")
def dense(trial: Trial) -> Contenders:
    from torch_geometric.nn import GCNConv

    x = in_ram(trial, trial.size)
    return _infer(GCNConv(WIDTH, 32), _edges(trial, len(x), 100), x, x)


@case("infer, GraphSAGE on wide rows from disk", NODES, "nodes", "pyg")
def wide(trial: Trial) -> Contenders:
    from torch_geometric.nn import SAGEConv

    x = torch.randn(trial.size, 1024)
    np.save(path := trial.folder / "x.npy", x.numpy())
    sync(path)
    options = {"path": trial.folder / "out.npy", "overwrite": True, "cpu_cache": "32MiB"}
    return _infer(SAGEConv(1024, 64), _edges(trial, len(x), 8), x, path, **options)


@case("pipe.batch_for, three hops in RAM", (1, 256), "seeds", "pyg")
def request(trial: Trial) -> Contenders:
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader

    x = in_ram(trial, trial.scaled(200_000))
    edges, seeds = _edges(trial, len(x), 12), trial.fresh_ids(len(x))
    pipe = fs.ItemSampler(fs.ItemSet(len(x)), 1)
    pipe = pipe.sample_neighbor(fs.Graph.from_edges(*edges, len(x)), [5, 10, 15])
    pipe = pipe.fetch_feature(fs.FeatureStore({"x": x}), ["x"])
    loader = NeighborLoader(Data(x=x, edge_index=edges), [15, 10, 5])
    return {OURS: lambda: pipe.batch_for(next(seeds)), "PyG": lambda: loader(next(seeds))}
