"""The values that a graph keeps for its samplers, such as weights, masks and times."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, MutableMapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from featstore.dtypes import Ids
from featstore.sampling.fused import FusedLayout
from featstore.sampling.types import Kind, by_type
from featstore.sampling.weights import check_entry_per_id, checksum_of, version_of

ORIGINAL_EDGE_ID = "_ORIGINAL_EDGE_ID"


class Attribute(NamedTuple):
    """Values by type, and whether edges' go by position in `indices` rather than by edge id."""

    values: dict[Kind, Any]
    by_position: bool = False
    unclear: frozenset[Kind] = frozenset()
    """The types whose values may stem from the filler. They serve as weights, but not as times."""


class _Joined(NamedTuple):
    """An attribute as one tensor, with the versions at which that and its parts were equal."""

    tensor: Tensor
    tensor_version: object
    tensor_checksum: int
    parts_version: object
    original: Tensor | None
    """A copy, if the tensor could be times that some types lack."""


class Attributes(MutableMapping[str, Tensor]):
    """Shows values that are kept by type as GraphBolt does: one tensor in the fused order.

    Editing that tensor in place changes the attribute, and so does editing the values by type.
    """

    domain: str
    filler: int
    """The value in the joined tensor for the types that an attribute leaves out."""

    def __init__(self, layout: FusedLayout, stored: Mapping[str, Attribute] | None) -> None:
        self._layout, self._stored = layout, dict(stored or {})
        self._joined: dict[str, _Joined] = {}
        self._tokens = {name: object() for name in self._stored}
        """Replaced with the attribute, as new values may have the versions of the old ones."""
        self._checksums: dict[str, list[int]] = {}

    def add(self, name: str, values: Any, by_position: bool = False) -> None:
        """Keeps a tensor, array or feature, or a dict of them by type, without reading it."""
        typed, known = by_type(values), list(self._counts())
        if unknown := typed.keys() - known:
            raise ValueError(
                f"{name} is for the {self.domain} type {unknown.pop()!r}; there are {known}"
            )
        self._stored[name], self._tokens[name] = Attribute(typed, by_position), object()
        self._joined.pop(name, None)

    def stored(self, name: str) -> Attribute:
        """The values as they were given. It raises `ValueError` for an unknown name."""
        if name not in self._stored:
            raise ValueError(f"no {self.domain} attribute {name!r}; the graph has {self.names}")
        joined = self._joined.get(name)
        if joined and version_of(joined.tensor) != joined.tensor_version:
            self._split(name, joined.tensor)
        return self._stored[name]

    def all_stored(self) -> dict[str, Attribute]:
        """Every attribute, with the writes that only `recheck` notices. It is for copies."""
        for name in list(self._joined):
            self.recheck(name)
        return {name: self.stored(name) for name in self._stored}

    def typed(self, name: str) -> dict[Kind, Tensor]:
        """A CPU tensor for each type that has values. Edges' are in the order of its `indices`."""
        typed, by_position, _ = self.stored(name)
        tensors = {kind: _as_tensor(values).cpu() for kind, values in typed.items()}
        for kind, values in tensors.items():
            if not by_position and (ids := self._ids(kind)) is not None:
                check_entry_per_id(ids, len(values), name)
                tensors[kind] = values[torch.from_numpy(np.require(ids, np.int64, ["C", "W"]))]
            else:
                self._check_length(name, values, self._counts()[kind])
        return tensors

    def count(self, kind: Kind) -> int:
        """The number of nodes or edges of a type."""
        return self._counts().get(kind, 0)

    def version(self, name: str) -> object:
        """A value that changes whenever the attribute does."""
        return [*map(version_of, self.stored(name).values.values()), self._tokens[name]]

    def recheck(self, name: str | None) -> None:
        """Reads the values, to notice the writes that torch does not count, such as NumPy's."""
        if name not in self._stored:
            return
        joined = self._joined.get(name)
        if joined and checksum_of(joined.tensor) != joined.tensor_checksum:
            self._split(name, joined.tensor)
        else:
            self._recheck_parts(name)

    def add_by_position(self, name: str, values: Any) -> None:
        """Keeps one tensor in the fused order, or a dict of them by type."""
        if not isinstance(values, Mapping):
            self._split(name, _as_tensor(values))
            return
        counts = self._counts()
        for kind in values.keys() & counts.keys():
            self._check_length(name, values[kind], counts[kind])
        self.add(name, values, by_position=True)

    def replace_all(self, attributes: Mapping[str, Any] | None) -> None:
        given = dict(attributes or {})
        self.update(given)
        for name in self._stored.keys() - given.keys():
            del self[name]

    @property
    def names(self) -> list[str]:
        return list(self._stored)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._stored:
            raise KeyError(name)
        version, joined = self.version(name), self._joined.get(name)
        if joined is None or joined.parts_version != version:
            joined = self._remember(name, self._join(name))
        return joined.tensor

    def __setitem__(self, name: str, values: Any) -> None:
        if self._shown_as(values) != name or self[name] is not values:
            self.add_by_position(name, values)

    def __delitem__(self, name: str) -> None:
        del self._stored[name], self._tokens[name]
        self._joined.pop(name, None)

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self)})"

    def _shown_as(self, values: Any) -> str | None:
        """The attribute whose joined tensor this is."""
        return next((name for name, own in self._joined.items() if own.tensor is values), None)

    def _split(self, name: str, tensor: Tensor) -> None:
        counts = self._counts()
        self._check_length(name, tensor, sum(counts.values()))
        parts = {kind: tensor[self._positions(kind)] for kind in counts}
        unclear = self._unclear_types(tensor, parts)
        if before := self._stored.get(self._shown_as(tensor) or name):
            # A type that had no values must not acquire the filler, which would count as a time.
            for kind in counts.keys() - before.values.keys():
                if (parts[kind] == self.filler).all():
                    del parts[kind]
        self.add(name, parts, by_position=True)
        self._stored[name] = self._stored[name]._replace(unclear=frozenset(unclear & parts.keys()))
        self._remember(name, tensor)

    def _unclear_types(self, tensor: Tensor, parts: Mapping[Kind, Tensor]) -> set[Kind]:
        """The types whose part of `tensor` may stem from the filler in a joined attribute.

        Arithmetic on that attribute turns the filler into another value, the same for the whole
        type. Such a value is surely meant only if the types that had values were left alone.
        """
        found: set[Kind] = set()
        for source, (*_, old) in self._joined.items():
            if old is None or old.shape != tensor.shape or not _could_be_times(tensor):
                continue
            lacking = self._without_own_values(source)
            changed = {k for k in parts if (parts[k].cpu() != old[self._positions(k)]).any()}
            found |= lacking if changed - lacking else lacking - changed
        return {kind for kind in found if (parts[kind] == parts[kind][:1]).all()}

    def _without_own_values(self, name: str) -> set[Kind]:
        typed, _, unclear = self._stored[name]
        return {k for k, count in self._counts().items() if count and k not in typed} | unclear

    def _recheck_parts(self, name: str) -> None:
        parts = self._stored[name].values.values()
        checksums = [checksum_of(part) for part in parts if isinstance(part, Tensor)]
        if checksums != self._checksums.get(name, []):
            self._checksums[name], self._tokens[name] = checksums, object()

    def _remember(self, name: str, tensor: Tensor) -> _Joined:
        self._recheck_parts(name)
        is_partial = _could_be_times(tensor) and self._without_own_values(name)
        original = tensor.to("cpu", copy=True) if is_partial else None
        versions = version_of(tensor), checksum_of(tensor), self.version(name)
        self._joined[name] = joined = _Joined(tensor, *versions, original)
        return joined

    def _join(self, name: str) -> Tensor:
        typed = self.typed(name)
        if None in typed:
            return typed[None]
        shapes = {values.shape[1:] for values in typed.values()} or {torch.Size()}
        if len(shapes) > 1:
            raise ValueError(f"the rows of {name} differ in shape between the types: {shapes}")
        dtype = reduce(torch.promote_types, (part.dtype for part in typed.values()), torch.bool)
        joined = torch.full((sum(self._counts().values()), *shapes.pop()), self.filler, dtype=dtype)
        for kind, values in typed.items():
            joined[self._positions(kind)] = values.to(dtype)
        return joined

    def _check_length(self, name: str, values: Tensor, count: int) -> None:
        if len(values) != count:
            raise ValueError(f"{name} has {len(values)} entries, for {count} {self.domain}s")

    @abstractmethod
    def _counts(self) -> Mapping[Kind, int]: ...

    @abstractmethod
    def _positions(self, kind: Kind) -> slice | Tensor: ...

    def _ids(self, kind: Kind) -> Any:
        """The id at each of a type's positions, or None if they are the same."""
        return None


class NodeAttributes(Attributes):
    domain, filler = "node", 0

    def _counts(self) -> Mapping[Kind, int]:
        return self._layout.node_counts

    def _positions(self, kind: Kind) -> slice:
        return self._layout.node_positions(kind)


class EdgeAttributes(Attributes):
    """Also shows the edges' ids as `ORIGINAL_EDGE_ID`, unless they are just their positions."""

    domain, filler = "edge", 1

    def __init__(
        self, layout: FusedLayout, stored: Mapping[str, Attribute] | None, is_listed: bool
    ) -> None:
        super().__init__(layout, stored)
        self.is_listed = is_listed
        """Whether the graph came as a list of edges, whose order a user's values may be in."""

    def __getitem__(self, name: str) -> Tensor:
        is_ids = name == ORIGINAL_EDGE_ID and name in self
        return self._layout.edge_ids if is_ids else super().__getitem__(name)

    def __setitem__(self, name: str, values: Any) -> None:
        if name != ORIGINAL_EDGE_ID and self._is_ambiguous(values):
            raise ValueError(
                f"the graph has sorted its edges, so say which order {name} is in: call "
                'add_edge_attribute with order="id" for that of your list of edges, or with '
                'order="csc" for that of graph.indices'
            )
        super().__setitem__(name, values)

    def add_by_position(self, name: str, values: Any) -> None:
        if name != ORIGINAL_EDGE_ID:
            super().add_by_position(name, values)
        elif name not in self or not np.array_equal(_as_tensor(values).cpu(), self[name]):
            raise ValueError("a graph's edge ids cannot change; build a new graph with these")

    def __iter__(self) -> Iterator[str]:
        has_ids = any(edges.edge_ids is not None for edges in self._layout.relations.values())
        return iter(self.names + [ORIGINAL_EDGE_ID] * (has_ids or self._layout.is_typed))

    def values_into(self, name: str, kind: Kind, nodes: Ids, at: Ids) -> Iterator[Tensor]:
        """The values of the edges into `nodes`, which lie `at`, from each tensor that users see."""
        (typed, by_position, _), edges = self.stored(name), self._layout.relations[kind]
        if isinstance(given := typed.get(kind), Tensor):
            yield _rows_at(given, torch.from_numpy(at if by_position else edges.ids_at(at)))
        if (joined := self._joined.get(name)) and joined.parts_version == self.version(name):
            yield _rows_at(joined.tensor, self._layout.positions_into(kind, nodes))

    def _is_ambiguous(self, values: Any) -> bool:
        """Whether the values could mean one thing by edge id, and another by position."""
        if not self.is_listed or self._shown_as(values):
            return False
        relations = self._layout.relations
        is_mixed = len(relations) > 1 and not isinstance(values, Mapping)
        ids = (edges.edge_ids for edges in relations.values() if edges.edge_ids is not None)
        if not is_mixed and all(np.array_equal(own, np.arange(len(own))) for own in ids):
            return False
        return any((own != own[:1]).any() for own in map(_as_tensor, by_type(values).values()))

    def _counts(self) -> Mapping[Kind, int]:
        return {kind: len(edges.indices) for kind, edges in self._layout.relations.items()}

    def _positions(self, kind: Kind) -> slice | Tensor:
        return self._layout.edge_positions(kind)

    def _ids(self, kind: Kind) -> Any:
        return self._layout.relations[kind].edge_ids


def _rows_at(tensor: Tensor, positions: Tensor) -> Tensor:
    return tensor.detach().index_select(0, positions.to(tensor.device))


def _could_be_times(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.dtype == torch.bool)


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values
    rows = values[:]  # For a feature, this reads its rows.
    return (
        rows if isinstance(rows, Tensor) else torch.from_numpy(np.require(rows, None, ["C", "W"]))
    )
