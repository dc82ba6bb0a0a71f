"""The graph that minibatches are sampled from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from featstore.sampling.adjacency import Adjacency, two_rows, vector
from featstore.sampling.attributes import ORIGINAL_EDGE_ID
from featstore.sampling.extending import extended_attributes
from featstore.sampling.foreign import read_dgl, read_fused, read_pyg
from featstore.sampling.keys import next_key
from featstore.sampling.neighbor import sample_edges
from featstore.sampling.subgraph import SampledSubgraph
from featstore.sampling.topology import Topology
from featstore.sampling.types import Kind, by_type, endpoints

NodeCounts = int | Mapping[str, int]


class Graph(Topology):
    """A directed graph to sample from, indexed by destination.

    Build one with `from_edges`, `from_csc`, `from_pyg` or `from_dgl`, which check the edges. A
    typed graph has a relation for each edge type, "src:rel:dst", and numbers the nodes of each
    type from zero.

    Args:
        relations: The checked edges of each edge type. An untyped graph's type is None.
        node_counts: The number of nodes of each node type.
        attributes: Edge values by name, which a sampler's `prob_name` can choose.
        memory: Where a GPU that samples keeps the edges: "cuda", "pinned" or None. See `to`.
        node_attributes: Node values by name.
        fused_positions: Where each relation's edges lie in `indices`, if not in the usual order.
        is_listed: Whether the edges came as a list, so that `add_edge_attribute` asks for `order`.

    Example:
        >>> graph = fs.Graph.from_edges([1, 2, 3], [0, 0, 1])
        >>> (batch,) = fs.ItemSampler(fs.ItemSet(1), 1).sample_neighbor(graph, [-1])
        >>> batch.input_nodes
        tensor([0, 1, 2])
    """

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
            num_nodes = _nodes_named(src, dst)
        counts = _node_counts(num_nodes, edges)
        relations = {}
        for kind, (sources, targets) in edges.items():
            source_type, target_type = endpoints(kind)
            if undirected and source_type != target_type:
                raise ValueError(f"{kind} cannot be undirected; give its reverse as a relation")
            sizes = counts[source_type], counts[target_type]
            relations[kind] = Adjacency.from_edges(sources, targets, *sizes, undirected)
        return cls(relations, counts, is_listed=True)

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
            is_typed = graph.canonical_etypes != [("_N", "_E", "_N")]
            return cls(*read_dgl(graph, typed=is_typed), is_listed=True)
        types = graph.type_per_edge, graph.node_type_to_id, graph.edge_type_to_id
        arrays = graph.csc_indptr, graph.indices, graph.node_type_offset
        return from_fused(*arrays, *types, graph.node_attributes, graph.edge_attributes)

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
        return cls(*read_pyg(data), is_listed=True)

    def extended(
        self,
        src: Any,
        dst: Any = None,
        num_nodes: NodeCounts | None = None,
        undirected: bool = False,
        *,
        node_attributes: Mapping[str, Any] | None = None,
        edge_attributes: Mapping[str, Any] | None = None,
    ) -> Graph:
        """Build a graph with more nodes and edges, in memory. Only the new edges are sorted.

        Old edges keep their ids, and the new ones are numbered on from the largest, so a feature
        of edges follows with `append`. This graph stays as it is, for the loaders that use it.

        Args:
            src: The source of each new edge. For a typed graph, `{"src:rel:dst": (src, dst)}`.
            dst: The destination of each new edge.
            num_nodes: The new number of nodes. By default, enough for the new edges. On a typed
                graph it is a dict, and a type that it leaves out does not grow.
            undirected: Whether to add the reverse of every new edge, as in `from_edges`.
            node_attributes: For each of the graph's, the rows of the new nodes, or a dict of them
                by type. None in their place leaves the attribute out.
            edge_attributes: The same for its weights and edge attributes, in the order of `src`.

        Returns:
            The new graph, with a copy of each attribute.

        Raises:
            ValueError: As for `from_edges`, if a number of nodes would fall, or if an attribute
                lacks a row for a new node or edge.

        Example:
            >>> fs.Graph.from_edges([0, 1], [1, 2]).extended([3], [0])
            Graph(num_nodes=4, num_edges=3)
        """
        if isinstance(src, Mapping) == (None in self.node_counts):
            raise ValueError(
                "a typed graph is extended by a dict of edges, and any other by arrays"
            )
        counts: Any = self.node_counts | ({} if num_nodes is None else by_type(num_nodes))
        if None in counts and num_nodes is None:
            counts[None] = max(counts[None], _nodes_named(src, [] if dst is None else dst))
        if None in counts and len(counts) > 1:
            raise ValueError("num_nodes is a dict for a typed graph, and a number for any other")
        for kind, count in self.node_counts.items():
            if counts[kind] < count:
                raise ValueError(f"the number of {kind or 'the'} nodes cannot fall below {count}")
        none = np.empty(0, np.int64)
        added = Graph.from_edges(src, dst, counts, undirected)
        relations = dict.fromkeys(self.relations) | added.relations
        for kind, old in self.relations.items():
            sizes = [added.node_counts[end] for end in endpoints(kind)]
            new = relations[kind] or Adjacency.from_edges(none, none, sizes[0], sizes[1], False)
            self.check_files()
            relations[kind] = old.extended(new, sizes[0])
        nodes, edges = extended_attributes(self, added, node_attributes, edge_attributes)
        rest = edges, self.gpu_memory, nodes
        return Graph(cast(Any, relations), added.node_counts, *rest, is_listed=True)

    def sample_neighbors(
        self, seeds: Any, fanouts: Any, replace: bool = False, probs_name: str | None = None
    ) -> SampledSubgraph:
        """Sample one hop of in-edges, on the CPU.

        In a stage of a pipe, the pipe's seed fixes the draws. Elsewhere torch's generator does.

        Args:
            seeds: The destination nodes, or on a typed graph a dict of them by node type.
            fanouts: The most edges per seed, or a number for each relation. -1 takes every edge.
            replace: Whether an edge can be drawn more than once.
            probs_name: Weights or a mask of the graph's. An edge of weight zero is never taken.

        Returns:
            A layer with a column for each seed, and `original_edge_ids`. Its `indices` are the
            graph's own node ids, so it has no lists of nodes.

        Raises:
            IndexError: If a seed is not a node.
            ValueError: If the seeds' types, the fanouts or the weights do not fit the graph.

        Example:
            >>> graph = fs.Graph.from_edges([1, 2, 3], [0, 0, 1])
            >>> graph.sample_neighbors(torch.tensor([0, 1]), 1).sampled_csc.indptr
            tensor([0, 1, 2])
        """
        return sample_edges(self, seeds, fanouts, next_key(), replace=replace, prob_name=probs_name)

    def sample_layer_neighbors(
        self, seeds: Any, fanouts: Any, replace: bool = False, probs_name: str | None = None
    ) -> SampledSubgraph:
        """Do as `sample_neighbors` does, by LABOR, so that seeds tend to pick the same sources.

        Args:
            seeds: The destination nodes, or on a typed graph a dict of them by node type.
            fanouts: The most edges per seed, or a number for each relation. -1 takes every edge.
            replace: Whether an edge can be drawn more than once.
            probs_name: Weights or a mask of the graph's. An edge of weight zero is never taken.

        Returns:
            A layer like that of `sample_neighbors`.
        """
        return sample_edges(
            self, seeds, fanouts, next_key(), replace=replace, prob_name=probs_name, by_source=True
        )

    def in_subgraph(self, nodes: Any) -> SampledSubgraph:
        """Find every edge into some nodes.

        Args:
            nodes: The destination nodes, or on a typed graph a dict of them by node type.

        Returns:
            A layer like that of `sample_neighbors`.

        Example:
            >>> graph = fs.Graph.from_edges([1, 2, 3], [0, 0, 1])
            >>> graph.in_subgraph(torch.tensor([1, 0])).sampled_csc
            CSCFormatBase(indptr=tensor([0, 1, 3]), indices=tensor([3, 1, 2]))
        """
        return sample_edges(self, nodes, -1, key=0)

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges})"


def from_fused(
    csc_indptr: Any,
    indices: Any,
    node_type_offset: Any,
    type_per_edge: Any,
    node_type_to_id: Mapping[str, int] | None,
    edge_type_to_id: Mapping[str, int] | None,
    node_attributes: Mapping[str, Any] | None,
    edge_attributes: Mapping[str, Any] | None,
) -> Graph:
    """Builds a graph from GraphBolt's form."""
    given = dict(edge_attributes or {})
    types = node_type_offset, type_per_edge, node_type_to_id, edge_type_to_id
    graph = Graph(*read_fused(csc_indptr, indices, given.pop(ORIGINAL_EDGE_ID, None), *types))
    graph.node_attributes.replace_all(node_attributes)
    graph.edge_attributes.replace_all(given)
    return graph


def _nodes_named(src: Any, dst: Any) -> int:
    ends = vector(src, "src"), vector(dst, "dst")
    return max((int(ids.max()) + 1 for ids in ends if len(ids)), default=0)


def _node_counts(num_nodes: NodeCounts | None, relations: Mapping[Kind, Any]) -> dict[Kind, int]:
    counts = {} if num_nodes is None else {kind: int(n) for kind, n in by_type(num_nodes).items()}
    for kind in relations:
        for end in endpoints(kind):
            if counts.get(end, -1) < 0:
                raise ValueError(f"num_nodes must give the number of {end or 'the'} nodes")
    return counts
