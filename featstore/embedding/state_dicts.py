"""An embedding's rows and optimizer state as the tensors of a state dict.

As in torch, those tensors are the table itself: they follow its steps, and edits to them count.
A table in this rank's memory gives out that memory. Any other gives out a proxy, which copies the
table to a mapped file, its *snapshot*, when the values are first needed.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from featstore.cache.row_cache import ClosedError
from featstore.distributed.communicator import Communicator
from featstore.dtypes import Ids
from featstore.embedding.initial_values import STATE, WEIGHT
from featstore.embedding.proxy import TensorProxy
from featstore.embedding.rows import OwnRows
from featstore.runtime.devices import CPU

OLD_STEPS_KEY = "_extra_state"
"""The state dicts of release 0.2.0 have no weight, but only the step count under this key."""


class StateTensors:
    """Gives out an embedding's tensors by name, and takes them back.

    A name is "weight" or one of the optimizer's, such as "exp_avg". In the state dicts that are
    saved with a checkpoint, each such tensor is replaced by a *reference*: the checkpoint's id, as
    an int64 with no dimensions.

    Attributes:
        steps: The number of optimizer steps that had a gradient.
        checkpoint_ids: The checkpoints that hold the rows as they are now.
    """

    def __init__(
        self, rows: OwnRows, communicator: Communicator, num_rows: int, state_names: tuple[str, ...]
    ) -> None:
        self.mark_changed(steps=0)
        self._rows, self._communicator, self._state_names = rows, communicator, state_names
        self._shape = num_rows, rows.width
        self._is_partitioned = len(set(communicator.gather("Embedding", rows.span))) > 1
        self._is_closed = False
        self._proxies: MutableMapping[int, TensorProxy] = weakref.WeakValueDictionary()
        self._snapshots: dict[str, tuple[Tensor, int]] = {}
        """Each snapshot with the version that it began with. Torch raises that on every edit."""

    def mark_changed(self, steps: int, is_assigned: bool = False) -> None:
        """Notes that the rows no longer match any checkpoint."""
        self.steps, self._is_assigned = steps, is_assigned
        self.checkpoint_ids: set[int] = set()
        self._saved_as: int | None = None

    def mark_saved(self, checkpoint_id: int) -> None:
        self.checkpoint_ids.add(checkpoint_id)
        self._saved_as = checkpoint_id

    def get(self, name: str) -> Tensor:
        if self._rows.on_disk is None and not self._is_partitioned:
            return self._column(name, self._rows.home)
        proxy: _TableProxy = _TableProxy.create(self._shape, CPU)
        proxy.owner, proxy.column = self, name
        self._proxies[id(proxy)] = proxy
        return proxy

    def check(self, name: str, given: Any) -> None:
        """Raises `ValueError` unless `restore` can take `given`, which may be a reference."""
        if _is_reference(given) and name.endswith(OLD_STEPS_KEY):
            if not ((self.checkpoint_ids or self._is_assigned) and int(given) == self.steps):
                raise ValueError(
                    f"{name} holds no rows, only the step count {int(given)}. Restore them with "
                    "load() or assign() first; or to keep them as they are, delete this key and "
                    "pass strict=False"
                )
        elif _is_reference(given):
            if int(given) not in self.checkpoint_ids:
                raise ValueError(
                    f"{name} holds no rows: the embedding's save() put them in a checkpoint, so "
                    "restore them from that one with load() first"
                )
        elif not (isinstance(given, Tensor) and given.is_floating_point()):
            raise ValueError(f"{name} must be a tensor of floats, not {type(given).__name__}")
        elif given.shape != self._shape:
            raise ValueError(f"{name} has shape {tuple(given.shape)}, not {self._shape}")

    def restore(self, given: Mapping[str, Tensor]) -> None:
        """Copies in checked tensors: either the weight, or all of the optimizer's state.

        It is collective, unless they are all references or the table's own tensors.
        """
        new = {n: t for n, t in given.items() if not (_is_reference(t) or self._is_own(t, n))}
        if not new:
            return
        self.apply_edits()
        table = WEIGHT if WEIGHT in new else STATE

        def take(_: str, rows: Ids, out: Tensor) -> None:
            for name, tensor in new.items():
                self._column(name, lambda _: out).copy_(tensor.detach()[rows[0] : rows[-1] + 1])

        self.mark_changed(self.steps)
        self._communicator.together(
            "load_state_dict", lambda: None
        )  # Waits for ranks that still read.
        self._communicator.together("load_state_dict", lambda: self._rows.fill(take, only=table))

    def apply_edits(self) -> None:
        """Copies any edited snapshot back to the table, and forgets all snapshots."""
        while self._snapshots:
            table, (snapshot, version) = next(iter(self._snapshots.items()))
            if snapshot._version != version:
                self.mark_changed(self.steps)
                self._rows.copy_in(table, snapshot)
            del self._snapshots[table]

    def with_references(self, value: Any, checkpoint_id: int) -> Any:
        """Returns `value` with references in place of the tensors that a checkpoint holds."""

        def replace(item: Any) -> Any:
            if isinstance(item, _TableProxy) and item.owner is not self:
                item.owner.apply_edits()
                saved_as = item.owner._saved_as
                return item if saved_as is None else torch.tensor(saved_as, device=CPU)
            if isinstance(item, Tensor):
                is_own = any(self._is_own(item, name) for name in (WEIGHT, *self._state_names))
                return torch.tensor(checkpoint_id, device=CPU) if is_own else item
            if isinstance(item, dict):
                changed = copy.copy(item)  # A copy keeps a state dict's `_metadata`.
                dict.update(changed, {key: replace(inner) for key, inner in item.items()})
                return changed
            return type(item)(map(replace, item)) if type(item) in (list, tuple) else item

        return replace(value)

    def materialize(self, name: str, is_private: bool = False) -> Tensor:
        """Returns a proxy's values in a mapped file. Edits reach the table unless `is_private`."""
        if self._is_partitioned:
            raise RuntimeError(
                "this rank has only its share of the fs.Embedding, so a state dict cannot carry "
                "the rows. Call the embedding's save(path, extra=...) on every rank, and give the "
                "state dict as extra; of several embeddings, save the others first"
            )
        if is_private and not self._is_closed:
            self.apply_edits()
            return self._column(name, self._rows.copy_out)
        rows = self._column(name, self._snapshot)
        return rows.clone() if is_private else rows

    def close(self) -> None:
        """Takes snapshots for the proxies that are still alive, unless a checkpoint has them."""
        self.apply_edits()
        if not self._is_partitioned and not self.checkpoint_ids:
            for proxy in list(self._proxies.values()):
                proxy.materialize("close")
        self._is_closed = True

    def _snapshot(self, table: str) -> Tensor:
        if table not in self._snapshots:
            if self._is_closed:
                raise ClosedError("the embedding is closed; its rows are in its last checkpoint")
            snapshot = self._rows.copy_out(table)
            self._snapshots[table] = snapshot, snapshot._version
        return self._snapshots[table][0]

    def _column(self, name: str, table_of: Callable[[str], Tensor]) -> Tensor:
        """Picks a named tensor. The optimizer's tensors are the columns of one table, `STATE`."""
        if name == WEIGHT:
            return table_of(WEIGHT)
        return table_of(STATE)[:, self._state_names.index(name)]

    def _is_own(self, tensor: Tensor, name: str) -> bool:
        """Returns whether `tensor` is what `get(name)` gives, and not a copy of it."""
        if isinstance(tensor, _TableProxy):
            return tensor.owner is self and tensor.column == name
        if self._rows.on_disk is not None or self._is_partitioned or tensor.layout != torch.strided:
            return False
        own = self.get(name)
        return type(tensor) is Tensor and tensor.device == own.device and tensor.is_set_to(own)


class _TableProxy(TensorProxy):
    """A tensor of a state dict, for rows that are on disk or on other ranks."""

    without_values: ClassVar[set[str]] = TensorProxy.without_values | {
        "shape",
        "size",
        "ndim",
        "dim",
        "numel",
        "__len__",
    }
    owner: StateTensors
    column: str

    def materialize(self, operation: str) -> Tensor:
        return self.owner.materialize(self.column)

    def numpy(self, **options: Any) -> Any:
        rows = self.materialize("numpy").numpy()
        rows.flags.writeable = False  # An edit through NumPy would not raise the version.
        return rows

    def cpu(self, *args: Any, **options: Any) -> Tensor:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.materialize("save").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.owner.materialize(self.column, is_private=True)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self.column} of an fs.Embedding, of shape {tuple(self.shape)}>"


def _is_reference(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 0 and value.dtype is torch.int64
