"""An embedding's rows and optimizer state as the tensors of a state dict.

As in torch, those tensors are the table itself: they follow its steps, and edits to them count.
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
from featstore.embedding.rows import OwnRows
from featstore.embedding.stand_in import StandIn
from featstore.embedding.start import STATE, WEIGHT
from featstore.runtime.devices import CPU


class StateTensors:
    """Hands out tensors by name, "weight" or one of the optimizer's, and takes them back.

    Where a checkpoint has the rows already, a tensor can be a *reference* instead: that
    checkpoint's id, as an int64 with no dimensions.

    Attributes:
        steps: the optimizer steps that had a gradient.
    """

    def __init__(
        self, rows: OwnRows, channel: Communicator, num_rows: int, state_names: tuple[str, ...]
    ) -> None:
        self.mark_changed(steps=0)
        self._rows, self._channel, self._state_names = rows, channel, state_names
        self._shape = num_rows, rows.width
        self._is_spread = len(set(channel.gather("Embedding", rows.span))) > 1
        self._is_closed = False
        self._stand_ins: MutableMapping[int, StandIn] = weakref.WeakValueDictionary()
        self._snapshots: dict[str, tuple[Tensor, int]] = {}
        """Files that stand-ins have copied a table to, and their versions at that time."""

    @property
    def is_as_in_a_checkpoint(self) -> bool:
        return bool(self._checkpoints)

    def mark_changed(self, steps: int, is_assigned: bool = False) -> None:
        self.steps, self._is_assigned = steps, is_assigned
        self._checkpoints: set[int] = set()
        """The ids of those that have the rows as they are now."""
        self._saved_as: int | None = None

    def mark_saved(self, checkpoint_id: int) -> None:
        self._checkpoints.add(checkpoint_id)
        self._saved_as = checkpoint_id

    def mark_loaded(self, checkpoint_id: int, steps: int) -> None:
        self.mark_changed(steps)
        self._checkpoints.add(checkpoint_id)

    def get(self, name: str) -> Tensor:
        if self._rows.on_disk is None and not self._is_spread:
            return self._column(name, self._rows.home)
        stand_in: _TableStandIn = _TableStandIn.blank(self._shape, CPU)
        stand_in.owner, stand_in.column = self, name
        self._stand_ins[id(stand_in)] = stand_in
        return stand_in

    def check(self, name: str, given: Any) -> None:
        """Raises unless `restore` can take `given`, which may be a reference to a checkpoint."""
        if _is_reference(given):
            if int(given) not in self._checkpoints:
                raise ValueError(
                    f"{name} holds no rows: the embedding's save() put them in a checkpoint, so "
                    "restore them from that one with load() first"
                )
        elif not (isinstance(given, Tensor) and given.is_floating_point()):
            raise ValueError(f"{name} must be a tensor of floats, not {type(given).__name__}")
        elif given.shape != self._shape:
            raise ValueError(f"{name} has shape {tuple(given.shape)}, not {self._shape}")

    def check_step_count(self, name: str, steps: Tensor) -> None:
        """Like `check`, for the state dicts of release 0.2.0, which have only this count."""
        if not ((self._checkpoints or self._is_assigned) and int(steps) == self.steps):
            raise ValueError(
                f"{name} holds no rows, only the step count {int(steps)}. Restore them with load() "
                "or assign() first; or to keep them as they are, delete this key and pass "
                "strict=False"
            )

    def restore(self, given: Mapping[str, Tensor]) -> None:
        """Collective, if it gets any rows. Takes checked tensors: the weight, or all the state."""
        new = {n: t for n, t in given.items() if not (_is_reference(t) or self._is_own(t, n))}
        if not new:
            return
        self.apply_edits()
        table = WEIGHT if WEIGHT in new else STATE

        def take(_: str, rows: Ids, out: Tensor) -> None:
            for name, tensor in new.items():
                self._column(name, lambda _: out).copy_(tensor.detach()[rows[0] : rows[-1] + 1])

        self.mark_changed(self.steps)
        self._channel.together("load_state_dict", lambda: None)  # No rank is still reading.
        self._channel.together("load_state_dict", lambda: self._rows.fill(take, only=table))

    def apply_edits(self) -> None:
        """Before the table is used: takes in any edits to its snapshots, and lets go of them."""
        while self._snapshots:
            table, (snapshot, version) = next(iter(self._snapshots.items()))
            if snapshot._version != version:
                self.mark_changed(self.steps)
                self._rows.copy_in(table, snapshot)
            del self._snapshots[table]

    def with_references(self, value: Any, checkpoint_id: int) -> Any:
        """For `save`: `value`, with references in place of the rows that are saved anyway."""

        def replace(item: Any) -> Any:
            if isinstance(item, _TableStandIn) and item.owner is not self:
                item.owner.apply_edits()
                saved_as = item.owner._saved_as
                return item if saved_as is None else torch.tensor(saved_as, device=CPU)
            if isinstance(item, Tensor):
                is_own = any(self._is_own(item, name) for name in (WEIGHT, *self._state_names))
                return torch.tensor(checkpoint_id, device=CPU) if is_own else item
            if isinstance(item, dict):
                changed = copy.copy(item)  # Which keeps a state dict's metadata.
                dict.update(changed, {key: replace(inner) for key, inner in item.items()})
                return changed
            return type(item)(map(replace, item)) if type(item) in (list, tuple) else item

        return replace(value)

    def resolve(self, name: str, is_private: bool = False) -> Tensor:
        """A stand-in's rows, in a file. Unless `is_private`, the table takes edits from it."""
        if self._is_spread:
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
        """State dicts that are still around keep their rows, unless a checkpoint has those."""
        self.apply_edits()
        if not self._is_spread and not self._checkpoints:
            for stand_in in list(self._stand_ins.values()):
                stand_in.resolve("close")
        self._is_closed = True

    def _snapshot(self, table: str) -> Tensor:
        if table not in self._snapshots:
            if self._is_closed:
                raise ClosedError("the embedding is closed; its rows are in its last checkpoint")
            snapshot = self._rows.copy_out(table)
            self._snapshots[table] = snapshot, snapshot._version
        return self._snapshots[table][0]

    def _column(self, name: str, table_of: Callable[[str], Tensor]) -> Tensor:
        if name == WEIGHT:
            return table_of(WEIGHT)
        return table_of(STATE)[:, self._state_names.index(name)]

    def _is_own(self, tensor: Tensor, name: str) -> bool:
        if isinstance(tensor, _TableStandIn):
            return tensor.owner is self and tensor.column == name
        if self._rows.on_disk is not None or self._is_spread or tensor.layout != torch.strided:
            return False
        own = self.get(name)
        return type(tensor) is Tensor and tensor.device == own.device and tensor.is_set_to(own)


class _TableStandIn(StandIn):
    """Rows that are on disk or on other ranks. None is read until something needs their values."""

    known: ClassVar[set[str]] = StandIn.known | {"shape", "size", "ndim", "dim", "numel", "__len__"}
    owner: StateTensors
    column: str

    def resolve(self, operation: str) -> Tensor:
        return self.owner.resolve(self.column)

    def numpy(self, **options: Any) -> Any:
        rows = self.resolve("numpy").numpy()
        rows.flags.writeable = False  # The table would never hear of an edit.
        return rows

    def cpu(self, *args: Any, **options: Any) -> Tensor:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.resolve("save").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.owner.resolve(self.column, is_private=True)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self.column} of an fs.Embedding, of shape {tuple(self.shape)}>"


def _is_reference(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 0 and value.dtype is torch.int64
