"""What samplers read of a graph: its relations and attributes, and the memory that they share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from featstore.dtypes import Ids
from featstore.sampling.adjacency import Adjacency
from featstore.sampling.attributes import Attribute, Attributes, EdgeAttributes, NodeAttributes
from featstore.sampling.fused import FusedLayout
from featstore.sampling.scratch import Scratch
from featstore.sampling.types import Kind, as_given, endpoints
from featstore.sampling.weights import Weighted, is_current, weigh
from featstore_kernels.intrinsics import Integers

Self = TypeVar("Self", bound="Topology")


class Topology:
    """The base of `Graph`, which adds the ways to build one and to sample from it."""

    def __init__(
        self,
        relations: Mapping[Kind, Adjacency],
        node_counts: Mapping[Kind, int],
        attributes: Mapping[str, Attribute] | None = None,
        memory: str | None = None,
        node_attributes: Mapping[str, Attribute] | None = None,
        fused_positions: Mapping[Kind, Integers] | None = None,
        is_listed: bool = False,
    ) -> None:
        self.relations = dict(relations)
        self.node_counts = dict(node_counts)
        self.scratch = Scratch(self.node_counts)
        self.gpu_memory = memory
        # The relations that a GPU has sampled from, in the form that its sampler gave them.
        self.gpu_edges: WeakKeyDictionary[Adjacency, Any] = WeakKeyDictionary()
        self.files = [file for edges in relations.values() for file in edges.files.values()]
        self._layout = FusedLayout(self.relations, self.node_counts, fused_positions)
        self._node_attributes = NodeAttributes(self._layout, node_attributes)
        self._edge_attributes = EdgeAttributes(self._layout, attributes, is_listed)
        self._weighted: dict[str, dict[Kind, Weighted]] = {}
        self._weight_versions: dict[str, object] = {}

    def add_edge_weights(self: Self, name: str, values: Any) -> Self:
        """Name weights or a mask, for the `prob_name` of samplers that are built afterwards.

        An edge of weight 0 or False is never sampled. The values are checked when a sampler first
        uses them.

        Args:
            name: What to pass as `prob_name`. It replaces earlier weights of that name.
            values: A tensor, array or feature indexed by edge id, or a dict of them by edge type.
                A relation that the dict leaves out has weights of one.

        Returns:
            This graph.

        Raises:
            ValueError: If the graph lacks one of the edge types.

        Example:
            >>> graph = fs.Graph.from_edges([1, 2], [0, 0])
            >>> graph = graph.add_edge_weights("train", torch.tensor([False, True]))
            >>> pipe = fs.ItemSampler(fs.ItemSet(1), 1)
            >>> (batch,) = pipe.sample_neighbor(graph, [2], prob_name="train")
            >>> batch.input_nodes
            tensor([0, 2])
        """
        self._edge_attributes.add(name, values)
        return self

    def check_files(self) -> None:
        """Check that the files which the graph maps are as they were when it was built.

        Raises:
            ValueError: If one has changed.
        """
        for file in self.files:
            file.check()

    def weighted(
        self, name: str | None, nodes: Mapping[Kind, Ids] | None = None
    ) -> dict[Kind, Weighted]:
        """Return the relations in the form that samplers draw from.

        Args:
            name: The name of edge weights, or None for equal weights.
            nodes: If only these nodes will draw, their ids by type. Writes that torch does not
                count, such as NumPy's, are then looked for among their edges alone.

        Returns:
            For each edge type, the edges whose weight is not zero, and their weights.

        Raises:
            ValueError: If the name is unknown, a weight is negative or not finite, there are too
                few or too many, or a mapped file has changed.
            IndexError: If an edge's id is beyond the weights.
        """
        self.check_files()
        plain = {kind: Weighted(edges) for kind, edges in self.relations.items()}
        if name is None:
            return plain
        attributes = self._edge_attributes
        if name not in attributes.names:
            raise ValueError(f"no edge weights {name!r}; the graph has {attributes.names}")
        if nodes is None or not self._has_current_weights(name, nodes):
            attributes.recheck(name)
            (typed, by_position, _), version = attributes.stored(name), attributes.version(name)
            if version != self._weight_versions.get(name):
                self._weighted[name] = {
                    kind: weigh(self.relations[kind], values, by_position, name)
                    for kind, values in typed.items()
                }
                self._weight_versions[name] = version
        return plain | self._weighted[name]

    def _has_current_weights(self, name: str, nodes: Mapping[Kind, Ids]) -> bool:
        if self._edge_attributes.version(name) != self._weight_versions.get(name):
            return False
        for kind, edges in self.relations.items():
            weighted = self._weighted[name].get(kind, Weighted(edges))
            at = edges.positions_into(own := nodes[endpoints(kind)[1]])
            for values in self._edge_attributes.values_into(name, kind, own, at):
                if not is_current(weighted, edges, own, at, values):
                    return False
        return True

    def to(self: Self, device: torch.device | str | int) -> Self:
        """Choose where a GPU that samples will keep the edges.

        It takes effect at the next epoch. Samplers on the CPU keep reading the original edges.

        Args:
            device: "cuda" for a copy in the GPU's memory, "pinned" for page-locked host memory, or
                "cpu" for the default, which page-locks edges in RAM and leaves mapped files to
                the CPU.

        Returns:
            This graph.

        Raises:
            ValueError: For any other kind of device.
        """
        kind = "pinned" if device == "pinned" else torch.device(device).type
        if kind not in ("cpu", "pinned", "cuda"):
            raise ValueError(f'a graph goes to "cpu", "pinned" or "cuda", not to {device}')
        if (memory := None if kind == "cpu" else kind) != self.gpu_memory:
            self.gpu_memory, self.gpu_edges = memory, WeakKeyDictionary()
        return self

    def pin_memory_(self: Self) -> Self:
        """Do as `to("pinned")` does.

        Returns:
            This graph.
        """
        return self.to("pinned")

    @property
    def num_nodes(self) -> int | dict[str, int]:
        """The number of nodes, or for a typed graph a dict of them by node type."""
        return as_given(self.node_counts)

    @property
    def num_edges(self) -> int | dict[str, int]:
        """The number of edges, or for a typed graph a dict of them by edge type."""
        return as_given({kind: len(edges.indices) for kind, edges in self.relations.items()})

    @property
    def total_num_nodes(self) -> int:
        """The number of nodes of all types together."""
        return sum(self.node_counts.values())

    @property
    def total_num_edges(self) -> int:
        """The number of edges of all types together."""
        return self._layout.total_edges

    @property
    def node_type_to_id(self) -> dict[str, int] | None:
        """Each node type's number, or None for an untyped graph."""
        return _numbered(self.node_counts)

    @property
    def edge_type_to_id(self) -> dict[str, int] | None:
        """Each edge type's position in a fanout per relation, or None for an untyped graph."""
        return _numbered(self.relations)

    @property
    def csc_indptr(self) -> Tensor:
        """Where each node's edges start in `indices`. Node types follow one another.

        Like the other arrays it is a copy, made at first use, which samplers do not read.
        """
        self.check_files()
        return self._layout.indptr

    @property
    def indices(self) -> Tensor:
        """The source of each edge, plus its type's `node_type_offset`, in order of destination."""
        self.check_files()
        return self._layout.indices

    @property
    def node_type_offset(self) -> Tensor | None:
        """The first node of each type and then the total, or None for an untyped graph."""
        return self._layout.node_type_offset if self._layout.is_typed else None

    @property
    def type_per_edge(self) -> Tensor | None:
        """The number of each edge's type, in the order of `indices`, or None if untyped."""
        self.check_files()
        return self._layout.type_per_edge if self._layout.is_typed else None

    @property
    def node_attributes(self) -> Attributes:
        """A mapping of names to tensors, each with a row for every node of `csc_indptr`."""
        return self._node_attributes

    @node_attributes.setter
    def node_attributes(self, attributes: Mapping[str, Any] | None) -> None:
        self._node_attributes.replace_all(attributes)

    @property
    def edge_attributes(self) -> Attributes:
        """A mapping of names to tensors, each with a row for every entry of `indices`."""
        self.check_files()
        return self._edge_attributes

    @edge_attributes.setter
    def edge_attributes(self, attributes: Mapping[str, Any] | None) -> None:
        self.edge_attributes.replace_all(attributes)

    def node_attribute(self, name: str) -> Tensor | None:
        """Look up one of `node_attributes`.

        Args:
            name: Its name.

        Returns:
            Its tensor, or None if the graph has no such attribute.
        """
        return self.node_attributes.get(name)

    def edge_attribute(self, name: str) -> Tensor | None:
        """Look up one of `edge_attributes`.

        Args:
            name: Its name.

        Returns:
            Its tensor, or None if the graph has no such attribute.
        """
        return self.edge_attributes.get(name)

    def add_node_attribute(self, name: str, tensor: Any) -> None:
        """Keep a value for each node, such as its time, for samplers that are built afterwards.

        Args:
            name: Its name in `node_attributes`. It replaces an attribute of that name.
            tensor: A row for each node, or on a typed graph also a dict of them by node type.

        Raises:
            ValueError: If the number of rows is wrong, or the graph lacks one of the types.
        """
        self.node_attributes[name] = tensor

    def add_edge_attribute(
        self, name: str, tensor: Any, *, order: Literal["id", "csc"] | None = None
    ) -> None:
        """Keep a value for each edge, such as its time, for samplers that are built afterwards.

        Args:
            name: Its name in `edge_attributes`. It replaces an attribute of that name.
            tensor: A row for each edge, or on a typed graph a dict of them by edge type.
            order: "id" if row `i` is for edge `i` of the list that the graph was built from. "csc"
                if it is for `indices[i]`, which also lets one tensor cover all types. The default
                is "csc", as in GraphBolt, but a graph that has sorted your list needs to be told.

        Raises:
            ValueError: If the number of rows is wrong, or `order` is needed or unknown.

        Example:
            >>> graph = fs.Graph.from_edges([1, 2, 0], [2, 0, 1])
            >>> graph.add_edge_attribute("time", torch.tensor([10, 20, 30]), order="id")
            >>> graph.indices.tolist(), graph.edge_attributes["time"].tolist()
            ([2, 0, 1], [20, 30, 10])
        """
        if order is None:
            self.edge_attributes[name] = tensor
        elif order == "csc":
            self.edge_attributes.add_by_position(name, tensor)
        elif order == "id":
            self.edge_attributes.add(name, tensor)
        else:
            raise ValueError(f'order is "id" or "csc", not {order!r}')

    def __reduce__(self) -> tuple[Any, ...]:
        edges, nodes = self._edge_attributes.all_stored(), self._node_attributes.all_stored()
        rest = edges, self.gpu_memory, nodes, self._layout.given_positions
        return type(self), (
            self.relations,
            self.node_counts,
            *rest,
            self._edge_attributes.is_listed,
        )


def _numbered(typed: Mapping[Kind, Any]) -> dict[str, int] | None:
    return None if None in typed else {str(kind): i for i, kind in enumerate(typed)}
