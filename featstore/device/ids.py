"""Validates ids that are on a GPU, where they are."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from featstore.device.host import Device

_INTEGERS = torch.int32, torch.int64


class Finished(NamedTuple):
    """A sampler's ids on a GPU. A read follows no stream for them, and trusts their layer."""

    ids: Tensor


def checked_on_gpu(ids: Any, stop: int, device: Device, is_finished: bool) -> Tensor | None:
    """Flat, contiguous int64 ids, each in `range(stop)`. None leaves the ids to the host."""
    is_there = isinstance(ids, Tensor) and device.holds(ids)
    if not (is_there and ids.dtype in _INTEGERS and ids.numel()):
        return None
    device = device.for_ids
    if not is_finished:
        device.follow_caller()
    flat: Tensor = ids
    if not (ids.dtype == torch.int64 and ids.is_contiguous()):
        flat = device.empty(ids.shape, torch.int64)
        device.launch(Tensor.copy_, flat, ids)
    extremes = device.empty((2,), torch.int64)
    device.launch(_find_extremes, flat, extremes)
    lowest, highest = device.to_host(extremes)
    return flat.view(-1) if lowest >= 0 and highest < stop else None


def _find_extremes(ids: Tensor, extremes: Tensor) -> None:
    torch.aminmax(ids, out=(extremes[0], extremes[1]))
