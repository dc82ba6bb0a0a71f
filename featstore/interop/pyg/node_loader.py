"""PyG's `NeighborLoader`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import loader as pyg

from featstore.interop.pyg.data import storage_of
from featstore.interop.pyg.loader import Loader
from featstore.interop.pyg.sampler import NeighborSampler
from featstore.sampling.types import Kind


class NeighborLoader(Loader):
    """Takes the arguments of PyG's `NeighborLoader`, and yields the same kind of batches.

    Any attribute of `data` may be an `fs.Feature`, whose rows are read ahead of training.
    `loader(positions)` returns the batch of those seeds.

    Args:
        data: A `Data`, a `HeteroData`, or a pair of any `FeatureStore` and any `GraphStore`.
        num_neighbors: How many neighbours to sample in each hop, from the seeds outwards, or a dict
            of such lists by edge type. -1 takes every neighbour.
        input_nodes: The seeds as ids or a mask, or a pair of a node type and those. By default,
            every node.
        input_time: The time of each seed. By default, that of its node.
        replace: Whether to sample with replacement.
        subgraph_type: "directional", "bidirectional" to add the reverse of each sampled edge, or
            "induced" for every edge between the sampled nodes.
        disjoint: Whether each seed gets a subgraph of its own. With `time_attr`, it always does.
        temporal_strategy: "uniform", or "last" for the most recent neighbours.
        time_attr: The name of the nodes' or the edges' times, which are integers. A seed then sees
            nothing later than its own time.
        weight_attr: The name of the edge attribute in proportion to which edges are sampled.
        transform: A function that is applied to each batch.
        transform_sampler_output: A function that is applied to each `SamplerOutput`, before the
            batch is built from it.
        is_sorted: Has no effect.
        filter_per_worker: Has no effect.
        neighbor_sampler: This package's `NeighborSampler`, in place of the sampling arguments.
        directed: False is the same as `subgraph_type="induced"`.
        input_id: What `batch.input_id` holds for each seed. By default, its position in the input.
        time_window: If given, a seed sees only the times above its own minus this.
        **options: `batch_size`, `shuffle`, `drop_last`, `sampler`, `batch_sampler` and `generator`,
            as for torch's loader. `num_workers` and `lookahead`, as for `fs.DataLoader`. `seed`,
            which fixes the order and every sample. `device`, which rows are gathered straight to.
            Torch's options for its worker processes and `pin_memory` have no effect.

    Raises:
        NotImplementedError: If an option is not supported.
        TypeError: If the sampler is not this package's, or the times are not integers.
        ValueError: If a feature has a row neither for each node nor for each edge, the times do
            not fit the seeds, or two arguments conflict.

    Example:
        >>> from torch_geometric.data import Data
        >>> from featstore.interop.pyg import NeighborLoader
        >>> np.save("x.npy", np.array([[0.0], [10.0], [20.0]], np.float32))
        >>> data = Data(x=fs.Feature("x.npy"), edge_index=torch.tensor([[0, 1], [1, 2]]))
        >>> (batch,) = NeighborLoader(data, [5], input_nodes=torch.tensor([2]))
        >>> batch.n_id.tolist(), batch.x.tolist()
        ([2, 1], [[20.0], [10.0]])
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: NeighborSampler | None = None,
        directed: bool = True,
        *,
        input_id: Tensor | None = None,
        time_window: int | None = None,
        **options: Any,
    ) -> None:
        sampling = subgraph_type, replace, disjoint, temporal_strategy, time_attr, weight_attr
        self.node_sampler = neighbor_sampler or NeighborSampler(
            data, num_neighbors, *sampling, directed=directed, time_window=time_window
        )
        outline = self._open(data, self.node_sampler)
        self._check_sampler(time_attr=time_attr, time_window=time_window, weight_attr=weight_attr)
        times = None if input_time is None else torch.as_tensor(input_time)
        given = outline, self.node_sampler, _with_torch_mask(input_nodes), times
        self.input_data = pyg.NodeLoader(*given, input_id=input_id).input_data
        self._start(self.input_data.node, transform, transform_sampler_output, **options)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        # The `inference` of PyG's models asserts that it has PyG's class. To inherit from that
        # would make this one of torch's loaders, which Lightning takes apart and builds anew.
        caller = sys._getframe(1)
        is_pygs = caller.f_globals.get("__name__", "").startswith("torch_geometric.")
        is_inference = is_pygs and caller.f_code.co_name == "inference"
        return pyg.NeighborLoader if is_inference else type(self)

    def _check_inputs(self, count: int) -> None:
        self._check_times("input_time", count)

    def _seed_describer(self) -> Callable[[Any, tuple[Any, ...]], None]:
        return partial(_describe_seeds, self.input_data.input_type)


def _describe_seeds(kind: Kind, batch: Any, metadata: tuple[Any, ...]) -> None:
    storage = storage_of(batch, kind)
    storage.input_id, storage.seed_time = metadata[:2]
    storage.batch_size = metadata[0].size(0)


def _with_torch_mask(nodes: Any) -> Any:
    """Turns a mask that is an array or a list into a tensor, or PyG would read it as ids."""
    if not isinstance(nodes, np.ndarray | list | tuple) or not len(nodes):
        return nodes
    if len(nodes) == 2 and isinstance(nodes[0], str):
        return nodes[0], _with_torch_mask(nodes[1])
    return torch.tensor(np.asarray(nodes)) if isinstance(nodes[0], bool | np.bool_) else nodes
