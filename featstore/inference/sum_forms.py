"""The layers of PyG and DGL that need only a weighted sum of neighbours, written in that form.

Only these very classes count, as a subclass or a hook may do anything.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from featstore.sampling.adjacency import Adjacency
from featstore.sampling.topology import Topology
from featstore.sampling.types import Kind, endpoints, etype_str_to_tuple, etype_tuple_to_str
from featstore_kernels.accumulate import count_loops
from featstore_kernels.csc import count_keys

_PYG, _DGL = "torch_geometric.nn.", "dgl.nn.pytorch."
_IS_MEAN = {f"{_PYG}aggr.basic.MeanAggregation": True, f"{_PYG}aggr.basic.SumAggregation": False}
_LINEAR = {f"{_PYG}dense.linear.Linear", "torch.nn.modules.linear.Linear"}
_WIDEST_EARLY_PRODUCT = 256  # Beyond it, a product in each pass costs more than it saves.
RowFunction = Callable[[Tensor], Tensor]
Finish = Callable[[Tensor, Tensor, slice], Tensor]


class Attention(NamedTuple):
    """Weights from a softmax over a node's edges. Messages, keys and queries are `[n, heads, k]`.

    An edge's logit is `vector @ leaky_relu(key + query, slope)`, or with no vector `key @ query`.
    """

    messages_and_keys: Callable[[Tensor], tuple[Tensor, Tensor]]
    queries: RowFunction
    vector: Tensor | None = None
    slope: float = 0.0
    adds_loops: bool = False


class RelationForm(NamedTuple):
    """A layer on one relation."""

    finish: Finish
    """The output, from some nodes' own rows, their neighbours' sum or mean, and their numbers."""
    mean: bool = False
    source_scales: Tensor | None = None
    """A factor for each source's row, before it is added."""
    project: RowFunction | None = None
    """What is applied to each source's row before that."""
    attention: Attention | None = None


class SumForm(NamedTuple):
    """A layer on all its relations."""

    relations: dict[Kind, RelationForm]
    combine: Callable[[list[Tensor], Kind], Tensor]
    """A node type's output, from those of the relations that end in it."""


def sum_form(layer: Any, graph: Topology, types: Collection[Kind]) -> SumForm | None:
    """The layer's form on a graph whose nodes of `types` have rows, or None if it has none."""
    convs: dict[Kind, Any]
    if None in graph.relations:
        convs, combine = {None: layer}, _only
    elif _exact_class(layer) == f"{_PYG}conv.hetero_conv.HeteroConv":
        from torch_geometric.nn.conv.hetero_conv import group

        convs = {etype_tuple_to_str(kind): conv for kind, conv in layer.convs.items()}
        convs = {kind: conv for kind, conv in convs.items() if kind in graph.relations}

        def combine(outputs: Sequence[Tensor], kind: Kind) -> Any:
            return group(outputs, layer.aggr)

    elif _exact_class(layer) == f"{_DGL}hetero.HeteroGraphConv":
        kinds = sorted(etype_str_to_tuple(str(kind)) for kind in graph.relations)
        convs = {etype_tuple_to_str(kind): layer._get_module(kind) for kind in kinds}
        combine = layer.agg_fn
    else:
        return None
    forms = {}
    for kind, conv in convs.items():
        source, target = endpoints(kind)
        write = _FORMS.get(_exact_class(conv)) if {source, target} <= {*types} else None
        if not (form := write and write(conv, graph.relations[kind], graph.node_counts[source])):
            return None
        forms[kind] = form
    return SumForm(forms, combine)


def _only(outputs: Sequence[Tensor], kind: Kind) -> Any:
    return outputs[0]


def _exact_class(module: Any) -> str:
    """The full name of a module's class, or "" if the module has hooks or methods of its own."""
    own = getattr(module, "__dict__", {})
    has_hooks = any(value for name, value in own.items() if name.endswith("_hooks"))
    is_patched = own.keys() & {"forward", "message", "aggregate", "update", "edge_update"}
    return "" if has_hooks or is_patched else f"{type(module).__module__}.{type(module).__name__}"


def _around_sum(weight: Tensor, bias: Tensor | None) -> tuple[RowFunction | None, RowFunction]:
    """Divides a linear map into what comes before a sum, and what after.

    A product that narrows the rows comes first. More sums then fit in memory, for fewer passes.
    """
    outputs, inputs = weight.shape
    if outputs > min(inputs // 2, _WIDEST_EARLY_PRODUCT):
        return None, lambda rows: F.linear(rows, weight, bias)
    return lambda rows: F.linear(rows, weight), lambda rows: _plus(rows, bias)


def _linear_around_sum(linear: Any) -> tuple[RowFunction | None, RowFunction]:
    is_plain = _exact_class(linear) in _LINEAR
    return _around_sum(linear.weight, linear.bias) if is_plain else (None, linear)


def _by_head(rows: Tensor, heads: int) -> Tensor:
    return torch.unflatten(rows, -1, (heads, -1))


def _gat(source: Any, target: Any, source_vector: Tensor, target_vector: Tensor) -> Attention:
    """GAT's keys and queries are single numbers."""
    heads = source_vector.size(1)

    def messages_and_keys(rows: Tensor) -> tuple[Tensor, Tensor]:
        messages = _by_head(source(rows), heads)
        return messages, (messages * source_vector).sum(-1, keepdim=True)

    def queries(rows: Tensor) -> Tensor:
        return (_by_head(target(rows), heads) * target_vector).sum(-1, keepdim=True)

    return Attention(messages_and_keys, queries, torch.ones(heads, 1, device="cpu"))


def _gat_v2(source: Any, target: Any, vector: Tensor) -> Attention:
    """GATv2's keys are its messages."""

    def messages_and_keys(rows: Tensor) -> tuple[Tensor, Tensor]:
        messages = _by_head(source(rows), vector.size(1))
        return messages, messages

    return Attention(
        messages_and_keys, lambda own: _by_head(target(own), vector.size(1)), vector[0]
    )


def _pyg_form(conv: Any, finish: Finish, project: RowFunction | None = None) -> RelationForm | None:
    mean = _IS_MEAN.get(_exact_class(conv.aggr_module))
    is_plain = conv.flow == "source_to_target" and conv.node_dim == -2 and not conv.explain
    return RelationForm(finish, mean, project=project) if is_plain and mean is not None else None


def _pyg_sage(conv: Any, edges: Adjacency, num_sources: int) -> RelationForm | None:
    def finish(own: Tensor, neighbors: Tensor, nodes: slice) -> Tensor:
        out = after(neighbors)
        if conv.root_weight:
            out += conv.lin_r(own)
        return F.normalize(out, dim=-1) if conv.normalize else out

    before, after = _linear_around_sum(conv.lin_l)
    return None if conv.project else _pyg_form(conv, finish, before)


def _pyg_graph_conv(conv: Any, edges: Adjacency, num_sources: int) -> RelationForm | None:
    before, after = _linear_around_sum(conv.lin_rel)
    return _pyg_form(conv, lambda own, neighbors, _: after(neighbors) + conv.lin_root(own), before)


def _pyg_gin(conv: Any, edges: Adjacency, num_sources: int) -> RelationForm | None:
    return _pyg_form(conv, lambda own, neighbors, _: conv.nn(neighbors + (1 + conv.eps) * own))


def _pyg_gcn(conv: Any, edges: Adjacency, num_sources: int) -> RelationForm | None:
    def finish(own: Tensor, neighbors: Tensor, nodes: slice) -> Tensor:
        scale = _per_row(scales[nodes], own)
        loop = _per_row(added[nodes], own) * scale * _through(own, before)
        return _plus(after(scale * (neighbors + loop)), conv.bias)

    before, after = _linear_around_sum(conv.lin)
    form = _pyg_form(conv, finish, before)
    if not form or form.mean or conv.improved or not conv.normalize:
        return None
    added = torch.zeros(num_sources, dtype=torch.int32)
    if conv.add_self_loops:  # A node ends up with one loop, however many it had.
        count_loops(np.asarray(edges.indptr), np.asarray(edges.indices), added.numpy())
        added = 1 - added
    scales = (_in_degrees(edges) + added).rsqrt_().nan_to_num_(posinf=0)
    return form._replace(source_scales=scales)


def _pyg_gat(conv: Any, edges: Adjacency, num_sources: int) -> RelationForm | None:
    def finish(own: Tensor, neighbors: Tensor, nodes: slice) -> Tensor:
        out = neighbors.flatten(1) if conv.concat else neighbors.mean(1)
        residual = getattr(conv, "res", None)  # PyG 2.6 added it.
        return _plus(out if residual is None else out + residual(own), conv.bias)

    if hasattr(conv, "att"):
        attention = _gat_v2(conv.lin_l, conv.lin_r, conv.att)
    else:
        shared = getattr(conv, "lin", None)
        attention = _gat(shared or conv.lin_src, shared or conv.lin_dst, conv.att_src, conv.att_dst)
    attention = attention._replace(slope=float(conv.negative_slope), adds_loops=conv.add_self_loops)
    return _pyg_attention(conv, finish, attention)


def _pyg_transformer(conv: Any, edges: Adjacency, num_sources: int) -> RelationForm | None:
    def finish(own: Tensor, neighbors: Tensor, nodes: slice) -> Tensor:
        out = neighbors.flatten(1) if conv.concat else neighbors.mean(1)
        skip = conv.lin_skip(own) if conv.root_weight else None
        if skip is None or conv.lin_beta is None:
            return _plus(out, skip)
        return out.lerp(skip, conv.lin_beta(torch.cat([out, skip, out - skip], -1)).sigmoid())

    def messages_and_keys(rows: Tensor) -> tuple[Tensor, Tensor]:
        return _by_head(conv.lin_value(rows), conv.heads), _by_head(conv.lin_key(rows), conv.heads)

    def queries(rows: Tensor) -> Tensor:
        return _by_head(conv.lin_query(rows) / conv.out_channels**0.5, conv.heads)

    return _pyg_attention(conv, finish, Attention(messages_and_keys, queries))


def _pyg_attention(conv: Any, finish: Finish, attention: Attention) -> RelationForm | None:
    sums = _IS_MEAN.get(_exact_class(conv.aggr_module)) is False
    is_plain = sums and conv.flow == "source_to_target" and not conv.explain
    return RelationForm(finish, attention=attention) if is_plain else None


def _dgl_sage(conv: Any, edges: Adjacency, num_sources: int) -> RelationForm | None:
    def finish(own: Tensor, neighbors: Tensor, nodes: slice) -> Tensor:
        return _through(conv.fc_self(own) + after(neighbors), conv.activation, conv.norm)

    before, after = _linear_around_sum(conv.fc_neigh)
    return RelationForm(finish, mean=True, project=before) if conv._aggre_type == "mean" else None


def _dgl_gin(conv: Any, edges: Adjacency, num_sources: int) -> RelationForm | None:
    def finish(own: Tensor, neighbors: Tensor, nodes: slice) -> Tensor:
        return _through((1 + conv.eps) * own + neighbors, conv.apply_func, conv.activation)

    reduce = conv._aggregator_type
    return RelationForm(finish, reduce == "mean") if reduce in ("sum", "mean") else None


def _dgl_gcn(conv: Any, edges: Adjacency, num_sources: int) -> RelationForm | None:
    def finish(own: Tensor, neighbors: Tensor, nodes: slice) -> Tensor:
        out = _through(neighbors, after)
        if conv._norm == "both":
            out = out * _per_row(_in_degrees(edges, nodes).clamp_(min=1).rsqrt_(), out)
        return _through(_plus(out, conv.bias), conv._activation)

    before, after = (None, None) if conv.weight is None else _around_sum(conv.weight.T, None)
    scales = None
    if power := {"both": -0.5, "left": -1.0}.get(conv._norm):
        out_degrees = np.zeros(num_sources, np.int64)
        count_keys(np.asarray(edges.indices), 0, 0, out_degrees)
        scales = torch.from_numpy(out_degrees.clip(min=1) ** power)
    return RelationForm(finish, conv._norm == "right", scales, before)


def _dgl_gat(conv: Any, edges: Adjacency, num_sources: int) -> RelationForm | None:
    def finish(own: Tensor, neighbors: Tensor, nodes: slice) -> Tensor:
        out, width = neighbors, neighbors.size(-1)
        if conv.res_fc is not None:
            out = out + conv.res_fc(own).unflatten(-1, (-1, width))
        if getattr(conv, "has_explicit_bias", False):
            out = out + conv.bias.view(-1, width)
        return _through(out, conv.activation)

    linears = (conv.fc_src, conv.fc_dst) if hasattr(conv, "fc_src") else (conv.fc, conv.fc)
    if _exact_class(conv.leaky_relu) != "torch.nn.modules.activation.LeakyReLU":
        return None
    is_v2 = hasattr(conv, "attn")
    attention = _gat_v2(*linears, conv.attn) if is_v2 else _gat(*linears, conv.attn_l, conv.attn_r)
    slope = float(conv.leaky_relu.negative_slope)
    return RelationForm(finish, attention=attention._replace(slope=slope))


_FORMS = {
    f"{_PYG}conv.sage_conv.SAGEConv": _pyg_sage,
    f"{_PYG}conv.graph_conv.GraphConv": _pyg_graph_conv,
    f"{_PYG}conv.gin_conv.GINConv": _pyg_gin,
    f"{_PYG}conv.gcn_conv.GCNConv": _pyg_gcn,
    f"{_PYG}conv.gat_conv.GATConv": _pyg_gat,
    f"{_PYG}conv.gatv2_conv.GATv2Conv": _pyg_gat,
    f"{_PYG}conv.transformer_conv.TransformerConv": _pyg_transformer,
    f"{_DGL}conv.sageconv.SAGEConv": _dgl_sage,
    f"{_DGL}conv.ginconv.GINConv": _dgl_gin,
    f"{_DGL}conv.graphconv.GraphConv": _dgl_gcn,
    f"{_DGL}conv.gatconv.GATConv": _dgl_gat,
    f"{_DGL}conv.gatv2conv.GATv2Conv": _dgl_gat,
}


def averaged(sums: Tensor, edges: Adjacency, nodes: slice) -> Tensor:
    """Divides the sums of `nodes`, in place, by their numbers of neighbours."""
    return sums.div_(_per_row(_in_degrees(edges, nodes).clamp_(min=1), sums))


def _in_degrees(edges: Adjacency, nodes: slice = slice(None)) -> Tensor:
    starts, ends = np.asarray(edges.indptr[:-1]), np.asarray(edges.indptr[1:])
    return torch.from_numpy(np.subtract(ends[nodes], starts[nodes], dtype=np.float64))


def _per_row(values: Tensor, rows: Tensor) -> Tensor:
    return values.to(rows).view(-1, *[1] * (rows.dim() - 1))


def _plus(rows: Tensor, bias: Tensor | None) -> Tensor:
    return rows if bias is None else rows + bias


def _through(rows: Tensor, *functions: RowFunction | None) -> Tensor:
    for function in functions:
        rows = rows if function is None else function(rows)
    return rows
