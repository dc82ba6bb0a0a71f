"""Node and edge types. Inside, everything is keyed by type, and an untyped graph's is None."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")
Kind = str | None
"""A node type, or an edge type written "src:rel:dst"."""


def by_type(value: T | Mapping[str, T]) -> dict[Kind, T]:
    return dict(value.items()) if isinstance(value, Mapping) else {None: value}


def as_given(typed: Mapping[Kind, T]) -> T | dict[str, T]:
    """The inverse of `by_type`: a lone value for an untyped graph, and otherwise a dict by type."""
    return typed[None] if None in typed else {str(kind): value for kind, value in typed.items()}


def etype_tuple_to_str(edge_type: tuple[str, str, str]) -> str:
    """Write an edge type as a string.

    Args:
        edge_type: `(src, rel, dst)`.

    Returns:
        "src:rel:dst".
    """
    return ":".join(edge_type)


def etype_str_to_tuple(edge_type: str) -> tuple[str, str, str]:
    """Split an edge type into its three names.

    Args:
        edge_type: "src:rel:dst".

    Returns:
        `(src, rel, dst)`.

    Raises:
        ValueError: If the string does not have three parts.
    """
    parts = edge_type.split(":")
    if len(parts) != 3:
        raise ValueError(f'an edge type is written "src:rel:dst", not {edge_type!r}')
    return parts[0], parts[1], parts[2]


def endpoints(edge_type: Kind) -> tuple[Kind, Kind]:
    """The node types that an edge type runs from and to."""
    return (None, None) if edge_type is None else etype_str_to_tuple(edge_type)[::2]
