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
    """A directed graph, indexed by destination. Build one with `from_csc` or `from_edges`.

    A typed graph has a relation per edge type, "src:rel:dst", and numbers each type from zero.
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
        """The edges into node `v` come from `indices[indptr[v] : indptr[v + 1]]`.

        An edge's id is its position, unless `edge_ids` says otherwise. Arrays are copied, except an
        `np.memmap`, which stays on disk: once its file changes, sampling raises `ValueError`. For a
        typed graph, pass `{"src:rel:dst": (indptr, indices[, edge_ids])}` and `num_nodes` by type.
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
        """Edge `i` runs from `src[i]` to `dst[i]`, in any order, and its id is `i`.

        `undirected` adds the reverse of every edge but a self-loop, under the same id. For a typed
        graph, pass `{"src:rel:dst": (src, dst)}` and `num_nodes` by type.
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
        """From a `DGLGraph` or GraphBolt's graph. Its edge data can serve as `prob_name`."""
        if not hasattr(graph, "csc_indptr"):
            return cls(*read_dgl(graph, typed=graph.canonical_etypes != [("_N", "_E", "_N")]))
        types = graph.type_per_edge, graph.node_type_to_id, graph.edge_type_to_id
        arrays = graph.csc_indptr, graph.indices, graph.node_type_offset
        return cls(*read_fused(*arrays, *types, graph.edge_attributes))

    @classmethod
    def from_pyg(cls, data: Any) -> Graph:
        """From PyG's `Data` or `HeteroData`. Its edge attributes can serve as `prob_name`."""
        return cls(*read_pyg(data))

    def add_edge_weights(self, name: str, values: Any) -> Graph:
        """Names a weight or a mask for the `prob_name` of samplers that are built afterwards.

        `values` is a tensor, array or feature indexed by edge id, or a dict of them by edge type.
        A relation that the dict leaves out has weights of one.
        """
        typed = by_type(values)
        if unknown := typed.keys() - self.relations.keys():
            known = list(self.relations)
            raise ValueError(f"{name} is for the edge type {unknown.pop()!r}; there are {known}")
        self._attributes[name] = Attribute(typed)
        self._weighted.pop(name, None)
        return self

    def check_files(self) -> None:
        """For samplers: raises `ValueError` if a file that the graph maps has changed."""
        for file in self.files:
            file.check()

    def weighted(self, name: str | None) -> dict[Kind, Weighted]:
        """For samplers: the relations under these weights, or under none."""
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
        """Says where a GPU that samples will keep the edges: "cuda" or "pinned". "cpu" undoes it.

        It takes effect at the next epoch, and the CPU's samplers keep their own edges.
        """
        kind = "pinned" if device == "pinned" else torch.device(device).type
        if kind not in ("cpu", "pinned", "cuda"):
            raise ValueError(f'a graph goes to "cpu", "pinned" or "cuda", not to {device}')
        if (memory := None if kind == "cpu" else kind) != self.gpu_memory:
            self.gpu_memory, self.gpu_edges = memory, WeakKeyDictionary()
        return self

    def pin_memory_(self) -> Graph:
        return self.to("pinned")

    @property
    def num_nodes(self) -> int | dict[str, int]:
        return as_given(self.node_counts)

    @property
    def num_edges(self) -> int | dict[str, int]:
        return as_given({kind: len(edges.indices) for kind, edges in self.relations.items()})

    @property
    def total_num_nodes(self) -> int:
        return sum(self.node_counts.values())

    @property
    def total_num_edges(self) -> int:
        return sum(len(edges.indices) for edges in self.relations.values())

    @property
    def node_type_to_id(self) -> dict[str, int] | None:
        return _numbered(self.node_counts)

    @property
    def edge_type_to_id(self) -> dict[str, int] | None:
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
