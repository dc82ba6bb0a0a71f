"""Tries each step on a small random graph, whole and node by node, before any real work.

A layer that looks beyond a node's own edges gives other rows in pieces than on the whole graph.
Nothing in its interface tells of that, so it has to be tried.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from featstore.feature import Feature
from featstore.inference.steps import Features, Resources, Step
from featstore.inference.sum_forms import sum_form
from featstore.runtime.devices import CPU
from featstore.sampling.graph import Graph
from featstore.sampling.topology import Topology
from featstore.sampling.types import Kind, as_given

Shapes = Mapping[Kind, torch.Size]
"""The shape of a row, for each node type that has rows."""
Rows = Mapping[Kind, Tensor]

_NODES, _MOST_EDGES_PER_NODE = 24, 5
_TOLERANCE = 1e-4
_NODE_BY_NODE = Resources(CPU, torch.float32, memory=0)


def try_step(step: Step, graph: Topology, shapes: Shapes) -> tuple[Step, Shapes]:
    """Returns the step with its way of running filled in, and the shapes of its output.

    Raises `ValueError` if no way gives what the whole graph's forward pass gives.
    """
    small, generator = _small_graph(graph), torch.Generator().manual_seed(0)
    inputs = {
        kind: Feature(torch.randn(_NODES, *shape, generator=generator, device=CPU), 0, 0)
        for kind, shape in shapes.items()
    }
    parts = filter(None, [step.layer, *step.functions])
    name = " then ".join(getattr(part, "__name__", type(part).__name__) for part in parts)
    everything = dict.fromkeys(small.node_counts, range(_NODES))
    try:
        tried = step.copied_to(CPU, torch.float32)
        with _RefusingUnreadyModules():
            wholes = [tried.layer_output(small, inputs, everything, _NODE_BY_NODE)]
            for function in tried.functions:
                wholes.append({kind: function(rows.clone()) for kind, rows in wholes[-1].items()})
        width = max(
            map(math.prod, [*shapes.values(), *(s for w in wholes for s in _shapes(w).values())])
        )
        accumulates = _has_right_sum_form(tried, small, inputs, wholes)
        if wholes[0] and (accumulates or _agrees(tried, small, inputs, wholes)):
            return replace(step, accumulates=accumulates, width=width), _shapes(wholes[-1])
    except Exception as error:
        given = as_given({kind: tuple(shape) for kind, shape in shapes.items()})
        raise ValueError(
            f"{name} failed on a small trial graph, on the CPU, with rows of shape {given}: "
            f"{error!r}. A layer is called as layer(x, edge_index) or layer(graph, x), and any "
            "other entry as function(x)"
        ) from error
    raise ValueError(
        f"{name} cannot run on a part of the graph: its rows then differ from the whole graph's. "
        "A node's output may depend only on its own row and its in-neighbours' rows, and not on "
        "their degrees, further hops, statistics over all nodes, or chance"
    )


class _RefusingUnreadyModules(TorchFunctionMode):
    """Stops a lazy layer before it draws random weights, and a batch norm that is still training.

    A module that a plain function refers to is not copied, so the trial would change it.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.batch_norm and kwargs["training"] and args[1] is not None:
            raise RuntimeError("a function uses a batch norm in training mode; call its eval()")
        # A lazy layer begins by giving its parameter new `data`. One that is never called is fine.
        if getattr(func, "__name__", "") == "__set__" and is_lazy(args[0]):
            raise RuntimeError("a lazy layer is uninitialized; train it, or load its state dict")
        return func(*args, **kwargs)


def _shapes(rows: Rows) -> Shapes:
    return {kind: own.shape[1:] for kind, own in rows.items()}


def _has_right_sum_form(
    step: Step, graph: Topology, inputs: Features, wholes: Sequence[Rows]
) -> bool:
    """A layer may take rows that its sum form cannot, such as matrices. It then goes in batches."""
    if not sum_form(step.layer, graph, inputs):
        return False
    try:
        return _agrees(replace(step, accumulates=True), graph, inputs, wholes)
    except Exception:
        return False


def _agrees(step: Step, graph: Topology, inputs: Features, wholes: Sequence[Rows]) -> bool:
    """Compares after the layer and after each function, as one like `argmax` hides differences."""
    layer = replace(step, functions=())
    for kind, nodes, rows in layer.run(graph, inputs, list(wholes[0]), _NODE_BY_NODE):
        for function, whole in zip([Tensor.clone, *step.functions], wholes, strict=True):
            rows, exact = function(rows), whole[kind].double()
            expected = exact[nodes.start : nodes.stop]
            slack = _TOLERANCE * float(exact.nan_to_num(0, 0, 0).abs().max())
            if rows.shape != expected.shape or not expected.allclose(rows.double(), 0, slack, True):
                return False
    return True


def _small_graph(graph: Topology) -> Graph:
    """A graph of the same types, with uneven degrees. DGL's layers refuse a degree of zero."""
    random, edges = np.random.default_rng(0), {}
    for kind in graph.relations:
        targets = np.arange(_NODES).repeat(random.integers(_MOST_EDGES_PER_NODE, size=_NODES) + 1)
        edges[kind] = random.integers(_NODES, size=len(targets)), targets
    if None in edges:
        return Graph.from_edges(*edges[None], _NODES)
    return Graph.from_edges(edges, num_nodes={str(kind): _NODES for kind in graph.node_counts})
