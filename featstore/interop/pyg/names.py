"""PyG writes an edge type as a tuple, and we as "src:rel:dst"."""

from __future__ import annotations

from typing import Any

from featstore.sampling.types import Kind, etype_str_to_tuple, etype_tuple_to_str


def our_type(kind: Any) -> Kind:
    return etype_tuple_to_str(kind) if isinstance(kind, tuple) else kind


def pyg_edge_type(kind: Kind) -> Any:
    return None if kind is None else etype_str_to_tuple(kind)


def part_of(data: Any, kind: Any) -> Any:
    """What holds the attributes of one of PyG's types. A `Data` has no types, and holds its own."""
    return data if kind is None else data[kind]
