"""What a user would write to spread a table over a group with `torch.distributed` alone."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor


class AllToAll:
    """Each rank of `group` owns `each` consecutive rows. Every call is collective."""

    def __init__(self, each: int, group: dist.ProcessGroup | None = None) -> None:
        self._each, self._group = each, group

    def read(self, read_own: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        order, sent, asked = self._route(ids)
        found = read_own(self._swap(ids[order] % self._each, sent, asked))
        replies = self._swap(found, asked, sent)
        return torch.empty_like(replies).index_copy_(0, order, replies)

    def update(self, own: Tensor, values: Tensor, ids: Tensor) -> None:
        order, sent, asked = self._route(ids)
        rows = self._swap(ids[order] % self._each, sent, asked)
        own.index_copy_(0, rows, self._swap(values.index_select(0, order), sent, asked))

    def _route(self, ids: Tensor) -> tuple[Tensor, list[int], list[int]]:
        owners, order = (ids // self._each).sort()
        sent = torch.bincount(owners, minlength=dist.get_world_size(self._group))
        dist.all_to_all_single(asked := torch.empty_like(sent), sent, group=self._group)
        return order, sent.tolist(), asked.tolist()

    def _swap(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows, received, sent, self._group)
        return out
