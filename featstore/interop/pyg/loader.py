"""PyG's `NeighborLoader` on our pipeline, so that rows on disk are read ahead."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch_geometric.loader import NodeLoader

from featstore.interop.pyg.data import (
    as_data,
    attribute_names,
    attributes,
    completed,
    take_features,
)
from featstore.interop.pyg.sampler import NeighborSampler, graph_of
from featstore.interop.pyg.stages import Assemble, SampleHops
from featstore.pipeline.epochs import Epochs
from featstore.pipeline.loader import DataLoader
from featstore.pipeline.pipe import Pipe
from featstore.pipeline.stages import FetchFeature
from featstore.runtime.devices import CPU, DeviceLike
from featstore.sampling.items import ItemSet
from featstore.store import FeatureStore

_WITHOUT_EFFECT = {"persistent_workers", "pin_memory", "prefetch_factor", "timeout"}


class NeighborLoader(DataLoader):
    """Takes PyG's arguments and yields its batches. Any attribute of `data` may be a feature.

    Args:
        data: a `Data`, a `HeteroData`, or a pair of our `FeatureStore` and `GraphStore`.
        device: where batches go. Rows are gathered straight to it, through the GPU cache.
        num_workers, lookahead: as for `fs.DataLoader`.
        seed: fixes the order and every sample. By default it is drawn from `generator`.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: NeighborSampler | None = None,
        directed: bool = True,
        *,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        num_workers: int = 0,
        generator: torch.Generator | None = None,
        input_id: Tensor | None = None,
        device: DeviceLike | None = None,
        lookahead: int | Literal["auto"] = "auto",
        seed: int | None = None,
        **others: Any,
    ) -> None:
        others |= {"input_time": input_time, "time_attr": time_attr}
        others |= {"transform_sampler_output": transform_sampler_output}
        for name, value in others.items():
            if value is not None and name not in _WITHOUT_EFFECT:
                raise NotImplementedError(f"NeighborLoader does not support {name}")
        if not isinstance(neighbor_sampler, NeighborSampler | None):
            raise TypeError("neighbor_sampler must be featstore.interop.pyg's NeighborSampler")
        subgraph_type = subgraph_type if directed else "induced"
        self.node_sampler = neighbor_sampler or NeighborSampler(
            graph_of(data), num_neighbors, subgraph_type, replace, disjoint, weight_attr=weight_attr
        )
        graph = self.node_sampler.graph
        self.data, self._domains = data, {}
        if isinstance(data, tuple):
            self.data = as_data(data[0].store, graph)
            names = attribute_names(data[0].store)
            self._domains = {name: key.domain for key, name in names.items()}
        self.batch_size, self.transform = batch_size, transform
        self._device = None if device is None else torch.device(device)

        outline = completed(as_data(FeatureStore(), graph), graph)
        input_nodes = _with_torch_mask(input_nodes)
        inputs = NodeLoader(outline, self.node_sampler, input_nodes, input_id=input_id).input_data
        self._input_type, self.dataset = inputs.input_type, range(len(inputs.node))
        ids = torch.arange(len(inputs.node)) if inputs.input_id is None else inputs.input_id
        items = ItemSet((inputs.node, ids), ("seeds", "input_id"))
        if seed is None:
            seed = int(torch.randint(2**62, (), generator=generator))
        self._options = num_workers, lookahead
        self._build(Epochs(items, batch_size, shuffle, drop_last, seed))

    def __iter__(self) -> Iterator[Any]:
        # Scripts add, delete and replace the attributes of `loader.data` between epochs.
        now = self._settings()
        if now.keys() != self._built.keys() or any(now[k] is not self._built[k] for k in now):
            self._build(self.datapipe.epochs)
        return super().__iter__()

    def _build(self, epochs: Epochs) -> None:
        sampler, rest = self.node_sampler, completed(self.data, self.node_sampler.graph)
        store = take_features(rest, sampler.graph, self._domains)
        with_edges = any(key.domain == "edge" for key in store)
        if sampler.is_bidirectional and with_edges:
            raise NotImplementedError('subgraph_type="bidirectional" cannot fetch edge features')
        assemble = Assemble(sampler, rest, self._input_type)
        stages = [
            SampleHops(sampler.hops, self._input_type, with_edges),
            assemble,
            FetchFeature(store, store.keys(), self._device or CPU),
        ]
        pipe = Pipe(epochs, stages).transform(partial(assemble.finish, device=self._device))
        super().__init__(pipe.transform(self.transform) if self.transform else pipe, *self._options)
        self._built = self._settings()

    def _settings(self) -> dict[Any, Any]:
        return {**attributes(self.data), "transform": self.transform}


def _with_torch_mask(nodes: Any) -> Any:
    """PyG would read a mask that is an array or a list as the ids 0 and 1."""
    if not isinstance(nodes, np.ndarray | list | tuple) or not len(nodes):
        return nodes
    if len(nodes) == 2 and isinstance(nodes[0], str):
        return nodes[0], _with_torch_mask(nodes[1])
    return torch.tensor(np.asarray(nodes)) if isinstance(nodes[0], bool | np.bool_) else nodes
