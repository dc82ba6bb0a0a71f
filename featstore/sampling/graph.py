"""The graph that minibatches are sampled from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch

from featstore.sampling.adjacency import Adjacency, two_rows, vector
from featstore.sampling.foreign import Attribute, read_dgl, read_fused, read_pyg
from featstore.sampling.scratch import Scratch
from featstore.sampling.types import Kind, as_given, by_type, endpoints
from featstore.sampling.weights import Weighted, version_of, weigh

NodeCounts = int | Mapping[str, int]


class Graph:
    """A directed graph to sample from, indexed by destination.

    Build one with `from_edges`, `from_csc`, `from_pyg` or `from_dgl`, which check the edges. A
    typed graph has a relation for each edge type, "src:rel:dst", and numbers the nodes of each
    type from zero.

    Args:
        relations: The checked edges of each edge type. An untyped graph's type is None.
        node_counts: The number of nodes of each node type.
        attributes: Edge values by name, which a sampler's `prob_name` can choose.
        memory: Where a GPU that samples keeps the edges: "cuda", "pinned" or None. See `to`.

    Example:
        >>> graph = fs.Graph.from_edges([1, 2, 3], [0, 0, 1])
        >>> (batch,) = fs.ItemSampler(fs.ItemSet(1), 1).sample_neighbor(graph, [-1])
        >>> batch.input_nodes
        tensor([0, 1, 2])
    """

    def __init__(
        self,
        relations: Mapping[Kind, Adjacency],
        node_counts: Mapping[Kind, int],
        attributes: Mapping[str, Attribute] | None = None,
        memory: str | None = None,
    ) -> None:
        self.relations = dict(relations)
        self.node_counts = dict(node_counts)
        self.scratch = Scratch(self.node_counts)
        self.gpu_memory = memory
        # The relations that a GPU has sampled from, in the form that its sampler gave them.
        self.gpu_edges: WeakKeyDictionary[Adjacency, Any] = WeakKeyDictionary()
        self.files = [file for edges in relations.values() for file in edges.files.values()]
        self._attributes = dict(attributes or {})
        self._weighted: dict[str, dict[Kind, Weighted]] = {}
        self._weight_versions: dict[str, list[object]] = {}

    @classmethod
    def from_csc(
        cls,
        indptr: Any,
        indices: Any = None,
        edge_ids: Any = None,
        num_nodes: NodeCounts | None = None,
    ) -> Graph:
        """Build a graph from compressed columns.

        Arrays are copied, except an `np.memmap`, which stays on disk. Once its file changes,
        sampling raises `ValueError`.

        Args:
            indptr: The edges into node `v` come from `indices[indptr[v] : indptr[v + 1]]`. For a
                typed graph, a dict `{"src:rel:dst": (indptr, indices[, edge_ids])}`.
            indices: The source of each edge.
            edge_ids: The id of each edge. By default, its position in `indices`.
            num_nodes: By default `len(indptr) - 1`. A typed graph needs a dict by node type.

        Returns:
            The graph.

        Raises:
            TypeError: If an array is not of integers, or a dict comes with further arrays.
            ValueError: If the arrays do not fit each other or the number of nodes.

        Example:
            >>> fs.Graph.from_csc([0, 2, 3, 3], [1, 2, 0])
            Graph(num_nodes=3, num_edges=3)
        """
        if isinstance(indptr, Mapping):
            if indices is not None or edge_ids is not None:
                raise TypeError("a typed graph's indices and edge_ids go in its dict of arrays")
            for kind, parts in indptr.items():
                if len(parts) not in (2, 3):
                    raise ValueError(
                        f"{kind} needs (indptr, indices) or (indptr, indices, edge_ids), but has "
                        f"{len(parts)} entries; for a list of edges, use Graph.from_edges"
                    )
            arrays = {kind: (*parts, None)[:3] for kind, parts in indptr.items()}
        else:
            arrays = {None: (indptr, indices, edge_ids)}
            num_nodes = (
                max(len(vector(indptr, "indptr")) - 1, 0) if num_nodes is None else num_nodes
            )
        counts = _node_counts(num_nodes, arrays)
        relations = {
            kind: Adjacency.from_csc(starts, sources, ids, *(counts[e] for e in endpoints(kind)))
            for kind, (starts, sources, ids) in arrays.items()
        }
        return cls(relations, counts)

    @classmethod
    def from_edges(
        cls,
        src: Any,
        dst: Any = None,
        num_nodes: NodeCounts | None = None,
        undirected: bool = False,
    ) -> Graph:
        """Build a graph from a list of edges in any order. Edge `i` gets the id `i`.

        Args:
            src: The source of each edge. For a typed graph, a dict `{"src:rel:dst": (src, dst)}`.
            dst: The destination of each edge.
            num_nodes: By default, the largest node plus one. A typed graph needs a dict by type.
            undirected: Whether to add the reverse of every edge but a self-loop, under the same id.

        Returns:
            The graph.

        Raises:
            TypeError: If the nodes are not integers.
            ValueError: If a node is out of range, the arrays differ in length, or an undirected
                relation joins two types.

        Example:
            >>> fs.Graph.from_edges([0, 1], [1, 2], undirected=True)
            Graph(num_nodes=3, num_edges=4)
            >>> buys = {"user:buys:item": ([0, 1], [2, 2])}
            >>> fs.Graph.from_edges(buys, num_nodes={"user": 2, "item": 3}).num_edges
            {'user:buys:item': 2}
        """
        if isinstance(src, Mapping):
            edges = {kind: two_rows(ends, kind) for kind, ends in src.items()}
        elif dst is None:
            raise ValueError(
                "from_edges takes src and dst, of one dimension each: pass *edge_index for edges "
                "of shape (2, n), or *pairs.T for (n, 2)"
            )
        else:
            edges = {None: (src, dst)}
        if num_nodes is None and None in edges:
            ends = vector(src, "src"), vector(dst, "dst")
            num_nodes = max((int(ids.max()) + 1 for ids in ends if len(ids)), default=0)
        counts = _node_counts(num_nodes, edges)
        relations = {}
        for kind, (sources, targets) in edges.items():
            source_type, target_type = endpoints(kind)
            if undirected and source_type != target_type:
                raise ValueError(f"{kind} cannot be undirected; give its reverse as a relation")
            sizes = counts[source_type], counts[target_type]
            relations[kind] = Adjacency.from_edges(sources, targets, *sizes, undirected)
        return cls(relations, counts)

    @classmethod
    def from_dgl(cls, graph: Any) -> Graph:
        """Convert a graph of DGL's. Its edge data can then serve as a sampler's `prob_name`.

        Args:
            graph: A `DGLGraph`, or GraphBolt's `FusedCSCSamplingGraph`.

        Returns:
            A graph with the same types, nodes and edge ids.

        Raises:
            ValueError: If the edges do not fit the nodes or the types.
        """
        if not hasattr(graph, "csc_indptr"):
            return cls(*read_dgl(graph, typed=graph.canonical_etypes != [("_N", "_E", "_N")]))
        types = graph.type_per_edge, graph.node_type_to_id, graph.edge_type_to_id
        arrays = graph.csc_indptr, graph.indices, graph.node_type_offset
        return cls(*read_fused(*arrays, *types, graph.edge_attributes))

    @classmethod
    def from_pyg(cls, data: Any) -> Graph:
        """Convert a graph of PyG's. Its edge attributes can then serve as a sampler's `prob_name`.

        Args:
            data: A `Data` or `HeteroData` with an `edge_index` for each edge type.

        Returns:
            A graph in which each edge's id is its column in `edge_index`.

        Raises:
            ValueError: If an `edge_index` is missing or out of range, or a node count is unknown.
        """
        return cls(*read_pyg(data))

    def add_edge_weights(self, name: str, values: Any) -> Graph:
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
        typed = by_type(values)
        if unknown := typed.keys() - self.relations.keys():
            known = list(self.relations)
            raise ValueError(f"{name} is for the edge type {unknown.pop()!r}; there are {known}")
        self._attributes[name] = Attribute(typed)
        self._weighted.pop(name, None)
        return self

    def check_files(self) -> None:
        """Check that the files which the graph maps are as they were when it was built.

        Raises:
            ValueError: If one has changed.
        """
        for file in self.files:
            file.check()

    def weighted(self, name: str | None) -> dict[Kind, Weighted]:
        """Return the relations in the form that samplers draw from.

        Args:
            name: The name of edge weights, or None for equal weights.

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
        if name not in self._attributes:
            raise ValueError(f"no edge weights {name!r}; the graph has {list(self._attributes)}")
        typed, by_position = self._attributes[name]
        versions = list(map(version_of, typed.values()))
        if name not in self._weighted or versions != self._weight_versions[name]:
            self._weighted[name] = {
                kind: weigh(self.relations[kind], values, by_position, name)
                for kind, values in typed.items()
            }
            self._weight_versions[name] = versions
        return plain | self._weighted[name]

    def to(self, device: torch.device | str | int) -> Graph:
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

    def pin_memory_(self) -> Graph:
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
        return sum(len(edges.indices) for edges in self.relations.values())

    @property
    def node_type_to_id(self) -> dict[str, int] | None:
        """Each node type's number, or None for an untyped graph."""
        return _numbered(self.node_counts)

    @property
    def edge_type_to_id(self) -> dict[str, int] | None:
        """Each edge type's position in a fanout per relation, or None for an untyped graph."""
        return _numbered(self.relations)

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (self.relations, self.node_counts, self._attributes, self.gpu_memory)

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges})"


def _node_counts(num_nodes: NodeCounts | None, relations: Mapping[Kind, Any]) -> dict[Kind, int]:
    counts = {} if num_nodes is None else {kind: int(n) for kind, n in by_type(num_nodes).items()}
    for kind in relations:
        for end in endpoints(kind):
            if counts.get(end, -1) < 0:
                raise ValueError(f"num_nodes must give the number of {end or 'the'} nodes")
    return counts


def _numbered(typed: Mapping[Kind, Any]) -> dict[str, int] | None:
    return None if None in typed else {str(kind): i for i, kind in enumerate(typed)}
