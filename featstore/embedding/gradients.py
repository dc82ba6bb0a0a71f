"""Gradients on their way from `backward` to the owners of their rows."""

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
_POOLED_BYTES = 1 << 20
_IDLE_BUFFERS = 4


class RowGradients(NamedTuple):
    ids: Ids
    values: Tensor
    """Contiguous float32, a row for each id."""

    def summed(self) -> RowGradients:
        """With each id once."""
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
    """None until a `GradScaler` has checked."""


class Gradient:
    """What `backward` has left for an embedding since its last step.

    With a group, it is the average over all ranks, and each rank ends up with its own rows' part.

    Attributes:
        is_set: whether torch's `.grad` would be a tensor, and not None.
        is_due: whether the next step counts, as it does in torch even for a zeroed gradient.
    """

    def __init__(self, width: int, channel: Communicator, layout: ReaderGroups) -> None:
        self._width, self._channel, self._layout = width, channel, layout
        self._buffers = BufferPool(_IDLE_BUFFERS)
        self.device = CPU
        """Where the last gradient came from."""
        self.is_set = False
        self.discard()

    @property
    def is_shared(self) -> bool:
        """Whether there are other ranks, so that everything about its values is collective."""
        return self._channel.size > 1

    @property
    def has_rows(self) -> bool:
        return bool(self._local or (self._collected and len(self._collected.rows.ids)))

    @property
    def has_overflowed(self) -> bool:
        """Whether a `GradScaler` has found a value that is not finite."""
        return self._collected is not None and self._collected.is_finite is False

    @property
    def memory_bytes(self) -> int:
        return self._buffers.memory_bytes

    def discard(self, set_to_none: bool = False) -> None:
        self._local: list[RowGradients] = []
        """From this rank's `backward`, by the table's ids."""
        self._collected: _Collected | None = None
        self._unsummed_rows = 0
        self.is_due = False
        self.is_set &= not set_to_none

    def add(self, ids: Ids, values: Tensor) -> None:
        """Takes a copy, as autograd may give the same tensor to others, who change it in place."""
        if self._collected and self._collected.is_finite is not None:
            self.discard()  # A scaler has skipped the step that would have discarded it.
        values = values.detach() if values.requires_grad else values
        copy = self._copy(values if values.dim() == 2 else values.reshape(len(ids), self._width))
        self._local.append(RowGradients(ids, copy))
        self.device, self.is_set, self.is_due = copy.device, True, True
        self._unsummed_rows += len(ids)
        # Summing whenever the rest outgrows the first part bounds both the memory and the work.
        rest = self._unsummed_rows - len(self._local[0].ids)
        if rest > max(len(self._local[0].ids), _UNSUMMED_BYTES // (4 * self._width)):
            self._local = [joined(self._width, self._local).summed()]
            self._unsummed_rows = len(self._local[0].ids)

    def close(self) -> None:
        self.discard(set_to_none=True)
        self._buffers.clear()

    def zero(self, set_to_none: bool) -> None:
        self.discard(set_to_none)
        self.is_due = self.is_set

    def collect(self, call: str, settings: Any = None) -> RowGradients:
        """Collective. The gradients of this rank's rows, where a row may have several.

        Args:
            call: the caller's name, which must be the same on every rank.
            settings: the optimizer's, likewise.
        """
        return self._collect(call, settings).rows

    def values(self) -> Tensor:
        """Collective. A row for each of this rank's rows that has a gradient. Edits count."""
        return self._summed().rows.values

    def norm(self, order: float) -> Tensor:
        """Collective. Of the whole table's gradient, so it is the same on every rank."""
        values = self.values()
        own = float(torch.linalg.vector_norm(values, order)) if len(values) else 0.0
        norms = self._channel.gather("grad", own)[: self._layout.group_size]
        joined: Tensor = torch.linalg.vector_norm(torch.tensor(norms, device=CPU), order)
        return joined.to(self.device, torch.float32)

    def unscale(self, factor: float) -> None:
        """Collective. It acts once, though a scaler calls it for each optimizer with the anchor."""
        values = (collected := self._summed()).rows.values
        if factor != 1 and not collected.is_unscaled:
            values.mul_(factor)
            collected.is_unscaled = True
        largest = float(torch.linalg.vector_norm(values, math.inf)) if len(values) else 0.0
        collected.is_finite = all(self._channel.gather("grad", math.isfinite(largest)))

    def _collect(self, call: str, settings: Any = None) -> _Collected:
        parts = self._exchange(call, settings) if self.is_shared else self._local
        if parts or self._collected is None:
            earlier = [self._collected.rows] if self._collected else []
            self._collected = _Collected(joined(self._width, earlier + parts))
        self._local, self._unsummed_rows = [], 0
        return self._collected

    def _summed(self) -> _Collected:
        if not (collected := self._collect("grad")).is_summed:
            ids, values = collected.rows.summed()
            collected.rows, collected.is_summed = RowGradients(ids, values.to(self.device)), True
        return collected

    def _copy(self, values: Tensor) -> Tensor:
        """A large copy takes a pooled buffer, as fresh pages cost more than filling them."""
        if values.nbytes < _POOLED_BYTES or not values.is_cpu:
            return values.clone(memory_format=torch.contiguous_format)
        copy = torch.from_numpy(self._buffers.empty(values.shape, np.dtype(np.float32)))
        is_plain = type(values) is Tensor and not (values.is_neg() or values._is_zerotensor())
        if not (is_plain and values.is_contiguous()):
            return copy.copy_(values)
        stream_copy(copy, values)
        return copy

    def _exchange(self, call: str, settings: Any) -> list[RowGradients]:
        """Gradients come in rank order, so all reader groups' copies stay equal bit for bit."""
        channel, layout, (ids, values) = (
            self._channel,
            self._layout,
            joined(self._width, self._local),
        )
        members = np.searchsorted(layout.bounds, ids, side="right") - 1
        members = members.astype(np.min_scalar_type(layout.group_size))  # For a radix sort.
        counts = np.bincount(members, minlength=layout.group_size).tolist()
        # Once this has returned, no rank is still reading the old rows.
        reports = channel.gather(call, (self.is_due, bool(self._collected), counts, settings))
        are_due, have_collected, all_counts, all_settings = zip(*reports, strict=True)
        channel.check_equal("the optimizer's settings", all_settings)
        if not all(have_collected):  # A rank has discarded its part, so the others must too.
            self._collected = None
        self.is_due = any(are_due)
        self.is_set |= self.is_due
        if not any(map(any, all_counts)):
            return []
        copies = layout.world_size // layout.group_size
        order = np.tile(np.argsort(members, kind="stable"), copies)
        sizes = counts * copies, [own[layout.member] for own in all_counts]
        own_ids = channel.all_to_all(torch.from_numpy(ids[order]), *sizes).numpy()
        outgoing = values.index_select(0, torch.from_numpy(order).to(values.device))
        arrived = channel.all_to_all(outgoing.div_(channel.size).cpu(), *sizes)
        return [RowGradients(own_ids - layout.rows.start, arrived)]


def joined(width: int, parts: list[RowGradients]) -> RowGradients:
    if len(parts) == 1:
        return parts[0]
    if not parts:
        none = torch.empty(0, width, dtype=torch.float32, device=CPU)
        return RowGradients(np.empty(0, np.int64), none)
    device = parts[-1].values.device
    values = torch.cat([part.values.to(device) for part in parts])
    return RowGradients(np.concatenate([part.ids for part in parts]), values)
