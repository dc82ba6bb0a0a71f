"""The base class of a user's own negative sampler."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from featstore.graphbolt.minibatch_transformer import MiniBatchTransformer
from featstore.pipeline.pipe import Pipe
from featstore.sampling.minibatch import MiniBatch


class NegativeSampler(MiniBatchTransformer):
    """A stage that adds negative pairs in your own way. It runs once for each batch, in order.

    A subclass defines `_sample_with_etype(seeds, etype=None)`, which takes one edge type's
    `[n, 2]` pairs and returns its new `seeds`, `labels` and `indexes`. The last gives each row
    the position of the pair that it was made for, whose `timestamp` it then has.

    Args:
        datapipe: The pipe so far.
        negative_ratio: How many negatives to add for each pair. It is kept as an attribute.

    Raises:
        ValueError: If `negative_ratio` is not positive.

    Example:
        >>> import featstore.graphbolt as gb
        >>> class Reversed(gb.NegativeSampler):
        ...     def _sample_with_etype(self, seeds, etype=None):
        ...         rows, n = torch.arange(2 * len(seeds)), len(seeds)
        ...         return torch.cat([seeds, seeds.flip(1)]), (rows < n).float(), rows % n
        >>> (batch,) = Reversed(gb.ItemSampler(gb.ItemSet(torch.tensor([[0, 1]])), 1), 1)
        >>> batch.seeds.tolist(), batch.labels.tolist()
        ([[0, 1], [1, 0]], [1.0, 0.0])
    """

    def __init__(self, datapipe: Pipe, negative_ratio: int) -> None:
        if negative_ratio <= 0:
            raise ValueError(f"negative_ratio must be positive, not {negative_ratio}")
        super().__init__(datapipe, self._sample)
        self.negative_ratio = negative_ratio

    def _sample(self, batch: MiniBatch) -> MiniBatch:
        if batch.seeds is None:
            raise ValueError('sampling needs items named "seeds"')
        if isinstance(batch.seeds, Mapping):
            typed = {kind: self._sample_with_etype(own, kind) for kind, own in batch.seeds.items()}
            batch.seeds, batch.labels, batch.indexes = (
                {kind: columns[i] for kind, columns in typed.items()} for i in range(3)
            )
        else:
            batch.seeds, batch.labels, batch.indexes = self._sample_with_etype(batch.seeds)
        return batch

    def _sample_with_etype(
        self, seeds: Tensor, etype: str | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        raise NotImplementedError(f"{type(self).__name__} must define _sample_with_etype")
