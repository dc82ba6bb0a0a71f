"""One uneven split, for every benchmark of sharded tables."""

import torch
from torch import Tensor


def uneven_shards(table: Tensor, count: int) -> list[Tensor]:
    """Consecutive views whose sizes grow as 1 : 3 : 5 and so on."""
    return list(torch.tensor_split(table, [len(table) * i**2 // count**2 for i in range(1, count)]))
