"""PyG's `LinkNeighborLoader`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.loader import LinkLoader
from torch_geometric.loader.utils import get_edge_label_index

from featstore.ids import as_integers
from featstore.interop.pyg.data import storage_of
from featstore.interop.pyg.loader import Loader
from featstore.interop.pyg.sampler import NeighborSampler
from featstore.interop.pyg.stores import GraphStore
from featstore.sampling.adjacency import two_rows
from featstore.sampling.foreign import plain_tensor


class LinkNeighborLoader(Loader):
    """Takes the arguments of PyG's `LinkNeighborLoader`, and yields the same kind of batches.

    Any attribute of `data` may be an `fs.Feature`, whose rows are read ahead of training. As in
    PyG, the links stay among the edges that are sampled, unless their times hide them.

    Args:
        data: A `Data`, a `HeteroData`, or a pair of any `FeatureStore` and any `GraphStore`.
        num_neighbors: As for `NeighborLoader`.
        edge_label_index: The links `[2, n]`, an edge type, or a pair of an edge type and its links.
            By default, every edge.
        edge_label: A label for each link. With binary negatives, labels that start at 0 are raised
            by one.
        edge_label_time: The time of each link, which both of its ends sample at.
        replace: As for `NeighborLoader`.
        subgraph_type: As for `NeighborLoader`.
        disjoint: Whether each end of a link gets a subgraph of its own.
        temporal_strategy: As for `NeighborLoader`.
        neg_sampling: PyG's `NegativeSampling`, "binary", "triplet", or a dict of its arguments. If
            nodes have times, negatives are drawn from those that exist at the link's time.
        neg_sampling_ratio: The number of binary negatives for each link, in place of that.
        time_attr: As for `NeighborLoader`. It needs `edge_label_time`.
        weight_attr: As for `NeighborLoader`.
        transform: As for `NeighborLoader`.
        transform_sampler_output: As for `NeighborLoader`.
        is_sorted: Has no effect.
        filter_per_worker: Has no effect.
        neighbor_sampler: As for `NeighborLoader`.
        directed: As for `NeighborLoader`.
        input_id: What `batch.input_id` holds for each link. By default, its position in the input.
        time_window: As for `NeighborLoader`.
        **options: As for `NeighborLoader`: `batch_size`, `shuffle`, `seed`, `device` and the rest.

    Raises:
        NotImplementedError: If an option is not supported.
        TypeError: If the sampler is not this package's, or the times are not integers.
        ValueError: If the links are not two rows, their labels or times do not fit them, or two
            arguments conflict.

    Example:
        >>> from torch_geometric.data import Data
        >>> from featstore.interop.pyg import LinkNeighborLoader
        >>> data = Data(edge_index=torch.tensor([[0, 1], [1, 2]]), num_nodes=3)
        >>> (batch,) = LinkNeighborLoader(data, [5], neg_sampling="binary", batch_size=2)
        >>> batch.n_id[batch.edge_label_index[:, :2]].tolist(), batch.edge_label.tolist()
        ([[0, 1], [1, 2]], [1.0, 1.0, 0.0, 0.0])
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Tensor | None = None,
        edge_label_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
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
        self.link_sampler = neighbor_sampler or NeighborSampler(
            data, num_neighbors, *sampling, directed=directed, time_window=time_window
        )
        outline = self._open(data, self.link_sampler)
        self._check_sampler(time_attr=time_attr, time_window=time_window, weight_attr=weight_attr)
        kind, links = self._links(outline, edge_label_index)
        # A feature may stand for the labels or the times, and slicing reads it whole.
        labels, times = (
            None if values is None else torch.as_tensor(values[:])
            for values in (edge_label, edge_label_time)
        )
        given = links if kind is None else (kind, links), labels, times
        negatives = neg_sampling, neg_sampling_ratio
        theirs = LinkLoader(outline, self.link_sampler, *given, *negatives, input_id=input_id)
        self.input_data, self.neg_sampling = theirs.input_data, theirs.neg_sampling
        self._start(links.T, transform, transform_sampler_output, **options)

    def _links(self, outline: Any, given: Any) -> tuple[Any, Tensor]:
        """Returns PyG's edge type and the links."""
        if isinstance(given, tuple | list) and len(given) == 2 and given[0] is None:
            given = given[1]  # This is how PyG wants the links of stores that have no types.
        kind, links = get_edge_label_index(outline, given)
        is_default = links is storage_of(outline, kind).get("edge_index")
        if is_default and not links.numel():  # The edges are only in the sampler's graph.
            links = torch.stack(GraphStore(self.link_sampler.graph).get_edge_index(kind, "coo"))
        two_rows(links, "edge_label_index")
        if isinstance(links, Tensor):
            links = plain_tensor(links)
        return kind, torch.from_numpy(as_integers(links, "edge_label_index").astype("int64"))

    def _check_inputs(self, count: int) -> None:
        if self.link_sampler.is_temporal and self.input_data.time is None:
            raise ValueError("time_attr needs an edge_label_time")
        self._check_times("edge_label_time", count)
        self._check_length("edge_label", self.input_data.label, count)
        self._check_length("input_id", self.input_data.input_id, count)

    def _seed_describer(self) -> Callable[[Any, tuple[Any, ...]], None]:
        is_triplet = self.neg_sampling is not None and self.neg_sampling.is_triplet()
        return partial(
            _describe_triplets if is_triplet else _describe_links, self.input_data.input_type
        )


def _describe_links(kind: Any, batch: Any, metadata: tuple[Any, ...]) -> None:
    own = storage_of(batch, kind)
    own.input_id, own.edge_label_index, own.edge_label, own.edge_label_time = metadata[:4]


def _describe_triplets(kind: Any, batch: Any, metadata: tuple[Any, ...]) -> None:
    own = storage_of(batch, kind)
    sources, targets = (batch, batch) if kind is None else (batch[kind[0]], batch[kind[-1]])
    own.input_id, sources.src_index, targets.dst_pos_index, targets.dst_neg_index = metadata[:4]
    sources.seed_time = targets.seed_time = metadata[4]
    del own.edge_label_index, own.edge_label_time
