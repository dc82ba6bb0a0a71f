"""Gradients on their way from `backward` to the owners of their rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from featstore.device import CPU
from featstore.distributed.channel import Channel
from featstore.distributed.partition import Layout
from featstore.dtypes import Ids


class Gradients(NamedTuple):
    ids: Ids
    values: Tensor
    """float32, a row for each id."""

    @classmethod
    def joined(cls, parts: list[Gradients], width: int) -> Gradients:
        if len(parts) == 1:
            return parts[0]
        if not parts:
            return cls(
                np.empty(0, np.int64), torch.empty(0, width, dtype=torch.float32, device=CPU)
            )
        device = parts[0].values.device
        values = torch.cat([part.values.to(device) for part in parts])
        return cls(np.concatenate([part.ids for part in parts]), values)


class Lookup(torch.autograd.Function):
    """Autograd calls `backward` only for the sake of an input, which is what `anchor` is for."""

    @staticmethod
    def forward(
        context: Any, anchor: Tensor, read: Callable[[], Tensor], ids: Ids, pending: list[Gradients]
    ) -> Tensor:
        context.ids, context.pending = ids, pending
        return read()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, ...]:
        values = gradients[0].detach()
        if values.dim() != 2:
            values = values.reshape(len(context.ids), values.shape[-1])
        context.pending.append(Gradients(context.ids, values))
        return None, None, None, None


class Delivery:
    """One rank's gradients, sorted by the member of a reader group that owns their rows."""

    def __init__(self, gradients: Gradients, layout: Layout) -> None:
        self._gradients, self._layout = gradients, layout
        members = np.searchsorted(layout.bounds, gradients.ids, side="right") - 1
        self._members = members.astype(np.min_scalar_type(layout.group_size))  # For a radix sort.
        self.counts: list[int] = np.bincount(members, minlength=layout.group_size).tolist()

    def send(self, channel: Channel, counts: list[list[int]]) -> Gradients:
        """Collective. Given every rank's `counts`, returns all gradients for this rank's rows.

        They come in rank order, so the copies in different reader groups stay equal bit for bit.
        """
        layout, (ids, values) = self._layout, self._gradients
        copies = layout.world_size // layout.group_size
        order = np.tile(np.argsort(self._members, kind="stable"), copies)
        sizes = self.counts * copies, [own[layout.member] for own in counts]
        own_ids = channel.all_to_all(torch.from_numpy(ids[order]), *sizes).numpy()
        outgoing = values.index_select(0, torch.from_numpy(order).to(values.device)).cpu()
        return Gradients(own_ids - layout.rows.start, channel.all_to_all(outgoing, *sizes))
