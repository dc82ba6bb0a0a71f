"""An embedding's sparse gradient: kept from `backward` until the step, and sent between ranks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from featstore.distributed.communicator import Communicator
from featstore.distributed.partition import ReaderGroups
from featstore.dtypes import Ids
from featstore.runtime.devices import CPU
from featstore.runtime.pages import BufferPool
from featstore_kernels.copying import stream_copy
from featstore_kernels.optimize.grouping import group

_UNSUMMED_BYTES = 64 << 20
"""Gradients may pile up to this size before those of repeated ids are summed."""
_POOLED_BYTES = 1 << 20
"""A copy of this size or more takes a pooled buffer, as new pages cost more than filling them."""
_IDLE_BUFFERS = 4


class RowGradients(NamedTuple):
    """Ids, which may repeat, and a contiguous float32 row of `values` for each of them."""

    ids: Ids
    values: Tensor

    def summed(self) -> RowGradients:
        """Returns each id once, with the sum of its rows."""
        if len(group(self.ids)[0]) == len(self.ids):
            return self
        ids = torch.from_numpy(self.ids)[None].to(self.values.device)
        shape = int(self.ids.max()) + 1, self.values.shape[1]
        sparse = torch.sparse_coo_tensor(ids, self.values, shape, check_invariants=False).coalesce()
        return RowGradients(sparse.indices()[0].cpu().numpy(), sparse.values())


@dataclass
class _Collected:
    """The gradients from all ranks for this rank's rows, which are numbered from its first."""

    rows: RowGradients
    is_summed: bool = False
    is_unscaled: bool = False
    is_finite: bool | None = None
    """It is None until a `GradScaler` has checked the values."""


class TableGradient:
    """The gradient that `backward` has left for an embedding since its last step.

    `add` keeps each rank's gradients locally. `collect` sends them to the ranks that own their
    rows, and averages them over all ranks. So with a group, every use of the values is collective.

    Attributes:
        is_set: Whether torch's `.grad` would be a tensor, and not None.
        needs_step: Whether the next step counts. As in torch, it does for a zeroed gradient too.
        is_distributed: Whether there are other ranks.
        device: The device that the last gradient came from.
        buffers: The memory that large gradients are copied to.
    """

    def __init__(
        self, width: int, communicator: Communicator, groups: ReaderGroups, device: torch.device
    ) -> None:
        self._width, self._communicator, self._groups = width, communicator, groups
        self.device, self.buffers = device, BufferPool(_IDLE_BUFFERS)
        self.is_set, self.is_distributed = False, communicator.size > 1
        self.discard()

    @property
    def has_rows(self) -> bool:
        return bool(self._local or (self._collected and len(self._collected.rows.ids)))

    @property
    def has_overflowed(self) -> bool:
        """Whether a `GradScaler` has found a value that is not finite."""
        return self._collected is not None and self._collected.is_finite is False

    def discard(self, set_to_none: bool = False) -> None:
        self._local: list[RowGradients] = []
        """What this rank's `backward` has added and `collect` has not yet taken."""
        self._collected: _Collected | None = None
        self._unsummed_rows = 0
        self.needs_step = False
        self.is_set &= not set_to_none

    def add(self, ids: Ids, values: Tensor) -> None:
        """Keeps a copy, as autograd may give the same tensor to code that changes it in place."""
        if self._collected and self._collected.is_finite is not None:
            self.discard()  # A scaler has skipped the step that would have discarded it.
        values = values.detach() if values.requires_grad else values
        copy = self._copy(values if values.dim() == 2 else values.reshape(len(ids), self._width))
        self._local.append(RowGradients(ids, copy))
        self.device, self.is_set, self.needs_step = copy.device, True, True
        self._unsummed_rows += len(ids)
        # The first part holds the last sum. Summing again once the others outgrow it bounds both
        # the memory and the work.
        rest = self._unsummed_rows - len(self._local[0].ids)
        if rest > max(len(self._local[0].ids), _UNSUMMED_BYTES // (4 * self._width)):
            self._local = [concatenate(self._width, self._local).summed()]
            self._unsummed_rows = len(self._local[0].ids)

    def zero(self, set_to_none: bool) -> None:
        self.discard(set_to_none)
        self.needs_step = self.is_set

    def collect(self, call: str, settings: Any = None) -> _Collected:
        """Collective. Returns the gradients of this rank's rows, where a row may have several.

        Args:
            call: The caller's name, which must be the same on every rank.
            settings: The optimizer's settings, which must be the same too.
        """
        parts = self._exchange(call, settings) if self.is_distributed else self._local
        if parts or self._collected is None:
            earlier = [self._collected.rows] if self._collected else []
            self._collected = _Collected(concatenate(self._width, earlier + parts))
        self._local, self._unsummed_rows = [], 0
        return self._collected

    def summed(self) -> _Collected:
        """Collective. As `collect`, with each row once. The step sees edits to the values."""
        if not (collected := self.collect("grad")).is_summed:
            ids, values = collected.rows.summed()
            collected.rows, collected.is_summed = RowGradients(ids, values.to(self.device)), True
        return collected

    def norm(self, order: float) -> Tensor:
        """Collective. Returns the norm of the whole table's gradient, the same on every rank."""
        values = self.summed().rows.values
        own = float(torch.linalg.vector_norm(values, order)) if len(values) else 0.0
        norms = self._communicator.gather("grad", own)[: self._groups.group_size]
        whole: Tensor = torch.linalg.vector_norm(torch.tensor(norms, device=CPU), order)
        return whole.to(self.device, torch.float32)

    def unscale(self, factor: float) -> None:
        """Collective. Multiplies the values by `factor`, and checks that they are finite.

        A `GradScaler` calls it for each optimizer that holds the anchor, but it multiplies once.
        """
        values = (collected := self.summed()).rows.values
        if factor != 1 and not collected.is_unscaled:
            values.mul_(factor)
            collected.is_unscaled = True
        largest = float(torch.linalg.vector_norm(values, math.inf)) if len(values) else 0.0
        collected.is_finite = all(self._communicator.gather("grad", math.isfinite(largest)))

    def _copy(self, values: Tensor) -> Tensor:
        if values.nbytes < _POOLED_BYTES or not values.is_cpu:
            return values.clone(memory_format=torch.contiguous_format)
        copy = torch.from_numpy(self.buffers.empty(values.shape, np.dtype(np.float32)))
        is_plain = type(values) is Tensor and not (values.is_neg() or values._is_zerotensor())
        if not (is_plain and values.is_contiguous()):
            return copy.copy_(values)
        stream_copy(copy, values)
        return copy

    def _exchange(self, call: str, settings: Any) -> list[RowGradients]:
        """Sends each local gradient to the owner of its row in every reader group.

        Gradients arrive in rank order, so all reader groups' copies stay equal bit for bit.
        """
        communicator, groups = self._communicator, self._groups
        ids, values = concatenate(self._width, self._local)
        members = np.searchsorted(groups.bounds, ids, side="right") - 1
        members = members.astype(np.min_scalar_type(groups.group_size))  # NumPy sorts it faster.
        counts = np.bincount(members, minlength=groups.group_size).tolist()
        # This is also a barrier: after it, no rank is still reading rows that the step changes.
        reports = communicator.gather(
            call, (self.needs_step, bool(self._collected), counts, settings)
        )
        need_steps, have_collected, all_counts, all_settings = zip(*reports, strict=True)
        communicator.check_equal("the optimizer's settings", all_settings)
        if not all(have_collected):  # A rank has discarded its part, so the others must too.
            self._collected = None
        self.needs_step = any(need_steps)
        self.is_set |= self.needs_step
        if not any(map(any, all_counts)):
            return []
        copies = groups.world_size // groups.group_size
        order = np.tile(np.argsort(members, kind="stable"), copies)
        sizes = counts * copies, [own[groups.member] for own in all_counts]
        own_ids = communicator.all_to_all(torch.from_numpy(ids[order]), *sizes).numpy()
        outgoing = values.index_select(0, torch.from_numpy(order).to(values.device))
        arrived = communicator.all_to_all(outgoing.div_(communicator.size).cpu(), *sizes)
        return [RowGradients(own_ids - groups.rows.start, arrived)]


def concatenate(width: int, parts: list[RowGradients]) -> RowGradients:
    if len(parts) == 1:
        return parts[0]
    if not parts:
        none = torch.empty(0, width, dtype=torch.float32, device=CPU)
        return RowGradients(np.empty(0, np.int64), none)
    device = parts[-1].values.device
    values = torch.cat([part.values.to(device) for part in parts])
    return RowGradients(np.concatenate([part.ids for part in parts]), values)
